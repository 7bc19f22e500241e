//! The protocol engine: matches the packets that arrive with posted receives, and hands each to its protocol.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::credits::Credits;
use super::device_eager::{self, EagerLinks};
use super::eager;
use super::match_key::Status;
use super::matching::{Matching, MessageHeader, Payload, Unexpected, name_of_send};
use super::operation::{Interest, Stage};
use super::protocol::{self, InSlot, OperationId, Recall, Rts, read};
use super::rendezvous::Rendezvous;
use super::request_table::RequestTable;
use crate::error::{ErrorKind, Result};
use crate::runtime::Runtime;
use crate::transport::packet::{AddressTable, Envelope, PacketReceiver, PacketSender};

/// Each part keeps its own state. Every error that the engine returns is fatal.
pub(super) struct Engine {
    pub table: RequestTable,
    pub matching: Matching,
    pub credits: Credits,
    pub rendezvous: Rendezvous,
    pub eager_links: EagerLinks,
    /// When the program was last found to hold nothing of this endpoint.
    orphaned: Option<Instant>,
}

impl Engine {
    pub fn new(address_table: &AddressTable, rendezvous: Rendezvous) -> Self {
        let (table, credits) = (RequestTable::new(address_table.runtime.clone()), Credits::new(address_table.size()));
        let (matching, eager_links) = Default::default();
        Engine { table, matching, credits, rendezvous, eager_links, orphaned: None }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.table.open() > 0 || self.is_connecting()
    }

    #[inline]
    pub fn is_connecting(&self) -> bool {
        self.rendezvous.connections.is_connecting()
    }

    /// Matches a new receive with the oldest message that suits it, or else queues it.
    #[inline]
    pub fn post(&mut self, tx: &mut PacketSender, id: OperationId) -> Result<()> {
        let pattern = self.table[id].pattern();
        match self.matching.unexpected.take(&pattern) {
            Some(message) => self.deliver(tx, id, message)?,
            None => self.matching.posted.push(pattern, id),
        }
        Ok(())
    }

    #[inline(always)]
    pub fn read_packet(&mut self, tx: &mut PacketSender, envelope: &Envelope, bytes: &[u8]) -> Result<()> {
        match envelope.kind {
            protocol::EAGER => self.match_eager(tx, MessageHeader::of(envelope, 0, bytes.len()), bytes),
            _ => self.read_other_packet(tx, envelope, bytes),
        }
    }

    fn read_other_packet(&mut self, tx: &mut PacketSender, envelope: &Envelope, bytes: &[u8]) -> Result<()> {
        let Envelope { kind, from, .. } = *envelope;
        let (header, payload) = match kind {
            protocol::EAGER_SIGNED => {
                let (signature, bytes) = bytes.split_first_chunk().ok_or_else(|| protocol::violation(kind, from))?;
                let header = MessageHeader::of(envelope, u64::from_ne_bytes(*signature), bytes.len());
                return self.match_eager(tx, header, bytes);
            }
            protocol::RTS => {
                let rts: Rts = read(envelope, bytes)?;
                (MessageHeader::of(envelope, rts.signature, rts.bytes as usize), Payload::Rendezvous(rts))
            }
            protocol::IN_SLOT => {
                let notice: InSlot = read(envelope, bytes)?;
                let payload = Payload::InSlot(notice.name, Box::new(self.eager_links.arrive(from, &notice)?));
                (MessageHeader::of(envelope, notice.signature, notice.bytes as usize), payload)
            }
            protocol::FAULT => {
                (MessageHeader::of(envelope, 0, 0), Payload::Fault(protocol::read_fault(envelope, bytes)?))
            }
            protocol::CANCEL => {
                let message = self.matching.unexpected.withdraw(name_of_send(from, read(envelope, bytes)?));
                message.inspect(|message| self.refuse(tx, message, protocol::CANCELLED));
                return Ok(());
            }
            protocol::RECALL => {
                let Recall { send, name } = read(envelope, bytes)?;
                let message = self.matching.unexpected.withdraw(name_of_send(from, name));
                protocol::answer(tx, from, send, message.map_or(protocol::UNWANTED, |_| protocol::CANCELLED));
                return Ok(());
            }
            protocol::CREDIT => return read(envelope, bytes).map(|amount| self.credits.regain(from, amount)),
            _ => return self.rendezvous.read_packet(tx, &mut self.table, envelope, bytes),
        };
        match self.matching.posted.take(&header.pattern()) {
            Some(id) => self.deliver(tx, id, Unexpected { header, payload })?,
            None => self.keep(tx, Unexpected { header, payload }),
        }
        Ok(())
    }

    #[inline(always)]
    fn match_eager(&mut self, tx: &mut PacketSender, header: MessageHeader, bytes: &[u8]) -> Result<()> {
        match self.matching.posted.take(&header.pattern()) {
            Some(id) if eager::deliver_inline(&mut self.table, id, &header, bytes) => {
                self.credits.release(tx, header.from, header.bytes);
            }
            Some(id) => self.deliver_eager(tx, id, &{ header }, bytes)?,
            None => self.keep(tx, Unexpected { header, payload: Payload::Eager(SmallVec::from_slice(bytes)) }),
        }
        Ok(())
    }

    fn keep(&mut self, tx: &mut PacketSender, message: Unexpected) {
        let pattern = message.header.pattern();
        match self.orphaned.is_some() || self.matching.is_closed(pattern.context) {
            true => self.refuse(tx, &message, protocol::DISCARDED),
            false => self.matching.unexpected.push(pattern, message),
        }
    }

