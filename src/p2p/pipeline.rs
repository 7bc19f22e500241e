//! Pipelined rendezvous data: packs and unpacks a message through the slots of a link, a chunk at a time.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::operation::Operation;
use super::slot_copy::SlotCopier;
use crate::config::Route;
use crate::cuda::Stream;
use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::transport::link::{Receiver, Sender, SlotEvents};
use crate::transport::{Header, Step, WHOLE};

/// Between hosts, the receiver follows the sender through a slot in pieces of this size.
const PIECE: usize = 16 << 10;
/// In place of the rest of a message whose sender took its memory back. A slot on a device could not hold the error.
const ABANDONED: Header = Header { bytes: 0, signature: u64::MAX };
const CLOSED: &str = "its endpoint was dropped in the middle of a message";

pub(super) enum Flow {
    Stuck,
    Moved,
    Ended(Option<Error>),
}

pub(super) enum LinkEnd {
    Sender(Sender),
    Receiver(Receiver),
}

impl LinkEnd {
    /// Whether the other end, or a proxy, looks at this one's slot events.
    pub fn needs_events(&mut self) -> bool {
        match self {
            LinkEnd::Sender(end) => end.needs_events(),
            LinkEnd::Receiver(end) => end.needs_events(),
        }
    }
}

/// One end of a connection's link.
pub(super) struct Pipeline {
    end: LinkEnd,
    slots: Slots,
    /// The side stream, if this end is on a device.
    stream: Option<Arc<Stream>>,
}

/// What counts a link's slots, and orders their use on a device.
struct Slots {
    bytes: usize,
    /// The number of the slot in hand.
    current: u64,
    events: Option<Arc<SlotEvents>>,
    /// Whether the other end, or a proxy, looks at the events.
    needs_events: bool,
    copier: SlotCopier,
}

impl Pipeline {
    pub fn new(
        mut end: LinkEnd,
        bytes: usize,
        stream: Option<Arc<Stream>>,
        events: Option<Arc<SlotEvents>>,
        copier: SlotCopier,
    ) -> Self {
        let needs_events = end.needs_events();
        Pipeline { end, slots: Slots { bytes, current: 0, events, needs_events, copier }, stream }
    }

    pub fn route(&self) -> Route {
        match &self.end {
            LinkEnd::Sender(end) => end.path.route,
            LinkEnd::Receiver(end) => end.path.route,
        }
    }

    pub fn permits_this_thread(&self, runtime: &Runtime) -> bool {
        !self.route().uses_mpi() || runtime.network.iter().all(|network| network.permits_this_thread())
    }

    /// Moves a little of `operation`.
    pub fn step(&mut self, operation: &mut Operation) -> Result<Flow> {
        let stream = self.stream.as_deref();
        let mut step = |operation: &mut Operation| match &mut self.end {
            LinkEnd::Sender(end) => self.slots.send(end, operation, stream),
            LinkEnd::Receiver(end) => self.slots.receive(end, operation, stream),
        };
        let Some(stream) = &self.stream else { return step(operation) };
        // Another thread may be capturing a graph, which must not notice these calls.
        stream.context().acquire(|| {
            operation.order.iter_mut().try_for_each(|order| order.fork(stream))?;
            step(operation)
        })
    }
}

/// The next piece of a chunk, and how much of the slot is in use after it.
fn piece(chunk: &Range<usize>, at: usize, stream: Option<&Stream>) -> (Range<usize>, u64) {
    let size = PIECE.max(chunk.len() / 64).next_multiple_of(64);
    let end = if stream.is_some() { chunk.end } else { chunk.end.min(at + size) };
    (at..end, (end - chunk.start) as u64 * WHOLE / chunk.len() as u64)
}

impl Slots {
    /// The bytes of a message that share a slot with the next one to move.
    fn chunk(&self, operation: &Operation) -> Range<usize> {
        let start = operation.moved - operation.moved % self.bytes;
        start..operation.status.bytes.min(start + self.bytes)
    }

    /// Says that the stream is done with the slot in hand.
    fn advance(&mut self, stream: Option<&Stream>) -> Result<()> {
        let events = self.events.iter().filter(|_| self.needs_events);
        events.zip(stream).try_for_each(|(events, stream)| events.record(self.current, stream))?;
        self.current += 1;
        Ok(())
    }

    fn send(&mut self, end: &mut Sender, operation: &mut Operation, stream: Option<&Stream>) -> Result<Flow> {
        if operation.moved == operation.status.bytes {
            return Ok(if end.is_self_sufficient()? { Flow::Ended(None) } else { Flow::Stuck });
        }
        let address = match end.try_acquire()? {
            Step::Ready(address) => address,
            Step::Later => return Ok(Flow::Stuck),
            Step::Closed => return Ok(Flow::Ended(Some(operation.left_by_peer(CLOSED)))),
        };
        let chunk = self.chunk(operation);
        let mut header = Header { bytes: chunk.len() as u64, signature: 0 };
        while let Some(data) = operation.data.as_ref().filter(|_| operation.moved < chunk.end) {
            let (piece, part) = piece(&chunk, operation.moved, stream);
            operation.moved = piece.end;
            let slot = address + (piece.start - chunk.start) as u64;
            // SAFETY: an operation's data is valid until it is done or abandoned, and the chunk fits the slot.
            unsafe { self.copier.run(self.current, Some((data, piece, slot)), stream)? };
            end.publish_part(header, part);
        }
        if operation.data.is_none() {
            (header, operation.moved) = (ABANDONED, operation.status.bytes);
            // SAFETY: there is no data.
            unsafe { self.copier.run(self.current, None, stream)? };
        }
        self.advance(stream)?;
        end.publish(header).map(|()| Flow::Moved)
    }

    fn receive(&mut self, end: &mut Receiver, operation: &mut Operation, stream: Option<&Stream>) -> Result<Flow> {
        end.expect()?;
        let chunk = self.chunk(operation);
        let (piece, part) = piece(&chunk, operation.moved, stream);
        let arrival = match end.try_arrive(part)? {
            Step::Ready(arrival) => arrival,
            Step::Later => return Ok(Flow::Stuck),
            Step::Closed => return Ok(Flow::Ended(Some(operation.left_by_peer(CLOSED)))),
        };
        let is_abandoned = arrival.header == ABANDONED;
        if is_abandoned {
            end.try_arrive(WHOLE)?;
        } else if arrival.header.bytes != chunk.len() as u64 {
            let (bytes, from) = (arrival.header.bytes, operation.address().unwrap_or(0));
            return Err(Error::protocol(format_args!("a chunk of {bytes} bytes from endpoint {from}")));
        }
        let slot = arrival.address + (piece.start - chunk.start) as u64;
        let wanted = operation.data.as_ref().filter(|_| !is_abandoned).map(|data| (data, piece.clone(), slot));
        // SAFETY: as for the sender, and the message was checked against the data when it was matched.
        unsafe { self.copier.run(self.current, wanted, stream)? };
        operation.moved = piece.end;
        if is_abandoned || piece.end == chunk.end {
            self.advance(stream)?;
            end.release()?;
        }
        let has_ended = is_abandoned || piece.end == operation.status.bytes;
        Ok(if has_ended { Flow::Ended(is_abandoned.then(|| operation.abandoned())) } else { Flow::Moved })
    }
}
