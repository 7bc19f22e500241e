//! The arithmetic, on the CPU or on a CUDA stream. `scripts/build-kernels` makes `layers.ptx` from `layers.cu`.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::Result;
use selvedge::cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use selvedge::cudarc::nvrtc::Ptx;
use selvedge::{BufferMut, Endpoint};

/// What happens to each entry of a product.
#[derive(Clone, Copy)]
pub enum Finish {
    Nothing,
    Rectify,
    /// Subtracts the other matrix's entry.
    Subtract,
    /// Keeps it only where the other matrix's is positive.
    Gate,
}

/// The shape of `a` times `b`.
#[derive(Clone, Copy)]
pub struct Product {
    /// The rows of `a`, the length of the sums, and the columns of `b`.
    pub sizes: [usize; 3],
    /// From row to row and from column to column, in `a` and then in `b`.
    pub strides: [usize; 4],
    pub finish: Finish,
}

pub trait Processor {
    type Array: BufferMut<Element = f32> + Send + 'static;

    fn upload(&self, values: Vec<f32>) -> Result<Self::Array>;
    fn download(&self, array: &Self::Array) -> Result<Vec<f32>>;
    fn multiply(&self, product: Product, out: &mut Self::Array, a_b_other: [&Self::Array; 3]) -> Result<()>;
    fn descend(&self, weights: &mut Self::Array, gradient: &Self::Array, rate: f32) -> Result<()>;

    /// Puts the endpoint's later work after the arithmetic so far.
    fn precede(&self, _: &Endpoint) -> Result<()> {
        Ok(())
    }

    /// Puts later arithmetic after the endpoint's work so far.
    fn follow(&self, _: &Endpoint) -> Result<()> {
        Ok(())
    }
}

pub struct Cpu;

impl Processor for Cpu {
    type Array = Vec<f32>;

    fn upload(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn download(&self, array: &Vec<f32>) -> Result<Vec<f32>> {
        Ok(array.clone())
    }

    fn multiply(&self, product: Product, out: &mut Vec<f32>, [a, b, other]: [&Vec<f32>; 3]) -> Result<()> {
        let ([_, inner, columns], [a_row, a_inner, b_inner, b_column]) = (product.sizes, product.strides);
        for (at, out) in out.iter_mut().enumerate() {
            let (a, b) = (&a[at / columns * a_row..], &b[at % columns * b_column..]);
            let sum: f32 = (0..inner).map(|k| a[k * a_inner] * b[k * b_inner]).sum();
            *out = match product.finish {
                Finish::Rectify => sum.max(0.0),
                Finish::Subtract => sum - other[at],
                Finish::Gate if other[at] <= 0.0 => 0.0,
                _ => sum,
            };
        }
        Ok(())
    }

    fn descend(&self, weights: &mut Vec<f32>, gradient: &Vec<f32>, rate: f32) -> Result<()> {
        weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= rate * slope);
        Ok(())
    }
}

pub struct Gpu {
    stream: Arc<CudaStream>,
    product: CudaFunction,
    descend: CudaFunction,
    event: CudaEvent,
}

impl Gpu {
    /// cudarc's own tracking would add two or three calls for each array of each launch.
    pub fn order_by_hand(context: &CudaContext) {
        // SAFETY: an array passes between streams only by `precede` and `follow`.
        unsafe { context.disable_event_tracking() };
    }

    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let module = stream.context().load_module(Ptx::from_src(include_str!("layers.ptx")))?;
        let (product, descend) = (module.load_function("product")?, module.load_function("descend")?);
        Ok(Gpu { event: stream.context().new_event(None)?, stream, product, descend })
    }

    fn order(&self, earlier: &CudaStream, later: &CudaStream) -> Result<()> {
        self.event.record(earlier)?;
        Ok(later.wait(&self.event)?)
    }
}

fn threads(count: usize) -> LaunchConfig {
    LaunchConfig { grid_dim: (count.div_ceil(128) as u32, 1, 1), block_dim: (128, 1, 1), shared_mem_bytes: 0 }
}

impl Processor for Gpu {
    type Array = CudaSlice<f32>;

    fn upload(&self, values: Vec<f32>) -> Result<Self::Array> {
        Ok(self.stream.clone_htod(&values)?)
    }

    fn download(&self, array: &Self::Array) -> Result<Vec<f32>> {
        let values = self.stream.clone_dtoh(array)?;
        Ok(self.stream.synchronize().map(|()| values)?)
    }

    fn multiply(&self, product: Product, out: &mut Self::Array, [a, b, other]: [&Self::Array; 3]) -> Result<()> {
        let numbers = product.sizes.into_iter().chain(product.strides).chain([product.finish as usize]);
        let (numbers, config) = (Vec::from_iter(numbers.map(|number| number as u32)), threads(out.len()));
        let mut launch = self.stream.launch_builder(&self.product);
        numbers.iter().fold(launch.arg(out).arg(a).arg(b).arg(other), |launch, number| launch.arg(number));
        // SAFETY: the arguments are the kernel's, and the model gives shapes that fit its arrays.
        unsafe { launch.launch(config)? };
        Ok(())
    }

    fn descend(&self, weights: &mut Self::Array, gradient: &Self::Array, rate: f32) -> Result<()> {
        let (len, mut launch) = (weights.len() as u32, self.stream.launch_builder(&self.descend));
        // SAFETY: the arguments are the kernel's, and a gradient is as long as its weights.
        unsafe { launch.arg(weights).arg(gradient).arg(&rate).arg(&len).launch(threads(len as usize))? };
        Ok(())
    }

    fn precede(&self, endpoint: &Endpoint) -> Result<()> {
        endpoint.stream().into_iter().try_for_each(|stream| self.order(&self.stream, stream))
    }

    fn follow(&self, endpoint: &Endpoint) -> Result<()> {
        endpoint.stream().into_iter().try_for_each(|stream| self.order(stream, &self.stream))
    }
}
