//! The links that CUDA graph replays of a plan run on. They are made at its first capture, and are apart from those of
//! plain rounds, so that replays, which the host never sees, can mix with those freely.
//!
//! Each neighbor gets a link in both directions, if only for the stamp. That proves the slot before last free, so a
//! pack never waits. Their addresses are in device memory, since the first pack is recorded before they are known.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;

use super::link_setup::{Link, link_all};
use super::schedule::Schedule;
use crate::comm::Comm;
use crate::config::Route;
use crate::cuda::pool::Paused;
use crate::cuda::{Signals, Stream, pool};
use crate::error::{Error, ErrorKind, Result};
use crate::os::Slots;
use crate::p2p::ContextId;
use crate::runtime::stamps::{Awaited, CapturedPack, Lists, Stamps, WaitingReplay};
use crate::transport::link::{LinkParameters, Receiver, Sender, SlotEvents, Usage};
use crate::transport::{ProxiedLinks, ReplayProxy};

/// A rank that the plan sends to or receives from, or a sibling that it compares captures with.
#[derive(Clone, Copy, Default)]
pub(super) struct Neighbor {
    /// The largest messages.
    pub sent: usize,
    pub received: usize,
    pub shares_context: bool,
}

/// The position of the slots' addresses: for each neighbor, a pair to send in and a pair to receive in.
const SLOTS: u32 = Lists::FIRST.next_multiple_of(2);

struct Linked {
    /// Until they are written to the device.
    lists: Option<Lists>,
    waits: u32,
    may_spin: bool,
    proxy: Option<ReplayProxy>,
    _ends: Vec<(Sender, Receiver)>,
    _waiting: Option<WaitingReplay>,
    _paused: Option<Paused>,
}

/// What the links are made on. Any thread may advance that work, and it must stay out of the capture.
pub(super) struct Aside(Comm, Arc<SlotEvents>);

pub(super) struct Replay {
    pub neighbors: BTreeMap<usize, Neighbor>,
    pub stamps: Arc<Stamps>,
    pub pack: Arc<CapturedPack>,
    own_slot: Option<Slots>,
    linked: Arc<Mutex<Option<Result<Linked>>>>,
}

