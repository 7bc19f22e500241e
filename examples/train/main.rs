//! Data-parallel training: each layer's gradient is summed over the replicas while earlier layers' are worked out.
//!
//! ```sh
//! cargo run --release --example train
//! cargo build --release --features mpi --example train && mpiexec -n 3 target/release/examples/train
//! ```

mod model;
mod processor;
mod step;

use std::thread;

use anyhow::{Result, ensure};
use clap::Parser;
use selvedge::{Endpoint, Op, World};

use model::{LAYERS, Model, SAMPLES};
use processor::{Cpu, Gpu, Processor};

/// Trains a small network on several replicas, and checks it against one that sees all the samples.
#[derive(Parser)]
struct Options {
    /// Steps of gradient descent.
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// Replicas in each process.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    replicas: u8,
    /// Streams on which each replica reduces its gradients.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    streams: u8,
    /// Where to compute. With auto, on the GPU if there is one.
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu", "gpu"], ignore_case = true)]
    device: String,
}

fn main() -> Result<()> {
    let (options, world) = (&Options::parse(), World::init()?);
    let context = &match options.device.to_lowercase().as_str() {
        "cpu" => None,
        "gpu" => Some(world.device()?),
        _ => world.device().ok(),
    };
    context.iter().for_each(|context| Gpu::order_by_hand(context));
    // A communicator for each of a replica's streams, with the same ranks in all of them.
    let mut replicas = Vec::from_iter((0..options.replicas).map(|_| Vec::new()));
    for _ in 0..options.streams {
        let endpoints = match context {
            Some(context) => {
                world.endpoints(&replicas.iter().map(|_| context.new_stream()).collect::<Result<Vec<_>, _>>()?)?
            }
            None => world.host_endpoints(replicas.len())?,
        };
        replicas.iter_mut().zip(endpoints).for_each(|(replica, endpoint)| replica.push(endpoint));
    }
    let run = |endpoints: Vec<Endpoint>| match context {
        Some(context) => train(&endpoints, &Gpu::new(context.new_stream()?)?, options.steps),
        None => train(&endpoints, &Cpu, options.steps),
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(replicas.into_iter().map(|endpoints| scope.spawn(move || run(endpoints))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("a replica panicked"))
    })
}

fn train(endpoints: &[Endpoint], processor: &impl Processor, steps: u32) -> Result<()> {
    let (first, rank, size) = (&endpoints[0], endpoints[0].rank(), endpoints[0].size());
    ensure!(size <= SAMPLES, "there are {size} replicas, but only {SAMPLES} samples");
    let mut model = Model::new(processor, SAMPLES * rank / size..SAMPLES * (rank + 1) / size, rank)?;
    processor.precede(first)?;
    model.weights.iter_mut().try_for_each(|weights| first.broadcast(weights, 0))?;
    processor.follow(first)?;
    let mut losses = [model.loss()?, 0.0];

    let mut buckets = (0..LAYERS).map(|layer| model.bucket(layer)).collect::<Result<Vec<_>>>()?;
    (0..steps).try_for_each(|_| step::step(&mut model, &mut buckets, endpoints))?;

    losses[1] = model.loss()?;
    first.allreduce_in_place(&mut losses, Op::Sum)?;
    let weights = model.all_weights()?;
    let (mut least, mut greatest) = (weights.clone(), weights.clone());
    first.allreduce_in_place(&mut least, Op::Min)?;
    first.allreduce_in_place(&mut greatest, Op::Max)?;
    ensure!(least == greatest, "the replicas have drifted apart");
    if rank == 0 {
        println!("replicas {size} on the {}, with {} stream(s) each", first.memory(), endpoints.len());
        check(&weights, losses, steps)?;
    }
    Ok(())
}

/// Trains again with no communication. Only rounding may differ, since the sums are taken in another order.
fn check(weights: &[f32], [before, after]: [f32; 2], steps: u32) -> Result<()> {
    let mut model = Model::new(&Cpu, 0..SAMPLES, 0)?;
    let initial = model.all_weights()?;
    for _ in 0..steps {
        model.forward()?;
        for layer in (0..LAYERS).rev() {
            let mut gradient = model.bucket(layer)?;
            model.backward(layer, &mut gradient)?;
            model.update(layer, &gradient)?;
        }
    }
    let alone = model.all_weights()?;
    let distance = |other: &[f32]| alone.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    let difference = distance(weights) / distance(&initial);
    println!("loss {after:.5} (at first {before:.5})");
    println!("difference {difference:.1e} from training alone, as a share of how far the weights moved");
    ensure!(after < before && difference < 0.02, "the training went wrong");
    Ok(())
}
