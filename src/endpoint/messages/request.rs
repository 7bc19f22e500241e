//! `MPI_Request`: a non-blocking or persistent send or receive, which owns its buffer.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::lent::{Action, Lent};
use super::stable::{StableBuffer, moves_with};
use crate::buffer::{Buffer, Memory};
use crate::endpoint::Endpoint;
use crate::endpoint::completion::{Completion, Started, test_all};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::p2p::{Batch, Group, RawRequest, Status, Timing, Unexpected};

/// Borrowing an endpoint costs nothing, and sharing it an atomic count.
#[derive(Clone)]
pub(super) enum Home<'e> {
    Borrowed(&'e Endpoint),
    Shared(Arc<Endpoint>),
}

impl Home<'_> {
    pub fn share(&self) -> Home<'static> {
        Home::Shared(match self {
            Home::Borrowed(endpoint) => Arc::new(endpoint.share()),
            Home::Shared(endpoint) => endpoint.clone(),
        })
    }
}

impl Deref for Home<'_> {
    type Target = Group;

    #[inline]
    fn deref(&self) -> &Group {
        match self {
            Home::Borrowed(endpoint) => &endpoint.comm,
            Home::Shared(endpoint) => &endpoint.comm,
        }
    }
}

pub(super) type Lend<B> = for<'a> fn(&'a Group, (&'a mut B, Option<&'a Layout>)) -> Result<Lent<'a>>;

/// A send or a receive that owns its buffer and hands it back.
///
/// Any wait in the process advances it, and so does a background thread. Once it has been waited for, it can be
/// [`start`](Self::start)ed again, which makes it a persistent request.
///
/// Dropping an active send lets it go on, and its buffer is freed afterwards. Dropping an active receive cancels it, or
/// throws away the rest of its message. Forgetting either only leaks the buffer.
///
/// ```
/// let endpoints = selvedge::World::init()?.host_endpoints(2)?;
/// let receive = endpoints[1].start_receive(vec![0.0; 100_000], 0, 7)?;
/// let send = endpoints[0].start_send(vec![2.5; 100_000], 1, 7)?;
/// let (received, status) = receive.finish()?;
/// assert_eq!((received, status.bytes), (send.finish()?.0, 800_000));
/// # Ok::<(), selvedge::Error>(())
/// ```
#[must_use = "a request gives its outcome, and its buffer, when it is waited for"]
pub struct Request<'e, B: Buffer + Send + 'static> {
    buffer: StableBuffer<B>,
    layout: Option<Layout>,
    lend: Lend<B>,
    action: Action,
    on_device: bool,
    is_active: bool,
    /// The error that a wait for several calls found. It may not have been shown, so the request's own wait gives it too.
    failure: Option<Error>,
    raw: RawRequest<Home<'e>>,
}

