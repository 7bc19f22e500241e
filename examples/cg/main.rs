//! Conjugate gradients for Laplace's equation on an unstructured mesh, checked against the exact solution.
//!
//! Each rank knows only the global ids of the points that it owns and needs. On a GPU an iteration, with its halo and its
//! two dot products, is one launch of a CUDA graph.

mod cpu;
mod gpu;
mod mesh;
mod solver;

use anyhow::{Result, ensure};
use clap::Parser;
use selvedge::{Op, World};

use mesh::{Square, solution};
use solver::{Part, Processor, iterate};

/// Looking at the residual makes the host wait for the GPU.
const ITERATIONS_BETWEEN_LOOKS: u64 = 10;

/// Solves Laplace's equation on an irregular triangle mesh and checks the result.
#[derive(Parser)]
struct Options {
    /// Points along each side.
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u64).range(3..=10_000))]
    size: u64,
    /// Endpoints in each process.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=1024))]
    endpoints: u16,
    /// Where to compute. With auto, on the GPU if there is one.
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu", "gpu"], ignore_case = true)]
    device: String,
    /// On the GPU, launches each iteration call by call, instead of replaying a CUDA graph.
    #[arg(long)]
    no_graph: bool,
}

fn main() -> Result<()> {
    let (Options { size, endpoints, device, no_graph }, world) = (Options::parse(), World::init()?);
    let context = match device.to_lowercase().as_str() {
        "cpu" => None,
        "gpu" => Some(world.device()?),
        _ => world.device().ok(),
    };
    let Some(context) = context else {
        let parts = Part::all(world.host_endpoints(endpoints.into())?, Square(size), |_| Ok(cpu::Cpu))?;
        return solve(parts, size, "on the host", iterate);
    };
    let mut parts = Part::all(world.endpoints(&gpu::streams(&context, endpoints)?)?, Square(size), gpu::Gpu::new)?;
    if no_graph {
        return solve(parts, size, "on the device, call by call", iterate);
    }
    let graph = gpu::capture_iteration(&mut parts)?;
    solve(parts, size, "on the device, replayed from a graph", move |_| Ok(graph.launch()?))
}

fn solve<P: Processor>(
    mut parts: Vec<Part<P>>,
    size: u64,
    how: &str,
    iterate: impl Fn(&mut [Part<P>]) -> Result<()>,
) -> Result<()> {
    let (goal, mut iterations) = (1e-24 * parts[0].squared_residual()?, 0);
    while parts[0].squared_residual()? > goal && iterations < 20 * size {
        (0..ITERATIONS_BETWEEN_LOOKS).try_for_each(|_| iterate(&mut parts))?;
        iterations += ITERATIONS_BETWEEN_LOOKS;
    }
    // A graph that is still there when its world closes makes that wait for the whole GPU.
    drop(iterate);

    let mut largest = Vec::new();
    for part in &parts {
        let errors = part.solution()?.map(|(id, value)| (value - solution(Square(size).position(id))).abs());
        let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
        largest.push(part.endpoint.start_allreduce_in_place([error], Op::Max)?);
    }
    let [error] = largest.into_iter().try_fold([0.0], |_, error| error.finish())?;
    if parts[0].endpoint.rank() == 0 {
        println!("unknowns {} on {} ranks, {how}", (size - 2).pow(2), parts[0].endpoint.size());
        println!("iterations {iterations}\nerror {error:.1e}");
    }
    ensure!(error < 1e-8, "the result is off by {error:.1e}");
    Ok(())
}
