//! Posting a send or a receive, in general: checks the arguments, and chooses between eager and rendezvous.
//!
//! The caller of an unsafe function here leaves the memory to the operation until that is collected or abandoned.
#![allow(unsafe_code)]

use super::device::Timing;
use super::eager;
use super::group::Group;
use super::match_key::MatchKey;
use super::matching::Unexpected;
use super::operation::{Interest, Operation};
use super::protocol::{self, Addressing, OperationId};
use super::worker::Locked;
use crate::buffer::Memory;
use crate::copy::Data;
use crate::error::{Error, Result};

#[inline]
fn addressing(group: &Group, to: usize) -> Result<Addressing> {
    group.worker.check()?;
    group.check_rank("the destination", to)?;
    Ok(Addressing { source: group.rank as u32, to: to as u32, address: group.address(to) })
}

/// Gives the operation to wait for, unless the send has ended.
#[inline]
pub(super) unsafe fn send(
    group: &Group,
    data: Data,
    to: usize,
    key: MatchKey,
    synchronous: bool,
    timing: Timing,
) -> Result<Option<OperationId>> {
    let ends = addressing(group, to)?;
    group.worker.with_lock(|Locked { tx, engine, .. }| {
        let may_buffer = !synchronous && data.memory == Memory::Host;
        // SAFETY: the caller's promise.
        if may_buffer && unsafe { eager::send(tx, &mut engine.credits, data.view(), ends, &key) } {
            return Ok(None);
        }
        engine.credits.add_peer(ends.address);
        let (links, stream) = (&mut engine.eager_links, group.stream.as_ref());
        let may_take_slot = |wanted| !synchronous && data.memory == Memory::Device && timing == wanted;
        let (takes_it_now, takes_it_aside) = (may_take_slot(Timing::Blocking), may_take_slot(Timing::Started));
        // SAFETY: the caller's promise, and what it does next with the memory is ordered on this stream.
        if takes_it_now && unsafe { links.send_blocking(tx, &data, (ends, &key), (stream, group.runtime()))? } {
            return Ok(None);
        }
        let interest = if synchronous { Interest::Caller } else { Interest::Sender };
        // The library's own calls go on queueing work, so a rendezvous always marks its place.
        let id = engine.table.insert(Operation::send(data, key, ends, interest), stream, Timing::Started)?;
        let fail = |error| group.runtime().fail(error);
        if !(takes_it_aside && links.send_started(tx, &mut engine.table, id, ends).map_err(fail)?) {
            engine.rendezvous.send_rts(tx, id, &engine.table[id], ends);
        }
        Ok(Some(id))
    })
}

#[inline(never)]
pub(super) unsafe fn receive(
    group: &Group,
    data: Data,
    from: Option<usize>,
    key: MatchKey,
    timing: Timing,
) -> Result<OperationId> {
    group.worker.check()?;
    from.map_or(Ok(()), |from| group.check_rank("the source", from))?;
    data.check_writable()?;
    let peer = from.map(|from| (from as u32, group.address(from)));
    group.worker.with_lock(|Locked { tx, engine, .. }| {
        let receive = Operation::receive(data, key, group.rank as u32, peer);
        let id = engine.table.insert(receive, group.stream.as_ref(), timing)?;
        group.worker.attend();
        engine.post(tx, id).map(|()| id).map_err(|error| group.runtime().fail(error))
    })
}

pub(super) unsafe fn receive_matched(
    group: &Group,
    data: Data,
    key: MatchKey,
    message: &mut Option<Box<Unexpected>>,
    timing: Timing,
) -> Result<OperationId> {
    group.worker.check()?;
    data.check_writable()?;
    let once = || Error::invalid("a message that a probe matched can be received only once");
    let header = message.as_ref().ok_or_else(once)?.header;
    if header.bytes > data.bytes {
        return Err(header.truncated(data.bytes));
    }
    group.worker.with_lock(|Locked { tx, engine, .. }| {
        let receive = Operation::receive(data, key, group.rank as u32, None);
        let id = engine.table.insert(receive, group.stream.as_ref(), timing)?;
        let delivered = message.take().map_or(Ok(()), |message| engine.deliver(tx, id, *message));
        delivered.map(|()| id).map_err(|error| group.runtime().fail(error))
    })
}

impl Group {
    /// Sends an error in place of a message. The receive that matches it fails with it, naming this rank.
    pub fn post_fault(&self, fault: &Error, to: usize, key: MatchKey) -> Result<()> {
        let ends = addressing(self, to)?;
        self.worker.with_lock(|Locked { tx, engine, .. }| {
            engine.credits.add_peer(ends.address);
            protocol::write_fault(tx, ends.address, ends.envelope(&key, protocol::FAULT), fault);
        });
        Ok(())
    }
}
