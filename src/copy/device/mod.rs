//! The CUDA executor: a batch becomes a table, and one launch of `kernels/copy.cu` runs it.
//!
//! Transfers are cut into jobs that write no byte twice (`job`, `repeats`), each job's forms are encoded as a shape
//! (`shape`, `tile`), and the jobs are given threads (`deal`) and laid out (`table`). `kernel` finds the code, with
//! `disk` and `memo` as its caches and `background` to compile it, and `launch` joins the two.
//!
//! Collectives have a kernel of their own (`reduce`), which can be built around an `operator` of the program's.
#![allow(unsafe_code)]

mod background;
mod deal;
mod disk;
mod job;
mod kernel;
mod launch;
mod memo;
mod operator;
pub(crate) mod reduce;
mod repeats;
mod shape;
mod split;
mod table;
mod tile;

use std::collections::HashSet;

use super::{Reuse, Transfer};
use crate::cuda::{Capture, Context, Signals, Stream};
use crate::error::Result;
use launch::{Launch, MAX_BASES};
pub(crate) use operator::CudaOperator;

/// A batch compiled for one context. Any number of streams may run it at once, and it may be dropped while they do.
#[derive(Debug)]
pub(crate) struct DeviceProgram {
    /// One, unless the batch is empty or has more bases than fit in a kernel's parameters.
    launches: Vec<Launch>,
}

impl DeviceProgram {
    pub fn new(transfers: &[Transfer], context: &Context, reuse: Reuse) -> Result<Self> {
        let transfers: Vec<_> = transfers.iter().filter(|transfer| transfer.to.layout.size() > 0).collect();
        let (mut rest, mut launches) = (&transfers[..], Vec::new());
        while !rest.is_empty() {
            let mut bases = HashSet::new();
            let fitting = rest.iter().take_while(|transfer| {
                bases.extend([transfer.from.base, transfer.to.base]);
                bases.len() <= MAX_BASES
            });
            let (now, later) = rest.split_at(fitting.count());
            launches.push(Launch::new(now, context, reuse)?);
            rest = later;
        }
        Ok(DeviceProgram { launches })
    }

    /// Enqueues the batch, whose first launch waits for `signals` and whose last posts them. The stream's context must be
    /// current.
    ///
    /// # Safety
    /// Every byte that a transfer names, counted from its base, must be valid on the device and free of other use
    /// until the batch has run.
    #[inline]
    pub unsafe fn run(&self, bases: &[u64], mut signals: Signals, stream: &Stream) -> Result<()> {
        let posts = signals.posts;
        for (index, launch) in self.launches.iter().enumerate() {
            signals.posts = if index + 1 == self.launches.len() { posts } else { 0 };
            // SAFETY: the caller's promise.
            unsafe { launch.run(bases, signals, stream)? };
            signals.waits = 0;
        }
        Ok(())
    }

    /// Comes after a run that has been captured, and keeps its kernels and tables for as long as the graph.
    pub fn keep_for_graph(&self, stream: &Stream) -> Result<()> {
        let capture = Capture::of(stream)?;
        self.launches.iter().try_for_each(|launch| launch.keep_for(&capture))
    }

    /// The blocks of the first launch, if there is one.
    pub fn blocks(&self) -> Option<u32> {
        self.launches.first().map(Launch::blocks)
    }

    /// Waits until every launch has its final kernel.
    pub fn is_specialised(&self) -> bool {
        self.launches.iter().filter(|launch| launch.is_specialised()).count() > 0
    }

    /// The kernel, its word sizes and its blocks.
    pub fn describe(&self) -> String {
        match &self.launches[..] {
            [] => "no launch".into(),
            launches => launches.iter().map(Launch::to_string).collect::<Vec<_>>().join("; then "),
        }
    }
}
