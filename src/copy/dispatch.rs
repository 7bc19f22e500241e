//! Copies from one descriptor to another, by `memcpy`, a host reduction, a compiled program or staging.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use super::data::{Data, DataRef};
use super::host::{copy_bytes, reduce};
use super::job::CopyJob;
use super::{Combine, Program, staging};
use crate::buffer::Memory;
use crate::cuda::Stream;
use crate::error::{Error, Result};
use crate::layout::Layout;

/// An endpoint's `stream`, which `user` needs.
pub(crate) fn bound_stream<'a>(stream: Option<&'a Arc<Stream>>, user: &str) -> Result<&'a Arc<Stream>> {
    stream.ok_or_else(|| Error::invalid(format!("{user} needs an endpoint that is bound to a stream")))
}

/// An endpoint's `stream`, if `call` can move a device buffer on it now.
pub(crate) fn usable_stream<'a>(stream: Option<&'a Arc<Stream>>, call: &str) -> Result<&'a Arc<Stream>> {
    let stream = bound_stream(stream, "a device buffer")?;
    // The default stream is that of the current context.
    let _entered = stream.context().enter()?;
    if stream.is_capturing()? {
        let why = "a replay would not wait for the other ranks";
        return Err(Error::invalid(format!("{call} cannot be captured in a CUDA graph: {why}")));
    }
    Ok(stream)
}

/// Copies a range of the bytes of `from` to the same range of `to`. Between host and device it waits for the stream.
///
/// # Safety
/// The range must be valid in both until the copy has run, and `to` writable. If both have layouts, those must be of
/// one size. Device memory needs a stream, whose context must be current.
#[inline(always)]
pub(crate) unsafe fn copy_range(
    from: DataRef,
    to: DataRef,
    range: Range<usize>,
    stream: Option<&Stream>,
) -> Result<()> {
    let [source, target] = [from, to].map(|end| end.address.wrapping_add(range.start as u64));
    let is_adjacent = from.layout().is_none() && to.layout().is_none();
    // SAFETY: the caller's promise.
    unsafe {
        match (is_adjacent, to.combine(), from.memory, to.memory, stream) {
            _ if range.is_empty() => {}
            (true, Combine::Replace, Memory::Host, Memory::Host, _) => copy_bytes(target, source, range.len()),
            (true, Combine::Reduce(op, scalar), Memory::Host, Memory::Host, _) => {
                reduce(op, scalar, target as *mut u8, source as *const u8, range.len());
            }
            (true, Combine::Replace, Memory::Device, Memory::Device, Some(stream)) => {
                stream.copy(target, source, range.len())?;
            }
            _ => run(&CopyJob { from, to, bytes: range.start as u64..range.end as u64, captured: false }, stream)?,
        }
    }
    Ok(())
}

/// Copies all of `from` within a device, on a stream that is capturing a graph.
///
/// # Safety
/// As for [`copy_range`], in every replay.
pub(crate) unsafe fn copy_in_capture(from: DataRef, to: DataRef, stream: &Stream) -> Result<()> {
    let job = CopyJob { from, to, bytes: 0..from.bytes as u64, captured: true };
    // SAFETY: the caller's promise.
    stream.context().acquire(|| unsafe { run(&job, Some(stream)) })
}

/// The cases of [`copy_range`] that need a program or staging.
///
/// # Safety
/// As for `copy_range`.
pub(super) unsafe fn run(job: &CopyJob, stream: Option<&Stream>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match (job.from.memory, job.to.memory, stream) {
            _ if job.bytes.is_empty() => Ok(()),
            _ if job.from.layout().or(job.to.layout()).is_none() => run_adjacent(job, stream),
            (Memory::Host, Memory::Host, _) => job.run_on_host(),
            (Memory::Device, Memory::Device, Some(stream)) => job.run_on_device(stream),
            (.., Some(stream)) => staging::run(job, stream),
            (.., None) => Err(Error::invalid("device memory that knows no stream needs one: pass it to `on`")),
        }
    }
}

