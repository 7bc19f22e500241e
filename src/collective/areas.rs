//! A call's three areas. Algorithms work on adjacent bytes in one kind of memory, so other buffers are staged in scratch.
#![allow(unsafe_code)]

use super::schedule::ALIGNMENT;
use crate::buffer::Memory;
use crate::comm::Comm;
use crate::copy::{Data, DataRef, copy_in_capture};
use crate::error::Result;
use crate::exchange::OneOff;
use crate::p2p::MatchKey;

#[derive(Default)]
pub(super) struct Areas {
    /// The send and the receive buffer.
    pub buffers: [Data; 2],
    /// Where the algorithm has those two, and its scratch.
    pub bases: [u64; 3],
    staged: [bool; 2],
    /// Whether the receive buffer's old contents matter.
    pub reads_receive: bool,
    pub on_device: bool,
    pub is_captured: bool,
}

impl Areas {
    /// For a new call, whose buffers are yet to be entered.
    #[inline(always)]
    pub fn reset(&mut self, reads_receive: bool) {
        (self.reads_receive, self.staged, self.on_device, self.is_captured) = (reads_receive, [false; 2], false, false);
    }

    /// Where the algorithm works.
    #[inline]
    pub fn memory(&self) -> Memory {
        if self.on_device { Memory::Device } else { Memory::Host }
    }

    /// Whether the algorithm works on the program's own host memory.
    #[inline]
    pub fn are_plain(&self) -> bool {
        !self.on_device && self.staged == [false; 2]
    }

    /// The buffer that a reduction reads.
    pub fn input(&self) -> usize {
        usize::from(self.reads_receive)
    }

    /// `reserve` gives the address of so many bytes, of which the algorithm wants `scratch`. If it `alters_input`, it
    /// gets a copy of that.
    #[inline(always)]
    pub fn place(
        &mut self,
        scratch: usize,
        alters_input: bool,
        reserve: impl FnOnce(usize) -> Result<u64>,
    ) -> Result<()> {
        let (memory, altered, mut end) =
            (self.memory(), alters_input.then(|| self.input()), scratch.next_multiple_of(ALIGNMENT));
        for (index, buffer) in self.buffers.iter().enumerate() {
            let is_unfit = buffer.layout().is_some() || buffer.memory != memory || altered == Some(index);
            self.staged[index] = buffer.bytes > 0 && is_unfit;
            self.bases[index] = if self.staged[index] { end as u64 } else { buffer.address };
            end = end.saturating_add(if self.staged[index] { buffer.bytes.next_multiple_of(ALIGNMENT) } else { 0 });
        }
        self.bases[2] = reserve(end)?;
        (0..2).filter(|&index| self.staged[index]).for_each(|index| self.bases[index] += self.bases[2]);
        Ok(())
    }

    /// A buffer as the algorithm sees it.
    #[inline]
    pub fn area(&self, index: usize) -> DataRef<'static> {
        DataRef::contiguous(self.bases[index], self.buffers[index].bytes, self.memory())
    }

    /// Fills the staged copies that the algorithm reads, on the stream of `comm`.
    ///
    /// # Safety
    /// The buffers must be valid and the areas [placed](Self::place), until the copies have run.
    #[inline]
    pub async unsafe fn load(&self, comm: &Comm, key: MatchKey) -> Result<()> {
        for index in (0..=self.input()).filter(|&index| self.staged[index]) {
            // SAFETY: the caller's promise.
            unsafe { self.copy(comm, self.buffers[index].view(), self.area(index), key) }.await?;
        }
        Ok(())
    }

    /// Delivers a result that is staged.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline]
    pub async unsafe fn store(&self, comm: &Comm, key: MatchKey) -> Result<()> {
        if self.staged[1] {
            // SAFETY: the caller's promise.
            unsafe { self.copy(comm, self.area(1), self.buffers[1].view(), key) }.await?;
        }
        Ok(())
    }

    async unsafe fn copy(&self, comm: &Comm, from: DataRef<'_>, to: DataRef<'_>, key: MatchKey) -> Result<()> {
        let mut messages = OneOff::new(comm);
        // SAFETY: the caller's promise, and the two are of one size.
        unsafe {
            match comm.stream.as_ref().filter(|_| self.is_captured) {
                Some(stream) => copy_in_capture(from, to, stream)?,
                None => messages.copy(from, to, key)?,
            }
        }
        messages.wait().await
    }
}
