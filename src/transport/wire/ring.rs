//! A wire in shared memory: a ring whose slots follow its counters, or lie in the reader's device memory.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::counters::Counters;
use super::interface::{Header, Reader, Step, WHOLE, Writer};
use crate::error::Result;
use crate::os::{Apart, Backing, Doorbell, HostMemory, Slots};

#[derive(Clone, Copy)]
pub(crate) enum RingEnd {
    Writer,
    Reader,
}

const CLOSED: u32 = 1;
const LET_GO: u32 = 2;

#[repr(C)]
struct Control {
    counters: Counters<AtomicU64>,
    ends: Apart<[AtomicU32; 2]>,
}

/// One end's view of a ring.
#[derive(Clone)]
pub(crate) struct Ring {
    memory: Arc<HostMemory>,
    /// The other end's.
    doorbell: Option<Doorbell>,
}

impl Ring {
    /// The room that the counters take, at the start of the memory.
    pub const CONTROL: usize = size_of::<Control>();

    /// # Safety
    /// `memory` must have been zeroed for this ring, and be at least [`Self::CONTROL`] long.
    pub unsafe fn new(memory: Arc<HostMemory>, doorbell: Option<Doorbell>) -> Self {
        Ring { memory, doorbell }
    }

    /// Slots that follow the counters and `front` more bytes, in memory that has room for them.
    pub fn slots(&self, front: usize, count: u64, bytes: usize) -> Slots {
        Slots::within(Backing::Host(self.memory.clone()), Self::CONTROL + front, count, bytes)
    }

    #[inline]
    fn control(&self) -> &Control {
        // SAFETY: the promise made to `new`.
        unsafe { self.memory.view(0) }
    }

    #[inline]
    fn notify(&self) {
        self.doorbell.iter().for_each(Doorbell::ring);
    }

    #[inline]
    fn state(&self, end: RingEnd) -> u32 {
        self.control().ends.0[end as usize].load(Ordering::Acquire)
    }

    pub fn has_closed(&self, end: RingEnd) -> bool {
        self.state(end) >= CLOSED
    }

    pub fn close(&self, end: RingEnd) {
        if self.state(end) < CLOSED {
            self.control().ends.0[end as usize].store(CLOSED, Ordering::Release);
            self.notify();
        }
    }

    /// Says that `end` holds nothing more that the other exported, and answers whether the other has said the same.
    pub fn let_go(&self, end: RingEnd) -> bool {
        self.control().ends.0[end as usize].store(LET_GO, Ordering::Release);
        self.state(RingEnd::Writer) == self.state(RingEnd::Reader)
    }
}

pub(crate) struct RingWriter {
    pub ring: Ring,
    pub slots: Slots,
    reserved: u64,
    published: u64,
    /// The latest sight of the reader's counter, which costs a cache miss to refresh.
    released: u64,
}

impl RingWriter {
    pub fn new(ring: Ring, slots: Slots) -> Self {
        RingWriter { ring, slots, reserved: 0, published: 0, released: 0 }
    }

    #[inline]
    pub fn has_free_slot(&mut self) -> bool {
        if self.reserved >= self.released + self.slots.count() {
            self.released = self.ring.control().counters.released().min(self.published);
        }
        self.reserved < self.released + self.slots.count()
    }

    pub fn is_released(&self, message: u64) -> bool {
        message < self.ring.control().counters.released()
    }

    /// `known_free` says that the caller has other proof that the reader is done with the slot.
    #[inline]
    pub fn try_reserve_slot(&mut self, known_free: bool) -> Step<u64> {
        if !known_free && !self.has_free_slot() {
            return if self.ring.state(RingEnd::Reader) >= CLOSED { Step::Closed } else { Step::Later };
        }
        self.reserved += 1;
        Step::Ready(self.reserved - 1)
    }

    /// Publishes the oldest reserved slot as far as `part`.
    #[inline]
    pub fn publish_part(&mut self, header: Header, part: u64) {
        self.ring.control().counters.publish(self.published, header, part);
        self.published += u64::from(part == WHOLE);
        self.ring.notify();
    }
}

impl Writer for RingWriter {
    fn slots(&self) -> &Slots {
        &self.slots
    }

    fn try_reserve(&mut self) -> Result<Step<u64>> {
        Ok(self.try_reserve_slot(false))
    }

    fn publish(&mut self, header: Header, _: usize) -> Result<()> {
        self.publish_part(header, WHOLE);
        Ok(())
    }

    fn flush(&mut self, closing: bool) -> Result<bool> {
        closing.then(|| self.ring.close(RingEnd::Writer));
        Ok(true)
    }
}

pub(crate) struct RingReader {
    pub ring: Ring,
    pub slots: Slots,
    taken: u64,
    released: u64,
}

impl RingReader {
    pub fn new(ring: Ring, slots: Slots) -> Self {
        RingReader { ring, slots, taken: 0, released: 0 }
    }

    /// The next message, once `part` of it is there. Only asking for the whole moves on to the one after.
    #[inline]
    pub fn try_take_part(&mut self, part: u64) -> Step<(Header, u64)> {
        // Read first, so that a message published just before closing is not missed.
        let closed = self.ring.state(RingEnd::Writer) >= CLOSED;
        let message = self.taken;
        match self.ring.control().counters.peek(message, part) {
            Some(header) => {
                self.taken += u64::from(part == WHOLE);
                Step::Ready((header, message))
            }
            None if closed => Step::Closed,
            None => Step::Later,
        }
    }
}

impl Reader for RingReader {
    fn slots(&self) -> &Slots {
        &self.slots
    }

    fn try_take(&mut self) -> Result<Step<(Header, u64)>> {
        Ok(self.try_take_part(WHOLE))
    }

    #[inline]
    fn release(&mut self) -> Result<()> {
        self.released += 1;
        self.ring.control().counters.release(self.released);
        self.ring.notify();
        Ok(())
    }

    fn close(&mut self) -> Result<bool> {
        self.ring.close(RingEnd::Reader);
        Ok(true)
    }
}
