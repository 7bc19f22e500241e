//! The eager protocol between GPUs: a short message is packed into a slot of an [eager link](super::eager_link), and a
//! packet that is matched like any other says so. A sender that finds no free slot goes by rendezvous.
#![allow(unsafe_code)]

use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::eager_link::{EagerReceiver, EagerSender, EagerSlot, LONGEST_EAGER};
use super::match_key::MatchKey;
use super::matching::MessageHeader;
use super::operation::{Interest, Operation};
use super::protocol::{self, Addressing, InSlot, OperationId};
use super::rendezvous::Rendezvous;
use super::request_table::RequestTable;
use crate::copy::{Data, usable_stream};
use crate::cuda::Stream;
use crate::error::Result;
use crate::runtime::Runtime;
use crate::transport::packet::PacketSender;

/// How many senders a worker has slots for. They are the first that come, and keep them.
const MOST_SENDERS: usize = 32;
/// Sets the names of eager messages apart from the ids by which rendezvous sends are named.
const EAGER_NAME: u32 = 1 << 31;

#[derive(Default)]
pub(super) struct EagerLinks {
    /// By receiver and by this end's context. Each with which of the worker's devices that is.
    senders: FxHashMap<(u32, usize), (EagerSender, u16)>,
    /// By sender and its device. `None` during the wireup, and for good if that fails.
    receivers: FxHashMap<(u32, u16), Option<Arc<Mutex<EagerReceiver>>>>,
    sent: u32,
}

impl EagerLinks {
    /// Whether a sender is to get a link now.
    pub fn admit(&mut self, from: u32, device: u16) -> bool {
        let has_room = self.receivers.len() < MOST_SENDERS;
        let Entry::Vacant(entry) = self.receivers.entry((from, device)) else { return false };
        has_room.then(|| entry.insert(None)).is_some()
    }

    pub fn add_receiver(&mut self, from: u32, device: u16, link: Arc<Mutex<EagerReceiver>>) {
        self.receivers.insert((from, device), Some(link));
    }

    /// The receiver must have added its end.
    pub fn add_sender(&mut self, to: u32, device: u16, link: EagerSender) {
        self.senders.insert((to, link.side_stream().context().id()), (link, device));
    }

    /// The side stream of the link that can take this message now, if there is one.
    fn link_for(&mut self, data: &Data, to: u32, (user, runtime): (&Stream, &Runtime)) -> Option<Arc<Stream>> {
        // The slot's unpack could be behind the receiver's replay, which waits for one that this send would hold up.
        if runtime.stamps.replays_wait() {
            return None;
        }
        let (link, _) = self.senders.get_mut(&(to, user.context().id()))?;
        (data.bytes <= LONGEST_EAGER && link.has_room()).then(|| link.side_stream().clone())
    }

    /// Gives the message's name and its number on the link, if it was sent.
    ///
    /// # Safety
    /// The data must fit a slot, and stay valid until `stream` has run the copy.
    unsafe fn send(
        &mut self,
        tx: &mut PacketSender,
        data: &Data,
        (ends, key): (Addressing, &MatchKey),
        stream: &Stream,
    ) -> Result<Option<(u32, u64)>> {
        let Some((link, device)) = self.senders.get_mut(&(ends.address, stream.context().id())) else {
            return Ok(None);
        };
        // SAFETY: the caller's promise.
        let Some(message) = stream.context().acquire(|| unsafe { link.try_send(data, stream) })? else {
            return Ok(None);
        };
        self.sent = self.sent.wrapping_add(1);
        let (bytes, name) = (data.bytes as u64, self.sent | EAGER_NAME);
        let notice = InSlot { bytes, signature: key.signature, name, device: (*device).into() };
        protocol::write(tx, ends.address, ends.envelope(key, protocol::IN_SLOT), bytemuck::bytes_of(&notice));
        Ok(Some((name, message)))
    }

