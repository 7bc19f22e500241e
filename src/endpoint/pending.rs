//! The request of a non-blocking collective call or constructor: a task on the worker, and the place for its result.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Endpoint;
use super::completion::{Completion, Started};
use crate::comm::Comm;
use crate::comm::Keep;
use crate::error::{Error, Result};
use crate::network::Subject;
use crate::os::{Pause, print};
use crate::p2p::Group;

/// A result, short of the hold on the world that background work must not have, and an error that is yet to be shown.
type Outcome<T> = Result<(Box<dyn FnOnce(Keep) -> T + Send>, Option<Error>)>;

/// A collective call that has been started. Any wait in the process advances it, so one thread can start a call on
/// each of several endpoints and then finish them all.
///
/// Dropping it lets the call go on unseen, since the other ranks count on it. In a stream capture, where
/// the graph would lack it, that fails the capture and the world.
#[must_use = "finish() gives the result"]
pub struct Pending<T> {
    outcome: Arc<Mutex<Option<Outcome<T>>>>,
    /// Whether no wait has reported its end.
    is_active: bool,
    /// Whether a capture needs its `finish`.
    pub(super) must_finish: bool,
    comm: Comm,
    keep: Keep,
}

impl<T> Pending<T> {
    /// Whether [`finish`](Self::finish) would return at once.
    pub fn test(&self) -> bool {
        self.comm.worker.advance();
        // A loop of tests is a wait, so it too advances the rest of the process.
        self.outcome.lock().is_some() || self.comm.runtime().help(Pause::Help).is_err()
    }

    /// Waits for the call to end, and gives its error. After that, [`finish`](Self::finish) hands back the buffers of
    /// a collective that was refused, unchanged.
    pub fn wait(&mut self) -> Result<()> {
        self.wait_and_read(Option::take)
    }

    fn wait_and_read(&mut self, read_fault: fn(&mut Option<Error>) -> Option<Error>) -> Result<()> {
        self.is_active = false;
        let fault = self.comm.worker.wait(|| {
            self.comm.worker.advance();
            Ok(self.outcome.lock().as_mut().map(|ended| match ended {
                Ok((_, fault)) => read_fault(fault),
                Err(error) => Some(error.clone()),
            }))
        })?;
        self.must_finish &= fault.is_none();
        self.comm.flush_sends().and(fault.map_or(Ok(()), Err))
    }

    /// Waits for the call to end. To keep its buffers after an error too, call [`wait`](Self::wait) first.
    pub fn finish(mut self) -> Result<T> {
        self.must_finish = false;
        self.wait()?;
        let (complete, _) = self.outcome.lock().take().expect("it has ended")?;
        Ok(complete(self.keep.clone()))
    }
}

impl<T> Drop for Pending<T> {
    #[inline]
    fn drop(&mut self) {
        if self.must_finish && self.comm.runtime().is_sound() {
            let cause = "a collective was started in a stream capture and dropped without its finish, so the graph would lack it";
            print(self.comm.runtime().fail(Error::invalid(cause)));
            self.comm.stream.iter().for_each(|stream| stream.invalidate_capture());
        }
    }
}

impl<T> Completion for Pending<T> {}

impl<T> Started for Pending<T> {
    fn group(&self) -> &Group {
        &self.comm
    }

    fn is_active(&self) -> bool {
        self.is_active
    }

    fn poll(&mut self) -> bool {
        self.comm.worker.advance();
        self.outcome.lock().is_some() || self.comm.runtime().check().is_err()
    }

    /// `wait_all` gives only the first error, so `finish` must find this one again.
    fn outcome(&mut self) -> Result<()> {
        self.wait_and_read(|fault| fault.clone())
    }
}

impl Endpoint {
    /// Starts `work`, whose result `complete` turns into what the program gets.
    pub(crate) fn start<U: Send + 'static, T: 'static>(
        &self,
        work: impl Future<Output = Result<U>> + Send + 'static,
        complete: fn(U, Keep) -> T,
    ) -> Pending<T> {
        self.spawn(async move { Ok((work.await?, None)) }, complete, None)
    }

    /// [`start`](Self::start), for a dense collective, which has something to hand back beside an error.
    pub(crate) fn start_owning<U: Send + 'static, T: 'static>(
        &self,
        work: impl Future<Output = Result<(U, Option<Error>)>> + Send + 'static,
        complete: fn(U, Keep) -> T,
    ) -> Pending<T> {
        self.spawn(work, complete, Some(self.comm.collectives()))
    }

    fn spawn<U: Send + 'static, T: 'static>(
        &self,
        work: impl Future<Output = Result<(U, Option<Error>)>> + Send + 'static,
        complete: fn(U, Keep) -> T,
        subject: Option<Subject>,
    ) -> Pending<T> {
        let outcome = Arc::new(Mutex::new(None));
        let (slot, doorbell) = (outcome.clone(), self.comm.worker.doorbell.clone());
        let task = Box::pin(async move {
            let outcome: Outcome<T> =
                work.await.map(|(value, fault)| (Box::new(move |keep| complete(value, keep)) as _, fault));
            *slot.lock() = Some(outcome);
            doorbell.iter().for_each(|doorbell| doorbell.ring());
        });
        self.comm.worker.spawn(task, subject);
        Pending { outcome, is_active: true, must_finish: false, comm: self.comm.clone(), keep: self.keep.clone() }
    }
}
