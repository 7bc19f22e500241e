//! Link set-up: choosing the route, and building the two ends on it.
//!
//! The sender makes a [`Proposal`]. The receiver makes an [`Offer`] for each route in turn, and the sender gives an
//! [`Answer`]. The first route that both can build wins, and each that declines says why.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::context::{LinkContext, decline};
use super::device_ring::{Answer, DeviceRing, ProofCheck};
use super::direct::{DirectReceiver, DirectSender};
use super::ends::{LinkEnd, Receiver, Sender};
use super::handles::Handle;
use super::parameters::{IN_FLIGHT, LinkParameters, Path, Proposal, Usage};
use super::proxied_receiver::ProxiedReceiver;
use super::proxied_sender::ProxiedSender;
use super::proxy::{Proxy, Work};
use super::slot_events::SlotEvents;
use super::staging::{Access, StagingPipeline};
use super::stamped::{FRONT, Stamped};
use crate::config::Route;
use crate::cuda::Context;
use crate::error::Result;
use crate::network::Network;
use crate::os::{Segment, Slots};
use crate::transport::wire::{MOST_SLOTS, NetworkReader, NetworkSlots, NetworkWriter, Reader, Writer};
use crate::transport::wire::{Ring, RingEnd, RingReader, RingWriter};

/// MPI counts bytes in 32 bits, so longer messages are staged in chunks.
const LONGEST_TRANSFER: usize = 1 << 30;
/// Up to this size, even a CUDA-aware MPI is handed pinned host memory: it would mostly stage the message itself, with
/// a copy and a wait at each end.
pub(crate) const LONGEST_PINNED: usize = 32 << 10;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub route: Route,
    count: u64,
    chunk: Option<usize>,
    shares_context: bool,
    wire: WireOffer,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "one is made for each link, at set-up")]
enum WireOffer {
    /// Counters and slots in host memory. A proxied receiver frees its slots later than its replies would suggest.
    Ring {
        handle: Handle<Segment>,
        is_proxied: bool,
    },
    DeviceRing(DeviceRing),
    Network {
        tag: i32,
        device_slots: bool,
    },
}

/// A receiving end that awaits the sender's answer. Until then it owes the sender nothing, and can just be dropped.
pub(crate) struct Offered {
    path: Path,
    end: LinkEnd<DirectReceiver, ProxiedReceiver>,
    stamped: Option<Stamped>,
    check: Option<ProofCheck>,
}

impl<'a> LinkContext<'a> {
    pub fn propose(&self, parameters: LinkParameters) -> Result<Proposal> {
        let gpu = self.context().map(Context::uuid).transpose()?;
        Ok(Proposal { parameters, gpu, context: self.context().map(Context::id) })
    }

