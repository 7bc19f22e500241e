//! The request under every send and receive: starts an operation on raw memory, and tests, waits for or cancels it.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::device::Timing;
use super::group::Group;
use super::inline::{self, Batch};
use super::match_key::{MatchKey, Status};
use super::matching::Unexpected;
use super::operation::Interest;
use super::post;
use super::protocol::OperationId;
use super::request_table::InlinePoll;
use super::worker::{Locked, Worker};
use crate::buffer::Memory;
use crate::copy::{Data, DataRef};
use crate::error::Result;

/// How often a wait polls before it starts to keep time and to help others.
const INLINE_POLLS: u32 = 100;
/// How many polls a device send waits for its receive, which spares it a copy, before it goes to a bounce buffer.
const PATIENCE: u32 = 256;

/// How a request reaches its worker: through any pointer to a group, or by a count of its own.
pub(crate) trait Holder {
    fn worker(&self) -> &Arc<Worker>;
}

impl<G: Deref<Target = Group>> Holder for G {
    #[inline(always)]
    fn worker(&self) -> &Arc<Worker> {
        &self.worker
    }
}

/// It lets go of the worker when the operation ends.
pub(crate) struct Counted(Option<Arc<Worker>>);

impl Holder for Counted {
    #[inline(always)]
    fn worker(&self) -> &Arc<Worker> {
        self.0.as_ref().expect("an open operation holds its worker")
    }
}

/// Follows one operation at a time. As a future it is polled with no waker, and each poll advances its worker's messages.
///
/// A device operation starts after the work that its group's stream held when it was posted. The stream's later work is
/// ordered after it from the moment at which the request has ended or is dropped.
///
/// Dropping an open request takes the memory back at once. A receive is cancelled, or the rest of its message is thrown
/// away. A send is cancelled, or its receiver gets an error.
#[must_use = "dropping a request abandons its operation"]
pub(crate) struct RawRequest<H: Holder = Counted> {
    holder: H,
    open: Option<OperationId>,
    status: Status,
}

/// Every unsafe method posts on a request that is not open. Its memory must stay valid until the request has ended or is
/// dropped, so the request must not be leaked. A send's must stay unchanged, and a receive's be writable and not used.
impl<G: Deref<Target = Group>> RawRequest<G> {
    #[inline(always)]
    pub fn new(group: G) -> Self {
        RawRequest { holder: group, open: None, status: Status::default() }
    }

    /// A request for what `post` starts on the fast path, and whether it did. The request is built afterwards, from
    /// registers: to move one that has just been written stalls the processor for a tenth of a short message.
    #[inline(always)]
    pub fn posted_by(group: G, post: impl FnOnce(&mut RawRequest<&Group>) -> bool) -> (Self, bool) {
        let mut borrowed = ManuallyDrop::new(RawRequest::new(&*group));
        let is_posted = post(&mut borrowed);
        borrowed.leave_running();
        let (open, status) = (borrowed.open, borrowed.status);
        (RawRequest { holder: group, open, status }, is_posted)
    }

    #[inline(always)]
    pub fn group(&self) -> &G {
        &self.holder
    }

    /// That of the operation that ended last.
    #[inline(always)]
    pub fn status(&self) -> Status {
        self.status
    }

