//! Eager links: two slots on the receiver's GPU, which a sender fills without asking.
//!
//! They are apart from the connections, since a message stays in its slot until it is received. Slots are emptied in any
//! order, and either end may work on the program's stream.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use super::slot_copy::{LONGEST_BY_KERNEL, Part, SlotCopier};
use crate::buffer::Memory;
use crate::copy::Data;
use crate::cuda::{Stream, is_same};
use crate::error::Result;
use crate::runtime::Runtime;
use crate::transport::link::{IN_FLIGHT, Receiver, Sender, SlotEvents};
use crate::transport::{Header, Step};

/// The size of a slot.
pub(super) const LONGEST_EAGER: usize = LONGEST_BY_KERNEL;

/// Only a slot's own launches are ordered among themselves, so each slot has a copier.
pub(super) type Copiers = [SlotCopier; IN_FLIGHT as usize];

/// What the two ends have in common.
pub(super) struct EagerEnd<E: Send + 'static> {
    /// Only the destructor takes it.
    link: Option<(E, Copiers)>,
    side: Arc<Stream>,
    events: Arc<SlotEvents>,
    /// Whether the other end looks at the events.
    needs_events: bool,
    runtime: Arc<Runtime>,
}

impl<E: Send + 'static> EagerEnd<E> {
    pub fn new(
        link: (E, Copiers),
        side: Arc<Stream>,
        (events, needs_events): (Arc<SlotEvents>, bool),
        runtime: Arc<Runtime>,
    ) -> Self {
        EagerEnd { link: Some(link), side, events, needs_events, runtime }
    }

    fn parts(&mut self, message: u64) -> (&mut E, &SlotCopier) {
        let (end, copiers) = self.link.as_mut().expect("only the destructor takes it");
        (end, &copiers[(message % IN_FLIGHT) as usize])
    }

    /// # Safety
    /// As for [`SlotCopier::run`], and the slot must be this end's to use.
    unsafe fn copy(&mut self, message: u64, part: Option<Part>, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise. Stamps or events order a slot's launches.
        let copied = unsafe { self.parts(message).1.run(message, part, Some(stream)) };
        // The link knows only its side stream. On any other, an event has to keep the slots until the copy has run.
        if self.needs_events || !is_same(stream, &self.side) {
            self.events.record(message, stream).inspect_err(|_| stream.drain())?;
        }
        copied
    }
}

impl<E: Send + 'static> Drop for EagerEnd<E> {
    fn drop(&mut self) {
        let (link, events, context) = (self.link.take(), self.events.clone(), self.side.context().clone());
        self.runtime.defer_free(None, move |_| {
            let _dropped_with_the_closure = &link;
            events.have_fired().inspect_err(|_| _ = context.synchronize()) != Ok(false)
        });
    }
}

pub(super) struct EagerSender {
    end: EagerEnd<Sender>,
    sent: u64,
}

impl EagerSender {
    pub fn new(end: EagerEnd<Sender>) -> Self {
        EagerSender { end, sent: 0 }
    }

    pub fn side_stream(&self) -> &Arc<Stream> {
        &self.end.side
    }

    /// Whether the receiver has enqueued the unpack of the next slot.
    pub fn has_room(&mut self) -> bool {
        self.end.parts(self.sent).0.has_free_slot()
    }

    /// Whether the receiver has given back the slot of `message`.
    pub fn is_released(&mut self, message: u64) -> bool {
        self.end.parts(message).0.is_released(message)
    }

    /// Packs into the next slot, if there is [room](Self::has_room), and gives the message's number. The stream's
    /// context must be current.
    ///
    /// # Safety
    /// The data must fit a slot, and stay valid until the stream has run the copy.
    pub unsafe fn try_send(&mut self, data: &Data, stream: &Stream) -> Result<Option<u64>> {
        let message = self.sent;
        let Step::Ready(slot) = self.end.parts(message).0.try_acquire_on(stream)? else { return Ok(None) };
        // SAFETY: the caller's promise, and the slot has been acquired.
        unsafe { self.end.copy(message, Some((data, 0..data.bytes, slot)), stream)? };
        self.sent += 1;
        self.end.parts(message).0.publish(Header { bytes: data.bytes as u64, signature: 0 }).map(|()| Some(message))
    }
}

