//! The rendezvous protocol: the sender's RTS, the receiver's CTS, and the choice of how the bytes then move.
//!
//! Host messages on one node take a [single copy](super::single_copy). Other short host messages go in a packet, and all
//! the rest through a [connection](super::connections).
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Zeroable;

use super::connections::{self, ConnectionId, Connections};
use super::device::Timing;
use super::matching::MessageHeader;
use super::operation::{Interest, Operation, Stage};
use super::protocol::{self, Addressing, ConnectionKey, Cts, OperationId, PutDone, Rts, read};
use super::request_table::RequestTable;
use super::single_copy::SingleCopy;
use crate::buffer::Memory;
use crate::copy::Data;
use crate::cuda::Stream;
use crate::error::Result;
use crate::transport::packet::{AddressTable, Envelope, LONGEST_PACKET, PacketSender};

pub(super) struct Rendezvous {
    /// This endpoint's.
    address: u32,
    address_table: Arc<AddressTable>,
    pub single_copy: SingleCopy,
    pub connections: Connections,
}

impl Rendezvous {
    pub fn new(address_table: Arc<AddressTable>, address: u32, single_copy: SingleCopy) -> Self {
        Rendezvous { address, address_table, single_copy, connections: Connections::default() }
    }

    pub fn send_rts(&mut self, tx: &mut PacketSender, id: OperationId, send: &Operation, ends: Addressing) {
        let (location, address) = match (send.device(), &send.data) {
            (0, Some(data)) => self.single_copy.expose(id, data, ends.address).unwrap_or((protocol::ON_HOST, 0)),
            (device, _) => (protocol::ON_DEVICE, device.into()),
        };
        let (bytes, signature) = (send.status.bytes as u64, send.match_key.signature);
        let rts = Rts { bytes, signature, address, send: id, location };
        protocol::write(tx, ends.address, ends.envelope(&send.match_key, protocol::RTS), bytemuck::bytes_of(&rts));
    }

    /// Answers an RTS for the receive that it matched.
    pub fn receive(
        &mut self,
        tx: &mut PacketSender,
        table: &mut RequestTable,
        id: OperationId,
        header: &MessageHeader,
        rts: &Rts,
    ) -> Result<()> {
        let fault = table[id].accept(header).err();
        if fault.is_some() || header.bytes == 0 {
            protocol::answer(tx, header.from, rts.send, protocol::UNWANTED);
            return table.finish(id, fault);
        }
        if table[id].device() != 0 || !self.single_copy.fetch(tx, table, id, header.from, rts)? {
            let from_device = if rts.location == protocol::ON_DEVICE { rts.address as u16 } else { 0 };
            self.send_cts(tx, table, id, (header.from, rts.send), from_device, 0);
        }
        Ok(())
    }

    /// Takes an eager message's bytes to a receive in other memory, as a message from this endpoint to itself. They
    /// stay valid while `owner` lives, and on a device are there for the later work of `stream`.
    pub fn loop_back(
        &mut self,
        tx: &mut PacketSender,
        table: &mut RequestTable,
        id: OperationId,
        (data, owner): (Data, Box<dyn Send>),
        stream: Option<&Arc<Stream>>,
    ) -> Result<()> {
        let own = self.address;
        let (ends, interest) = (Addressing { source: own, to: own, address: own }, Interest::Nobody(Some(owner)));
        let send = table.insert(Operation::send(data, table[id].match_key, ends, interest), stream, Timing::Started)?;
        // A connection for each sender, so that a message that waits for a GPU holds up none from another rank.
        let (from_device, origin) = (table[send].device(), table[id].address().map_or(0, |from| from.wrapping_add(1)));
        self.send_cts(tx, table, id, (own, send), from_device, origin);
        Ok(())
    }

    /// Asks for the bytes of `send`, for a receive that has accepted them.
    fn send_cts(
        &mut self,
        tx: &mut PacketSender,
        table: &mut RequestTable,
        id: OperationId,
        (from, send): (u32, OperationId),
        from_device: u16,
        origin: u32,
    ) {
        let (bytes, to_device) = (table[id].status.bytes, table[id].device());
        let mut cts = Cts { send, receive: id, answer: protocol::BY_PACKET, ..Cts::zeroed() };
        if (from_device, to_device) == (0, 0) && bytes <= LONGEST_PACKET {
            table[id].stage = Stage::AwaitingData;
        } else {
            let key = connections::key_for(&self.address_table, from, bytes, (from_device, to_device));
            let key = ConnectionKey { origin, ..key };
            (cts.answer, cts.connection, table[id].stage) = (protocol::BY_CONNECTION, key, Stage::Moving);
            self.connections.enqueue(ConnectionId { peer: from, key, sends: false }, id);
        }
        protocol::notify(tx, from, protocol::CTS, &cts);
    }

