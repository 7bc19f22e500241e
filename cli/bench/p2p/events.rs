//! `events`: the sender writes into the receiver's memory and records an event, for which the receiver's stream waits.
//!
//! The arrays are mapped once, outside the timing. The reply proves that the receiver's buffers are free again.
#![allow(unsafe_code)]

use std::cell::Cell;

use anyhow::Result;
use selvedge::cudarc::driver::sys;

use super::{Rank, Side};
use crate::bench::measure::Method;
use crate::bench::peers::{EVENTS, Kernels, Links};

/// Which is faster depends on the machine, so each case times two.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// One kernel a message, from buffer to buffer.
    Kernel,
    /// The driver's copy, for a contiguous message.
    Copy,
    /// A strided message is packed into the receiver's slot, and unpacked there.
    Packed,
}

pub struct Events<'a> {
    rank: &'a Rank<'a>,
    kernels: &'a Kernels,
    links: Links<'a>,
    /// The latest, which is the same on both ranks.
    step: Cell<u64>,
}

impl<'a> Events<'a> {
    /// Collective, as is the drop.
    pub fn new(rank: &'a Rank<'a>, kernels: &'a Kernels) -> Result<Option<Self>> {
        let links = Links::connect(rank.seat, rank.case.packed_bytes(), &[rank.address(Side::Received, 0, 0)])?;
        Ok(links.map(|links| Events { rank, kernels, links, step: Cell::new(0) }))
    }

    pub fn methods(&self) -> Result<Vec<Method<'_>>> {
        let forms = [Form::Kernel, if self.rank.case.run.is_some() { Form::Packed } else { Form::Copy }];
        forms.into_iter().map(|form| self.rank.method(EVENTS, move |set| self.round_trip(form, set))).collect()
    }

    fn round_trip(&self, form: Form, set: usize) -> Result<()> {
        let (me, step) = (self.rank.endpoint.rank(), self.step.get() + 1);
        self.step.set(step);
        for sender in 0..2 {
            let messages = if sender == 0 || self.rank.case.window.is_none() { self.rank.case.messages() } else { 0 };
            if sender == me {
                (0..messages).try_for_each(|message| self.send(form, set, message))?;
                self.links.signal(0, step)?;
            } else {
                self.links.wait(0, sender, step)?;
                (0..messages).filter(|_| form == Form::Packed).try_for_each(|message| self.unpack(set, message))?;
            }
        }
        Ok(())
    }

    fn send(&self, form: Form, set: usize, message: usize) -> Result<()> {
        let (rank, case, other) = (self.rank, self.rank.case, 1 - self.rank.endpoint.rank());
        let from = case.laid_out(rank.address(Side::Sent, set, 0), message);
        let to = match form {
            Form::Packed => case.packed(self.links.slots(other), message),
            // What one rank sends is as long as what the other receives, so their sets are as far apart.
            _ => case.laid_out(self.links.array(other, 0) + rank.arrays[Side::Sent as usize].offset(set), message),
        };
        // SAFETY: both ends have room for the message, and the receiver keeps its own until the links are dropped.
        unsafe {
            match (form, rank.endpoint.stream()) {
                (Form::Copy, Some(stream)) => {
                    Ok(sys::cuMemcpyDtoDAsync_v2(to.address, from.address, 8 * case.words, stream.cu_stream())
                        .result()?)
                }
                _ => self.kernels.runs(to, from, case.words, case.run_words()),
            }
        }
    }

    fn unpack(&self, set: usize, message: usize) -> Result<()> {
        let (case, slots) = (self.rank.case, self.links.slots(self.rank.endpoint.rank()));
        let to = case.laid_out(self.rank.address(Side::Received, set, 0), message);
        // SAFETY: both ends are this rank's, and have room for the message.
        unsafe { self.kernels.runs(to, case.packed(slots, message), case.words, case.run_words()) }
    }
}
