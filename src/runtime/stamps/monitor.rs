//! The page of mapped host memory through which waiting kernels report, and are told to abort.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;

use crate::config::Settings;
use crate::cuda::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::os::{Deadline, HostMemory, print};
use crate::runtime::failure::Failure;
use crate::runtime::job::Job;

const REPORTS: usize = 496;
/// A kernel that waits repeats its report far more often than this.
const SILENCE: Duration = Duration::from_secs(5);

#[repr(C)]
struct MonitorPage {
    abort: AtomicU64,
    /// The kernels' `Stop`, and the wait in which it came.
    stop: AtomicU64,
    stopped_in: AtomicU64,
    _apart: [u64; 13],
    reports: [AtomicU64; REPORTS],
}

/// What a stamp stands for.
pub(crate) struct Awaited {
    pub endpoint: u32,
    pub what: String,
    /// Whether its poster has let go of the link.
    pub is_gone: Box<dyn Fn() -> bool + Send>,
}

impl Awaited {
    /// For a replay, whose poster finishes its own replays before it says that it has called `MPI_Finalize`.
    pub fn until_finalised(self, job: &Arc<Job>, process: usize) -> Self {
        let (job, is_gone) = (job.clone(), self.is_gone);
        Awaited { is_gone: Box::new(move || is_gone() || job.has_finalised(process)), ..self }
    }
}

/// A report's parts: whose lists, which position in them, and the low bits of the round's number.
fn split(report: u64) -> (usize, u32, u32) {
    (((report >> 44) as usize).wrapping_sub(1), (report >> 24) as u32 & 0xfffff, report as u32 & 0xffffff)
}

struct LongWait {
    number: u32,
    began: Instant,
    seen: Instant,
    deadline: Deadline,
    /// The position whose poster had gone at the last look.
    deserted: Option<u32>,
}

#[derive(Default)]
struct Watched {
    awaited: Vec<(u32, Awaited)>,
    wait: Option<LongWait>,
}

impl Watched {
    fn find(awaited: &[(u32, Awaited)], position: u32) -> Option<&Awaited> {
        awaited.iter().find(|(at, _)| *at == position).map(|(_, awaited)| awaited)
    }

    fn check(&mut self, position: u32, number: u32, settings: &Settings) -> Result<()> {
        let Some(Awaited { endpoint, what, is_gone }) = Self::find(&self.awaited, position) else { return Ok(()) };
        let now = Instant::now();
        self.wait.take_if(|wait| wait.number != number || now - wait.seen > SILENCE);
        let fresh = || LongWait { number, began: now, seen: now, deadline: Deadline::default(), deserted: None };
        let (wait, who) = (self.wait.get_or_insert_with(fresh), format!("a kernel of endpoint {endpoint}"));
        wait.seen = now;
        // The first report may be older than the peer's last stamp, and the second is not.
        if std::mem::replace(&mut wait.deserted, is_gone().then_some(position)) == Some(position) {
            let fate = "that rank has dropped its end, or called MPI_Finalize";
            return Err(Error::peer_gone(format!("{who} is waiting for {what}, but {fate}")));
        }
        wait.deadline.check_time(settings, now - wait.began, &who, what)
    }
}

#[derive(Default)]
struct Shared {
    page: Mutex<Option<HostMemory>>,
    watched: Mutex<Slab<Watched>>,
}

#[derive(Default)]
pub(super) struct Monitor(Arc<Shared>);

impl Monitor {
    pub const BYTES: usize = size_of::<MonitorPage>();

    /// The page's address for kernels.
    pub fn pin(&self, context: &Context) -> Result<u64> {
        let mut page = self.0.page.lock();
        match &mut *page {
            Some(page) => page,
            none => none.insert(HostMemory::for_kernels(Self::BYTES, context)?),
        }
        .pin(context)
    }

    pub fn watch(&self) -> Watch {
        Watch { key: self.0.watched.lock().insert(Watched::default()), monitor: self.0.clone() }
    }

    /// Reports long waits, and fails the world for those that cannot end.
    pub fn look(&self, settings: &Settings, failure: &Failure) {
        self.with_page(|page| {
            let watched = &mut *self.0.watched.lock();
            if let Some((error, was_aborted)) = explain_stop(page, watched) {
                // The program hears only that a launch has failed, and may have failed the world with that already.
                let cause = failure.check().err().filter(|_| was_aborted);
                print(cause.unwrap_or_else(|| failure.fail(error)));
            }
            for word in page.reports.iter().filter(|word| word.load(Ordering::Relaxed) != 0) {
                let (key, position, number) = split(word.load(Ordering::Relaxed));
                word.store(0, Ordering::Relaxed);
                if let Some(watched) = watched.get_mut(key).filter(|_| failure.get().is_none()) {
                    watched.check(position, number, settings).map_err(|error| failure.fail(error)).ok();
                }
            }
        });
    }

    pub fn abort(&self) {
        self.with_page(|page| page.abort.store(1, Ordering::Release));
    }

    /// A thread that holds the lock may be in a CUDA call, behind the very kernel that is to be aborted.
    fn with_page(&self, work: impl FnOnce(&MonitorPage)) {
        if let Some(page) = self.0.page.try_lock().as_deref().and_then(Option::as_ref) {
            // SAFETY: the memory was made, zeroed, for a `MonitorPage`.
            work(unsafe { page.view(0) });
        }
    }
}

/// Why a kernel has stopped its stream, if one has since the last call, and whether it was told to.
fn explain_stop(page: &MonitorPage, watched: &Slab<Watched>) -> Option<(Error, bool)> {
    let why = Some(page.stop.load(Ordering::Acquire)).filter(|&why| why != 0)?;
    page.stop.store(0, Ordering::Relaxed);
    let (key, position, _) = split(page.stopped_in.load(Ordering::Relaxed));
    let awaited = watched.get(key).and_then(|watched| Watched::find(&watched.awaited, position));
    let what = awaited.map_or("a message", |awaited| &awaited.what);
    let error = match why {
        1 => ErrorKind::Interrupted(format!("a kernel was aborted while it waited for {what}")).into(),
        2 => Error::invalid(format!(
            "{what} was of other fields, or another call, than this rank's: the two are replaying different graphs"
        )),
        _ => Error::invalid(
            "a replay started a round before the last had finished: a graph holds a start without its finish, or two \
             graphs of one plan ran at once",
        ),
    };
    Some((error, why == 1))
}

/// One owner's entry with the monitor. It also keeps the page.
pub(super) struct Watch {
    key: usize,
    monitor: Arc<Shared>,
}

impl Watch {
    pub fn name(&self) -> u64 {
        self.key as u64 + 1
    }

    /// The abort word and this owner's report, in a page at `page`. Owners can share a report, since it is repeated.
    pub fn addresses(&self, page: u64) -> (u64, u64) {
        (page, page + (std::mem::offset_of!(MonitorPage, reports) + self.key % REPORTS * size_of::<u64>()) as u64)
    }

    pub fn describe(&self, awaited: Vec<(u32, Awaited)>) {
        let _dropped_unlocked = std::mem::replace(&mut self.monitor.watched.lock()[self.key].awaited, awaited);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _dropped_unlocked = self.monitor.watched.lock().remove(self.key);
    }
}