    /// Whether its operation is in the request table.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Starts to send. Unless `synchronous`, it may end before there is a receive for it.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        data: Data,
        to: usize,
        key: MatchKey,
        synchronous: bool,
        timing: Timing,
    ) -> Result<()> {
        self.status = Status::of(self.holder.rank as u32, key.tag.unwrap_or(0), data.bytes);
        // SAFETY: the caller's promise.
        self.open = unsafe { post::send(&self.holder, data, to, key, synchronous, timing)? };
        Ok(())
    }

    /// Sends, if that takes only a packet.
    #[inline(always)]
    pub unsafe fn send_inline(&mut self, data: DataRef, to: usize, key: &MatchKey) -> bool {
        // SAFETY: the caller's promise.
        let is_sent = unsafe { inline::send(&self.holder, data, to, key) };
        self.status = Status::of(self.holder.rank as u32, key.tag.unwrap_or(0), data.bytes);
        is_sent
    }

    /// Starts to receive, from any rank if `from` is `None`.
    #[inline(always)]
    pub unsafe fn receive(&mut self, data: Data, from: Option<usize>, key: MatchKey, timing: Timing) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if !(data.is_copied_on_host() && self.receive_inline(data.view(), from, &key)) {
                self.open = Some(post::receive(&self.holder, data, from, key, timing)?);
            }
        }
        Ok(())
    }

    /// Starts to receive, if that is simple.
    #[inline(always)]
    pub unsafe fn receive_inline(&mut self, room: DataRef, from: Option<usize>, key: &MatchKey) -> bool {
        // SAFETY: the caller's promise.
        self.open = unsafe { inline::receive(&self.holder, room, from, key) };
        self.is_open()
    }

    /// Starts to receive a message that a probe took, or leaves it where it is if `data` will not do.
    pub unsafe fn receive_matched(
        &mut self,
        data: Data,
        key: MatchKey,
        message: &mut Option<Box<Unexpected>>,
        timing: Timing,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post::receive_matched(&self.holder, data, key, message, timing) }.map(|id| self.open = Some(id))
    }

    /// For a caller that does not wait at once: has any wait in the process, or the progress thread, advance it.
    #[inline(always)]
    pub fn leave_running(&self) {
        if self.is_open() {
            self.holder.runtime().enlist(&self.holder.worker);
        }
    }

    /// Waits for the operation. Whatever happens, it no longer has its memory afterwards.
    #[inline(always)]
    pub fn wait(&mut self) -> Result<Status> {
        if !self.wait_inline() {
            self.wait_fully()?;
        }
        Ok(self.status)
    }

    /// [`wait`](Self::wait), if it is soon over and all goes well.
    #[inline(always)]
    pub fn wait_inline(&mut self) -> bool {
        let worker = &self.holder.worker;
        let has_ended = !worker.address_table.uses_network
            && self
                .open
                .is_none_or(|id| inline::poll(worker, id, &mut self.status, INLINE_POLLS) == InlinePoll::Collected);
        if has_ended {
            self.open = None;
        }
        has_ended
    }

    /// [`wait`](Self::wait), if `batch` can collect it now.
    #[inline(always)]
    pub fn wait_in(&mut self, batch: &mut Batch) -> bool {
        self.open.take_if(|id| batch.collect(&self.holder.worker, *id, &mut self.status)).is_some()
    }

    #[inline(never)]
    fn wait_fully(&mut self) -> Result<()> {
        let Some(id) = self.open else { return self.holder.flush_sends() };
        let outcome = wait_for(&self.holder, id).inspect_err(|_| abandon(&self.holder.worker, id)).flatten();
        (self.open, self.status) = (None, *outcome.as_ref().unwrap_or(&Status::default()));
        self.holder.flush_sends().and(outcome.map(drop))
    }

    /// Whether [`wait`](Self::wait) would not have to wait for a peer.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.open.is_none_or(|id| self.holder.worker.test(|engine| engine.table.is_done(id).then_some(())) != Ok(None))
    }

    /// Tells a long wait what the operation lacks.
    pub fn explain(&self) {
        self.open.inspect(|&id| explain(&self.holder.worker, id, Some(&self.holder)));
    }

    /// Asks for the operation not to take place, unless it has been matched. It must still be waited for.
    pub fn cancel(&mut self) {
        let cancel = |id| self.holder.worker.with_lock(|Locked { tx, engine, .. }| engine.cancel(tx, id));
        self.open.map_or(Ok(()), cancel).map_err(|error| self.holder.runtime().fail(error)).ok();
        self.leave_running();
    }

    /// Lets a send that is not done go on unseen, with the memory that `keep` gives. Any other operation is abandoned.
    #[cold]
    pub fn free(&mut self, keep: &mut dyn FnMut() -> Box<dyn Send>) {
        let (Some(id), worker) = (self.open.take(), &self.holder.worker) else { return };
        let mut locked = worker.lock();
        let table = &mut locked.engine.table;
        if table[id].is_send && !table.is_done(id) {
            table[id].interest = Interest::Nobody(Some(keep()));
        } else {
            drop(locked);
            abandon(worker, id);
        }
    }

    /// Moves the operation to a request that holds the same worker in another way.
    #[inline(always)]
    pub fn transfer<H: Holder>(&mut self, holder: H) -> RawRequest<H> {
        RawRequest { holder, open: self.open.take(), status: self.status }
    }
}

impl RawRequest {
    #[inline(never)]
    fn poll_fully(&mut self, id: OperationId) -> Poll<Result<Status>> {
        let Some(outcome) = collect(self.holder.worker(), id, None)? else { return Poll::Pending };
        (self.open, self.holder) = (None, Counted(None));
        Poll::Ready(outcome)
    }
}

impl Future for RawRequest {
    type Output = Result<Status>;