impl<'e, B: Buffer + Send + 'static> Request<'e, B> {
    #[inline(always)]
    pub(super) fn new(raw: RawRequest<Home<'e>>, parts: (B, Option<Layout>), action: Action, lend: Lend<B>) -> Self {
        let (buffer, layout) = (StableBuffer::new(parts.0), parts.1);
        Request { buffer, layout, lend, action, on_device: false, is_active: false, failure: None, raw }
    }

    #[inline(never)]
    pub(super) fn started(mut self) -> Result<Self> {
        self.start().map(|()| self)
    }

    /// [`started`](Self::started), but a matched message that it could not take goes back to `place`.
    pub(super) fn started_or_return(mut self, place: &mut Option<Box<Unexpected>>) -> Result<Self> {
        let started = self.start();
        *place = self.action.take_message();
        started.map(|()| self)
    }

    /// For an operation that was posted before its request was made.
    #[inline(always)]
    pub(super) fn posted(mut self) -> Self {
        self.is_active = true;
        self
    }

    /// Starts the operation, on what the buffer holds now. The request must not be active.
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        if self.is_active() {
            return Err(Error::invalid("the request is still active: wait for it before starting it again"));
        }
        let data = loop {
            let would_move = moves_with(&self.buffer);
            let lent = (self.lend)(self.raw.group(), (self.buffer.get_mut(), self.layout.as_ref()))?;
            if !would_move(&lent.loan) {
                break lent.data(self.action.name())?;
            }
            drop(lent);
            self.buffer.move_to_heap();
        };
        self.on_device = data.memory == Memory::Device;
        // SAFETY: the bytes do not move with the request, which lets nothing near them while it is active.
        unsafe { self.action.post(&mut self.raw, data, Timing::Started)? };
        self.raw.leave_running();
        (self.is_active, self.failure) = (true, None);
        Ok(())
    }

    /// Whether it has been started, and no wait or test has reported its end.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active
    }

    /// Waits for the operation to end. A request that is not active gives its last status, or once the error that
    /// [`wait_all`](crate::wait_all) or its kin found in it.
    ///
    /// For device memory, the end is a point in the endpoint's stream: work queued from now on comes after it.
    #[inline]
    pub fn wait(&mut self) -> Result<Status> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        self.end().map(|()| self.raw.status())
    }

    #[inline(always)]
    fn end_and_remember(&mut self) -> Result<()> {
        self.end().inspect_err(|error| self.failure = Some(error.clone()))
    }

    #[inline(always)]
    fn end(&mut self) -> Result<()> {
        let outcome = if !self.on_device && self.raw.wait_inline() { Ok(()) } else { self.end_slowly() };
        self.is_active = false;
        outcome
    }

    #[inline(never)]
    fn end_slowly(&mut self) -> Result<()> {
        let outcome = self.raw.wait().map(drop);
        self.order_buffer().and(outcome)
    }

    /// Tells cudarc that the buffer was in use until this point of the stream.
    #[inline]
    fn order_buffer(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.on_device) {
            return Ok(());
        }
        (self.lend)(self.raw.group(), (self.buffer.get_mut(), None)).map(drop)
    }

    /// [`wait`](Self::wait), if the operation has ended.
    pub fn test(&mut self) -> Result<Option<Status>> {
        let statuses = test_all(std::slice::from_mut(self));
        Ok(self.failure.take().map_or(statuses, Err)?.and_then(|statuses| statuses.first().copied()))
    }

    /// Waits, and hands back the buffer. To keep the buffer after an error too, call [`wait`](Self::wait) first.
    #[inline]
    pub fn finish(mut self) -> Result<(B, Status)> {
        self.wait().map(|status| (self.buffer.take(), status))
    }

    /// Asks for the operation not to take place, unless it has been matched. It must still be waited for, and its
    /// status then says which happened. A send gets its answer when the receiving endpoint next makes progress.
    pub fn cancel(&mut self) {
        self.raw.cancel();
    }

    /// The buffer, unless the request is active.
    #[inline]
    pub fn buffer(&self) -> Option<&B> {
        (!self.is_active()).then(|| self.buffer.get())
    }

    /// The buffer, unless the request is active.
    #[inline]
    pub fn buffer_mut(&mut self) -> Option<&mut B> {
        (!self.is_active()).then(|| self.buffer.get_mut())
    }

    /// The same request, which keeps its endpoint alive instead of borrowing it.
    pub fn detach(mut self) -> Request<'static, B> {
        let raw = self.raw.transfer(self.raw.group().share());
        let action = std::mem::replace(&mut self.action, Action::ReceiveMatched(None));
        let Request { lend, on_device, is_active, .. } = self;
        let (buffer, layout, failure) = (self.buffer.hand_over(), self.layout.take(), self.failure.take());
        Request { buffer, layout, lend, action, on_device, is_active, failure, raw }
    }

    /// Lets a send go on with its buffer, and takes a receive's back.
    #[cold]
    fn let_go(&mut self) {
        self.raw.free(&mut || {
            self.on_device = false;
            Box::new(self.buffer.hand_over())
        });
        if let Action::ReceiveMatched(Some(message)) = &self.action {
            self.raw.group().discard(message);
        }
        let _failure_is_recorded = self.order_buffer();
    }
}

impl<B: Buffer + Send + 'static> Completion for Request<'_, B> {}

impl<B: Buffer + Send + 'static> Started for Request<'_, B> {
    #[inline]
    fn group(&self) -> &Group {
        self.raw.group()
    }

    #[inline]
    fn is_active(&self) -> bool {
        self.is_active
    }

    #[inline]
    fn poll(&mut self) -> bool {
        self.raw.is_ready()
    }

    #[inline]
    fn outcome(&mut self) -> Result<()> {
        self.end_and_remember()
    }

    #[inline]
    fn complete(&mut self) -> Result<()> {
        self.end_and_remember()
    }

    #[inline]
    fn status(&self) -> Status {
        self.raw.status()
    }

    fn explain(&mut self) {
        self.raw.explain();
    }

    #[inline]
    fn starts_batch(&self) -> bool {
        self.raw.is_open()
    }

    #[inline(always)]
    fn complete_in(&mut self, batch: &mut Batch) -> bool {
        let is_done = !self.on_device && self.raw.wait_in(batch);
        self.is_active &= !is_done;
        is_done
    }
}

impl<B: Buffer + Send + 'static> Drop for Request<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if self.raw.is_open() || matches!(self.action, Action::ReceiveMatched(Some(_))) {
            self.let_go();
        }
    }
}

impl<B: Buffer + Send + 'static> fmt::Debug for Request<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.is_active() { "active" } else { "inactive" };
        write!(f, "Request of rank {}, {state}", self.raw.group().rank)
    }
}
