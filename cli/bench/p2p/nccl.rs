//! The device cases in NCCL's calls. It has no layouts, so a kernel packs and unpacks a strided message.
#![allow(unsafe_code)]

use anyhow::Result;

use super::{Rank, Side};
use crate::array::Array;
use crate::bench::measure::Method;
use crate::bench::peers::Kernels;
use crate::bench::peers::nccl::{NAME, Nccl};

/// A window is one group. NCCL has its own flow control, so no reply follows.
pub fn method<'a>(rank: &'a Rank, kernels: &'a Kernels, nccl: &'a Nccl) -> Result<Method<'a>> {
    let (case, other) = (rank.case, 1 - rank.endpoint.rank());
    let packed = Array::<u8>::zeros(rank.endpoint.stream(), case.packed_bytes(), 1)?;
    let transfer = move |side, set| {
        let (own, packed) = (rank.address(side, set, 0), packed.address());
        let strided = |at| 0..if case.run.is_some() && side == at { case.messages() } else { 0 };
        let contiguous = |message| case.packed(if case.run.is_some() { packed } else { own }, message);
        // SAFETY: each address has room for its message, and the arrays outlive the stream's work.
        unsafe {
            let copy = |to, from| kernels.runs(to, from, case.words, case.run_words());
            let post = |message| match side {
                Side::Sent => nccl.send(contiguous(message).address, 2 * case.words, other),
                Side::Received => nccl.receive(contiguous(message).address, 2 * case.words, other),
            };
            strided(Side::Sent).try_for_each(|message| copy(contiguous(message), case.laid_out(own, message)))?;
            nccl.group(|| (0..case.messages()).try_for_each(post))?;
            strided(Side::Received).try_for_each(|message| copy(case.laid_out(own, message), contiguous(message)))
        }
    };
    rank.method(NAME, move |set| rank.sides().iter().try_for_each(|&side| transfer(side, set)))
}