    /// The routes to try, each with whether its slots are on a device.
    pub fn candidates(&self) -> &'static [(Route, bool)] {
        match self.is_local() {
            true => &[(Route::Local, true), (Route::Local, false)],
            false => &[(Route::Ipc, true), (Route::Shm, false), (Route::CudaMpi, true), (Route::Mpi, false)],
        }
    }

    /// Builds the receiving end for one of the [`candidates`](Self::candidates), or says why not.
    pub fn offer(
        &self,
        proposal: &Proposal,
        expected: usize,
        (route, on_device): (Route, bool),
    ) -> Result<(Offer, Offered)> {
        let (parameters @ LinkParameters { bytes, paired, usage }, settings) =
            (proposal.parameters, self.runtime().settings);
        let devices = usize::from(proposal.gpu.is_some()) + usize::from(self.device.is_some());
        if bytes != expected {
            return decline(format!("the sender wants room for {bytes} bytes, and the receiver expects {expected}"));
        } else if on_device && devices < 2 {
            return decline("it is for device memory at both ends");
        } else if usage == Usage::Eager && (!on_device || route.uses_mpi()) {
            return decline("an eager message needs slots that both GPUs can reach");
        }
        let is_replayed = usage == Usage::Replays;
        let chunk = match route {
            Route::CudaMpi | Route::Mpi if is_replayed && bytes > LONGEST_TRANSFER => {
                return decline(format!("a replay sends at most {LONGEST_TRANSFER} bytes through MPI, not {bytes}"));
            }
            _ if is_replayed => None,
            // A few chunks at least, or nothing would overlap.
            _ if usage != Usage::Chunks && !on_device && devices > 0 && bytes > settings.direct_limit => {
                Some((bytes / MOST_SLOTS as usize).next_multiple_of(64 << 10).clamp(4096, settings.chunk))
            }
            Route::CudaMpi | Route::Mpi if bytes > LONGEST_TRANSFER => Some(LONGEST_TRANSFER / 64),
            _ => None,
        };
        let chunk = chunk.map(|chunk| chunk.min(LONGEST_TRANSFER));
        let (count, capacity) = chunk.map_or((IN_FLIGHT, bytes), |chunk| (MOST_SLOTS, chunk));
        let proxied = |reader: Box<dyn Reader>| {
            self.proxied(reader.slots().clone(), parameters, chunk, |access, events| {
                ProxiedReceiver::new(reader, access, bytes, events)
            })
        };
        let mut check = None;
        let (wire, (end, stamped)) = match route {
            Route::CudaMpi | Route::Mpi => {
                let device_slots = on_device && !is_replayed && bytes > LONGEST_PINNED.min(settings.direct_limit);
                let (network, slots) = self.network(route, device_slots, count, capacity)?;
                let reader = NetworkReader::new(network, self.peer_process(), slots)?;
                (WireOffer::Network { tag: reader.tag(), device_slots }, proxied(Box::new(reader))?)
            }
            _ if on_device => {
                let (ring, receiver, stamped);
                (ring, receiver, stamped, check) = DeviceRing::offer(self, proposal)?;
                (WireOffer::DeviceRing(ring), (LinkEnd::Direct(receiver), stamped))
            }
            _ => {
                let (ring, handle) = self.make_ring(front(usage) + Slots::room(count, capacity), devices > 0)?;
                let slots = ring.slots(front(usage), count, capacity);
                let stamped = self.stamp_ring(parameters, &ring, &slots, RingEnd::Writer)?;
                let (reader, is_proxied) = (RingReader::new(ring, slots), self.ring_needs_proxy(usage, chunk));
                let end = match is_proxied {
                    true => proxied(Box::new(reader))?,
                    false => (LinkEnd::Direct(DirectReceiver::new(reader, paired || is_replayed, None)), stamped),
                };
                (WireOffer::Ring { handle, is_proxied }, end)
            }
        };
        let shares_context = self.shares_context(proposal);
        let path = Path { route, chunk, detours: false, shares_context };
        Ok((Offer { route, count, chunk, shares_context, wire }, Offered { path, end, stamped, check }))
    }

    /// Builds the sending end of what was offered, or says why not.
    pub fn accept(&self, parameters: LinkParameters, offer: Offer) -> Result<(Answer, Sender)> {
        let Offer { route, count, chunk, shares_context, wire } = offer;
        let capacity = chunk.unwrap_or(parameters.bytes);
        if count != chunk.map_or(IN_FLIGHT, |_| MOST_SLOTS) || chunk.is_some_and(|c| c == 0 || c > LONGEST_TRANSFER) {
            return decline(format!("the receiver offered {count} slots of {capacity} bytes"));
        }
        let proxied = |writer: Box<dyn Writer>| {
            self.proxied(writer.slots().clone(), parameters, chunk, |access, events| {
                ProxiedSender::new(writer, access, events)
            })
        };
        let (usage, mut answer) = (parameters.usage, Answer::default());
        let (end, stamped) = match wire {
            WireOffer::Network { tag, device_slots } => {
                let (network, slots) = self.network(route, device_slots, count, capacity)?;
                proxied(Box::new(NetworkWriter::new(network, self.peer_process(), tag, slots)?))?
            }
            WireOffer::DeviceRing(ring) => {
                let (sender, stamped);
                (answer, sender, stamped) = DeviceRing::accept(self, parameters, ring)?;
                (LinkEnd::Direct(sender), stamped)
            }
            WireOffer::Ring { handle, is_proxied: needs_credits } => {
                let ring = self.open_ring(handle, front(usage) + Slots::room(count, capacity))?;
                let slots = ring.slots(front(usage), count, capacity);
                let stamped = self.stamp_ring(parameters, &ring, &slots, RingEnd::Reader)?;
                let paired = (parameters.paired && !needs_credits) || usage == Usage::Replays;
                match (RingWriter::new(ring, slots), self.ring_needs_proxy(usage, chunk)) {
                    (writer, true) => proxied(Box::new(writer))?,
                    (writer, false) => (LinkEnd::Direct(DirectSender::new(writer, paired, None, None)), stamped),
                }
            }
        };
        let detours = matches!(&end, LinkEnd::Direct(sender) if sender.can_detour());
        Ok((answer, Sender::new(Path { route, chunk, detours, shares_context }, end, stamped, self)))
    }

    /// Completes the receiving end, which can fail only if the answer [needs confirming](Answer::needs_confirming).
    pub fn conclude(&self, Offered { path, end, stamped, check }: Offered, answer: Answer) -> Result<Receiver> {
        let mut receiver = Receiver::new(path, end, stamped, self);
        if let (Some(end), Some(context), Some(packed)) = (receiver.direct(), self.context(), answer.packed) {
            end.follow(self.open_events(context, packed)?);
        }
        check.into_iter().try_for_each(|check| check.run(answer.proof)).map(|()| receiver)
    }

    /// No host code runs in a replay, so its kernels work on whole messages in a host ring's own slots.
    fn ring_needs_proxy(&self, usage: Usage, chunk: Option<usize>) -> bool {
        usage != Usage::Replays && (self.device.is_some() || chunk.is_some())
    }

    /// A host ring's stamp, if it is for replays.
    fn stamp_ring(
        &self,
        parameters: LinkParameters,
        ring: &Ring,
        slots: &Slots,
        other: RingEnd,
    ) -> Result<Option<Stamped>> {
        let pinned = (parameters.usage == Usage::Replays).then(|| self.pinned(slots)).transpose()?;
        let stamp = |slots: Slots| {
            Stamped::on_ring(parameters, &slots, Some(slots.address(0) - FRONT as u64), true, ring, other)
        };
        Ok(pinned.and_then(stamp))
    }

    fn pinned(&self, slots: &Slots) -> Result<Slots> {
        self.context().map_or_else(|| decline("a host endpoint replays no graph"), |context| slots.for_kernels(context))
    }

    /// A proxied end on a wire with these slots. `build` is told how the owner gets at the messages, and by which
    /// events it says when. Kernels use the wire's slots if those hold whole messages and can be pinned.
    fn proxied<D, P: Work>(
        &self,
        wire: Slots,
        LinkParameters { bytes, usage, .. }: LinkParameters,
        chunk: Option<usize>,
        build: impl FnOnce(Access, Option<Arc<SlotEvents>>) -> P,
    ) -> Result<(LinkEnd<D, P>, Option<Stamped>)> {
        let end = |work| LinkEnd::Proxied(Proxy::new(work, self.runtime(), self.address_table.doorbell(self.rank)));
        if usage == Usage::Replays {
            if !self.runtime().job.progresses_alone() {
                return decline("a proxy thread needs MPI_THREAD_MULTIPLE");
            }
            // The proxy thread owns the end as a host would, and kernels use the same slots.
            let stamped = Stamped::proxied(&self.pinned(&wire)?);
            return Ok((end(build(Access::InPlace(wire), None)), Some(stamped)));
        }
        let visible = self.context().map_or(Ok(wire.clone()), |context| wire.for_kernels(context));
        let access = match visible.inspect_err(|error| tracing::info!(%error, "staging through pageable memory")) {
            Ok(slots) if chunk.is_none() => Access::InPlace(slots),
            _ => Access::Staged(StagingPipeline::new(self.context(), bytes, chunk.unwrap_or(bytes).max(1))?),
        };
        Ok((end(build(access, self.device.map(|(_, events)| events.clone()))), None))
    }

    fn network(
        &self,
        route: Route,
        device_slots: bool,
        count: u64,
        capacity: usize,
    ) -> Result<(&'a Arc<dyn Network>, NetworkSlots<'a>)> {
        let Some(network) = &self.runtime().network else { return decline("the world has no MPI") };
        let device = self.context().filter(|_| device_slots);
        if route == Route::CudaMpi && !network.is_cuda_aware() {
            return decline("MPI does not confirm that it is CUDA-aware (SELVEDGE_CUDA_MPI=on says that it is)");
        }
        device.iter().try_for_each(|context| network.use_context(context))?;
        Ok((network, NetworkSlots { count, capacity, device, pinned_in: self.context() }))
    }
}

/// The room before a host ring's slots, where replays keep their stamp.
fn front(usage: Usage) -> usize {
    if usage == Usage::Replays { FRONT } else { 0 }
}
