//! Packs into a link's slot, or unpacks from it, between the slot's stamps: in one launch where that is possible.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::copy::Data;
use crate::cuda::Stream;
use crate::error::Result;
use crate::layout::Layout;
use crate::transport::link::Signaller;

/// More adjacent bytes than this go by a copy engine, which leaves the multiprocessors to the program.
pub(super) const LONGEST_BY_KERNEL: usize = 64 << 10;

/// Some bytes of a message, and the address in a slot at which they start.
pub(super) type Part<'a> = (&'a Data, Range<usize>, u64);

pub(super) struct SlotCopier {
    unpacks: bool,
    /// For a link with stamps. The layout caches the programs for data that has none.
    signaller: Option<(Signaller, Layout)>,
}

impl SlotCopier {
    pub fn new(unpacks: bool, signaller: Option<Signaller>) -> Self {
        let signaller = signaller.map(|signaller| (signaller, Layout::bytes(LONGEST_BY_KERNEL as u64)));
        SlotCopier { unpacks, signaller }
    }

    /// Copies a part of the link's `message`. On a device that is all of the slot, and without one the stamps go alone.
    ///
    /// # Safety
    /// As for [`Data::pack`] and [`Data::unpack`]. Two calls must not run on the device at once, and a part
    /// that is longer than [`LONGEST_BY_KERNEL`] must be on the link's side stream.
    #[inline]
    pub unsafe fn run(&self, message: u64, part: Option<Part>, stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller's promise.
        let copy = |(data, range, slot): Part| unsafe {
            if self.unpacks { data.unpack(range, slot, stream) } else { data.pack(range, slot, stream) }
        };
        let (Some((signaller, adjacent)), Some(stream)) = (&self.signaller, stream) else {
            return part.map_or(Ok(()), copy);
        };
        let signals = if self.unpacks { signaller.of_unpack(message) } else { signaller.of_pack(message, false) };
        match part {
            Some((data, range, slot)) if data.layout().is_some() || range.len() <= LONGEST_BY_KERNEL => {
                let (program, bases) = data.device_batch(self.unpacks, range, slot, adjacent, stream)?;
                // SAFETY: the caller's promise.
                unsafe { signaller.launch_on(signals, Some((&program, &bases)), stream) }
            }
            Some(part) => {
                signaller.launch_half(signals, true)?;
                copy(part).and_then(|()| signaller.launch_half(signals, false))
            }
            // SAFETY: there is no batch.
            None => unsafe { signaller.launch_on(signals, None, stream) },
        }
    }

    /// Orders the link's side stream after the stamp of `message`, for a reader that leaves the slot in use.
    pub fn await_stamp(&self, message: u64) -> Result<()> {
        let wait = |(signaller, _): &(Signaller, _)| signaller.launch_half(signaller.of_unpack(message), true);
        self.signaller.iter().try_for_each(wait)
    }
}
