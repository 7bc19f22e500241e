//! Wireup: the control messages by which two ranks choose a route and set up a link.
//!
//! Each always answers the other, so both end with the same outcome.

use std::sync::Arc;

use super::connections::{ConnectionId, Wireup};
use super::eager_link::{EagerEnd, EagerReceiver, EagerSender, LONGEST_EAGER};
use super::engine::Engine;
use super::group::Group;
use super::match_key::ContextId;
use super::pipeline::{LinkEnd, Pipeline};
use super::protocol::ConnectionKey;
use super::rendezvous::Rendezvous;
use super::single_copy::{Offers, SingleCopy};
use super::slot_copy::SlotCopier;
use super::worker::Worker;
use crate::config::Route;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::DeviceProbe;
use crate::transport::link::{
    Answer, LinkContext, LinkParameters, Offer, Proposal, Receiver, Sender, Signaller, SlotEvents, Usage,
};
use crate::transport::packet::{AddressTable, PacketReceiver, PacketSender};

const WHAT: &str = "setting up a route";

/// The routes that were tried before the one that a link took, each with why it declined.
pub(crate) type Declined = Vec<(Route, String)>;

/// The receiver's next offer, or why it has none.
type Reply = Result<(Offer, Declined)>;

impl Worker {
    /// A worker whose connections are set up as below.
    pub fn new(
        address_table: Arc<AddressTable>,
        rank: u32,
        rx: PacketReceiver,
        tx: PacketSender,
        offers: Arc<Offers>,
        probe: Option<Arc<DeviceProbe>>,
    ) -> Arc<Self> {
        let rendezvous =
            Rendezvous::new(address_table.clone(), rank, SingleCopy::new(address_table.clone(), rank, offers));
        let engine = Engine::new(&address_table, rendezvous);
        Worker::with_engine(address_table, rank, (rx, tx), (engine, wire_connection), probe)
    }
}

/// The first connection for short messages between two GPUs brings their eager link along.
fn wire_connection(worker: Arc<Worker>, id: ConnectionId) -> Wireup {
    let (context_id, bytes) = (ContextId::ROOT.part(("connection", id.key)), id.key.slot as usize);
    Box::pin(async move {
        let eager_sender = wire_eager_link(&worker, id, context_id.part("eager")).await?;
        let link = wire_link(&worker, id, context_id, bytes, Usage::Chunks).await?;
        let copier = link.copier(id)?;
        // The receiver made this link after it had added its end of the other, which can therefore be used now.
        if let Some(sender) = eager_sender {
            worker.lock().engine.eager_links.add_sender(id.peer, id.key.from_device, sender);
        }
        Ok(Pipeline::new(link.end, bytes, link.group.stream, link.events, copier))
    })
}

/// Adds the receiving end of an eager link, or gives the sending end, if the receiver wants one and a route has it.
async fn wire_eager_link(worker: &Arc<Worker>, id: ConnectionId, context_id: ContextId) -> Result<Option<EagerSender>> {
    let ConnectionKey { slot, from_device, to_device, origin } = id.key;
    if slot as usize > LONGEST_EAGER || from_device == 0 || to_device == 0 || origin != 0 {
        return Ok(None);
    }
    let (group, peer) = (Group::whole(worker.clone(), None), id.peer as usize);
    let is_wanted = if id.sends {
        group.receive_control(peer, context_id, WHAT).await?
    } else {
        let is_near = worker.address_table.may_map_device_of(id.peer);
        let is_wanted = is_near && worker.lock().engine.eager_links.admit(id.peer, from_device);
        group.send_control(peer, context_id, &is_wanted).map(|()| is_wanted)?
    };
    if !is_wanted {
        return Ok(None);
    }
    let Ok(mut link) = wire_link(worker, id, context_id, LONGEST_EAGER, Usage::Eager).await else {
        return worker.runtime().check().map(|()| None);
    };
    let (copiers, needs_events) = ([link.copier(id)?, link.copier(id)?], link.end.needs_events());
    let (Some(side), Some(events)) = (link.group.stream, link.events) else { return Ok(None) };
    let (events, runtime) = ((events, needs_events), worker.runtime().clone());
    match link.end {
        LinkEnd::Sender(end) => Ok(Some(EagerSender::new(EagerEnd::new((end, copiers), side, events, runtime)))),
        LinkEnd::Receiver(end) => {
            let receiver = EagerReceiver::new(EagerEnd::new((end, copiers), side, events, runtime));
            worker.lock().engine.eager_links.add_receiver(id.peer, from_device, receiver);
            Ok(None)
        }
    }
}

/// One end of a new link, with the group of its side stream.
struct Wired {
    end: LinkEnd,
    group: Group,
    events: Option<Arc<SlotEvents>>,
}

