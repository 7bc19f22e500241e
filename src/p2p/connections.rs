//! The connection cache: the links that rendezvous data streams through, made on first use and closed when least recent.
//!
//! The receiver decides which connection a message takes, and both ends queue it in the order of the CTS packets. Only a
//! message with a receive ever enters a connection, so none is held up for long.

use std::collections::VecDeque;
use std::pin::Pin;

use super::pipeline::{Flow, Pipeline};
use super::protocol::{self, ConnectionKey, OperationId};
use super::request_table::RequestTable;
use crate::buffer::Memory;
use crate::config::Route;
use crate::copy::Data;
use crate::error::Result;
use crate::transport::link::LONGEST_PINNED;
use crate::transport::packet::{AddressTable, PacketSender};

/// How many connections a worker keeps in each direction, besides those in use.
const KEPT: usize = 32;
/// How many steps a connection takes before the others, and the packets, have their turn.
const TURN: usize = 16;
/// The slots for small messages, which kernels pack straight into the other end's memory.
const SMALL_SLOT: usize = 64 << 10;
/// The slots between hosts, which stay in cache.
const HOST_SLOT: usize = 256 << 10;
const LARGEST_SLOT: usize = 256 << 20;

/// The connection for a message from `peer`.
pub(super) fn key_for(
    address_table: &AddressTable,
    peer: u32,
    bytes: usize,
    (from_device, to_device): (u16, u16),
) -> ConnectionKey {
    let chunk = address_table.runtime.settings.chunk;
    // No cut may fall inside an element.
    let chunks = |count: usize| chunk.saturating_mul(count).min(LARGEST_SLOT).next_multiple_of(4096);
    let slot = match (from_device, to_device) != (0, 0) {
        false => HOST_SLOT,
        true if bytes <= LONGEST_PINNED => LONGEST_PINNED,
        true if bytes <= SMALL_SLOT => SMALL_SLOT,
        // Between GPUs a single chunk would take less time than its launches.
        true if from_device != 0 && to_device != 0 && address_table.may_map_device_of(peer) => chunks(4),
        true => chunks(1),
    };
    ConnectionKey { slot: slot as u32, from_device, to_device, origin: 0 }
}

/// Checks the key that a receiver chose.
pub(super) fn suits_sender(key: ConnectionKey, data: Option<&Data>) -> bool {
    (1..=LARGEST_SLOT).contains(&(key.slot as usize))
        && data.is_none_or(|data| (data.memory == Memory::Device) == (key.from_device != 0))
}

/// This end of a connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ConnectionId {
    pub peer: u32,
    pub key: ConnectionKey,
    pub sends: bool,
}

impl ConnectionId {
    pub fn device(self) -> u16 {
        if self.sends { self.key.from_device } else { self.key.to_device }
    }
}

struct Connection {
    id: ConnectionId,
    /// `None` during its wireup.
    pipeline: Option<Result<Pipeline>>,
    queue: VecDeque<OperationId>,
    /// The sender has asked for it to be closed.
    is_closing: bool,
}

impl Connection {
    /// A connection whose wireup failed stays, so that both ends go on refusing its messages.
    fn is_idle(&self) -> bool {
        self.queue.is_empty() && matches!(self.pipeline, Some(Ok(_)))
    }

    /// Takes a turn, and says whether anything moved.
    fn progress(&mut self, table: &mut RequestTable, queued: &mut usize) -> Result<bool> {
        for turn in 0..TURN {
            let flow = match (self.queue.front(), &mut self.pipeline) {
                (Some(&id), Some(Ok(pipeline))) if pipeline.permits_this_thread(table.runtime()) => {
                    pipeline.step(&mut table[id])?
                }
                (Some(_), Some(Err(error))) => Flow::Ended(Some(error.clone())),
                _ => Flow::Stuck,
            };
            match flow {
                Flow::Stuck => return Ok(turn > 0),
                Flow::Moved => {}
                Flow::Ended(fault) => {
                    *queued -= 1;
                    self.queue.pop_front().map_or(Ok(()), |id| table.finish(id, fault))?;
                }
            }
        }
        Ok(true)
    }
}

pub(super) type Wireup = Pin<Box<dyn Future<Output = Result<Pipeline>> + Send>>;

/// A new connection, and its wireup once that has begun.
pub(super) type Connecting = (ConnectionId, Option<Wireup>);

