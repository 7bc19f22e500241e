//! One call on a channel: it agrees on the channel, makes its slots if they are lacking or too small, and enqueues steps.
#![allow(unsafe_code)]

use std::future::poll_fn;
use std::hash::BuildHasher;
use std::pin::pin;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::algorithms::{Problem, SHORT, capacities};
use super::channels::{Channel, Channels, KnownSteps, Turn};
use super::levels::{Level, MOST_MEMBERS};
use super::steps::{Place, Reduces, Step};
use crate::collective::operator::OperatorKind;
use crate::collective::signature::{CallSignature, Kind};
use crate::collective::workspace::Prepared;
use crate::comm::{Agreement, Call, Comm, fingerprint};
use crate::copy::reduce::{Arithmetic, Kernel};
use crate::cuda::Stream;
use crate::error::Result;
use crate::exchange::{Cliques, Membership};

/// The most that a rank's slots of one round hold together. A replay's may all be pinned, and its launches cost less.
const CHUNK: usize = 32 << 20;
const CAPTURED_CHUNK: usize = 8 << 20;
/// The smallest slots for calls that are not short, so that a channel seldom has to grow.
const LEAST_LONG: usize = 256 << 10;

/// Why a call on device data cannot run on a channel.
pub(in crate::collective) fn obstacle(
    signature: &CallSignature,
    comm: &Comm,
    is_captured: bool,
) -> Option<&'static str> {
    match signature.kind {
        _ if matches!(signature.operator, Some(OperatorKind::Commutative | OperatorKind::Ordered)) => {
            Some("its operator runs on the host")
        }
        Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter => None,
        Kind::Broadcast | Kind::Allgather | Kind::Alltoall if comm.size() > MOST_MEMBERS => {
            Some("only reductions can be, on more than 16 ranks")
        }
        // Messages send less between nodes, but a replay cannot.
        Kind::Broadcast | Kind::Allgather | Kind::Alltoall => {
            (!is_captured && comm.tree().spans_nodes()).then_some("it spans nodes")
        }
        _ => Some("only allreduce, reduce, reduce_scatter, broadcast, allgather and alltoall can be"),
    }
}

pub(in crate::collective) struct DeviceCall {
    turn: Turn,
    number: u64,
    /// The program's.
    stream: Arc<Stream>,
    capture: Option<u64>,
    is_blocking: bool,
    ignores_nodes: bool,
    /// What the slots of the first level should hold.
    capacity: usize,
    /// The room that it needs for partial results.
    pub scratch: usize,
}

fn problem<'a>(comm: &Comm, prepared: &'a Prepared, levels: &'a [Level]) -> Problem<'a> {
    let Prepared { signature, blocks, in_place, .. } = prepared;
    Problem { signature, blocks, in_place: *in_place, rank: comm.rank, size: comm.size(), levels }
}

impl DeviceCall {
    /// For the communicator's latest call, which has this `number`, on a `stream` that may be in a capture.
    pub fn new(
        (comm, channels): (&Comm, &Arc<Channels>),
        (number, prepared): (u64, &Prepared),
        (stream, capture): (&Arc<Stream>, Option<u64>),
        is_blocking: bool,
    ) -> Self {
        let (tree, CallSignature { operator, bytes, .. }) = (comm.tree(), prepared.signature);
        let ignores_nodes =
            tree.spans_nodes() && operator.is_none_or(|operator| operator.is_ordered() && !tree.is_in_rank_order());
        let levels = channels.levels(comm, ignores_nodes);
        let (problem, chunk) =
            (problem(comm, prepared, levels), if capture.is_some() { CAPTURED_CHUNK } else { CHUNK });
        let capacity = match problem.demand() {
            ..=SHORT => SHORT,
            demand => demand.next_power_of_two().max(LEAST_LONG).min((chunk / levels[0].widest) & !(SHORT - 1)),
        };
        let scratch = if problem.needs_scratch() { bytes.min(chunk) } else { 0 };
        let (turn, stream) = (channels.line_up(number), stream.clone());
        DeviceCall { turn, number, stream, capture, is_blocking, ignores_nodes, capacity, scratch }
    }

    /// Takes the agreement round, and says whether all ranks make this call on a channel. It is then this call's turn.
    pub async fn agree(&mut self, comm: &Comm, prepared: &Prepared) -> Result<bool> {
        let signature = FxBuildHasher.hash_one((prepared.digest, "on a channel", self.capture.is_some())) | 2;
        let mut agreement = Agreement::new(comm, prepared.signature.kind.name(), self.number, signature);
        // Short calls keep slots of their own, which no route stages in chunks.
        let kind = [self.is_blocking, self.capture.is_some(), self.ignores_nodes, self.capacity == SHORT];
        let (context, stream) = (self.stream.context().id(), self.stream.raw().addr());
        let id = agreement
            .sum(fingerprint([comm.rank, context, stream, u32::from_ne_bytes(kind.map(u8::from)) as usize]))
            .await?;
        if agreement.is_agreed() {
            self.turn.take(id).await;
        }
        Ok(agreement.is_agreed())
    }

