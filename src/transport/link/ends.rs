//! The sending and the receiving end of a link, as their owners use them.

use std::sync::Arc;

use super::context::LinkContext;
use super::direct::{self, Closing, DirectReceiver, DirectSender};
use super::parameters::{Arrival, Path};
use super::proxied_receiver::ProxiedReceiver;
use super::proxied_sender::ProxiedSender;
use super::proxy::{Proxy, Work};
use super::stamped::Stamped;
use crate::config::Route;
use crate::cuda::Stream;
use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::transport::wire::{Header, Step};

pub(super) enum LinkEnd<D, P> {
    Direct(D),
    Proxied(Arc<Proxy<P>>),
}

/// Makes the drop of an end a deferred free, since the GPU, MPI or the peer may still be using it.
struct Held<D: Closing, P: Work> {
    end: Option<LinkEnd<D, P>>,
    runtime: Arc<Runtime>,
    stream: Option<Arc<Stream>>,
}

impl<D: Closing, P: Work> Held<D, P> {
    fn new(end: LinkEnd<D, P>, link: &LinkContext) -> Self {
        Held { end: Some(end), runtime: link.runtime().clone(), stream: link.stream().cloned() }
    }

    #[inline]
    fn end(&mut self) -> &mut LinkEnd<D, P> {
        self.end.as_mut().expect("taken only by drop")
    }
}

impl<D: Closing, P: Work> Drop for Held<D, P> {
    fn drop(&mut self) {
        match self.end.take() {
            Some(LinkEnd::Direct(mut end)) => {
                end.close();
                self.runtime.defer_free(self.stream.as_ref(), move |alone| end.is_finished(alone));
            }
            Some(LinkEnd::Proxied(proxy)) => {
                proxy.close();
                self.runtime.defer_free(self.stream.as_ref(), move |alone| proxy.is_finished(alone));
            }
            None => {}
        }
    }
}

/// The sending end. Calls on a device need its context entered.
pub(crate) struct Sender {
    pub path: Path,
    pub stamped: Option<Stamped>,
    held: Held<DirectSender, ProxiedSender>,
    lent: Option<u64>,
    /// Whether its proxy may be holding a message back.
    is_queued: bool,
}

impl Sender {
    pub(super) fn new(
        path: Path,
        end: LinkEnd<DirectSender, ProxiedSender>,
        stamped: Option<Stamped>,
        link: &LinkContext,
    ) -> Self {
        Sender { path, stamped, held: Held::new(end, link), lent: None, is_queued: false }
    }

    /// The address of the next message's slot, as the owner's executor knows it. It may be asked for again.
    #[inline]
    pub fn try_acquire(&mut self) -> Result<Step<u64>> {
        self.try_acquire_for(false)
    }

    /// [`try_acquire`](Self::try_acquire), for a message that `detours` through the bounce buffer if there is one.
    /// The owner then records its slot events.
    #[inline]
    pub fn try_acquire_for(&mut self, detours: bool) -> Result<Step<u64>> {
        if let Some(address) = self.lent {
            return Ok(Step::Ready(address));
        }
        let step = match self.held.end() {
            LinkEnd::Direct(end) => end.try_acquire(detours, None)?,
            LinkEnd::Proxied(proxy) => proxy.work(ProxiedSender::try_lend)?,
        };
        if let Step::Ready(address) = step {
            self.lent = Some(address);
        }
        Ok(step)
    }

    /// Whether a direct link would lend a slot now.
    pub fn has_free_slot(&mut self) -> bool {
        if let LinkEnd::Direct(end) = self.held.end() { end.has_free_slot() } else { false }
    }

    /// Whether the receiver of a direct link has given back the slot of `message`.
    pub fn is_released(&mut self, message: u64) -> bool {
        matches!(self.held.end(), LinkEnd::Direct(end) if end.is_released(message))
    }

    /// [`try_acquire`](Self::try_acquire) on an eager link, for a pack on any stream. It is asked once for a message.
    pub fn try_acquire_on(&mut self, stream: &Stream) -> Result<Step<u64>> {
        let LinkEnd::Direct(end) = self.held.end() else { return Err(not_direct()) };
        end.try_acquire(false, Some(stream))
    }

    /// Whether the owner must record its slot events before it publishes a message that takes no detour.
    pub fn needs_events(&mut self) -> bool {
        !matches!(self.held.end(), LinkEnd::Direct(end) if !end.needs_events())
    }

    /// Lets the receiver start on the first `part` (of `WHOLE`) of the acquired slot, if the link can.
    #[inline]
    pub fn publish_part(&mut self, header: Header, part: u64) {
        if let LinkEnd::Direct(end) = self.held.end() {
            end.publish_part(header, part);
        }
    }

    /// Sends the acquired slot on its way.
    #[inline]
    pub fn publish(&mut self, header: Header) -> Result<()> {
        self.lent = None;
        match self.held.end() {
            LinkEnd::Direct(end) => end.publish(header),
            LinkEnd::Proxied(proxy) => proxy.work(|end| end.push(header)).map(|is_queued| self.is_queued = is_queued),
        }
    }

