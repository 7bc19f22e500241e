//! Tag matching: the queue of posted receives, and the queue of unexpected messages.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::eager_link::EagerSlot;
use super::match_key::Status;
use super::match_queue::{MatchQueue, Named, Pattern};
use super::protocol::{OperationId, Rts};
use crate::error::{Error, ErrorKind};
use crate::transport::packet::Envelope;

/// How many closed communicators are remembered, so that their late messages are thrown away.
const REMEMBERED: usize = 1024;

/// All that is known of a message before its bytes.
#[derive(Clone, Copy)]
pub(super) struct MessageHeader {
    context: u64,
    pub signature: u64,
    pub bytes: usize,
    /// The sender's rank in the communicator, and its address.
    pub source: u32,
    pub from: u32,
    tag: u32,
}

impl MessageHeader {
    #[inline]
    pub fn of(envelope: &Envelope, signature: u64, bytes: usize) -> Self {
        let Envelope { context, source, from, tag, .. } = *envelope;
        MessageHeader { context, signature, bytes, source, from, tag }
    }

    #[inline]
    pub fn pattern(&self) -> Pattern {
        Pattern { context: self.context, source: Some(self.source), tag: Some(self.tag) }
    }

    #[inline]
    pub fn status(&self) -> Status {
        Status::of(self.source, self.tag, self.bytes)
    }

    #[cold]
    pub fn truncated(&self, room: usize) -> Error {
        let (sent, room) = (self.bytes as u64, room as u64);
        ErrorKind::Truncated { from: self.source as usize, tag: self.tag, sent, room }.into()
    }
}

pub(super) enum Payload {
    Eager(SmallVec<[u8; 32]>),
    /// With its name. Boxed, so that a host message is no larger for it.
    InSlot(u32, Box<EagerSlot>),
    Rendezvous(Rts),
    Fault(Error),
}

/// A message that no receive has taken.
pub(crate) struct Unexpected {
    pub(super) header: MessageHeader,
    pub(super) payload: Payload,
}

/// What a send is called in the queue, so that it can be cancelled. `send` is its id, or the name of an eager one.
pub(super) fn name_of_send(from: u32, send: u32) -> u64 {
    u64::from(from) << 32 | u64::from(send)
}

impl Named for Unexpected {
    fn name(&self) -> Option<u64> {
        match self.payload {
            Payload::Rendezvous(Rts { send, .. }) | Payload::InSlot(send, _) => {
                Some(name_of_send(self.header.from, send))
            }
            _ => None,
        }
    }
}

impl Named for OperationId {
    fn name(&self) -> Option<u64> {
        Some((*self).into())
    }
}

#[derive(Default)]
pub(super) struct Matching {
    pub posted: MatchQueue<OperationId, false>,
    pub unexpected: MatchQueue<Unexpected, true>,
    /// The contexts that were closed last, and their order.
    closed: (FxHashSet<u64>, VecDeque<u64>),
}

impl Matching {
    pub fn is_closed(&self, context: u64) -> bool {
        !self.closed.0.is_empty() && self.closed.0.contains(&context)
    }

    /// Notes that nothing more is received in `context`, and gives the messages that wait there.
    pub fn close(&mut self, context: u64) -> Vec<Unexpected> {
        let (closed, order) = &mut self.closed;
        if closed.insert(context) {
            order.push_back(context);
        }
        if order.len() > REMEMBERED {
            order.pop_front().map(|oldest| closed.remove(&oldest));
        }
        std::iter::from_fn(|| self.unexpected.take(&Pattern { context, source: None, tag: None })).collect()
    }
}
