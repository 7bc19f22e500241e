//! A dense collective's cache of schedules and its scratch memory, kept so that a warm call allocates nothing.

use std::ops::Range;

use super::algorithms;
use super::mean::Mean;
use super::schedule::Schedule;
use super::signature::CallSignature;
use crate::buffer::Memory;
use crate::comm::Comm;
use crate::copy::Combine;
use crate::exchange::Scratch;

const KEPT_SCHEDULES: usize = 32;
/// The most scratch memory that is kept between calls, on the host and for each stream.
const KEPT_SCRATCH: usize = 64 << 20;
const KEPT_STREAMS: usize = 4;

/// A schedule, and the call that it is for.
pub(super) struct Prepared {
    pub signature: CallSignature,
    pub in_place: bool,
    pub blocks: Vec<Range<usize>>,
    pub digest: u64,
    pub schedule: Schedule,
    /// Whether blocks go straight from rank to rank instead.
    pub is_pairwise: bool,
    pub combine: Combine,
    pub mean: Option<Mean>,
}

#[derive(Default)]
pub(super) struct Workspace {
    /// The latest made comes first.
    schedules: Vec<Prepared>,
    current: usize,
    host: Option<Scratch>,
    /// One for each stream. The latest used comes first.
    devices: Vec<Scratch>,
}

impl Workspace {
    /// Makes the schedule for this call the [`prepared`](Self::prepared) one.
    #[inline(always)]
    pub fn prepare(&mut self, comm: &Comm, signature: &CallSignature, blocks: &[Range<usize>], in_place: bool) {
        let is_it =
            |known: &Prepared| known.signature == *signature && known.in_place == in_place && known.blocks == blocks;
        match self.schedules.iter().position(is_it) {
            Some(found) => self.current = found,
            None => self.add_schedule(comm, signature, blocks, in_place),
        }
    }

    #[cold]
    fn add_schedule(&mut self, comm: &Comm, signature: &CallSignature, blocks: &[Range<usize>], in_place: bool) {
        let prepared = Prepared {
            signature: *signature,
            in_place,
            blocks: blocks.to_vec(),
            digest: signature.digest(blocks),
            schedule: algorithms::schedule(signature, blocks, in_place, comm.tree()),
            is_pairwise: algorithms::is_pairwise(signature, comm.tree()),
            combine: signature.operator.map_or(Combine::Replace, |operator| operator.combine(signature.element)),
            mean: Mean::of(signature, comm),
        };
        self.schedules.truncate(KEPT_SCHEDULES - 1);
        self.schedules.insert(0, prepared);
        self.current = 0;
    }

    #[inline]
    pub fn prepared(&self) -> &Prepared {
        &self.schedules[self.current]
    }

    /// On the device, that of the stream of `comm`.
    #[inline]
    pub fn scratch(&mut self, comm: &Comm, memory: Memory) -> &mut Scratch {
        match memory {
            Memory::Host => self.host.get_or_insert_with(|| Scratch::new(comm, None)),
            Memory::Device => self.device_scratch(comm),
        }
    }

    fn device_scratch(&mut self, comm: &Comm) -> &mut Scratch {
        match self.devices.iter().position(|scratch| scratch.is_for(comm.stream.as_ref())) {
            Some(found) => self.devices[..=found].rotate_right(1),
            None => {
                self.devices.truncate(KEPT_STREAMS - 1);
                self.devices.insert(0, Scratch::new(comm, comm.stream.as_ref()));
            }
        }
        &mut self.devices[0]
    }

    /// Frees the latest call's scratch, if that is too large to keep.
    #[inline]
    pub fn trim(&mut self) {
        self.host.iter_mut().for_each(|scratch| scratch.limit(KEPT_SCRATCH));
        self.devices.first_mut().into_iter().for_each(|scratch| scratch.limit(KEPT_SCRATCH));
    }
}
