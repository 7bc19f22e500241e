//! Cliques: small groups in which every rank has a link to every other, and all of them send in every round.
//!
//! They lend slots to kernels that are no batches. One launch can end a round of one clique and start a round of the same
//! or another. A rank receives each round before it sends the next, so its messages are also its credits.
#![allow(unsafe_code)]

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use super::capture::{ONLY_EVENTS, UNWATCHED, separate_captures};
use super::graphs::Graphs;
use super::links::{Arrivals, Links};
use super::replay::{Aside, Neighbor, Replay};
use crate::comm::{Call, Comm};
use crate::config::SignalChoice;
use crate::cuda::{Capture, Signals, Stream};
use crate::error::{Error, Result};
use crate::p2p::ContextId;
use crate::transport::link::Usage;
use crate::transport::{Header, WHOLE};

/// This rank's place in one clique.
pub(crate) struct Membership {
    /// The other members, in order of rank. There are none if this rank is not in it.
    pub peers: Vec<usize>,
    /// The largest message.
    pub bytes: usize,
}

/// The rounds that one launch takes part in.
#[derive(Debug, Default)]
pub(crate) struct Rounds {
    /// The clique whose round it ends.
    pub waits: Option<usize>,
    /// The clique whose round it starts, and the bytes for each peer.
    pub posts: Option<(usize, Vec<usize>)>,
}

/// What a launch needs of a round: the signals, and each peer's slot.
pub(crate) type Side<'a> = (Signals, &'a [u64]);

enum Ends {
    Plain(Box<Links>),
    Replayed(Replay),
}

struct Clique {
    peers: Vec<usize>,
    ends: Ends,
    /// The rounds that have been started: ever, or else in the call that is being captured.
    started: u64,
    incoming: Vec<u64>,
    outgoing: Vec<u64>,
}

/// One rank's links in several cliques, for the kernels of one stream: plain ones, or captured ones. Their
/// rounds need the stream's context to be current.
pub(crate) struct Cliques {
    comm: Comm,
    stream: Arc<Stream>,
    cliques: Vec<Option<Clique>>,
    /// Where ranks tell each other that they have recorded the start of a round.
    recorded: ContextId,
    graphs: Graphs,
    /// The capture that the current call is in, and that call's signature.
    capture: (u64, u64),
}

const NAME: &str = "a device collective";

async fn until(mut is_done: impl FnMut() -> Result<bool> + Send) -> Result<()> {
    poll_fn(|_| is_done().map(|is_done| is_done.then_some(())).transpose().map_or(Poll::Pending, Poll::Ready)).await
}

impl Clique {
    fn unconnected(
        call: &Call,
        comm: &Comm,
        membership: &Membership,
        replays: Option<&Stream>,
    ) -> Result<(Self, Option<Aside>)> {
        let Membership { peers, bytes } = membership;
        let (mut incoming, mut outgoing, mut aside) = (vec![0; peers.len()], vec![0; peers.len()], None);
        let ends = match replays {
            None => {
                let mut links = Links::unconnected(call, comm.clone(), [peers; 2])?;
                links.rename(NAME);
                Ends::Plain(Box::new(links))
            }
            Some(stream) => {
                let neighbor = Neighbor { sent: *bytes, received: *bytes, shares_context: false };
                let neighbors = peers.iter().map(|&peer| (peer, neighbor)).collect();
                let (replay, made) = Replay::unlinked((comm, stream), neighbors, 0)?;
                (incoming, outgoing, aside) = (replay.slots(false).collect(), replay.slots(true).collect(), Some(made));
                Ends::Replayed(replay)
            }
        };
        Ok((Clique { peers: peers.clone(), ends, started: 0, incoming, outgoing }, aside))
    }

    async fn connect(&mut self, context_id: ContextId, bytes: usize, aside: Option<Aside>) -> Result<()> {
        match (&mut self.ends, aside) {
            (Ends::Replayed(replay), Some(aside)) => {
                replay.link(aside, context_id, NAME).await?;
                replay.arm(None).map(drop)
            }
            (Ends::Plain(links), _) => {
                let both = Vec::from_iter(self.peers.iter().map(|&peer| (peer, bytes)));
                // Nothing could overlap a detour, so the links need no bounce buffers.
                links.connect(context_id, [both.clone(), both], Usage::Messages).await.map(drop)
            }
            (Ends::Replayed(_), None) => unreachable!("a replay comes with its own stream"),
        }
    }
}

