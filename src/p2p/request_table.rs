//! The request table: a worker's operations, from their posting to the collection of their outcomes.
#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slab::Slab;

use super::device::{Devices, StreamOrder, Timing};
use super::match_key::{MatchKey, Status};
use super::operation::{Interest, Operation, Stage};
use super::protocol::{self, OperationId};
use crate::buffer::Memory;
use crate::copy::{Data, DataRef};
use crate::cuda::Stream;
use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::transport::link::Usage;

/// How many collected operations stay in the table, to be used again.
const SPARE: usize = 256;

/// What the inline path found out about an operation.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InlinePoll {
    /// It has ended well, and has been collected.
    Collected,
    Waiting,
    /// Only the general path can tell.
    Unusual,
}

pub(super) struct RequestTable {
    operations: Slab<Operation>,
    /// Those that were simple receives and have been collected.
    spare: Vec<OperationId>,
    /// How many are not done.
    open: usize,
    devices: Devices,
    runtime: Arc<Runtime>,
}

impl RequestTable {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        RequestTable { operations: Slab::new(), spare: Vec::new(), open: 0, devices: Devices::default(), runtime }
    }

    pub fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    /// How many operations are not done.
    #[inline]
    pub fn open(&self) -> usize {
        self.open
    }

    /// Adds an operation. One on device memory comes after the work that `stream` holds now.
    #[inline]
    pub fn insert(
        &mut self,
        mut operation: Operation,
        stream: Option<&Arc<Stream>>,
        timing: Timing,
    ) -> Result<OperationId> {
        if operation.data.as_ref().is_some_and(|data| data.memory == Memory::Device) {
            operation.order = Some(self.devices.order(stream, timing)?);
        }
        self.open += 1;
        Ok(self.operations.insert(operation) as OperationId)
    }

    /// [`insert`](Self::insert) for a receive into host bytes, written over a spare operation, if there is one.
    #[inline(always)]
    pub fn insert_inline(
        &mut self,
        room: DataRef,
        key: &MatchKey,
        rank: u32,
        peer: Option<(u32, u32)>,
    ) -> Option<OperationId> {
        let id = self.spare.pop()?;
        let operation = &mut self[id];
        operation.data.iter_mut().for_each(|data| data.set(&room));
        let own = &mut operation.match_key;
        (own.context_id, own.tag, own.signature) = (key.context_id, key.tag, key.signature);
        (own.is_signed, own.call) = (key.is_signed, key.call);
        (operation.stage, operation.rank, operation.moved, operation.peer) = (Stage::Posted, rank, 0, peer);
        self.open += 1;
        Some(id)
    }

    /// The operation that a packet of `kind` names, which must be at `stage` with its sender.
    #[inline]
    pub fn named_by(&mut self, kind: u16, from: u32, id: OperationId, stage: Stage) -> Result<&mut Operation> {
        let is_due = |operation: &&mut Operation| operation.stage == stage && operation.address() == Some(from);
        self.operations.get_mut(id as usize).filter(is_due).ok_or_else(|| protocol::violation(kind, from))
    }

    /// The sends that await a CTS, each with its receiver's address.
    pub fn awaiting_cts(&self) -> impl Iterator<Item = (OperationId, u32)> {
        let sends = self.operations.iter().filter(|(_, operation)| operation.stage == Stage::AwaitingCts);
        sends.filter_map(|(id, send)| Some((id as OperationId, send.address()?)))
    }

    /// For a new link.
    pub fn side_stream(&mut self, device: u16, usage: Usage) -> Result<Option<Arc<Stream>>> {
        self.devices.side_stream(device, usage)
    }

    /// Has a send that was done wait for an answer after all.
    pub fn reopen(&mut self, id: OperationId) {
        self.open += 1;
        self[id].stage = Stage::AwaitingCts;
    }

    /// Ends an operation that is in no queue. Its memory is not touched again, except by copies already enqueued.
    #[inline]
    pub fn finish(&mut self, id: OperationId, fault: Option<Error>) -> Result<()> {
        self.open -= 1;
        let operation = &mut self[id];
        operation.stage = Stage::Done;
        if fault.is_some() {
            operation.fault = fault;
        }
        match (&operation.interest, &operation.order) {
            (Interest::Nobody(_) | Interest::Bounced(..), _) => self.forget(id),
            (_, Some(_)) => self.end_copies(id),
            (_, None) => Ok(()),
        }
    }

    /// [`finish`](Self::finish) for a simple operation, if `work` gives it a status.
    #[inline(always)]
    pub fn finish_inline(&mut self, id: OperationId, work: impl FnOnce(&Operation) -> Option<Status>) -> bool {
        let operation = &mut self.operations[id as usize];
        let Some(status) = work(operation) else { return false };
        (operation.stage, operation.status) = (Stage::Done, status);
        self.open -= 1;
        true
    }

    fn end_copies(&mut self, id: OperationId) -> Result<()> {
        let Operation { order, fault, .. } = &mut self.operations[id as usize];
        let ended = order.iter().try_for_each(|order| order.end_copies());
        // It is done, but nothing would order the program's stream after its copies.
        ended.inspect_err(|error| *fault = Some(error.clone()))
    }

    fn forget(&mut self, id: OperationId) -> Result<()> {
        let Operation { interest, order, .. } = self.operations.remove(id as usize);
        match (interest, order) {
            (Interest::Nobody(Some(memory)), order) => {
                self.runtime.drop_after(order.as_ref().and_then(|order| order.stream_used()), memory);
            }
            (Interest::Bounced(address), Some(order)) => self.devices.free_bounce_buffer(*order, address)?,
            _ => {}
        }
        Ok(())
    }

    #[inline]
    pub fn is_done(&self, id: OperationId) -> bool {
        self[id].stage == Stage::Done
    }

    /// Removes an operation that is done, and gives its outcome.
    #[inline]
    pub fn collect(&mut self, id: OperationId) -> Result<Status> {
        let Operation { status, fault, order, .. } = self.operations.remove(id as usize);
        order.map_or(Ok(()), |order| self.join(*order))?;
        fault.map_or(Ok(if status.cancelled { Status::CANCELLED } else { status }), Err)
    }

    /// [`collect`](Self::collect) for a simple receive, which stays in the table as a spare.
    #[inline(always)]
    pub fn collect_inline(&mut self, id: OperationId, status: &mut Status) -> InlinePoll {
        let operation = &mut self.operations[id as usize];
        if operation.stage != Stage::Done {
            return InlinePoll::Waiting;
        } else if !operation.is_simple() || operation.is_send || self.spare.len() == SPARE {
            return InlinePoll::Unusual;
        }
        let Status { source, tag, bytes, cancelled } = &operation.status;
        (status.source, status.tag, status.bytes, status.cancelled) = (*source, *tag, *bytes, *cancelled);
        operation.data.iter_mut().for_each(|data| data.set(&DataRef::EMPTY));
        self.spare.push(id);
        InlinePoll::Collected
    }

    fn join(&mut self, order: StreamOrder) -> Result<()> {
        self.devices.retire(order).map_err(|error| self.runtime.fail(error))
    }

    /// Gives an open operation's memory back to its caller. What is left of the operation goes on without.
    pub fn abandon(&mut self, id: OperationId) -> Result<()> {
        let operation = &mut self[id];
        (operation.data, operation.interest) = (None, Interest::Nobody(None));
        let Some(order) = operation.order.take() else { return Ok(()) };
        order.end_copies().and_then(|()| self.join(*order))
    }

    /// Ends a short device send that has no receive yet, by leaving a copy in a bounce buffer to wait in its place.
    #[cold]
    pub fn bounce(&mut self, id: OperationId) -> Result<Option<Status>> {
        let send = &mut self.operations[id as usize];
        let (Stage::AwaitingCts, Interest::Sender, Some(data), Some(order)) =
            (send.stage, &send.interest, &mut send.data, &mut send.order)
        else {
            return Ok(None);
        };
        // SAFETY: the data is valid, and the join below orders its next use after the copy.
        let Some(address) = (unsafe { self.devices.bounce(data, order)? }) else { return Ok(None) };
        *data = Data::contiguous(address, data.bytes, Memory::Device);
        send.interest = Interest::Bounced(address);
        order.join().map(|()| Some(send.status))
    }
}

impl Index<OperationId> for RequestTable {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, id: OperationId) -> &Operation {
        &self.operations[id as usize]
    }
}

impl IndexMut<OperationId> for RequestTable {
    #[inline(always)]
    fn index_mut(&mut self, id: OperationId) -> &mut Operation {
        &mut self.operations[id as usize]
    }
}

impl Drop for RequestTable {
    fn drop(&mut self) {
        // After a failure, the side streams may still be using the memory that operations keep.
        self.devices.free_deferred(&self.runtime, std::mem::take(&mut self.operations));
    }
}