pub(super) struct EagerReceiver {
    end: EagerEnd<Receiver>,
    arrived: u64,
    released: u64,
    /// The slots that have been emptied, and wait for an earlier one to be released.
    is_empty: [bool; IN_FLIGHT as usize],
}

impl EagerReceiver {
    pub fn new(end: EagerEnd<Receiver>) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(EagerReceiver { end, arrived: 0, released: 0, is_empty: Default::default() }))
    }

    /// Unpacks a slot, or else only waits for its pack, and gives it back.
    ///
    /// # Safety
    /// As for [`EagerSlot::unpack`].
    unsafe fn empty(&mut self, message: u64, data: Option<(&Data, usize)>, stream: &Stream) -> Result<()> {
        stream.context().acquire(|| {
            let slot = self.end.parts(message).0.slot_on(message, stream)?;
            // SAFETY: the caller's promise, and the slot has not been released.
            unsafe { self.end.copy(message, data.map(|(data, bytes)| (data, 0..bytes, slot)), stream) }
        })?;
        self.is_empty[(message % IN_FLIGHT) as usize] = true;
        while std::mem::take(&mut self.is_empty[(self.released % IN_FLIGHT) as usize]) {
            self.released += 1;
            self.end.parts(message).0.release()?;
        }
        Ok(())
    }
}

/// A message in its slot. Dropping it throws the message away.
pub(super) struct EagerSlot {
    link: Arc<Mutex<EagerReceiver>>,
    /// Its number on the link, until the slot is emptied.
    message: Option<u64>,
    bytes: usize,
    side: Arc<Stream>,
}

impl EagerSlot {
    /// The link's next message, unless no sound sender could have sent it.
    pub fn next(link: &Arc<Mutex<EagerReceiver>>, bytes: usize) -> Option<Self> {
        let mut receiver = link.lock();
        let message = receiver.arrived;
        ((1..=LONGEST_EAGER).contains(&bytes) && message < receiver.released + IN_FLIGHT).then(|| {
            receiver.arrived += 1;
            EagerSlot { link: link.clone(), message: Some(message), bytes, side: receiver.end.side.clone() }
        })
    }

    pub fn side_stream(&self) -> &Arc<Stream> {
        &self.side
    }

    /// The bytes in the slot, for the later work of the side stream.
    pub fn lend(&self) -> Result<Data> {
        let (mut receiver, message) = (self.link.lock(), self.message.expect("only its end empties a slot"));
        let (end, copier) = receiver.end.parts(message);
        self.side.context().acquire(|| {
            let slot = end.slot_on(message, &self.side)?;
            copier.await_stamp(message).map(|()| Data::contiguous(slot, self.bytes, Memory::Device))
        })
    }

    /// # Safety
    /// The data must have room for the message, and stay valid until `stream` has run the copy. Both must be in the
    /// side stream's context.
    pub unsafe fn unpack(mut self, data: &Data, stream: &Stream) -> Result<()> {
        let message = self.message.take();
        // SAFETY: the caller's promise.
        message.map_or(Ok(()), |message| unsafe { self.link.lock().empty(message, Some((data, self.bytes)), stream) })
    }
}

impl Drop for EagerSlot {
    fn drop(&mut self) {
        let Some(message) = self.message else { return };
        let mut receiver = self.link.lock();
        let runtime = receiver.end.runtime.clone();
        // A slot that is never given back only makes later messages go by rendezvous.
        if runtime.is_sound() && !runtime.is_closing() {
            // SAFETY: there is no data.
            unsafe { receiver.empty(message, None, &self.side) }.map_err(|error| runtime.fail(error)).ok();
        }
    }
}
