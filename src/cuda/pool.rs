//! The pool of dropped device memory, IPC mappings, pinned memory and modules.
//!
//! Releasing any of these waits for the whole device, so no caller does it. What is dropped is kept for reuse, up to
//! `SELVEDGE_POOL_LIMIT` of each [`Kind`] in each context. Past that, a thread that nothing waits for releases the
//! oldest. A [pause] puts that off.

use std::any::Any;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult::{CUDA_ERROR_ALREADY_MAPPED, CUDA_ERROR_OUT_OF_MEMORY};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Context;
use crate::config::settings;
use crate::error::Result;

/// What the smallest spare counts for, which bounds their number.
const LEAST_BYTES: usize = 64 << 10;
/// How far past its limit the pool may grow during a pause.
const PAUSED_FACTOR: usize = 4;
/// How long the device may take to finish its work, and a stream or a peer to let go once it has.
pub(super) const DEVICE_PATIENCE: Duration = Duration::from_secs(60);
const PEER_PATIENCE: Duration = Duration::from_secs(1);
/// How long a closing world waits for releases.
const CLOSING_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Device,
    Imported,
    Pinned,
}

/// A resource that dropping releases. Its methods run with the pool locked.
pub(crate) trait Spare: Any + Send {
    /// Whether nothing uses it any more.
    fn is_idle(&self) -> bool {
        true
    }

    /// Whether another process has it mapped, or a graph holds it. It then cannot be released, and pushes no other out.
    fn is_lent(&self) -> bool {
        false
    }

    /// It is about to be released.
    fn leave(&self) {}
}

/// What one limit applies to.
#[derive(Clone, PartialEq)]
struct Class {
    context: Context,
    kind: Kind,
}

struct Entry {
    class: Class,
    bytes: usize,
    since: Instant,
    spare: Box<dyn Spare>,
}

/// An order to release spares until no more than `bytes` are left.
struct Trim {
    class: Class,
    bytes: usize,
}

struct Pool {
    /// In the order of their release.
    entries: Vec<Entry>,
    trims: Vec<Trim>,
    pauses: usize,
    /// How many calls of [`unless_paused`] are at work.
    guests: usize,
    has_thread: bool,
    /// Whether the thread may have something to release.
    is_busy: bool,
    releases: u64,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    entries: Vec::new(),
    trims: Vec::new(),
    pauses: 0,
    guests: 0,
    has_thread: false,
    is_busy: false,
    releases: 0,
});
static CHANGED: Condvar = Condvar::new();

fn limit() -> usize {
    settings().map_or(0, |settings| settings.pool_limit)
}

/// What is kept once the limit has been passed: less, so that the next drop calls for no release.
fn target() -> usize {
    limit() / 4 * 3
}

impl Pool {
    fn of(&self, class: &Class) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.class == *class)
    }

    fn bytes(&self, class: &Class) -> usize {
        self.of(class).map(|entry| entry.bytes).sum()
    }

    fn trim(&mut self, class: &Class, bytes: usize) {
        match self.trims.iter_mut().find(|trim| trim.class == *class) {
            Some(trim) => trim.bytes = bytes,
            None => self.trims.push(Trim { class: class.clone(), bytes }),
        }
        self.wake();
    }

    fn wake(&mut self) {
        if !self.trims.is_empty() {
            let spawn = || std::thread::Builder::new().name("selvedge-pool".into()).spawn(serve).is_ok();
            self.has_thread = self.has_thread || spawn();
            self.is_busy = self.has_thread;
            CHANGED.notify_all();
        }
    }

    /// The position of the next spare to release.
    fn surplus(&self, Trim { class, bytes, .. }: &Trim) -> Option<usize> {
        let mut own = self.entries.iter().enumerate().filter(|(_, entry)| entry.class == *class);
        if class.context.is_gone() {
            return own.next().map(|(index, _)| index);
        }
        let mut own = own.filter(|(_, entry)| !entry.spare.is_lent());
        let kept: usize = own.clone().map(|(_, entry)| entry.bytes).sum();
        own.find(|(_, entry)| kept > *bytes && entry.spare.is_idle()).map(|(index, _)| index)
    }
}