/// Only a layout has programs, so the destination is given one.
unsafe fn run_adjacent(&CopyJob { from, to, ref bytes, captured }: &CopyJob, stream: Option<&Stream>) -> Result<()> {
    let [source, target] = [from, to].map(|end| end.address.wrapping_add(bytes.start));
    let layout = Layout::bytes(bytes.end - bytes.start);
    let to = DataRef::with_layout(target, &layout, to.memory).combining(to.combine());
    let from = DataRef::contiguous(source, to.bytes, from.memory);
    // SAFETY: the same bytes as the caller's.
    unsafe { run(&CopyJob { from, to, bytes: 0..layout.size(), captured }, stream) }
}

impl DataRef<'_> {
    /// Copies its first bytes to or from `packed`. It is for the eager path, which knows both to be on the host.
    ///
    /// # Safety
    /// Both must be valid for so many bytes, and the destination writable.
    #[inline(always)]
    pub unsafe fn copy(&self, unpacks: bool, packed: u64, bytes: usize) {
        let [from, to] = if unpacks { [packed, self.address] } else { [self.address, packed] };
        // SAFETY: the caller's promise.
        unsafe {
            let Some(layout) = self.layout() else { return copy_bytes(to, from, bytes) };
            let copied = layout.copy_range_on_host(unpacks, [from, to], 0..bytes);
            debug_assert!(copied.is_ok(), "a plain copy on the host cannot fail");
        }
    }
}

impl Data {
    /// Copies a range of the bytes to `packed`, which is in the same kind of memory.
    ///
    /// # Safety
    /// As for [`copy_range`].
    #[inline(always)]
    pub unsafe fn pack(&self, range: Range<usize>, packed: u64, stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { copy_range(self.view(), self.packed_at(packed, &range), range, stream) }
    }

    /// The reverse of [`pack`](Self::pack).
    ///
    /// # Safety
    /// As for [`copy_range`].
    #[inline]
    pub unsafe fn unpack(&self, range: Range<usize>, packed: u64, stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { copy_range(self.packed_at(packed, &range), self.view(), range, stream) }
    }

    /// A [`pack`](Self::pack) or an [`unpack`](Self::unpack) on a device, as a program and its bases, for a caller that
    /// adds signals to the launch. Data with no layout borrows `adjacent`, which must be bytes enough for the range.
    pub fn device_batch(
        &self,
        unpacks: bool,
        range: Range<usize>,
        packed: u64,
        adjacent: &Layout,
        stream: &Stream,
    ) -> Result<(Arc<Program>, [u64; 2])> {
        let start = self.address.wrapping_add(range.start as u64);
        let (own, range) = match self.layout() {
            Some(_) => (self.view(), range),
            None => (DataRef::with_layout(start, adjacent, self.memory).combining(self.combine()), 0..range.len()),
        };
        let packed = self.packed_at(packed, &range);
        let (from, to) = if unpacks { (packed, own) } else { (own, packed) };
        let job = CopyJob { from, to, bytes: range.start as u64..range.end as u64, captured: false };
        Ok((job.device_program(stream)?, job.device_bases()))
    }

    /// Its packed form, placed so that `range` starts at `address`.
    #[inline(always)]
    fn packed_at(&self, address: u64, range: &Range<usize>) -> DataRef<'static> {
        DataRef::contiguous(address.wrapping_sub(range.start as u64), self.bytes, self.memory)
    }

    /// [`copy_range`] on the host, to a destination that may be longer.
    ///
    /// # Safety
    /// As for `copy_range`, but for the sizes.
    pub unsafe fn copy_to(&self, to: &Data, range: Range<usize>) -> Result<()> {
        const STEP: usize = 8 << 10;
        let is_alike = to.bytes == self.bytes && to.combine() == Combine::Replace;
        if self.layout().is_none() || to.is_plain() || is_alike {
            // SAFETY: the caller's promise.
            return unsafe { copy_range(self.view(), to.view(), range, None) };
        }
        let mut bounce = MaybeUninit::<[u128; STEP / 16]>::uninit();
        let bounce = bounce.as_mut_ptr() as u64;
        range.clone().step_by(STEP).map(|start| start..range.end.min(start + STEP)).try_for_each(|part| {
            // SAFETY: the caller's promise, and each part fits the bounce buffer.
            unsafe { self.pack(part.clone(), bounce, None).and_then(|()| to.unpack(part, bounce, None)) }
        })
    }
}