impl Cliques {
    /// Collective over the whole communicator, whose ranks all name equally many cliques and get the same error.
    pub async fn connect(
        call: &mut Call,
        stream: Result<Arc<Stream>>,
        memberships: &[Membership],
        is_captured: bool,
    ) -> Result<Self> {
        let mut comm = call.duplicate();
        comm.runtime().sweep();
        let unconnected = stream.and_then(|stream| {
            (comm.stream, comm.barred) = (Some(stream.clone()), 0);
            let replays = is_captured.then_some(&*stream);
            let one = |it: &Membership| (!it.peers.is_empty()).then(|| Clique::unconnected(call, &comm, it, replays));
            Ok((memberships.iter().map(|it| one(it).transpose()).collect::<Result<Vec<_>>>()?, stream))
        });
        let (unconnected, stream) = call.agree(unconnected).await?;
        let (recorded, graphs, mut outcome) = (call.step(), Graphs::default(), Ok(()));
        let mut all = Cliques { comm, stream, cliques: Vec::new(), recorded, graphs, capture: (0, 0) };
        for (membership, mut clique) in memberships.iter().zip(unconnected) {
            let context_id = call.step();
            // The members of later cliques wait for this rank, whatever has happened.
            if let Some((clique, aside)) = &mut clique {
                outcome = outcome.and(clique.connect(context_id, membership.bytes, aside.take()).await);
            }
            all.cliques.push(clique.map(|(clique, _)| clique));
        }
        call.agree(outcome).await.map(|()| all)
    }

    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    /// Collective. Opens a call with this `signature`, in the capture with this id that `origin` must still be in.
    pub async fn begin_capture(
        &mut self,
        call: &mut Call,
        (origin, capture): (&Stream, u64),
        signature: u64,
    ) -> Result<()> {
        let (comm, context) = (&self.comm, self.stream.context());
        let peers = Vec::from_iter(self.cliques.iter().flatten().flat_map(|clique| clique.peers.iter().copied()));
        let is_local = |peer: &&usize| comm.worker.address_table.local().contains(&comm.address(**peer));
        let heard = call.exchange(peers.iter().filter(is_local).map(|&peer| (peer, (context.id(), capture))).collect());
        let siblings = Vec::from_iter(heard.await?.into_iter().filter(|(_, (theirs, _))| *theirs == context.id()));
        let refusal = |why: &str| format!("{} cannot be captured in a CUDA graph: {why}", call.name);
        let (runtime, graphs) = (comm.runtime(), &mut self.graphs);
        let checked = context.acquire(|| {
            let signals = runtime.settings.signals;
            let apart = siblings.iter().find(|(_, (_, theirs))| *theirs != capture && signals != SignalChoice::Stamps);
            let Some(now) = Capture::of(origin).ok().filter(|now| now.id == capture) else {
                return Err(Error::invalid(refusal("its start and its finish must be in the same capture")));
            };
            if let Some((peer, _)) = apart {
                Err(Error::invalid(refusal(&separate_captures(comm.rank, *peer))))
            } else if signals == SignalChoice::Events && siblings.len() < peers.len() {
                Err(Error::invalid(refusal(&format!("rank {} {ONLY_EVENTS}", comm.rank))))
            } else if !runtime.stamps.can_watch(runtime, context)? {
                Err(Error::unsupported(refusal(UNWATCHED)))
            } else {
                graphs.hold(&now)
            }
        });
        self.capture = (capture, signature);
        self.cliques.iter_mut().flatten().for_each(|clique| clique.started = 0);
        call.agree(checked).await
    }

    fn clique(&mut self, index: usize) -> &mut Clique {
        self.cliques[index].as_mut().expect("a rank has rounds only where it has peers")
    }

