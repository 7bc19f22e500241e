//! `selvedge bench`: each suite times Selvedge and its peers in one launch, in turn.

mod collective;
mod gpu;
mod halo;
mod job;
mod measure;
#[cfg(feature = "mpi")]
mod neighbor;
mod p2p;
mod pack;
mod peers;
mod plot;
mod primitives;
mod report;
mod seat;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum Suite {
    /// Collectives, against the same calls in MPI and NCCL, and hand-written kernels.
    Collective {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        placement: Placement,
        /// How many ranks a lone process plays, each on a thread; 2 by default.
        #[arg(long, value_parser = clap::value_parser!(u16).range(2..=1024))]
        ranks: Option<u16>,
    },
    /// Halo exchanges back to back among 2, 8 or 27 ranks, against MPI_Neighbor_alltoallw and hand-written code.
    Halo(Options),
    /// Pack and unpack in one process, against MPI_Pack, cuMemcpy3DAsync and hand-written kernels.
    Pack(Options),
    /// A one-off neighbor_alltoallv between processes, against MPI's.
    #[cfg(feature = "mpi")]
    Neighbor(Options),
    /// Latency and message rate between two ranks, against MPI, NCCL and hand-written copies.
    P2p {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        placement: Placement,
    },
    /// What the driver's launches, event waits, graphs and copies cost, and a stamp's round trip.
    Primitives(Options),
    /// Halo exchanges inside a solver's time steps, called or replayed, against hand-written code.
    Step(Options),
}

/// What every suite takes.
#[derive(Args, Clone)]
pub struct Options {
    /// Run only the cases whose name contains one of these, such as n64-g1,n8.
    #[arg(long, value_delimiter = ',')]
    pub cases: Vec<String>,
    /// Run only the cases on this kind of memory.
    #[arg(long, value_parser = ["host", "device"], ignore_case = true)]
    pub memory: Option<String>,
    /// Check the small cases, and those named in full, and time them once, which says nothing about speed.
    #[arg(long)]
    pub quick: bool,
    /// How often each method is timed.
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub rounds: u32,
    /// Draws the random cases; a new one by default.
    #[arg(long, default_value_t = fastrand::u64(..1_000_000), hide_default_value = true)]
    pub seed: u64,
    /// Also draw the results in this SVG file.
    #[arg(long)]
    pub plot: Option<PathBuf>,
}

/// Where a lone process puts its ranks.
#[derive(Args)]
pub struct Placement {
    /// How many GPUs the ranks of a lone process take in turn.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub gpus: u16,
}

impl Placement {
    pub const ONE_GPU: Placement = Placement { gpus: 1 };
}

impl Options {
    pub fn wants(&self, case: &str, memory: selvedge::Memory) -> bool {
        let is_named = self.cases.is_empty() || self.cases.iter().any(|part| case.contains(part.trim()));
        is_named && self.memory.as_ref().is_none_or(|kind| kind.eq_ignore_ascii_case(&memory.to_string()))
    }

    /// Whether a case is there to be picked. With `--quick`, a large one is only if it is named in full.
    pub fn admits(&self, case: &str, is_small: bool) -> bool {
        is_small || !self.quick || self.cases.iter().any(|name| name.trim() == case)
    }
}

pub fn run(suite: Suite, json: bool) -> Result<()> {
    match suite {
        Suite::Collective { options, placement, ranks } => collective::run(&options, &placement, ranks, json),
        Suite::Halo(options) => halo::run(&options, json),
        Suite::Pack(options) => pack::run(&options, json),
        #[cfg(feature = "mpi")]
        Suite::Neighbor(options) => neighbor::run(&options, json),
        Suite::P2p { options, placement } => p2p::run(&options, &placement, json),
        Suite::Primitives(options) => primitives::run(&options, json),
        Suite::Step(options) => halo::run_steps(&options, json),
    }
}
