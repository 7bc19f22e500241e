//! Direct link ends, whose owners share the slots: two hosts, or two devices ordered by events or stamps.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::LinkContext;
use super::parameters::{Arrival, IN_FLIGHT};
use super::slot_events::SlotEvents;
use super::stamped::{FRONT, number};
use crate::cuda::{Context, DeviceMemory, Stream};
use crate::error::Result;
use crate::os::{Backing, Slots};
use crate::transport::wire::{Header, Reader, Ring, RingEnd, RingReader, RingWriter, Step, WHOLE};

pub(super) trait Closing: Send + 'static {
    /// Tells the peer, at once, that the owner is gone.
    fn close(&mut self);
    /// Whether the end can be freed. Asked once the owner's stream is done with it; `alone` if peers cannot answer.
    fn is_finished(&mut self, alone: bool) -> bool;
}

/// What orders an end's stream after the other end's.
pub(super) struct StreamOrder {
    stream: Arc<Stream>,
    /// Where events do that. They are kept until the peer, which may have imported them, has let go.
    own: Option<Arc<SlotEvents>>,
    peers: Option<Arc<SlotEvents>>,
    /// Whether the peer is another process, which must close what it imported before the exporter frees it.
    imported: bool,
    /// When it was first told that the peer may never let go.
    deserted: Option<Instant>,
}

impl StreamOrder {
    /// For an end on a device.
    pub fn new(link: &LinkContext, uses_events: bool, peers: Option<Arc<SlotEvents>>) -> Option<Self> {
        let (stream, own) = link.device?;
        let (stream, own) = (stream.clone(), uses_events.then(|| own.clone()));
        Some(StreamOrder { stream, own, peers, imported: !link.is_local(), deserted: None })
    }

    #[inline]
    fn wait(&self, message: u64, stream: Option<&Stream>) -> Result<()> {
        self.peers.iter().try_for_each(|slot_events| slot_events.order(message, stream.unwrap_or(&self.stream)))
    }

    fn is_finished(order: &mut Option<StreamOrder>, ring: &Ring, end: RingEnd, alone: bool) -> bool {
        let Some(order) = order.as_mut().filter(|order| order.imported) else { return true };
        order.peers = None;
        // After a failure the peer may well live, and freeing what its GPU still uses would break that too.
        ring.let_go(end)
            || (alone && order.deserted.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(1))
    }
}

/// Lets a large message for another GPU be packed locally, and cross on a stream of its own while the user's computes.
pub(super) struct BounceBuffer {
    stream: Stream,
    slots: Slots,
    /// The owner's, which the copy follows.
    packed: Arc<SlotEvents>,
    /// What tells the receiver of the copy, in place of the owner's pack.
    signal: Signal,
}

enum Signal {
    Event(Arc<SlotEvents>),
    /// The pack posts its stamp before the bounce buffer's slots. It is copied after the message to this address, so
    /// the transfer needs no multiprocessor.
    Stamp(u64),
}

impl BounceBuffer {
    pub fn new(
        link: &LinkContext,
        packed: &Arc<SlotEvents>,
        context: &Context,
        bytes: usize,
        stamp: Option<u64>,
    ) -> Result<Self> {
        let memory = Arc::new(DeviceMemory::new(context, FRONT + Slots::room(IN_FLIGHT, bytes))?);
        let signal = match stamp {
            None => Signal::Event(SlotEvents::new(context, !link.is_local())?),
            Some(stamp) => Signal::Stamp(stamp),
        };
        let slots = Slots::within(Backing::Device(memory), FRONT, IN_FLIGHT, bytes);
        Ok(BounceBuffer { stream: Stream::new(context)?, slots, packed: packed.clone(), signal })
    }

    pub fn slot_events(&self) -> Option<&Arc<SlotEvents>> {
        if let Signal::Event(copied) = &self.signal { Some(copied) } else { None }
    }

    pub fn stamp(&self) -> u64 {
        self.slots.address(0) - FRONT as u64
    }

    /// Whatever shows that the receiver's slot is free also shows that the copy into it, out of this one's, has ended.
    fn forward(&self, message: u64, to: u64, bytes: usize) -> Result<()> {
        const WORD: usize = size_of::<u64>();
        let word = u64::from(number(message) % 2) * WORD as u64;
        self.stream.wait(self.packed.event(message))?;
        // SAFETY: both slots hold a message and follow a stamp, and the copies are ordered between the pack and the
        // unpack. Everything is kept while the stream is busy.
        unsafe {
            self.stream.copy(to, self.slots.address(message), bytes)?;
            match &self.signal {
                Signal::Event(copied) => copied.record(message, &self.stream),
                Signal::Stamp(stamp) => self.stream.copy(stamp + word, self.stamp() + word, WORD),
            }
        }
    }

    fn is_copying(&self) -> bool {
        self.stream.query().inspect_err(|_| self.stream.drain()) == Ok(false)
    }
}

pub(super) struct DirectSender {
    writer: RingWriter,
    /// The peer sends back in every round. Its message then proves that it has emptied the slot before last.
    paired: bool,
    order: Option<StreamOrder>,
    bounce_buffer: Option<BounceBuffer>,
    message: u64,
    /// Whether that message takes the bounce buffer.
    detours: bool,
}