    /// Waits until the peers have submitted what a launch will wait for, and the slots that it will fill are free.
    pub async fn admit(&mut self, rounds: &Rounds) -> Result<()> {
        let recorded = self.recorded;
        if let Some(Clique { peers, ends, incoming, .. }) = rounds.waits.and_then(|index| self.cliques[index].as_mut())
        {
            if let Ends::Plain(links) = ends {
                let has_all = || {
                    let Arrivals::Missing(link) = links.poll_arrivals(None, WHOLE, incoming)? else { return Ok(true) };
                    links.awaiting(None, link);
                    Ok(false)
                };
                until(has_all).await?;
            } else {
                for &peer in &*peers {
                    self.comm.receive_control::<()>(peer, recorded, NAME).await?;
                }
            }
        }
        match rounds.posts.as_ref().map(|(index, _)| self.clique(*index)) {
            Some(Clique { ends: Ends::Plain(links), outgoing, .. }) => until(|| links.poll_slots(outgoing)).await,
            _ => Ok(()),
        }
    }

    /// Has `launch` enqueue a kernel of so many blocks, for rounds that have been [admitted](Self::admit).
    pub fn launch(
        &mut self,
        rounds: &Rounds,
        blocks: u32,
        launch: impl FnOnce(Side, Side) -> Result<()>,
    ) -> Result<()> {
        let (stream, (capture, signature)) = (&*self.stream, self.capture);
        let side = |index: Option<usize>, is_post: bool| {
            let Some(clique) = index.and_then(|index| self.cliques[index].as_ref()) else {
                return Ok::<Side, Error>(Default::default());
            };
            let round = clique.started - u64::from(!is_post);
            let signals = match &clique.ends {
                Ends::Plain(links) => links.signals(is_post, round, blocks)?,
                Ends::Replayed(replay) => {
                    let signature = signature.wrapping_add(round);
                    let (signals, may_spin) =
                        if is_post { (replay.of_pack(signature), false) } else { replay.arm(Some(signature))? };
                    if !is_post {
                        self.comm.runtime().stamps.packs.follow(capture, stream)?;
                    }
                    // SAFETY: the signals are the replay's own, which the graph keeps.
                    unsafe { replay.stamps.bind(signals, may_spin, blocks, stream)? }
                }
            };
            Ok((signals, if is_post { &clique.outgoing[..] } else { &clique.incoming[..] }))
        };
        launch(side(rounds.waits, false)?, side(rounds.posts.as_ref().map(|(index, _)| *index), true)?)?;
        if let Some(Ends::Plain(links)) = rounds.waits.map(|index| &mut self.clique(index).ends) {
            links.release_slots()?;
        }
        rounds.posts.iter().try_for_each(|(index, bytes)| self.publish(*index, bytes))
    }

    fn publish(&mut self, index: usize, bytes: &[usize]) -> Result<()> {
        let Cliques { comm, stream, cliques, recorded, capture: (capture, signature), .. } = self;
        let Some(Clique { peers, ends, started, .. }) = &mut cliques[index] else { return Ok(()) };
        *started += 1;
        match ends {
            Ends::Plain(links) => links.publish(|link| Header { bytes: bytes[link] as u64, signature: 0 }),
            Ends::Replayed(replay) => {
                let length = |peer| peers.binary_search(&peer).map_or(0, |link| bytes[link] as u64);
                replay.learn(signature.wrapping_add(*started - 1), length);
                replay.pack.record(*capture, stream)?;
                peers.iter().try_for_each(|&peer| comm.send_control(peer, *recorded, &()))
            }
        }
    }

    /// Waits for the sends that might never finish if they were left to the background.
    pub async fn complete_sends(&mut self) -> Result<()> {
        let are_complete = || {
            self.cliques.iter_mut().flatten().try_fold(true, |all, clique| match &mut clique.ends {
                Ends::Plain(links) => Ok(links.poll_sends()? && all),
                Ends::Replayed(_) => Ok(all),
            })
        };
        until(are_complete).await
    }
}

impl Drop for Cliques {
    fn drop(&mut self) {
        self.comm.worker.fail_if_broken();
        let replay = |clique: Clique| if let Ends::Replayed(replay) = clique.ends { Some(replay) } else { None };
        let replays = self.cliques.drain(..).flatten().filter_map(replay).collect();
        std::mem::take(&mut self.graphs).defer_free(replays, &self.comm);
    }
}