    /// Sees to the channel, and gives the stream that the steps will run on. All ranks get the same error.
    pub async fn open(&mut self, comm: &Comm, prepared: &Prepared) -> Result<Arc<Stream>> {
        self.turn.channel.take_if(|channel| channel.wanted < self.capacity);
        if let (Some(channel), None) = (&self.turn.channel, self.capture) {
            return Ok(channel.cliques.stream().clone());
        }
        let mut call = Call::after_agreement(comm.clone(), prepared.signature.kind.name(), self.number);
        let channel = match self.turn.channel.take() {
            Some(channel) => channel,
            None => Box::new(Box::pin(self.connect(comm, &mut call)).await?),
        };
        let channel = self.turn.channel.insert(channel);
        if let Some(capture) = self.capture {
            Box::pin(channel.cliques.begin_capture(&mut call, (&self.stream, capture), prepared.digest)).await?;
        }
        Ok(channel.cliques.stream().clone())
    }

    /// Slots that do not fit are made smaller, which only means more chunks.
    async fn connect(&mut self, comm: &Comm, call: &mut Call) -> Result<Channel> {
        let (levels, mut capacity) = (self.turn.channels.levels(comm, self.ignores_nodes), self.capacity);
        loop {
            let slots = levels.iter().zip(capacities(levels, capacity));
            let memberships = Vec::from_iter(slots.map(|(level, bytes)| Membership { peers: level.peers(), bytes }));
            let own = || Stream::new(self.stream.context()).map(Arc::new);
            let stream = if self.is_blocking { Ok(self.stream.clone()) } else { own() };
            match Cliques::connect(call, stream, &memberships, self.capture.is_some()).await {
                Ok(cliques) => {
                    return Ok(Channel { cliques, capacity, wanted: self.capacity, steps: KnownSteps::default() });
                }
                Err(error) if capacity == SHORT || !comm.runtime().is_sound() => return Err(error),
                Err(_) => capacity = (capacity / 4).next_multiple_of(SHORT),
            }
        }
    }

    /// Enqueues the steps on the channel that is [open](Self::open), and gives the bytes that they send.
    ///
    /// # Safety
    /// The send, receive and scratch areas at `bases` must fit the call, and be valid until the steps have run.
    pub async unsafe fn enqueue(
        &mut self,
        comm: &Comm,
        prepared: &Prepared,
        kernel: &Kernel,
        bases: [u64; 3],
    ) -> Result<usize> {
        let levels = self.turn.channels.levels(comm, self.ignores_nodes);
        let Channel { cliques, capacity, steps, .. } = &mut **self.turn.channel.as_mut().expect("it has been opened");
        let steps =
            steps.get((prepared.digest, prepared.in_place), || problem(comm, prepared, levels).steps(*capacity));
        let (stream, mean) = (cliques.stream().clone(), prepared.mean);
        let mut work = pin!(async {
            for Step { rounds, reduces, sources, destinations, jobs } in steps {
                cliques.admit(rounds).await?;
                let arithmetic = reduces.map_or(Arithmetic::COPY, |Reduces { is_first, is_last }| {
                    Arithmetic::of(prepared.combine).over(mean.map_or(1.0, |mean| mean.divisor(is_first, is_last)))
                });
                let mut launch = kernel.prepare(arithmetic, jobs);
                let locate = |addresses: &mut [u64], places: &[Place], slots: &[u64]| {
                    addresses.iter_mut().zip(places).for_each(|(address, it)| *address = it.address(bases, slots));
                };
                cliques.launch(rounds, launch.blocks(), |(waits, incoming), (posts, outgoing)| {
                    (launch.waits, launch.posts) = (waits, posts);
                    locate(&mut launch.sources, sources, incoming);
                    locate(&mut launch.destinations, destinations, outgoing);
                    // SAFETY: the caller's promise, and the steps were written for slots of this size.
                    unsafe { kernel.launch(&mut launch, &stream) }
                })?;
            }
            cliques.complete_sends().await
        });
        // Any thread may poll it, and must harm no capture.
        poll_fn(|task| stream.context().acquire(|| Ok(work.as_mut().poll(task)))?).await?;
        Ok(steps.iter().flat_map(|step| &step.rounds.posts).flat_map(|(_, bytes)| bytes).sum())
    }
}