    /// Acts on a packet that follows an RTS. An error is fatal.
    pub fn read_packet(
        &mut self,
        tx: &mut PacketSender,
        table: &mut RequestTable,
        envelope: &Envelope,
        bytes: &[u8],
    ) -> Result<()> {
        let Envelope { kind, from, tag, .. } = *envelope;
        match kind {
            protocol::CTS => self.read_cts(tx, table, from, read(envelope, bytes)?),
            protocol::DATA => {
                let receive = table.named_by(kind, from, tag, Stage::AwaitingData)?;
                if bytes.len() != receive.status.bytes {
                    return Err(protocol::violation(kind, from));
                }
                // SAFETY: an operation's data is valid until it is done, and the RTS was checked against it.
                let unpack = |data: &Data| unsafe { data.unpack(0..bytes.len(), bytes.as_ptr() as u64, None) };
                let unpacked = receive.data.iter().try_for_each(unpack);
                table.finish(tag, unpacked.err())
            }
            protocol::DATA_FAULT => {
                table.named_by(kind, from, tag, Stage::AwaitingData)?;
                table.finish(tag, Some(protocol::read_fault(envelope, bytes)?))
            }
            protocol::PUT => self.single_copy.put(tx, table, from, read(envelope, bytes)?),
            protocol::PUT_DONE => {
                let done: PutDone = read(envelope, bytes)?;
                if !self.single_copy.end_put(tx, table, from, done)? {
                    self.send_cts(tx, table, done.receive, (from, done.send), 0, 0);
                }
                Ok(())
            }
            protocol::DISCONNECT => read(envelope, bytes).map(|key| self.connections.disconnect(tx, from, key)),
            protocol::DISCONNECTED => self.connections.remove_sender(table, from, read(envelope, bytes)?),
            _ => Err(protocol::violation(kind, from)),
        }
    }

    fn read_cts(&mut self, tx: &mut PacketSender, table: &mut RequestTable, from: u32, cts: Cts) -> Result<()> {
        let Cts { send: id, receive, answer, connection: key } = cts;
        let send = table.named_by(protocol::CTS, from, id, Stage::AwaitingCts)?;
        if answer == protocol::SHARE_COPY && self.single_copy.share(id, send) {
            return Ok(());
        }
        let was_exposed = self.single_copy.end_exposure(id, answer == protocol::COPIED);
        let reply = |kind, len: usize| Envelope { kind, tag: receive, len: len as u16, ..Envelope::zeroed() };
        match (answer, &send.data, &send.interest) {
            (protocol::COPIED, ..) if was_exposed => {}
            (protocol::CANCELLED, ..) | (protocol::DISCARDED, _, Interest::Canceller) => send.status.cancelled = true,
            // A standard send might as well have been buffered, so only a synchronous one fails.
            (protocol::DISCARDED, _, Interest::Caller) => {
                let (what, tag) = ("it dropped or closed the communicator", send.status.tag);
                send.fault = Some(send.left_by_peer(format!("{what} without receiving the message with tag {tag}")));
            }
            (protocol::UNWANTED | protocol::DISCARDED, ..) => {}
            (protocol::BY_PACKET, None, _) => {
                protocol::write_fault(tx, from, reply(protocol::DATA_FAULT, 0), &send.abandoned());
            }
            (protocol::BY_PACKET, Some(data), _) if data.memory == Memory::Host && data.bytes <= LONGEST_PACKET => {
                // SAFETY: an operation's data is valid until it is done or abandoned.
                let pack = |room: &mut [u8]| unsafe { data.view().copy(false, room.as_mut_ptr() as u64, room.len()) };
                tx.send(from, reply(protocol::DATA, data.bytes), pack);
            }
            (protocol::BY_CONNECTION, data, _) if connections::suits_sender(key, data.as_ref()) => {
                send.stage = Stage::Moving;
                self.connections.enqueue(ConnectionId { peer: from, key, sends: true }, id);
                return Ok(());
            }
            _ => return Err(protocol::violation(protocol::CTS, from)),
        }
        table.finish(id, None)
    }

    /// Moves what bytes can be moved, and says whether there were any. An error is fatal.
    #[inline]
    pub fn progress(&mut self, tx: &mut PacketSender, table: &mut RequestTable) -> Result<bool> {
        let streamed = self.connections.is_busy() && self.connections.progress(tx, table)?;
        Ok((self.single_copy.is_busy() && self.single_copy.progress(table)?) | streamed)
    }
}