/// The life of the thread that releases.
fn serve() {
    let mut pool = POOL.lock();
    while !pool.trims.is_empty() {
        if let Some(index) = pool.trims.iter().find_map(|trim| pool.surplus(trim)) {
            let entry = pool.entries.remove(index);
            entry.spare.leave();
            pool.is_busy = true;
            MutexGuard::unlocked(&mut pool, || drop(entry));
            pool.releases += 1;
            CHANGED.notify_all();
            continue;
        }
        // What is left is in use. It is looked at less and less often, and in the end left to the next drop.
        let trims = std::mem::take(&mut pool.trims);
        let age = |trim: &Trim| pool.of(&trim.class).map(|entry| entry.since.elapsed()).min();
        let is_open = |trim: &Trim| pool.bytes(&trim.class) > trim.bytes && age(trim) < Some(DEVICE_PATIENCE);
        let trims = Vec::from_iter(trims.into_iter().filter(is_open));
        let nap = trims.iter().filter_map(age).min().map(|age| age / 4 + Duration::from_millis(1));
        (pool.trims, pool.is_busy) = (trims, false);
        CHANGED.notify_all();
        nap.map(|nap| CHANGED.wait_for(&mut pool, nap));
    }
    (pool.has_thread, pool.is_busy) = (false, false);
    CHANGED.notify_all();
}

/// Keeps a spare, and never calls the driver: the context may have been destroyed.
pub(super) fn add(context: &Context, kind: Kind, bytes: usize, spare: impl Spare) {
    let (class, mut pool) = (Class { context: context.clone(), kind }, POOL.lock());
    // One that is past the limit by itself must not push all the others out.
    let place = if bytes > limit() { 0 } else { pool.entries.len() };
    pool.entries
        .insert(place, Entry { class, bytes: bytes.max(LEAST_BYTES), since: Instant::now(), spare: Box::new(spare) });
}

/// Has what is past the limit released, and what the context held before it was last reset.
pub(super) fn enforce_limit(context: &Context, kind: Kind) {
    let (class, mut pool) = (Class { context: context.clone(), kind }, POOL.lock());
    if pool.bytes(&class) > limit().saturating_mul(if pool.pauses > 0 { PAUSED_FACTOR } else { 1 }) {
        pool.trim(&class, target());
    }
    let is_stale = |entry: &&Entry| entry.class.kind == kind && context.has_replaced(&entry.class.context);
    if let Some(stale) = pool.entries.iter().find(is_stale).map(|entry| entry.class.clone()) {
        pool.trim(&stale, 0);
    }
}

/// Keeps a spare, within the limit.
pub(crate) fn put(context: &Context, kind: Kind, bytes: usize, spare: impl Spare) {
    add(context, kind, bytes, spare);
    enforce_limit(context, kind);
}

/// The latest idle spare that `fits`.
pub(crate) fn take<T: Spare>(mut fits: impl FnMut(&T) -> bool) -> Option<T> {
    let mut pool = POOL.lock();
    let is_wanted =
        |entry: &Entry| (&*entry.spare as &dyn Any).downcast_ref().is_some_and(&mut fits) && entry.spare.is_idle();
    let index = pool.entries.iter().rposition(is_wanted)?;
    let spare: Box<dyn Any> = pool.entries.remove(index).spare;
    spare.downcast().ok().map(|spare| *spare)
}

/// The bytes that are past the limit, and have yet to be released.
pub(crate) fn excess(context: &Context, kind: Kind) -> usize {
    POOL.lock().bytes(&Class { context: context.clone(), kind }).saturating_sub(limit())
}