    /// Sends what was published and has been packed since. An owner that polls calls it on all its senders in turn.
    #[inline]
    pub fn advance(&mut self) -> Result<()> {
        if self.is_queued
            && let LinkEnd::Proxied(proxy) = self.held.end()
        {
            self.is_queued = proxy.work(ProxiedSender::advance)?;
        }
        Ok(())
    }

    /// Whether what was published will arrive even if the owner makes no further call, or next launches a graph. A
    /// proxy's CUDA calls could queue behind a replay that waits for this very message's receiver.
    #[inline]
    pub fn is_self_sufficient(&mut self) -> Result<bool> {
        let (Held { end: Some(LinkEnd::Proxied(proxy)), runtime, stream }, route) = (&self.held, self.path.route)
        else {
            return Ok(true);
        };
        let needs_caller = route.uses_mpi() && !runtime.job.progresses_alone();
        let may_queue = stream.is_some() && runtime.stamps.replays_wait();
        if needs_caller || (may_queue && route == Route::CudaMpi) {
            return proxy.work(ProxiedSender::flush);
        }
        Ok(!may_queue || !proxy.work(ProxiedSender::advance)?)
    }
}

fn not_direct() -> Error {
    Error::protocol("an eager link that has a proxy")
}

/// Joins the two links with a peer that were made `paired`, before either is used. The peer must do the same.
pub(crate) fn pair(sender: &mut Sender, receiver: &mut Receiver) {
    match (sender.held.end(), receiver.held.end()) {
        (LinkEnd::Direct(sender), LinkEnd::Direct(receiver)) => direct::trade_slots(sender, receiver),
        (LinkEnd::Proxied(out), LinkEnd::Proxied(back)) => {
            back.inspect(|end| end.pair(out.inspect(|end| end.packed())))
        }
        _ => {}
    }
}

/// The receiving end. Calls on a device need its context entered.
pub(crate) struct Receiver {
    pub path: Path,
    pub stamped: Option<Stamped>,
    held: Held<DirectReceiver, ProxiedReceiver>,
    arrived: Option<Arrival>,
}

impl Receiver {
    pub(super) fn new(
        path: Path,
        end: LinkEnd<DirectReceiver, ProxiedReceiver>,
        stamped: Option<Stamped>,
        link: &LinkContext,
    ) -> Self {
        Receiver { path, stamped, held: Held::new(end, link), arrived: None }
    }

    pub(super) fn direct(&mut self) -> Option<&mut DirectReceiver> {
        if let LinkEnd::Direct(end) = self.held.end() { Some(end) } else { None }
    }

    /// Says that the next message is wanted, so that it is brought in while the owner does other things.
    #[inline]
    pub fn expect(&mut self) -> Result<()> {
        match self.held.end() {
            LinkEnd::Direct(_) => Ok(()),
            LinkEnd::Proxied(proxy) => proxy.work(ProxiedReceiver::expect),
        }
    }

    /// The next message, once at least `part` (of `WHOLE`) of each of its regions is there. It may be asked for
    /// again. On a device, the owner's stream is ordered after the message.
    #[inline]
    pub fn try_arrive(&mut self, part: u64) -> Result<Step<Arrival>> {
        if let Some(arrival) = self.arrived {
            return Ok(Step::Ready(arrival));
        }
        let (step, is_whole) = match self.held.end() {
            LinkEnd::Direct(end) => end.try_arrive(part)?,
            LinkEnd::Proxied(proxy) => (proxy.work(ProxiedReceiver::try_arrive)?, true),
        };
        if let Step::Ready(arrival) = step {
            self.arrived = is_whole.then_some(arrival);
        }
        Ok(step)
    }

    /// In place of [`try_arrive`](Self::try_arrive) on an eager link, whose owner hears of messages in another way, and
    /// takes them in any order: the slot of one that is published and not released, for an unpack on any stream.
    pub fn slot_on(&mut self, message: u64, stream: &Stream) -> Result<u64> {
        self.direct().ok_or_else(not_direct)?.slot_on(message, stream)
    }

    /// Whether a part of a message can arrive before the rest.
    pub fn takes_parts(&mut self) -> bool {
        self.direct().is_some_and(|end| end.takes_parts())
    }

    /// Whether the owner must record its slot events before each release.
    pub fn needs_events(&mut self) -> bool {
        match self.held.end() {
            LinkEnd::Direct(end) => end.needs_events(),
            LinkEnd::Proxied(proxy) => proxy.inspect(|end| end.needs_events()),
        }
    }

    /// Gives back the slot of the message that has wholly arrived.
    #[inline]
    pub fn release(&mut self) -> Result<()> {
        self.arrived = None;
        match self.held.end() {
            LinkEnd::Direct(end) => end.release(),
            LinkEnd::Proxied(proxy) => proxy.work(ProxiedReceiver::release),
        }
    }
}