async fn wire_link(
    worker: &Arc<Worker>,
    id: ConnectionId,
    context_id: ContextId,
    bytes: usize,
    usage: Usage,
) -> Result<Wired> {
    // The peer waits for this end's part, so without its stream or its events the world cannot go on.
    let stream = worker.lock().engine.table.side_stream(id.device(), usage);
    let group = Group::whole(worker.clone(), stream.map_err(|error| worker.runtime().fail(error))?);
    let events = group.slot_events().map_err(|error| group.runtime().fail(error))?;
    let (peer, parameters) = (id.peer as usize, LinkParameters { bytes, paired: false, usage });
    let end = match id.sends {
        true => LinkEnd::Sender(group.connect(peer, context_id, parameters, events.as_ref()).await?.0),
        false => LinkEnd::Receiver(group.listen(peer, context_id, bytes, events.as_ref()).await?.0),
    };
    Ok(Wired { end, group, events })
}

impl Wired {
    fn copier(&self, id: ConnectionId) -> Result<SlotCopier> {
        let (sender, receiver) = match &self.end {
            LinkEnd::Sender(end) => (Some((id.peer as usize, end)), None),
            LinkEnd::Receiver(end) => (None, Some((id.peer as usize, end))),
        };
        let (runtime, stream) = (self.group.runtime(), self.group.stream.as_ref());
        let owner = (runtime, self.group.worker.rank);
        let signaller = Signaller::new(owner, stream, "a send", sender.into_iter(), receiver.into_iter());
        signaller.map(|signaller| SlotCopier::new(!id.sends, signaller)).map_err(|error| runtime.fail(error))
    }
}

impl Group {
    fn link_context<'a>(&'a self, peer: usize, slot_events: Option<&'a Arc<SlotEvents>>) -> LinkContext<'a> {
        let device = self.stream.as_ref().zip(slot_events);
        LinkContext {
            address_table: &self.worker.address_table,
            rank: self.worker.rank,
            peer: self.address(peer),
            device,
        }
    }

    fn permit(&self, route: Route) -> Result<()> {
        if !self.runtime().allows(route) {
            Err(Error::unsupported("SELVEDGE_ROUTES leaves it out"))
        } else if self.barred & (1 << route as u8) != 0 {
            Err(Error::unsupported(format!("rank {} is limited to other routes", self.rank)))
        } else {
            Ok(())
        }
    }

    /// Events for this rank's device links that move in step, if it has a stream.
    pub fn slot_events(&self) -> Result<Option<Arc<SlotEvents>>> {
        let export = self.runtime().has_node_peers() && self.runtime().allows(Route::Ipc);
        self.stream.as_ref().map(|stream| SlotEvents::new(stream.context(), export)).transpose()
    }

    /// The sending end of a link to rank `to`, which calls [`listen`](Self::listen) on the same context id. With `slot_events`
    /// its slots are for kernels on this rank's stream, and without them for the host.
    pub async fn connect(
        &self,
        to: usize,
        context_id: ContextId,
        parameters: LinkParameters,
        slot_events: Option<&Arc<SlotEvents>>,
    ) -> Result<(Sender, Declined)> {
        let (forth, back, link_context) =
            (context_id.part("forth"), context_id.part("back"), self.link_context(to, slot_events));
        let proposal = link_context.propose(parameters);
        self.send_control(to, forth, &proposal)?;
        proposal?;
        loop {
            let (offer, declined) = self.receive_control::<Reply>(to, back, WHAT).await??;
            let accepted = self.permit(offer.route).and_then(|()| link_context.accept(parameters, offer));
            self.send_control(to, forth, &accepted.as_ref().map(|(answer, _)| answer))?;
            if let Ok((answer, sender)) = accepted
                && (!answer.needs_confirming() || self.receive_control::<bool>(to, back, WHAT).await?)
            {
                return Ok((sender, declined));
            }
        }
    }

    /// The receiving end of a link from rank `from`, for messages of up to `bytes`.
    pub async fn listen(
        &self,
        from: usize,
        context_id: ContextId,
        bytes: usize,
        slot_events: Option<&Arc<SlotEvents>>,
    ) -> Result<(Receiver, Declined)> {
        let (forth, back, link_context) =
            (context_id.part("forth"), context_id.part("back"), self.link_context(from, slot_events));
        let proposal = self.receive_control::<Result<Proposal>>(from, forth, WHAT).await??;
        let mut declined = Declined::new();
        for &candidate in link_context.candidates() {
            let receiver = match self.permit(candidate.0).and_then(|()| link_context.offer(&proposal, bytes, candidate))
            {
                Err(refusal) => Err(refusal),
                Ok((offer, offered)) => {
                    self.send_control(from, back, &Reply::Ok((offer, declined.clone())))?;
                    let answer = self.receive_control::<Result<Answer>>(from, forth, WHAT).await?;
                    let confirms = answer.as_ref().is_ok_and(Answer::needs_confirming);
                    let receiver = answer.and_then(|answer| link_context.conclude(offered, answer));
                    if confirms {
                        self.send_control(from, back, &receiver.is_ok())?;
                    }
                    receiver
                }
            };
            match receiver {
                Ok(receiver) => {
                    tracing::info!(from, to = self.rank, bytes, route = %candidate.0, ?declined, "linked");
                    return Ok((receiver, declined));
                }
                Err(refusal) => declined.push((candidate.0, refusal.to_string())),
            }
        }
        let error = Error::from(ErrorKind::NoRoute { from, to: self.rank, declined });
        self.send_control(from, back, &Reply::Err(error.clone()))?;
        Err(error)
    }
}
