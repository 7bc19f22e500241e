//! The call states that a communicator keeps for reuse, and the entry point of blocking collectives.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::arguments::Arguments;
use super::call::{Buffers, Collective};
use super::device::Channels;
use crate::comm::Comm;
use crate::error::Result;
use crate::os::Lock;

const KEPT: usize = 16;

#[derive(Default)]
pub(crate) struct Pool {
    /// For blocking calls, which hold it throughout.
    first: Lock<Collective>,
    #[allow(clippy::vec_box, reason = "they are moved in and out on every call")]
    idle: Lock<Vec<Box<Collective>>>,
    /// The bytes that finished calls have sent to others: those that used `first`, and the rest.
    sent: [AtomicU64; 2],
    channels: Arc<Channels>,
}

/// Ends a call that panics, or the next would find the addresses of its blocks.
struct Unwinding<'a>(&'a mut Collective, &'a Comm);

impl Drop for Unwinding<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.end(self.1);
    }
}

impl Pool {
    pub fn bytes_sent(&self) -> u64 {
        self.sent.iter().map(|sent| sent.load(Relaxed)).sum()
    }

    /// Any blocking collective.
    ///
    /// # Safety
    /// The buffers must be lent until this returns.
    pub unsafe fn run(&self, comm: &Comm, arguments: &mut Arguments, buffers: Buffers) -> Result<()> {
        let (mut first, mut other) = (self.first.try_lock(), None);
        let call = match &mut first {
            Some(first) => &mut **first,
            None => &mut **other.insert(self.take()),
        };
        let unwinding = Unwinding(call, comm);
        // SAFETY: the caller's promise.
        let result = unsafe { unwinding.0.run_blocking((comm, &self.channels), arguments, buffers) };
        std::mem::forget(unwinding);
        // Only the lock's holder writes this count, which spares it an atomic sum.
        first.iter_mut().for_each(|call| self.sent[0].store(self.sent[0].load(Relaxed) + call.end(comm), Relaxed));
        other.into_iter().for_each(|call| self.give_back(comm, call));
        result
    }

    /// Begins any non-blocking collective, which [`Collective::run_started`] then carries out.
    pub fn start(&self, comm: &Comm, arguments: &mut Arguments, buffers: Buffers) -> Result<Box<Collective>> {
        let mut call = self.take();
        call.begin((comm, &self.channels), arguments, buffers, false).map(|()| call)
    }

    fn take(&self) -> Box<Collective> {
        self.idle.lock().pop().unwrap_or_default()
    }

    /// Ends a call.
    pub fn give_back(&self, comm: &Comm, mut call: Box<Collective>) {
        self.sent[1].fetch_add(call.end(comm), Relaxed);
        let mut idle = self.idle.lock();
        if idle.len() < KEPT {
            idle.push(call);
        }
    }
}