    #[inline]
    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<Status>> {
        let this = self.get_mut();
        if let (Some(id), Some(worker)) = (this.open, &this.holder.0) {
            match inline::poll(worker, id, &mut this.status, 1) {
                InlinePoll::Collected => (this.open, this.holder) = (None, Counted(None)),
                InlinePoll::Waiting if !worker.is_inquiring() => return Poll::Pending,
                _ => return this.poll_fully(id),
            }
        }
        Poll::Ready(Ok(this.status))
    }
}

impl<H: Holder> Drop for RawRequest<H> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(id) = self.open {
            abandon(self.holder.worker(), id);
        }
    }
}

impl Group {
    /// Starts to send. It may end before there is a receive for it, and one that ends at once has no request. An
    /// eager device message is packed on the group's stream itself.
    ///
    /// # Safety
    /// The data must stay valid, and unchanged, until the request is ready or dropped. So the request must not be leaked.
    #[inline(always)]
    pub unsafe fn post_send(&self, data: Data, to: usize, key: MatchKey) -> Result<Option<RawRequest>> {
        // SAFETY: the caller's promise.
        unsafe {
            if data.memory == Memory::Host && inline::send(self, data.view(), to, &key) {
                return Ok(None);
            }
            Ok(post::send(self, data, to, key, false, Timing::Blocking)?.map(|id| self.follow(id)))
        }
    }

    /// Starts to receive, from any rank if `from` is `None`.
    ///
    /// # Safety
    /// As for [`post_send`](Self::post_send), and the data must be writable and free of other use.
    #[inline(always)]
    pub unsafe fn post_receive(&self, data: Data, from: Option<usize>, key: MatchKey) -> Result<RawRequest> {
        // SAFETY: the caller's promise.
        unsafe {
            let simple = data.is_copied_on_host().then(|| inline::receive(self, data.view(), from, &key)).flatten();
            Ok(self.follow(match simple {
                Some(id) => id,
                None => post::receive(self, data, from, key, Timing::Started)?,
            }))
        }
    }

    #[inline(always)]
    fn follow(&self, id: OperationId) -> RawRequest {
        self.runtime().enlist(&self.worker);
        RawRequest { holder: Counted(Some(self.worker.clone())), open: Some(id), status: Status::default() }
    }
}

/// The outcome of an operation, which is then forgotten, if it has one. The outer error leaves it open.
#[inline]
fn collect(worker: &Arc<Worker>, id: OperationId, group: Option<&Group>) -> Result<Option<Result<Status>>> {
    let outcome = worker.test(|engine| engine.table.is_done(id).then(|| engine.collect(id)))?;
    if outcome.is_none() && worker.is_inquiring() {
        explain(worker, id, group);
    }
    Ok(outcome)
}

/// Waits for [`collect`].
fn wait_for(group: &Group, id: OperationId) -> Result<Result<Status>> {
    let (worker, mut polls, mut status) = (&group.worker, 0u32, Status::default());
    worker.wait(|| {
        polls = polls.wrapping_add(1);
        Ok(match inline::poll(worker, id, &mut status, 1) {
            InlinePoll::Collected => Some(Ok(status)),
            InlinePoll::Waiting if !worker.is_inquiring() && !polls.is_multiple_of(PATIENCE) => None,
            _ => match collect(worker, id, Some(group))? {
                None if polls.is_multiple_of(PATIENCE) => bounce(worker, id)?.map(Ok),
                ended => ended,
            },
        })
    })
}

#[cold]
fn bounce(worker: &Arc<Worker>, id: OperationId) -> Result<Option<Status>> {
    // Nothing would send it once the call had returned.
    if worker.address_table.uses_network && worker.runtime().network.iter().any(|network| !network.progresses_alone()) {
        return Ok(None);
    }
    let bounced = worker.lock().engine.table.bounce(id).map_err(|error| worker.runtime().fail(error))?;
    Ok(bounced.inspect(|_| worker.runtime().enlist(worker)))
}

/// Tells a long wait what an operation lacks. Only its `group` knows whether any rank is left to send to it.
#[cold]
fn explain(worker: &Worker, id: OperationId, group: Option<&Group>) {
    let engine = &worker.lock().engine;
    if !engine.table.is_done(id) {
        let (need, what) = engine.table[id].describe(engine.rendezvous.connections.route_of(id));
        match group.filter(|_| engine.table[id].peer.is_none()) {
            Some(group) => group.awaiting_any_rank(what),
            None => worker.awaiting(need, || what),
        }
    }
}

#[cold]
fn abandon(worker: &Arc<Worker>, id: OperationId) {
    let abandoned = worker.with_lock(|Locked { tx, engine, .. }| engine.abandon(tx, id));
    abandoned.map_err(|error| worker.runtime().fail(error)).ok();
    worker.runtime().enlist(worker);
}
