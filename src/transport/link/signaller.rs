//! The signaller: gathers the stamps of links that move in step, so that one launch waits for all or posts all.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::ends::{Receiver, Sender};
use super::parameters::IN_FLIGHT;
use super::stamped::number;
use crate::copy::Program;
use crate::cuda::{Signals, Stream};
use crate::error::Result;
use crate::runtime::Runtime;
use crate::runtime::stamps::{Lists, Stamps};

/// The positions of what a launch waits for and posts. An empty list has none.
#[derive(Clone, Copy)]
struct Half {
    waits: u32,
    posts: u32,
}

/// For messages whose numbers the host knows. Each wait is enqueued only once its stamp has been submitted.
pub(crate) struct Signaller {
    stamps: Option<Stamps>,
    pack: Half,
    /// The pack's posts in a round whose large messages take detours.
    detour_posts: u32,
    unpack: Half,
    may_spin: bool,
    stream: Arc<Stream>,
    runtime: Arc<Runtime>,
}

impl Signaller {
    /// For `endpoint`'s links with these ranks, if any has stamps. `name` is their call's.
    pub fn new<'a>(
        (runtime, endpoint): (&Arc<Runtime>, u32),
        stream: Option<&Arc<Stream>>,
        name: &str,
        senders: impl Iterator<Item = (usize, &'a Sender)>,
        receivers: impl Iterator<Item = (usize, &'a Receiver)>,
    ) -> Result<Option<Self>> {
        let senders = Vec::from_iter(senders.filter_map(|(to, end)| Some((to, end.stamped.as_ref()?, end.path))));
        let receivers =
            Vec::from_iter(receivers.filter_map(|(from, end)| Some((from, end.stamped.as_ref()?, end.path))));
        let Some(stream) = stream.filter(|_| senders.len() + receivers.len() > 0) else { return Ok(None) };
        let mut lists = Lists::default();
        let credits = senders.iter().filter_map(|(to, link, path)| {
            let what = format!("rank {to} to free a slot of {name}, by {}", path.route);
            Some((link.credit?, link.awaited(endpoint, what)))
        });
        let arrivals = receivers.iter().filter_map(|(from, link, path)| {
            let what = format!("the message of {name} from rank {from} by {}", path.route);
            Some((link.stamp?, link.awaited(endpoint, what)))
        });
        let posts = |detours: bool| {
            senders.iter().filter_map(move |(_, link, _)| link.detour.filter(|_| detours).or(link.stamp))
        };
        let pack = Half { waits: lists.waits(credits), posts: lists.stamps(posts(false)) };
        let detour_posts = lists.stamps(posts(true));
        let freed = receivers.iter().filter_map(|(_, link, _)| link.credit);
        let unpack = Half { waits: lists.waits(arrivals), posts: lists.stamps(freed) };
        Ok(Some(Signaller {
            stamps: Some(runtime.stamps.connected(stream, lists)?),
            may_spin: senders.iter().chain(&receivers).any(|(_, link, _)| link.may_spin),
            stream: stream.clone(),
            runtime: runtime.clone(),
            pack,
            detour_posts,
            unpack,
        }))
    }

    /// The signals of the pack of `message`.
    #[inline]
    pub fn of_pack(&self, message: u64, detours: bool) -> Signals {
        let waits = if message < IN_FLIGHT { 0 } else { self.pack.waits };
        let posts = if detours { self.detour_posts } else { self.pack.posts };
        let flags = Signals::CREDITS | Signals::ANY_SIGNATURE;
        Signals { waits, posts, flags, number: number(message), ..Signals::default() }
    }

    #[inline]
    pub fn of_unpack(&self, message: u64) -> Signals {
        let Half { waits, posts } = self.unpack;
        Signals { waits, posts, number: number(message), ..Signals::default() }
    }

    /// Enqueues signals of its own, around a batch if there is one.
    ///
    /// # Safety
    /// As for [`Program::run`].
    #[inline]
    pub unsafe fn launch(&self, signals: Signals, batch: Option<(&Program, &[u64])>) -> Result<()> {
        // SAFETY: the caller's promise, and the lists are kept until the stream has passed.
        self.stamps.iter().try_for_each(|stamps| unsafe { stamps.launch(signals, self.may_spin, batch, &self.stream) })
    }

    /// Completes signals of its own, for a launch of so many blocks that the caller makes next.
    #[inline]
    pub fn bind(&self, signals: Signals, blocks: u32) -> Result<Signals> {
        // SAFETY: the lists are kept until the stream has passed.
        let bind = |stamps: &Stamps| unsafe { stamps.bind(signals, self.may_spin, blocks, &self.stream) };
        self.stamps.as_ref().map_or(Ok(Signals::default()), bind)
    }

    /// [`launch`](Self::launch) on any stream of the context. Only one block ever spins, so it takes nothing from the
    /// quota that lets rounds wait in their own launches.
    ///
    /// # Safety
    /// As for [`Program::run`]. The launch must have run before the signaller drops, unless it is on that one's own
    /// stream. Two with batches must not run at once.
    pub unsafe fn launch_on(
        &self,
        mut signals: Signals,
        batch: Option<(&Program, &[u64])>,
        stream: &Stream,
    ) -> Result<()> {
        let Some(stamps) = &self.stamps else { return Ok(()) };
        if self.may_spin && batch.and_then(|(program, _)| program.on_device()?.blocks()) > Some(1) {
            // SAFETY: the caller's promise.
            unsafe { stamps.launch(Signals { posts: 0, ..signals }, false, None, stream)? };
            signals.waits = 0;
        }
        // SAFETY: the caller's promise.
        unsafe { stamps.launch(signals, false, batch, stream) }
    }

    /// Enqueues only the waits, or only the posts, for work that is no batch.
    pub fn launch_half(&self, signals: Signals, waits: bool) -> Result<()> {
        let half = if waits { Signals { posts: 0, ..signals } } else { Signals { waits: 0, ..signals } };
        // SAFETY: there is no batch.
        unsafe { self.launch(half, None) }
    }
}

impl Drop for Signaller {
    fn drop(&mut self) {
        self.runtime.drop_after(Some(&self.stream), self.stamps.take());
    }
}
