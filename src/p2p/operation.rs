//! A posted send or receive: the record in the request table that the protocols work on.

use super::device::StreamOrder;
use super::inquiry::Need;
use super::match_key::{MatchKey, Status};
use super::match_queue::Pattern;
use super::matching::MessageHeader;
use super::protocol::Addressing;
use crate::config::Route;
use crate::copy::Data;
use crate::error::{Error, ErrorKind, Result};
use crate::network::Subject;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// A receive that no message has matched.
    Posted,
    /// A send whose RTS, or whose recall, has had no answer.
    AwaitingCts,
    /// A receive whose bytes come in a packet.
    AwaitingData,
    /// A receive that has read its own share by CMA, while its sender writes the rest.
    AwaitingPut,
    /// In a connection, or in a copy that both ends share.
    Moving,
    Done,
}

/// Who waits for an operation.
pub(super) enum Interest {
    Caller,
    /// The caller of a standard send, who need not wait for the receive.
    Sender,
    /// The caller of a send that is in its receiver's slot, who can still recall it by its name. With its number on
    /// the link.
    Eager {
        name: u32,
        message: u64,
    },
    /// A caller that has cancelled its send, and has to hear the answer.
    Canceller,
    /// Nobody: it is a copy of a send, in the bounce buffer at this address.
    Bounced(u64),
    /// Nobody. The operation goes on, with the memory that it keeps, and is forgotten at its end.
    Nobody(Option<Box<dyn Send>>),
}

pub(super) struct Operation {
    /// Valid until the operation is done. `None` once its caller has taken the memory back.
    pub data: Option<Data>,
    pub match_key: MatchKey,
    pub stage: Stage,
    pub is_send: bool,
    /// This endpoint's rank in the communicator.
    pub rank: u32,
    /// The other endpoint's rank and address. A receive can leave it open.
    pub peer: Option<(u32, u32)>,
    pub status: Status,
    /// How many bytes this end has moved.
    pub moved: usize,
    pub fault: Option<Error>,
    pub order: Option<Box<StreamOrder>>,
    pub interest: Interest,
}

impl Operation {
    #[inline]
    pub fn receive(data: Data, match_key: MatchKey, rank: u32, peer: Option<(u32, u32)>) -> Self {
        let (data, stage, status, interest) = (Some(data), Stage::Posted, Status::default(), Interest::Caller);
        let (is_send, moved, fault, order) = (false, 0, None, None);
        Operation { data, match_key, stage, is_send, rank, peer, status, moved, fault, order, interest }
    }

    #[inline]
    pub fn send(data: Data, match_key: MatchKey, ends: Addressing, interest: Interest) -> Self {
        let status = Status::of(ends.source, match_key.tag.unwrap_or(0), data.bytes);
        let operation = Operation::receive(data, match_key, ends.source, Some((ends.to, ends.address)));
        Operation { stage: Stage::AwaitingCts, is_send: true, status, interest, ..operation }
    }

    /// The messages that a receive takes.
    #[inline]
    pub fn pattern(&self) -> Pattern {
        Pattern::new(&self.match_key, self.peer.map(|(rank, _)| rank))
    }

    /// The other endpoint's address.
    pub fn address(&self) -> Option<u32> {
        self.peer.map(|(_, address)| address)
    }

    /// Which of the worker's devices its memory is on, or 0.
    pub fn device(&self) -> u16 {
        self.order.as_ref().map_or(0, |order| order.device())
    }

    /// Whether it holds nothing but host data to copy.
    #[inline(always)]
    pub fn is_simple(&self) -> bool {
        matches!(self, Operation { data: Some(data), fault: None, order: None, interest: Interest::Caller, .. }
            if data.is_copied_on_host())
    }

    /// Whether a receive into `data` has room for a message, and agrees with it.
    #[inline(always)]
    pub fn takes(&self, header: &MessageHeader, data: &Data) -> bool {
        match self.match_key.is_signed {
            false => header.bytes <= data.bytes,
            true => header.bytes == data.bytes && header.signature == self.match_key.signature,
        }
    }

    /// Binds a receive to a message, and gives its data if the message may be written there.
    #[inline]
    pub fn accept(&mut self, header: &MessageHeader) -> Result<&Data> {
        (self.peer, self.status) = (Some((header.source, header.from)), header.status());
        let data = self.data.as_ref().expect("a receive that lets go of its memory is cancelled");
        match self.takes(header, data) {
            true => data.check_whole_elements(header.bytes).map(|()| data),
            false => Err(self.mismatch(header, data)),
        }
    }

    #[cold]
    fn mismatch(&self, header: &MessageHeader, data: &Data) -> Error {
        let Some(call) = self.match_key.call.filter(|_| self.match_key.is_signed) else {
            return header.truncated(data.bytes);
        };
        ErrorKind::Mismatch {
            what: "a collective call".into(),
            rank: header.source as usize,
            has: format!("{} bytes to send", header.bytes),
            other: self.rank as usize,
            other_has: format!("{} bytes to receive in {call}", data.bytes),
        }
        .into()
    }

    /// The error of an operation whose peer has left it, as `cause` says.
    #[cold]
    pub fn left_by_peer(&self, cause: impl Into<String>) -> Error {
        ErrorKind::Rank { rank: self.peer.map_or(0, |(rank, _)| rank as usize), cause: Error::peer_gone(cause) }.into()
    }

    /// What both ends call a message whose sender took its memory back.
    #[cold]
    pub fn abandoned(&self) -> Error {
        let cause = Error::peer_gone(format!("it gave up sending the message with tag {}", self.status.tag));
        ErrorKind::Rank { rank: self.status.source.unwrap_or(0), cause }.into()
    }

    /// Names what it lacks, and what that cannot come without. `route` is that of its connection.
    pub fn describe(&self, route: Option<Route>) -> (Option<Need>, String) {
        let peer = self.peer.map_or("any rank".into(), |(rank, _)| format!("rank {rank}"));
        let (Status { bytes, tag, .. }, MatchKey { call, context_id, .. }) = (self.status, self.match_key);
        let what = match (self.stage, call) {
            (Stage::Posted | Stage::AwaitingCts, Some(call)) => format!("{peer} to take its part in {call}"),
            (Stage::Posted, None) => {
                let room = self.data.as_ref().map_or(0, |data| data.bytes);
                format!("a message of up to {room} bytes {}", self.pattern())
            }
            (Stage::AwaitingCts, None) => format!("{peer} to receive a message of {bytes} bytes with tag {tag}"),
            (_, call) => {
                let (direction, moved) = (if self.is_send { "to" } else { "from" }, self.moved);
                let route = route.map_or(String::new(), |route| format!(" by {route}"));
                let name = call.map_or_else(|| format!("with tag {tag}"), |call| format!("in {call}"));
                format!("a message of {bytes} bytes {direction} {peer} {name}, after {moved} bytes{route}")
            }
        };
        let subject = call.map_or(Subject::MESSAGES, |_| Subject::context_id(context_id.0));
        match self.stage {
            Stage::Posted => (self.address().map(|peer| Need::Start(peer, subject)), what),
            // A sender may well be gone while the last of its message is still on its way.
            Stage::Moving => (None, what),
            _ => (self.address().map(Need::Peer), what),
        }
    }
}