    /// Hands a message and the receive that it matched to their protocol.
    pub fn deliver(&mut self, tx: &mut PacketSender, id: OperationId, message: Unexpected) -> Result<()> {
        let header = &message.header;
        match message.payload {
            Payload::Eager(ref bytes) => self.deliver_eager(tx, id, header, bytes),
            Payload::InSlot(_, slot) => {
                device_eager::deliver(tx, &mut self.table, &mut self.rendezvous, id, header, *slot)
            }
            Payload::Rendezvous(ref rts) => self.rendezvous.receive(tx, &mut self.table, id, header, rts),
            Payload::Fault(cause) => {
                let fault = match cause.kind() {
                    ErrorKind::Mismatch { .. } | ErrorKind::Rank { .. } | ErrorKind::Failed { .. } => cause,
                    _ => ErrorKind::Rank { rank: header.source as usize, cause }.into(),
                };
                self.table.finish(id, Some(fault))
            }
        }
    }

    #[inline(never)]
    fn deliver_eager(
        &mut self,
        tx: &mut PacketSender,
        id: OperationId,
        header: &MessageHeader,
        bytes: &[u8],
    ) -> Result<()> {
        self.credits.release(tx, header.from, header.bytes);
        eager::deliver(tx, &mut self.table, &mut self.rendezvous, id, header, bytes)
    }

    /// Lets the sender of a message that will never be received go on. `answer` tells it why.
    pub fn refuse(&mut self, tx: &mut PacketSender, Unexpected { header, payload }: &Unexpected, answer: u32) {
        match payload {
            Payload::Eager(_) => self.credits.release(tx, header.from, header.bytes),
            Payload::Rendezvous(rts) => protocol::answer(tx, header.from, rts.send, answer),
            // A slot is given back when it drops.
            Payload::InSlot(..) | Payload::Fault(_) => {}
        }
    }

    /// Removes an operation that is done, and gives its outcome.
    #[inline]
    pub fn collect(&mut self, id: OperationId) -> Result<Status> {
        let has_slot = self.table[id].order.as_ref().is_some_and(|order| order.slot.is_some());
        let unpacked = if has_slot { self.unpack_slot(id) } else { Ok(()) };
        let outcome = self.table.collect(id);
        unpacked.and(outcome)
    }

    fn unpack_slot(&mut self, id: OperationId) -> Result<()> {
        device_eager::unpack(&mut self.table[id]).map_err(|error| self.table.runtime().fail(error))
    }

    /// Cancels an operation if nothing has matched it. For a send, only the receiver can say so.
    pub fn cancel(&mut self, tx: &mut PacketSender, id: OperationId) -> Result<()> {
        let operation = &mut self.table[id];
        match (operation.stage, operation.address()) {
            (Stage::Posted, _) => {
                operation.status = Status::CANCELLED;
                self.matching.posted.withdraw(id.into());
                return self.table.finish(id, None);
            }
            (Stage::AwaitingCts, Some(to)) => {
                operation.interest = Interest::Canceller;
                protocol::notify(tx, to, protocol::CANCEL, &id);
            }
            (Stage::Done, Some(to)) => {
                let Some(name) = self.eager_links.recallable(operation) else { return Ok(()) };
                operation.interest = Interest::Canceller;
                self.table.reopen(id);
                protocol::notify(tx, to, protocol::RECALL, &Recall { send: id, name });
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes an operation's memory back at once, whatever its stage. What is left of it goes on without.
    pub fn abandon(&mut self, tx: &mut PacketSender, id: OperationId) -> Result<()> {
        if !self.table.is_done(id) {
            self.cancel(tx, id)?;
        }
        if self.table.is_done(id) {
            let _unwanted = self.table.collect(id);
            return Ok(());
        }
        self.rendezvous.single_copy.revoke(id);
        self.table.abandon(id)
    }

    /// Throws away the messages of a context that have come or will come, and counts the first.
    pub fn close(&mut self, tx: &mut PacketSender, context: u64) -> usize {
        let messages = self.matching.close(context);
        messages.iter().for_each(|message| self.refuse(tx, message, protocol::DISCARDED));
        messages.len()
    }

    /// For an endpoint that the program has let go of: ends all that could otherwise wait for ever.
    pub fn end_orphans(&mut self, tx: &mut PacketSender, rx: &PacketReceiver) -> Result<()> {
        if self.orphaned.is_some_and(|since| since.elapsed() < Duration::from_millis(10)) {
            return Ok(());
        }
        self.orphaned = Some(Instant::now());
        self.matching.unexpected.take_all().iter().for_each(|message| self.refuse(tx, message, protocol::DISCARDED));
        let (mut ended, mut known) = (self.matching.posted.take_all(), FxHashMap::default());
        let mut is_gone = |peer| *known.entry(peer).or_insert_with(|| rx.is_gone(peer)) && !rx.has_packets();
        ended.extend(self.table.awaiting_cts().filter(|&(_, peer)| is_gone(peer)).map(|(id, _)| id));
        ended.into_iter().try_for_each(|id| {
            self.rendezvous.single_copy.end_exposure(id, false);
            self.table.finish(id, self.table.runtime().is_finalising().then(Runtime::finalised))
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.rendezvous.single_copy.revoke_all();
    }
}
