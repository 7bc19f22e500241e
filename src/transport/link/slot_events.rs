//! Slot events: CUDA events that say when a stream has filled, or emptied, the slots of a message.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::parameters::IN_FLIGHT;
use crate::cuda::{Context, Event, IpcHandle, Stream};
use crate::error::{Error, Result};
use crate::runtime::stamps::Imported;

pub(super) type EventHandles = [IpcHandle; IN_FLIGHT as usize];

/// An event for each message in flight. Links that move in step share them, so a round records one event, not one a
/// peer. Credits keep an event from being recorded again before every reader has queued its wait.
#[derive(Debug)]
pub(crate) struct SlotEvents {
    events: [Event; IN_FLIGHT as usize],
    handles: Option<EventHandles>,
    /// How many messages the stream is known to be past.
    complete: AtomicU64,
    /// How often a [`EventWatch`] has asked the driver.
    queries: AtomicU64,
    /// Which events a peer's stream has been ordered after.
    awaited: [AtomicBool; IN_FLIGHT as usize],
}

/// One proxy's view of the slot events that it shares with others.
#[derive(Clone)]
pub(super) struct EventWatch {
    slot_events: Arc<SlotEvents>,
    /// The slot events' `queries` at this proxy's last look.
    seen: u64,
}

impl EventWatch {
    pub fn new(slot_events: Arc<SlotEvents>) -> Self {
        EventWatch { slot_events, seen: 0 }
    }

    /// Whether some proxy has seen the stream get past `message`.
    pub fn is_known_complete(&self, message: u64) -> bool {
        message < self.slot_events.complete.load(Ordering::Acquire)
    }

    /// Whether the stream is past `message`, which has been recorded. If another proxy has asked the driver since this
    /// one last looked, that answer stands. So a poll of all links makes one query, whatever the answer.
    pub fn is_complete(&mut self, message: u64) -> Result<bool> {
        let SlotEvents { complete, queries, .. } = &*self.slot_events;
        let seen = std::mem::replace(&mut self.seen, queries.load(Ordering::Relaxed));
        if seen == self.seen && !self.is_known_complete(message) {
            self.seen = queries.fetch_add(1, Ordering::Relaxed) + 1;
            if self.slot_events.event(message).is_complete()? {
                complete.fetch_max(message + 1, Ordering::Release);
            }
        }
        Ok(self.is_known_complete(message))
    }
}

impl SlotEvents {
    /// `export` makes them usable by other processes, if the driver allows it.
    pub fn new(context: &Context, export: bool) -> Result<Arc<Self>> {
        let exported = || Ok::<_, Error>([Event::exported(context)?, Event::exported(context)?]);
        Ok(Arc::new(match export.then(exported) {
            Some(Ok([(even, first), (odd, second)])) => Self::of([even, odd], Some([first, second])),
            _ => Self::of([Event::new(context)?, Event::new(context)?], None),
        }))
    }

    fn of(events: [Event; IN_FLIGHT as usize], handles: Option<EventHandles>) -> Self {
        let (complete, queries, awaited) = Default::default();
        SlotEvents { events, handles, complete, queries, awaited }
    }

    #[inline]
    pub(super) fn event(&self, message: u64) -> &Event {
        &self.events[(message % IN_FLIGHT) as usize]
    }

    #[inline]
    pub fn record(&self, message: u64, stream: &Stream) -> Result<()> {
        self.event(message).record(stream)
    }

    /// Whether the work before every record has run.
    pub fn have_fired(&self) -> Result<bool> {
        self.events.iter().try_fold(true, |all, event| Ok(all && event.is_complete()?))
    }

    /// Orders `stream` after a peer's record of `message`.
    #[inline]
    pub(super) fn order(&self, message: u64, stream: &Stream) -> Result<()> {
        self.awaited[(message % IN_FLIGHT) as usize].store(true, Ordering::Relaxed);
        stream.wait(self.event(message))
    }

    pub(super) fn handles(&self) -> Option<EventHandles> {
        self.handles
    }

    /// Another process's.
    pub(super) fn open(context: &Context, [even, odd]: &EventHandles) -> Result<Arc<Self>> {
        Ok(Arc::new(Self::of([Event::open(context, even)?, Event::open(context, odd)?], None)))
    }
}

impl Imported for SlotEvents {
    fn holds_up_a_stream(&self) -> bool {
        let is_late = |(event, awaited): (&Event, &AtomicBool)| {
            awaited.load(Ordering::Relaxed) && event.is_complete() == Ok(false)
        };
        self.events.iter().zip(&self.awaited).any(is_late)
    }
}
