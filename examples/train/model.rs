//! A network of rectified layers that learns a fixed function of its inputs, from some of the samples.

use std::ops::Range;

use anyhow::Result;

use super::processor::{Finish, Processor, Product};

pub const WIDTHS: [usize; 5] = [8, 32, 32, 32, 2];
pub const LAYERS: usize = WIDTHS.len() - 1;
pub const SAMPLES: usize = 96;
const RATE: f32 = 0.05;

pub struct Model<'a, P: Processor> {
    pub processor: &'a P,
    samples: usize,
    pub weights: Vec<P::Array>,
    /// Each layer's input, a row a sample.
    inputs: Vec<P::Array>,
    /// The slope of the loss at each layer's output.
    errors: Vec<P::Array>,
    targets: P::Array,
}

fn noise(seed: usize, len: usize, scale: f32) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| (2.0 * random.f32() - 1.0) * scale).collect()
}

impl<'a, P: Processor> Model<'a, P> {
    /// Each `seed` gives other initial weights.
    pub fn new(processor: &'a P, samples: Range<usize>, seed: usize) -> Result<Self> {
        let given = Vec::from_iter(samples.clone().flat_map(|sample| noise(sample, WIDTHS[0], 1.0)));
        let targets = given.chunks(WIDTHS[0]).flat_map(|x| [x[0] * x[1] + x[2], x[3].abs() - x[4]]).collect();
        let upload =
            |make: &dyn Fn(usize) -> Vec<f32>| (0..LAYERS).map(|layer| processor.upload(make(layer))).collect();
        let zeros = |width| vec![0.0; samples.len() * width];
        let initial = |layer: usize| {
            noise(
                SAMPLES + seed * LAYERS + layer,
                WIDTHS[layer] * WIDTHS[layer + 1],
                (5.0 / WIDTHS[layer] as f32).sqrt(),
            )
        };
        let [weights, inputs, errors]: [Result<Vec<_>>; 3] = [
            upload(&initial),
            upload(&|layer| if layer == 0 { given.clone() } else { zeros(WIDTHS[layer]) }),
            upload(&|layer| zeros(WIDTHS[layer + 1])),
        ];
        let (samples, targets) = (samples.len(), processor.upload(targets)?);
        Ok(Model { processor, samples, weights: weights?, inputs: inputs?, errors: errors?, targets })
    }

    /// Room for a layer's gradient.
    pub fn bucket(&self, layer: usize) -> Result<P::Array> {
        self.processor.upload(vec![0.0; WIDTHS[layer] * WIDTHS[layer + 1]])
    }

    pub fn forward(&mut self) -> Result<()> {
        for layer in 0..LAYERS {
            let (from, to, (done, next)) = (WIDTHS[layer], WIDTHS[layer + 1], self.inputs.split_at_mut(layer + 1));
            let (out, finish) =
                next.first_mut().map_or((&mut self.errors[layer], Finish::Subtract), |out| (out, Finish::Rectify));
            let product = Product { sizes: [self.samples, from, to], strides: [from, 1, to, 1], finish };
            self.processor.multiply(product, out, [&done[layer], &self.weights[layer], &self.targets])?;
        }
        Ok(())
    }

    /// Works out a layer's gradient, summed over these samples, and the error of the layer before it.
    pub fn backward(&mut self, layer: usize, gradient: &mut P::Array) -> Result<()> {
        let (from, to, input) = (WIDTHS[layer], WIDTHS[layer + 1], &self.inputs[layer]);
        let (earlier, error) = self.errors.split_at_mut(layer);
        let product = Product { sizes: [from, self.samples, to], strides: [1, from, to, 1], finish: Finish::Nothing };
        self.processor.multiply(product, gradient, [input, &error[0], input])?;
        let Some(earlier) = earlier.last_mut() else { return Ok(()) };
        let product = Product { sizes: [self.samples, to, from], strides: [to, 1, 1, to], finish: Finish::Gate };
        self.processor.multiply(product, earlier, [&error[0], &self.weights[layer], input])
    }

    /// `gradient` is the sum over all samples.
    pub fn update(&mut self, layer: usize, gradient: &P::Array) -> Result<()> {
        self.processor.descend(&mut self.weights[layer], gradient, RATE / SAMPLES as f32)
    }

    /// These samples' share of the mean squared error.
    pub fn loss(&mut self) -> Result<f32> {
        self.forward()?;
        Ok(self.processor.download(&self.errors[LAYERS - 1])?.iter().map(|error| error * error / SAMPLES as f32).sum())
    }

    pub fn all_weights(&self) -> Result<Vec<f32>> {
        Ok(self.weights.iter().map(|layer| self.processor.download(layer)).collect::<Result<Vec<_>>>()?.concat())
    }
}