    /// Sends on the caller's own stream, if there is a slot. It is for a caller that has nothing to overlap.
    ///
    /// # Safety
    /// The data must be on the device, and stay valid until the stream has run the copy.
    pub unsafe fn send_blocking(
        &mut self,
        tx: &mut PacketSender,
        data: &Data,
        (ends, key): (Addressing, &MatchKey),
        (user, runtime): (Option<&Arc<Stream>>, &Runtime),
    ) -> Result<bool> {
        if user.and_then(|user| self.link_for(data, ends.address, (user, runtime))).is_none() {
            return Ok(false);
        }
        let user = usable_stream(user, "a message")?;
        // SAFETY: the caller's promise, and the link takes the data.
        let sent = unsafe { self.send(tx, data, (ends, key), user) };
        sent.map(|sent| sent.is_some()).map_err(|error| runtime.fail(error))
    }

    /// Ends a new send, if there is a slot for it. The pack may have to wait for the receiver's GPU to empty that, so
    /// it goes on the link's side stream. An error is fatal.
    pub fn send_started(
        &mut self,
        tx: &mut PacketSender,
        table: &mut RequestTable,
        id: OperationId,
        ends: Addressing,
    ) -> Result<bool> {
        let runtime = table.runtime().clone();
        let Operation { data: Some(data), order: Some(order), match_key, interest, .. } = &mut table[id] else {
            return Ok(false);
        };
        let Some(side) = self.link_for(data, ends.address, (order.user(), &runtime)) else { return Ok(false) };
        side.context().acquire(|| order.fork(&side))?;
        // SAFETY: an operation's data is valid until it is joined, and the link takes it.
        let Some((name, message)) = (unsafe { self.send(tx, data, (ends, match_key), &side)? }) else {
            return Ok(false);
        };
        *interest = Interest::Eager { name, message };
        table.finish(id, None).map(|()| true)
    }

    /// The name of an eager send that may still be in its slot. One that has left it is past recall, and its receiver
    /// may never make progress again.
    pub fn recallable(&mut self, send: &Operation) -> Option<u32> {
        let Interest::Eager { name, message } = send.interest else { return None };
        let (link, _) = self.senders.get_mut(&(send.address()?, send.order.as_ref()?.user().context().id()))?;
        (!link.is_released(message)).then_some(name)
    }

    /// The slot that a packet tells of.
    pub fn arrive(&self, from: u32, notice: &InSlot) -> Result<EagerSlot> {
        let link = self.receivers.get(&(from, notice.device as u16)).and_then(Option::as_ref);
        let slot = link.and_then(|link| EagerSlot::next(link, notice.bytes as usize));
        slot.ok_or_else(|| protocol::violation(protocol::IN_SLOT, from))
    }
}

/// Hands a slot to the receive that it matched. One on the slot's GPU is then done, and keeps it for [`unpack`].
pub(super) fn deliver(
    tx: &mut PacketSender,
    table: &mut RequestTable,
    rendezvous: &mut Rendezvous,
    id: OperationId,
    header: &MessageHeader,
    slot: EagerSlot,
) -> Result<()> {
    if let Some(fault) = table[id].accept(header).err() {
        return table.finish(id, Some(fault));
    }
    let side = slot.side_stream().clone();
    match table[id].order.as_mut().filter(|order| order.user().context() == side.context()) {
        Some(order) => {
            order.slot = Some(slot);
            table.finish(id, None)
        }
        None => rendezvous.loop_back(tx, table, id, (slot.lend()?, Box::new(slot)), Some(&side)),
    }
}

/// Empties the slot of a receive that is about to be collected, if it has one.
///
/// A blocking receive does that on the caller's stream. A started one does it on the side stream, or a later message into
/// the slot would wait for the kernels that were queued since the start.
pub(super) fn unpack(receive: &mut Operation) -> Result<()> {
    let (Some(data), Some(order)) = (&receive.data, &mut receive.order) else { return Ok(()) };
    let Some(slot) = order.slot.take() else { return Ok(()) };
    let (side, user) = (slot.side_stream().clone(), order.user().clone());
    let _entered = user.context().enter()?;
    let is_aside = order.is_marked();
    if is_aside {
        side.context().acquire(|| order.fork(&side))?;
    }
    // SAFETY: an operation's data is valid until it is joined, and `deliver` has checked the message against it.
    unsafe { slot.unpack(data, if is_aside { &side } else { &user })? };
    order.end_copies()
}