#[derive(Default)]
pub(super) struct Connections {
    /// In each direction, the least recently used first.
    sending: Vec<Connection>,
    receiving: Vec<Connection>,
    /// How many operations their queues hold.
    queued: usize,
    wireups: Vec<Connecting>,
    /// How many wireups there are, with those that a thread has taken out to poll.
    connecting: usize,
}

impl Connections {
    /// The connections of a direction, and the position of one among them.
    fn find(&mut self, id: ConnectionId) -> (&mut Vec<Connection>, Option<usize>) {
        let connections = if id.sends { &mut self.sending } else { &mut self.receiving };
        let position = connections.iter().rposition(|connection| connection.id == id);
        (connections, position)
    }

    pub fn enqueue(&mut self, id: ConnectionId, operation: OperationId) {
        self.queued += 1;
        let (connections, position) = self.find(id);
        if let Some(position) = position {
            connections[position].queue.push_back(operation);
            return connections[position..].rotate_left(1);
        }
        connections.push(Connection { id, pipeline: None, queue: [operation].into(), is_closing: false });
        self.wireups.push((id, None));
        self.connecting += 1;
    }

    pub fn route_of(&self, operation: OperationId) -> Option<Route> {
        let connection = self.sending.iter().chain(&self.receiving).find(|each| each.queue.contains(&operation))?;
        Some(connection.pipeline.as_ref()?.as_ref().ok()?.route())
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.queued > 0
    }

    /// Gives each connection a turn, and says whether anything moved.
    pub fn progress(&mut self, tx: &mut PacketSender, table: &mut RequestTable) -> Result<bool> {
        let (before, mut moved) = (self.queued, false);
        for connection in self.sending.iter_mut().chain(&mut self.receiving) {
            moved |= connection.progress(table, &mut self.queued)?;
        }
        if self.queued != before {
            self.trim(tx);
        }
        Ok(moved)
    }

    /// Closes the idle connections that are too many, or that their senders have asked to be rid of.
    fn trim(&mut self, tx: &mut PacketSender) {
        let mut excess = self.receiving.len().saturating_sub(KEPT);
        self.receiving.retain(|connection| {
            let goes = connection.is_idle() && (connection.is_closing || excess > 0);
            if goes {
                protocol::notify(tx, connection.id.peer, protocol::DISCONNECTED, &connection.id.key);
                excess = excess.saturating_sub(1);
            }
            !goes
        });
        let excess = self.sending.iter().filter(|connection| !connection.is_closing).count().saturating_sub(KEPT);
        for connection in self.sending.iter_mut().filter(|each| each.is_idle() && !each.is_closing).take(excess) {
            connection.is_closing = true;
            protocol::notify(tx, connection.id.peer, protocol::DISCONNECT, &connection.id.key);
        }
    }

    /// Closes a connection once it is idle, as its sender has asked.
    pub fn disconnect(&mut self, tx: &mut PacketSender, peer: u32, key: ConnectionKey) {
        if let (connections, Some(position)) = self.find(ConnectionId { peer, key, sends: false }) {
            connections[position].is_closing = true;
            self.trim(tx);
        }
    }

    /// For a connection that its receiver has closed.
    pub fn remove_sender(&mut self, table: &mut RequestTable, peer: u32, key: ConnectionKey) -> Result<()> {
        let (connections, position) = self.find(ConnectionId { peer, key, sends: true });
        let position = position.ok_or_else(|| protocol::violation(protocol::DISCONNECTED, peer))?;
        // The receiver has had all of them, even if this end has not yet seen MPI finish.
        let queue = connections.remove(position).queue;
        self.queued -= queue.len();
        queue.into_iter().try_for_each(|id| table.finish(id, None))
    }

    #[inline]
    pub fn is_connecting(&self) -> bool {
        self.connecting > 0
    }

    /// The wireups, which are taken out to be polled, since they lock the worker themselves.
    pub fn wireups(&mut self) -> &mut Vec<Connecting> {
        &mut self.wireups
    }

    pub fn end_wireup(&mut self, id: ConnectionId, pipeline: Result<Pipeline>) {
        self.connecting -= 1;
        if let (connections, Some(position)) = self.find(id) {
            connections[position].pipeline = Some(pipeline);
        }
    }
}
