//! The host executor. Every choice is made when a batch is compiled; a run only follows function pointers.
//!
//! [`compile`] pairs the two forms of a transfer into a tree of [`node`]s, whose leaves ([`rows`] and [`lists`]) are
//! loops built around one of the [`movers`]. [`steps`] puts a batch's transfers in order, and joins those that can be
//! walked in one pass.
#![allow(unsafe_code)]

mod arithmetic;
mod compile;
mod dense;
mod ends;
mod halves;
mod lists;
mod movers;
mod nest;
mod node;
mod pieces;
pub(crate) mod prefetch;
mod rows;
mod steps;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use arithmetic::reduce;
pub(crate) use movers::copy_bytes;
use prefetch::Window;
use steps::Step;

use super::{Combine, Transfer};

/// Stages cut transfers at multiples of this, so that a small one is not moved in crumbs.
const STAGE_GRAIN: usize = 1024;

/// Which way a stage may miss its share of the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// At least its share, as a packer must.
    Ahead,
    /// At most its share, as an unpacker must.
    Behind,
}

#[derive(Debug)]
pub(crate) struct HostProgram {
    steps: Box<[Step]>,
    windows: Box<[Window]>,
    /// Whether the result may depend on the order of the steps.
    ordered: bool,
}

impl HostProgram {
    pub fn new(transfers: &[Transfer]) -> Self {
        let reduces = transfers.iter().any(|transfer| matches!(transfer.combine, Combine::Reduce(..)));
        let ordered = reduces && transfers.len() > 1;
        HostProgram { steps: steps::plan(transfers, ordered), windows: Window::of(transfers), ordered }
    }

    /// # Safety
    /// Every byte that a transfer names, counted from its base, must be valid and free of other use.
    #[inline]
    pub unsafe fn run(&self, bases: &[u64]) {
        self.windows.iter().for_each(|window| window.prefetch(bases));
        for step in &self.steps {
            let (at, twin) = step.locate(bases);
            // SAFETY: the caller's promise.
            unsafe { step.node.run(at, twin) }
        }
    }

    /// Moves, of each transfer, the bytes that `range` picks from its size.
    ///
    /// # Safety
    /// As for [`run`](Self::run), but only for those bytes. A range must lie within the size, and cut no scalar.
    pub unsafe fn run_range(&self, bases: &[u64], range: impl Fn(usize) -> Range<usize>) {
        for step in &self.steps {
            let ((at, twin), range) = (step.locate(bases), range(step.bytes));
            // SAFETY: the caller's promise.
            unsafe {
                if range.len() == step.bytes {
                    step.node.run(at, twin);
                } else if !range.is_empty() {
                    step.node.run_range(at, twin, range);
                }
            }
        }
    }

    /// Runs one of `stages` parts. After stages `0..=k`, at least or at most the first `(k + 1) / stages` of every
    /// transfer's bytes have been moved, and after the last, all of them.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_stage(&self, bases: &[u64], stage: usize, stages: usize, pace: Pace) {
        let border = |bytes: usize, stage: usize| match pace {
            _ if stage == 0 => 0,
            _ if stage >= stages => bytes,
            Pace::Ahead if self.ordered => bytes,
            Pace::Behind if self.ordered => 0,
            Pace::Ahead => (bytes * stage).div_ceil(stages).next_multiple_of(STAGE_GRAIN).min(bytes),
            Pace::Behind => bytes * stage / stages / STAGE_GRAIN * STAGE_GRAIN,
        };
        // SAFETY: the caller's promise; the grain holds a whole number of any scalar.
        unsafe { self.run_range(bases, |bytes| border(bytes, stage)..border(bytes, stage + 1)) }
    }
}