/// Calls `allocate`, and while that is short of memory, again after each release of a spare of these kinds.
pub(super) fn making_room<T>(context: &Context, kinds: &[Kind], mut allocate: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        let releases = POOL.lock().releases;
        let outcome = allocate();
        // The second is for a mapping whose exporter has been reset, and has given its address to other memory.
        let is_short =
            super::is_code(&outcome, CUDA_ERROR_OUT_OF_MEMORY) || super::is_code(&outcome, CUDA_ERROR_ALREADY_MAPPED);
        if !is_short || !await_release(context, kinds, releases) {
            return outcome;
        }
    }
}

/// Says whether the count of releases has moved on from `releases`.
fn await_release(context: &Context, kinds: &[Kind], releases: u64) -> bool {
    let classes = Vec::from_iter(kinds.iter().map(|&kind| Class { context: context.clone(), kind }));
    let (began, mut pool) = (Instant::now(), POOL.lock());
    let held = Vec::from_iter(classes.iter().filter(|class| pool.bytes(class) > 0));
    while pool.releases == releases {
        held.iter().for_each(|class| pool.trim(class, 0));
        CHANGED.wait_while_for(&mut pool, |pool| pool.is_busy && pool.releases == releases, DEVICE_PATIENCE);
        if pool.releases != releases || held.is_empty() || began.elapsed() >= PEER_PATIENCE {
            break;
        }
        MutexGuard::unlocked(&mut pool, || std::thread::sleep(Duration::from_millis(5)));
    }
    // Spares that are dropped from now on may stay.
    pool.trims.iter_mut().for_each(|trim| trim.bytes = trim.bytes.max(target()));
    pool.releases != releases
}

/// For a world of several processes that closes. Its peers may then reset their devices, which frees what they exported.
pub(crate) fn close_mappings() {
    let mut pool = POOL.lock();
    let mappings = pool.entries.iter().filter(|entry| entry.class.kind == Kind::Imported);
    Vec::from_iter(mappings.map(|entry| entry.class.clone())).iter().for_each(|class| pool.trim(class, 0));
    drop(pool);
    settle();
}

/// For a world that closes: gives releases a moment, since the program may then exit or destroy its contexts.
pub(crate) fn settle() {
    let mut pool = POOL.lock();
    pool.wake();
    CHANGED.wait_while_for(&mut pool, |pool| pool.is_busy || pool.guests > 0, CLOSING_PATIENCE);
    // Only a primary context's handle stays valid whatever the program does.
    pool.trims.retain(|trim| trim.class.context.is_primary());
}

/// Puts off the library's own waits for a whole device until it is dropped, as far as memory allows.
#[derive(Debug)]
#[must_use]
pub(crate) struct Paused(());

/// For as long as a kernel may wait for something that takes CUDA calls of this process. A release or a module's load
/// would wait behind that kernel, and may meanwhile hold a lock of the driver's that those calls need.
pub(crate) fn pause() -> Paused {
    let mut pool = POOL.lock();
    pool.pauses += 1;
    CHANGED.wait_while_for(&mut pool, |pool| pool.guests > 0, DEVICE_PATIENCE);
    Paused(())
}

/// For another background thread's call that may wait for the device. A pause waits for it to return.
pub(crate) fn unless_paused<T>(call: impl FnOnce() -> T) -> Option<T> {
    let mut pool = Some(POOL.lock()).filter(|pool| pool.pauses == 0)?;
    pool.guests += 1;
    let outcome = MutexGuard::unlocked(&mut pool, call);
    pool.guests -= 1;
    CHANGED.notify_all();
    Some(outcome)
}

impl Drop for Paused {
    fn drop(&mut self) {
        POOL.lock().pauses -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_keeps_other_background_calls_out() {
        let paused = pause();
        assert_eq!(unless_paused(|| 1), None);
        drop(paused);
        assert_eq!(unless_paused(|| 1), Some(1));
    }
}
