//! A round under CUDA stream capture: its two launches are recorded, and the host checks now what no replay can.
//!
//! Each rank tells its neighbors twice: what it is about to record, and then that it has. A refusal makes no call that
//! would invalidate the capture.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rustc_hash::FxBuildHasher;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::graphs::{Graphs, Kept};
use super::header::compare_headers;
use super::link_setup::Link;
use super::replay::{Neighbor, Replay};
use super::schedule::{Programs, Schedule};
use crate::comm::{Call, Comm};
use crate::config::SignalChoice;
use crate::cuda::{Capture, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::p2p::ContextId;
use crate::runtime::stamps::Sibling;
use crate::transport::Header;
use crate::transport::link::{Receiver, Sender};

pub(super) const UNWATCHED: &str = "no host memory could be pinned, so a kernel that waits could not be aborted";
pub(super) const ONLY_EVENTS: &str =
    "has SELVEDGE_SIGNALS=events, but only stamps can order a replay with other GPUs or processes";

pub(super) fn separate_captures(rank: usize, peer: usize) -> String {
    format!(
        "ranks {rank} and {peer} share a GPU but are in separate captures, and a kernel of one graph that waited for \
         the other could keep it from running. Capture both streams into one graph, with started calls, or give each \
         rank a GPU or a process"
    )
}

/// What a rank is about to record for one neighbor.
#[derive(Serialize, Deserialize)]
struct Intent {
    capture: u64,
    bytes: u64,
    signature: u64,
}

/// A captured round that has not been finished.
struct Unfinished {
    capture: u64,
    /// What each neighbor's intent must say of its message, until those have been checked.
    expected: Option<Vec<Header>>,
    is_packed: bool,
    /// The two control messages of each neighbor, as far as they have been taken.
    intents: Vec<Result<Intent>>,
    packs: Vec<Result<()>>,
}

/// A plan's captured rounds.
pub(super) struct Captures {
    comm: Comm,
    /// The call that made the plan.
    name: &'static str,
    context_id: ContextId,
    own_bytes: usize,
    /// Those that it has links with.
    neighbors: BTreeMap<usize, Neighbor>,
    sibling: Option<Sibling>,
    /// Why no round of the plan could be replayed.
    obstacle: Option<String>,
    graphs: Graphs,
    replay: Option<Replay>,
    unfinished: Option<Unfinished>,
    /// A capture that holds a pack whose unpack was refused.
    poisoned: Option<u64>,
}

impl Captures {
    pub fn new(call: &Call, comm: Comm, own_bytes: usize) -> Self {
        let (name, context_id) = (call.name, call.context_for("replays"));
        let (neighbors, sibling, obstacle, graphs, replay, unfinished, poisoned) = Default::default();
        Captures {
            comm,
            name,
            context_id,
            own_bytes,
            neighbors,
            sibling,
            obstacle,
            graphs,
            replay,
            unfinished,
            poisoned,
        }
    }

    /// Learns the plan's links, and says why no round with this rank in it could be replayed. Every rank does this before
    /// the plan's last agreement, so that each then knows its siblings.
    pub fn survey(&mut self, senders: &[Link<Sender>], receivers: &[Link<Receiver>]) -> Option<String> {
        for link in senders {
            let shares_context = link.end.path.shares_context;
            self.neighbors.insert(link.peer, Neighbor { sent: link.bytes, received: 0, shares_context });
        }
        for link in receivers {
            let neighbor = self.neighbors.entry(link.peer).or_default();
            (neighbor.received, neighbor.shares_context) = (link.bytes, link.end.path.shares_context);
        }
        self.sibling = self.join_siblings();
        let (rank, runtime) = (self.comm.rank, self.comm.runtime());
        let (mut needs_stamps, mut needs_proxy) = (false, false);
        for path in senders.iter().map(|link| link.end.path).chain(receivers.iter().map(|link| link.end.path)) {
            (needs_stamps, needs_proxy) = (needs_stamps || !path.shares_context, needs_proxy || path.route.uses_mpi());
        }
        let why = if !needs_stamps {
            return None;
        } else if self.comm.stream.is_none() {
            "is bound to the host, and so would not take part in a replay"
        } else if runtime.settings.signals == SignalChoice::Events {
            ONLY_EVENTS
        } else if needs_proxy && !runtime.network.iter().all(|network| network.progresses_alone()) {
            "sends through MPI, which a replay does from a proxy thread that needs MPI_THREAD_MULTIPLE"
        } else {
            return None;
        };
        Some(format!("rank {rank} {why}"))
    }

    /// The obstacle that the ranks have agreed on.
    pub fn set_obstacle(&mut self, obstacle: Option<String>) {
        self.obstacle = obstacle;
    }

    pub fn keep_memory(&mut self, memory: Kept) {
        self.graphs.keep_memory(memory);
    }

    /// For a plan with no links, whose rounds a graph captures as they are.
    #[cold]
    pub fn keep_programs(&mut self, programs: &Arc<Programs>) -> Result<()> {
        self.comm.stream.iter().try_for_each(|stream| self.graphs.keep(&Capture::of(stream)?, programs))
    }

    /// For a plan that is being dropped.
    pub fn defer_free(&mut self) {
        std::mem::take(&mut self.graphs).defer_free(Vec::from_iter(self.replay.take()), &self.comm);
    }

    fn join_siblings(&self) -> Option<Sibling> {
        let (comm, runtime) = (&self.comm, self.comm.runtime());
        let stream = comm
            .stream
            .as_ref()
            .filter(|_| !self.neighbors.is_empty() && runtime.settings.signals != SignalChoice::Stamps)?;
        // Context ids repeat in other address tables, and in the other groups of a split.
        let plan = FxBuildHasher.hash_one((self.context_id, Arc::as_ptr(&comm.worker.address_table), comm.address(0)));
        Some(runtime.stamps.siblings.join(plan, stream.context().id(), comm.rank))
    }

    pub fn refusal(&self, why: impl std::fmt::Display) -> Error {
        Error::invalid(self.refusal_text(why))
    }

    fn refusal_text(&self, why: impl std::fmt::Display) -> String {
        format!("a round of {} cannot be captured in a CUDA graph: {why}", self.name)
    }

    /// Records the pack. For a one-call exchange, which would wait for the neighbors anyway, it first makes sure that
    /// the unpack can follow.
    #[cold]
    pub fn pack(
        &mut self,
        schedule: &Schedule,
        programs: Result<&Arc<Programs>>,
        bases: &[u64],
        is_one_call: bool,
    ) -> Result<()> {
        let stream = self.comm.stream.clone().expect("only a stream captures");
        self.obstacle.iter().try_for_each(|why| Err(self.refusal(why)))?;
        let capture = Capture::of(&stream);
        self.abandon_unfinished(capture.as_ref().ok(), &stream)?;
        if self.replay.is_none() {
            let mut neighbors = self.neighbors.clone();
            for rank in self.sibling.iter().flat_map(Sibling::adjacent) {
                neighbors.entry(rank).or_default().shares_context = true;
            }
            let replay = Replay::begin((&self.comm, &stream), (self.context_id, self.name), neighbors, self.own_bytes);
            self.replay = Some(replay.map_err(|error| self.comm.runtime().fail(error))?);
        }
        let ready = capture.and_then(|capture| {
            let programs = programs?;
            if self.poisoned == Some(capture.id) {
                return Err(self.refusal("this capture already holds the start of a round whose finish was refused"));
            } else if !self.comm.runtime().stamps.can_watch(self.comm.runtime(), stream.context())? {
                return Err(Error::unsupported(self.refusal_text(UNWATCHED)));
            }
            self.graphs.keep(&capture, programs).map(|()| (capture.id, programs))
        });
        let capture = ready.as_ref().map_or(0, |(capture, _)| *capture);
        self.tell(|peer| {
            ready.as_ref().map(|_| Intent {
                capture,
                bytes: schedule.sends.bytes(peer),
                signature: schedule.sent_signature(),
            })
        })?;
        let expected =
            |&peer| Header { bytes: schedule.receives.bytes(peer), signature: schedule.expected_signature() };
        let expected = Some(self.replay().neighbors.keys().map(expected).collect());
        let mut round = Unfinished { capture, expected, is_packed: false, intents: Vec::new(), packs: Vec::new() };
        let packed = ready.and_then(|(_, programs)| {
            if is_one_call {
                self.hear_intents(&mut round)?;
            }
            let replay = self.replay();
            let batch = (&programs.pack, &replay.bases(schedule, bases)[..]);
            // SAFETY: the sources have been checked against the layouts, and the graph keeps the slots.
            unsafe { replay.stamps.launch(replay.of_pack(schedule.signature), false, Some(batch), &stream)? };
            round.is_packed = true;
            replay.pack.record(capture, &stream)
        });
        self.unfinished = Some(round);
        self.tell(|_| packed.as_ref())?;
        self.comm.flush_sends().and(packed)
    }

    /// Records the unpack of the round that [`pack`](Self::pack) began.
    #[cold]
    pub fn unpack(&mut self, schedule: &Schedule, programs: &Programs, bases: &[u64]) -> Result<()> {
        let stream = self.comm.stream.clone().expect("only a stream captures");
        let is_same_capture = |round: &Unfinished| Capture::of(&stream).is_ok_and(|now| now.id == round.capture);
        let Some(mut round) = self.unfinished.take_if(|round| round.is_packed && is_same_capture(round)) else {
            return Err(self.refusal("its start and its finish must be in the same capture"));
        };
        round.expected.iter_mut().flatten().for_each(|header| header.signature = schedule.expected_signature());
        self.hear_rest(&mut round).inspect_err(|_| self.poisoned = Some(round.capture))?;
        self.record_end(round.capture, Some((schedule, programs, bases)), &stream)
    }

    fn record_end(&self, capture: u64, unpack: Option<(&Schedule, &Programs, &[u64])>, stream: &Stream) -> Result<()> {
        let replay = self.replay();
        let schedule = unpack.map(|(schedule, ..)| schedule);
        schedule.inspect(|schedule| replay.learn(schedule.signature, |peer| schedule.sends.bytes(peer)));
        let armed = replay.arm(schedule.map(|schedule| schedule.signature));
        let (signals, may_spin) = armed.map_err(|error| self.comm.runtime().fail(error))?;
        self.comm.runtime().stamps.packs.follow(capture, stream)?;
        let batch = unpack.map(|(schedule, programs, bases)| (&programs.unpack, replay.bases(schedule, bases)));
        let batch = batch.as_ref().map(|(program, bases)| (*program, &bases[..]));
        // SAFETY: the destinations have been checked against the layouts, and the kernel checks each stamp's signature.
        unsafe { replay.stamps.launch(signals, may_spin, batch, stream) }
    }

    /// Hears out a round that was dropped or refused. If its pack is in this capture, its end is recorded too.
    fn abandon_unfinished(&mut self, capture: Option<&Capture>, stream: &Stream) -> Result<()> {
        let Some(mut round) = self.unfinished.take() else { return Ok(()) };
        let heard = self.hear_rest(&mut round);
        self.comm.runtime().check()?;
        if !round.is_packed || capture.is_none_or(|capture| capture.id != round.capture) {
            return Ok(());
        } else if heard.is_err() {
            self.poisoned = Some(round.capture);
            return Ok(());
        }
        self.record_end(round.capture, None, stream)
    }

    /// Whether [`unpack`](Self::unpack) has all that it needs of the neighbors.
    pub fn is_ready(&mut self) -> Result<bool> {
        let Some(mut round) = self.unfinished.take() else { return Ok(true) };
        let mut poll = || {
            let is_heard = self.poll_neighbors(&mut round.intents)? && self.poll_neighbors(&mut round.packs)?;
            Ok(is_heard && (round.intents.iter().any(Result::is_err) || self.replay().is_linked()?))
        };
        let is_ready = poll();
        self.unfinished = Some(round);
        is_ready
    }

    fn replay(&self) -> &Replay {
        self.replay.as_ref().expect("a captured round begins with it")
    }

    fn tell<'a, T: Serialize>(&self, message: impl Fn(usize) -> Result<T, &'a Error>) -> Result<()> {
        self.replay()
            .neighbors
            .keys()
            .try_for_each(|&peer| self.comm.send_control(peer, self.context_id, &message(peer)))
    }

    /// Adds the next control message of each neighbor in turn to `heard`, and says whether that has them all.
    fn poll_neighbors<T: DeserializeOwned>(&self, heard: &mut Vec<Result<T>>) -> Result<bool> {
        let call = format!("the capture of {}", self.name);
        for &rank in self.replay().neighbors.keys().skip(heard.len()) {
            let message = pin!(self.comm.receive_control::<Result<T>>(rank, self.context_id, &call));
            let Poll::Ready(message) = message.poll(&mut Context::from_waker(Waker::noop())) else { return Ok(false) };
            heard.push(message?.map_err(|cause| ErrorKind::Rank { rank, cause }.into()));
        }
        Ok(true)
    }

    /// Waits for a control message of every neighbor, whatever any of them says, and then fails if one is an error.
    fn hear<T: DeserializeOwned>(&self, heard: &mut Vec<Result<T>>) -> Result<Vec<T>> {
        self.comm.worker.wait(|| Ok(self.poll_neighbors(heard)?.then_some(())))?;
        self.comm.flush_sends()?;
        heard.drain(..).collect()
    }

    fn hear_intents(&self, round: &mut Unfinished) -> Result<()> {
        let Some(expected) = round.expected.take() else { return Ok(()) };
        let (intents, replay) = (self.hear(&mut round.intents)?, self.replay());
        let has_edges_only = self.comm.runtime().settings.signals != SignalChoice::Stamps;
        for ((intent, expected), (&peer, neighbor)) in intents.into_iter().zip(expected).zip(&replay.neighbors) {
            if neighbor.shares_context && has_edges_only && intent.capture != round.capture {
                return Err(self.refusal(separate_captures(self.comm.rank, peer)));
            }
            let sent = Header { bytes: intent.bytes, signature: intent.signature };
            compare_headers(&format!("a captured round of {}", self.name), (peer, sent), (self.comm.rank, expected))?;
        }
        self.comm.worker.wait(|| Ok(replay.is_linked()?.then_some(()))).map_err(|error| match error.kind() {
            ErrorKind::Failed { .. } | ErrorKind::Timeout { .. } => error,
            ErrorKind::PeerGone(_) => Error::peer_gone(self.refusal_text(error)),
            _ => Error::unsupported(self.refusal_text(error)),
        })
    }

    fn hear_rest(&self, round: &mut Unfinished) -> Result<()> {
        let intents = self.hear_intents(round);
        intents.and(self.hear(&mut round.packs).map(drop))
    }
}