impl Replay {
    /// Starts to make the links, which any wait then advances.
    pub fn begin(
        (comm, stream): (&Comm, &Stream),
        (context_id, name): (ContextId, &'static str),
        neighbors: BTreeMap<usize, Neighbor>,
        own_bytes: usize,
    ) -> Result<Self> {
        let (replay, Aside(aside, slot_events)) = Self::unlinked((comm, stream), neighbors, own_bytes)?;
        let (outcome, peers) = (Arc::downgrade(&replay.linked), replay.neighbors.clone());
        comm.spawn(async move {
            let is_abandoned = || outcome.strong_count() == 0 || aside.runtime().is_closing();
            let result =
                link_with_those_that_capture(&aside, (context_id, name), peers, &slot_events, is_abandoned).await;
            outcome.upgrade().inspect(|outcome| *outcome.lock() = Some(result));
        });
        Ok(replay)
    }

    pub fn unlinked(
        (comm, stream): (&Comm, &Stream),
        neighbors: BTreeMap<usize, Neighbor>,
        own_bytes: usize,
    ) -> Result<(Self, Aside)> {
        let (runtime, context, count) = (comm.runtime(), stream.context(), neighbors.len());
        // Besides the slots there are two lists, each with a count and a stamp of the proxy's.
        let stamps =
            Stamps::unconnected(runtime, stream, (SLOTS - Lists::FIRST) as usize + 4 * count + 2 * (count + 2))?;
        let own_slot = (own_bytes > 0).then(|| Slots::new(Some(context), 1, own_bytes)).transpose()?;
        let (pack, linked) = (runtime.stamps.packs.add(context)?, Arc::new(Mutex::new(None)));
        let mut aside = comm.clone();
        aside.stream = Some(Arc::new(Stream::new(context)?));
        let aside = Aside(aside, SlotEvents::new(context, false)?);
        Ok((Replay { neighbors, stamps: Arc::new(stamps), pack, own_slot, linked }, aside))
    }

    /// Makes the links, with neighbors that are all known to do the same now.
    pub async fn link(&self, Aside(comm, slot_events): Aside, context_id: ContextId, name: &str) -> Result<()> {
        let linked = link(&comm, (context_id, name), &self.neighbors, &slot_events).await?;
        *self.linked.lock() = Some(Ok(linked));
        Ok(())
    }

    /// Whether the links stand. It fails if they cannot be had.
    pub fn is_linked(&self) -> Result<bool> {
        self.linked.lock().as_ref().map_or(Ok(false), |linked| linked.as_ref().map(|_| true).map_err(Clone::clone))
    }

    /// `bases` with the slots of a replay in place of a plain round's.
    pub fn bases(&self, schedule: &Schedule, bases: &[u64]) -> Vec<u64> {
        let mut replayed = bases[..schedule.own_base()].to_vec();
        replayed.push(self.own_slot.as_ref().map_or(0, |slot| slot.address(0)));
        for (flow, is_sent) in [(&schedule.sends, true), (&schedule.receives, false)] {
            let linked = self.neighbors.keys().zip(self.slots(is_sent));
            replayed.extend(linked.filter(|(peer, _)| flow.peers().binary_search(peer).is_ok()).map(|(_, slot)| slot));
        }
        replayed
    }

    /// For each neighbor, the indirect address of the slots to send in, or of those to receive in.
    pub fn slots(&self, is_sent: bool) -> impl Iterator<Item = u64> {
        let positions = (SLOTS + if is_sent { 0 } else { 2 }..).step_by(4).take(self.neighbors.len());
        positions.map(|position| self.stamps.address(position) | Signals::INDIRECT)
    }

    pub fn of_pack(&self, signature: u64) -> Signals {
        let (posts, signature) = (SLOTS + 4 * self.neighbors.len() as u32, halve(signature));
        Signals { posts, signature, flags: Signals::STARTS_REPLAY, ..Signals::default() }
    }

    fn with_links<T>(&self, work: impl FnOnce(&mut Linked) -> T) -> T {
        let Some(Ok(linked)) = &mut *self.linked.lock() else { unreachable!("its links have been awaited") };
        work(linked)
    }

    /// Says how long the message to each peer is, in rounds with this signature.
    pub fn learn(&self, signature: u64, bytes: impl Fn(usize) -> u64) {
        self.with_links(|linked| linked.proxy.iter().for_each(|proxy| proxy.learn(halve(signature), &bytes)));
    }

    /// Lets replays run, once the links stand. Gives the signals of an unpack, and whether it can find one missing.
    /// Without a signature, they are for a round that is thrown away.
    pub fn arm(&self, signature: Option<u64>) -> Result<(Signals, bool)> {
        self.with_links(|Linked { lists, waits, may_spin, .. }| {
            lists.take().into_iter().try_for_each(|lists| self.stamps.connect(lists))?;
            let flags = Signals::ENDS_REPLAY | if signature.is_none() { Signals::ANY_SIGNATURE } else { 0 };
            Ok((
                Signals { waits: *waits, signature: signature.map_or(0, halve), flags, ..Signals::default() },
                *may_spin,
            ))
        })
    }
}

/// A stamp has room for half of a signature.
fn halve(signature: u64) -> u32 {
    (signature.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

/// A link that is given up half made can never be freed. So the work can be abandoned only until all neighbors are known
/// to capture too, and after that each pair of ranks either makes both its links or begins neither.
async fn link_with_those_that_capture(
    comm: &Comm,
    (context_id, name): (ContextId, &str),
    mut neighbors: BTreeMap<usize, Neighbor>,
    slot_events: &Arc<SlotEvents>,
    is_abandoned: impl Fn() -> bool,
) -> Result<Linked> {
    let (roll_call, peers) = (context_id.part("roll call"), Vec::from_iter(neighbors.keys().copied()));
    let gave_up =
        |rank| Error::peer_gone(format!("rank {rank} gave up its capture before its neighbors had begun theirs"));
    peers.iter().try_for_each(|&to| comm.send_control(to, roll_call, &()))?;
    let all_present = async {
        for &from in &peers {
            comm.receive_control::<()>(from, roll_call, name).await?;
        }
        Ok(())
    };
    let abandoned = poll_fn(|_| if is_abandoned() { Poll::Ready(Err(gave_up(comm.rank))) } else { Poll::Pending });
    let present = futures_lite::future::or(all_present, abandoned).await;
    peers.iter().try_for_each(|&to| comm.send_control(to, roll_call, &present.is_ok()))?;
    present?;
    let mut absent = None;
    for &from in &peers {
        if !comm.receive_control::<bool>(from, roll_call, name).await? {
            absent = neighbors.remove(&from).map(|_| gave_up(from));
        }
    }
    let linked = link(comm, (context_id, name), &neighbors, slot_events).await;
    agree(comm, (context_id, name), &neighbors, absent.map_or(linked, Err)).await
}

async fn link(
    comm: &Comm,
    (context_id, name): (ContextId, &str),
    neighbors: &BTreeMap<usize, Neighbor>,
    slot_events: &Arc<SlotEvents>,
) -> Result<Linked> {
    let parameters =
        neighbors.iter().map(|(&to, n)| (to, LinkParameters { bytes: n.sent, paired: true, usage: Usage::Replays }));
    let expected = neighbors.iter().map(|(&from, neighbor)| (from, neighbor.received));
    let (senders, receivers) =
        link_all(comm, context_id, (parameters.collect(), Some(slot_events)), (expected.collect(), Some(slot_events)))
            .await?;

    let (mut lists, mut posts, mut waits) = (Lists::default(), Vec::new(), Vec::new());
    let (mut ends, mut proxied, mut may_spin) = (Vec::new(), Vec::new(), false);
    // Whether what a kernel waits for takes CUDA calls of this very process.
    let mut needs_driver = false;
    lists.words((Lists::FIRST..SLOTS).map(|_| 0));
    for (Link { peer, end: sender, .. }, Link { end: receiver, .. }) in senders.into_iter().zip(receivers) {
        let (Some(out), Some(back)) = (&sender.stamped, &receiver.stamped) else {
            unreachable!("links for replays are stamped")
        };
        lists.words(out.slots.into_iter().chain(back.slots));
        posts.extend(out.stamp);
        let what = format!("the message from rank {peer} by {}, in a replay of {name}", receiver.path.route);
        let process = comm.worker.address_table.process_of(comm.address(peer));
        let awaited = back.awaited(comm.worker.rank, what).or_finalised(comm.runtime(), process);
        waits.extend(back.stamp.map(|stamp| (stamp, awaited)));
        may_spin |= back.may_spin;
        needs_driver |= back.may_spin && matches!(receiver.path.route, Route::Local | Route::CudaMpi);
        match (sender.path.route.uses_mpi(), receiver.path.route.uses_mpi()) {
            (false, false) => ends.push((sender, receiver)),
            (true, true) => {
                proxied.push(ProxiedLinks { peer, process, bytes: neighbors[&peer].sent as u64, sender, receiver });
            }
            _ => {
                let cause = format!("only one of the two links with rank {peer} could be had in shared memory");
                return Err(ErrorKind::System { action: "pin the slots of a replay".into(), cause }.into());
            }
        }
    }
    let mut proxy = None;
    if let Some(stream) = comm.stream.as_ref().filter(|_| !proxied.is_empty()) {
        let ranks = Vec::from_iter(proxied.iter().map(|link| link.peer));
        let (packed, arrived) = proxy.insert(ReplayProxy::new(comm.runtime(), stream.context(), proxied)?).stamps();
        let what = format!("the messages through MPI from ranks {ranks:?}, in a replay of {name}");
        posts.push(packed);
        waits.push((arrived, Awaited { endpoint: comm.worker.rank, what, is_gone: Box::new(|| false) }));
    }
    // The pack's list is there even if it is empty, since posting also counts the round.
    lists.words([posts.len() as u64].into_iter().chain(posts));
    let (_waiting, _paused) = (may_spin.then(|| WaitingReplay::new(comm.runtime())), needs_driver.then(pool::pause));
    Ok(Linked { waits: lists.waits(waits), lists: Some(lists), may_spin, proxy, _ends: ends, _waiting, _paused })
}

/// A neighbor whose own links stand would otherwise replay, and wait for this rank in vain.
async fn agree(
    comm: &Comm,
    (context_id, name): (ContextId, &str),
    neighbors: &BTreeMap<usize, Neighbor>,
    linked: Result<Linked>,
) -> Result<Linked> {
    let (context_id, mut trouble) = (context_id.part("outcome"), None);
    neighbors.keys().try_for_each(|&to| comm.send_control(to, context_id, &linked.as_ref().err()))?;
    for &rank in neighbors.keys() {
        let cause: Option<_> = comm.receive_control(rank, context_id, name).await?;
        trouble = trouble.or(cause.map(|cause| ErrorKind::Rank { rank, cause }.into()));
    }
    linked.and_then(|linked| trouble.map_or(Ok(linked), Err))
}
