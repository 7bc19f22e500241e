//! Launches of `kernels/reduce.cu`, which combines contiguous sources in order and stores to several destinations.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::memo::Memo;
use super::operator::CudaOperator;
use super::shape::codes;
use crate::copy::{Combine, Op, Scalar};
use crate::cuda::{Capture, Context, Grid, Module, Resident, Signals, Stream};
use crate::error::Result;

const PORTABLE: &str = include_str!(concat!(env!("OUT_DIR"), "/reduce.ptx"));
/// Rounds two halves in one instruction.
const FROM_SM80: &str = include_str!(concat!(env!("OUT_DIR"), "/reduce_sm80.ptx"));

pub(crate) const MOST_JOBS: usize = 16;
/// Of a launch's sources, and of its destinations.
pub(crate) const MOST_PLACES: usize = 17;
const LANES: u32 = 32;
const WARPS_IN_BLOCK: u32 = 8;
/// What a warp moves at a time.
const TILE: u32 = 2048;
/// NCCL fills NVLink with no more.
const MOST_BLOCKS: u32 = 32;

/// Each side is a run of the launch's places, and an offset from all of them.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Job {
    pub source_offset: u32,
    pub destination_offset: u32,
    pub bytes: u32,
    pub first_source: u8,
    pub sources: u8,
    pub first_destination: u8,
    pub destinations: u8,
}

/// What a launch does with the sources of each job.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Arithmetic {
    codes: [u8; 3],
    index: [u8; 2],
    unused: [u8; 3],
    divisor: f32,
}

impl Arithmetic {
    /// For jobs with one source.
    pub const COPY: Self = Arithmetic { codes: [0, 1, 1], index: [0; 2], unused: [0; 3], divisor: 1.0 };

    /// With [`Combine::Replace`], that of a kernel which was built around an operator.
    pub fn of(combine: Combine) -> Self {
        let with = |combine| Arithmetic { codes: codes(combine), ..Self::COPY };
        match combine {
            Combine::Replace => with(Combine::Reduce(Op::Sum, Scalar::U8)),
            Combine::Pick(pick) => {
                let [_, number, size] = codes(Combine::Reduce(Op::Min, pick.index));
                Arithmetic { index: [number, size], ..with(combine) }
            }
            _ => with(combine),
        }
    }

    /// For a sum of real or complex numbers: divides it before it is rounded.
    pub fn over(self, divisor: f32) -> Self {
        Arithmetic { divisor, ..self }
    }
}

/// The kernel's `Arguments`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Launch {
    pub waits: Signals,
    pub posts: Signals,
    arithmetic: Arithmetic,
    job_count: u16,
    warps_per_job: u16,
    /// An indirect one is picked by the round that is awaited.
    pub sources: [u64; MOST_PLACES],
    /// An indirect one is picked by the round that is posted.
    pub destinations: [u64; MOST_PLACES],
    jobs: [Job; MOST_JOBS],
}

impl Launch {
    fn warps(&self) -> u32 {
        (u32::from(self.job_count) * u32::from(self.warps_per_job)).max(1)
    }

    pub fn blocks(&self) -> u32 {
        self.warps().div_ceil(WARPS_IN_BLOCK)
    }
}

#[derive(Debug)]
pub(crate) struct Kernel {
    module: Resident<Module>,
    /// Its share of the GPU.
    most_warps: u32,
}

impl Kernel {
    /// With the built-in operators, or else the program's.
    pub fn load(context: &Context, operator: Option<&CudaOperator>) -> Result<Arc<Self>> {
        static KERNELS: Memo<(Context, Option<u64>), Arc<Kernel>> = Memo::new();
        KERNELS.get((context.clone(), operator.map(|operator| operator.digest)), || {
            let built_in = if context.capability()? < 80 { PORTABLE } else { FROM_SM80 };
            let ptx = operator.map_or(built_in, |operator| &operator.ptx);
            let most_warps = (context.multiprocessors()? / 4).clamp(1, MOST_BLOCKS) * WARPS_IN_BLOCK;
            let module = Resident::new(context, Module::load(context, ptx, c"selvedge_reduce")?, ptx.len());
            Ok(Arc::new(Kernel { module, most_warps }))
        })
    }

    pub fn keep_for(&self, capture: &Capture) -> Result<()> {
        self.module.keep_for(capture)
    }

    /// A launch that still lacks its addresses and its signals.
    #[inline]
    pub fn prepare(&self, arithmetic: Arithmetic, jobs: &[Job]) -> Launch {
        let (count, longest) = (jobs.len().max(1) as u32, jobs.iter().map(|job| job.bytes).max().unwrap_or(0));
        // What is less than a tile goes a vector at a time.
        let wanted = longest.div_ceil(TILE).max(longest.min(TILE).div_ceil(LANES * 16));
        let warps_per_job = wanted.min((self.most_warps / count).max(1)) as u16;
        let mut launch = Launch { arithmetic, job_count: count as u16, warps_per_job, ..Launch::zeroed() };
        launch.jobs[..jobs.len()].copy_from_slice(jobs);
        launch
    }

    /// # Safety
    /// The jobs' bytes and the signals must be valid until it has run, and the stream's context must be current. A
    /// destination may be a source of its own job, and must be free of any other use.
    #[inline]
    pub unsafe fn launch(&self, launch: &mut Launch, stream: &Stream) -> Result<()> {
        let grid =
            Grid { blocks: launch.blocks(), threads: LANES * launch.warps().min(WARPS_IN_BLOCK), shared_bytes: 0 };
        // SAFETY: the caller's promise, and the kernel takes one `Launch`.
        unsafe { self.module.launch(grid, std::ptr::from_mut(launch).cast(), stream) }
    }

    /// Combines `sources` into `destination`, with no signals. Each has so many `bytes`, of elements of this `size`.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), but for the context.
    #[inline(never)]
    pub unsafe fn combine(
        &self,
        arithmetic: Arithmetic,
        (sources, destination): (&[u64], u64),
        (bytes, size): (usize, usize),
        stream: &Stream,
    ) -> Result<()> {
        let most = (1usize << 30).next_multiple_of(16 * size);
        (0..bytes).step_by(most).try_for_each(|start| {
            let (bytes, sources_count) = (most.min(bytes - start) as u32, sources.len() as u8);
            let job = Job { bytes, sources: sources_count, destinations: 1, ..Job::default() };
            let mut launch = self.prepare(arithmetic, &[job]);
            launch.sources.iter_mut().zip(sources).for_each(|(place, source)| *place = source + start as u64);
            launch.destinations[0] = destination + start as u64;
            // SAFETY: the caller's promise.
            stream.context().acquire(|| unsafe { self.launch(&mut launch, stream) })
        })
    }
}