impl DirectSender {
    pub fn new(
        writer: RingWriter,
        paired: bool,
        order: Option<StreamOrder>,
        bounce_buffer: Option<BounceBuffer>,
    ) -> Self {
        DirectSender { writer, paired, order, bounce_buffer, message: 0, detours: false }
    }

    pub fn can_detour(&self) -> bool {
        self.bounce_buffer.is_some()
    }

    pub fn needs_events(&self) -> bool {
        self.bounce_buffer.is_none() && self.order.as_ref().is_some_and(|order| order.own.is_some())
    }

    pub fn has_free_slot(&mut self) -> bool {
        self.writer.has_free_slot()
    }

    pub fn is_released(&self, message: u64) -> bool {
        self.writer.is_released(message)
    }

    /// The slot is for `stream`, or else for the end's own.
    #[inline]
    pub fn try_acquire(&mut self, detours: bool, stream: Option<&Stream>) -> Result<Step<u64>> {
        let message = match self.writer.try_reserve_slot(self.paired) {
            Step::Ready(message) => message,
            no_slot => return Ok(no_slot),
        };
        self.message = message;
        let Some(order) = &self.order else { return Ok(Step::Ready(self.writer.slots.address(message))) };
        if message >= IN_FLIGHT && !self.paired {
            order.wait(message, stream)?;
        }
        self.detours = detours;
        let slots = self.bounce_buffer.as_ref().filter(|_| detours).map_or(&self.writer.slots, |bounce| &bounce.slots);
        Ok(Step::Ready(slots.address(message)))
    }

    #[inline]
    pub fn publish_part(&mut self, header: Header, part: u64) {
        if self.order.is_none() && part < WHOLE {
            self.writer.publish_part(header, part);
        }
    }

    #[inline]
    pub fn publish(&mut self, header: Header) -> Result<()> {
        if let (Some(order), Some(bounce)) = (&self.order, &self.bounce_buffer) {
            let message = self.message;
            match self.detours {
                true => bounce.forward(message, self.writer.slots.address(message), header.bytes as usize)?,
                false => bounce.slot_events().iter().try_for_each(|events| events.record(message, &order.stream))?,
            }
        }
        self.writer.publish_part(header, WHOLE);
        Ok(())
    }
}

/// Has two hosts that exchange in rounds each reply in the slot that it has just read. Its cache lines are then
/// already on this core, so they cross between the cores once a round and not twice. Both hosts decide alike.
pub(super) fn trade_slots(sender: &mut DirectSender, receiver: &mut DirectReceiver) {
    let (out, back) = (&mut sender.writer.slots, &mut receiver.reader.slots);
    if sender.paired
        && sender.order.is_none()
        && let Some(traded) = out.alternating_with(back).zip(back.alternating_with(out))
    {
        (*out, *back) = traded;
    }
}

impl Closing for DirectSender {
    fn close(&mut self) {
        self.writer.ring.close(RingEnd::Writer);
    }

    fn is_finished(&mut self, alone: bool) -> bool {
        if self.bounce_buffer.as_ref().is_some_and(BounceBuffer::is_copying) {
            return false;
        }
        // The receiver's memory is closed here, before the receiver hears that it may free it.
        self.writer.slots = self.writer.ring.slots(0, 1, 0);
        StreamOrder::is_finished(&mut self.order, &self.writer.ring, RingEnd::Writer, alone)
    }
}

pub(super) struct DirectReceiver {
    reader: RingReader,
    paired: bool,
    order: Option<StreamOrder>,
}

impl DirectReceiver {
    pub fn new(reader: RingReader, paired: bool, order: Option<StreamOrder>) -> Self {
        DirectReceiver { reader, paired, order }
    }

    /// Takes the events that the sender records after each pack.
    pub fn follow(&mut self, packed: Arc<SlotEvents>) {
        if let Some(order) = &mut self.order {
            order.peers = Some(packed);
        }
    }

    pub fn takes_parts(&self) -> bool {
        self.order.is_none()
    }

    pub fn needs_events(&self) -> bool {
        !self.paired && self.order.as_ref().is_some_and(|order| order.own.is_some())
    }

    /// Also says whether the whole message has been taken.
    #[inline]
    pub fn try_arrive(&mut self, part: u64) -> Result<(Step<Arrival>, bool)> {
        let part = if self.order.is_some() { WHOLE } else { part };
        let step = self.reader.try_take_part(part);
        if let (Step::Ready((_, message)), Some(order)) = (step, &self.order) {
            order.wait(message, None)?;
        }
        let arrival = |(header, message)| Arrival { header, address: self.reader.slots.address(message) };
        Ok((step.map(arrival), part == WHOLE))
    }

    pub fn slot_on(&self, message: u64, stream: &Stream) -> Result<u64> {
        self.order.iter().try_for_each(|order| order.wait(message, Some(stream)))?;
        Ok(self.reader.slots.address(message))
    }

    #[inline]
    pub fn release(&mut self) -> Result<()> {
        self.reader.release()
    }
}

impl Closing for DirectReceiver {
    fn close(&mut self) {
        self.reader.ring.close(RingEnd::Reader);
    }

    fn is_finished(&mut self, alone: bool) -> bool {
        StreamOrder::is_finished(&mut self.order, &self.reader.ring, RingEnd::Reader, alone)
    }
}
