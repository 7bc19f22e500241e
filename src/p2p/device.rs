//! Stream order for device messages, and bounce buffers for short device sends.
//!
//! A rendezvous's copies run on a side stream: after the work that was queued when it was posted, and before the work that
//! is queued once it has been seen to be complete. So it overlaps the kernels in between, and whichever thread advances a
//! started one never touches the program's stream. Each connection has a side stream of its own, since messages are matched
//! in any order: on a shared one, a message could queue behind a later one's fork, and so behind later kernels.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::eager_link::EagerSlot;
use crate::copy::{Data, usable_stream};
use crate::cuda::{Context, DeviceMemory, Event, Stream};
use crate::error::Result;
use crate::runtime::Runtime;
use crate::transport::link::Usage;

/// How many events a device keeps for reuse.
const SPARE_EVENTS: usize = 64;

/// Further connections share side streams. CUDA has no more hardware queues, and each stream can hold a waiting block.
const SIDE_STREAMS: usize = 32;

/// The longest device message that is buffered at its sender, and how many of them can be.
const BOUNCE_BYTES: usize = 64 << 10;
const BOUNCE_BUFFERS: usize = 32;

/// Whether the program can queue kernels between the posting of an operation and its wait.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timing {
    Blocking,
    Started,
}

/// Ties one operation to the stream that it was posted on.
pub(super) struct StreamOrder {
    index: usize,
    /// Its number among that device's operations.
    posting: u64,
    user: Arc<Stream>,
    /// Recorded at the posting, and again after the operation's copies.
    event: Event,
    /// Whether it has been recorded. A blocking call leaves that to its fork, which it may never need.
    is_marked: bool,
    /// The stream of its latest copies.
    side: Option<Arc<Stream>>,
    /// The eager message that a receive has matched, until that is unpacked.
    pub slot: Option<EagerSlot>,
}

impl StreamOrder {
    /// Which of the worker's devices it is on, from 1. The host is 0.
    pub fn device(&self) -> u16 {
        self.index as u16 + 1
    }

    pub fn user(&self) -> &Arc<Stream> {
        &self.user
    }

    /// Whether the program's stream may have gone on since the posting.
    pub fn is_marked(&self) -> bool {
        self.is_marked
    }

    /// Marks this point of the program's stream, unless an earlier one is.
    fn mark(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_marked, true) { Ok(()) } else { self.event.record(&self.user) }
    }

    /// Comes before each of the operation's copies on `side`. The context must be current.
    pub fn fork(&mut self, side: &Arc<Stream>) -> Result<()> {
        if self.side.as_ref().is_some_and(|used| Arc::ptr_eq(used, side)) {
            return Ok(());
        }
        self.mark()?;
        self.side.insert(side.clone()).wait(&self.event)
    }

    /// The side stream, if the operation has had copies.
    pub fn stream_used(&self) -> Option<&Arc<Stream>> {
        self.side.as_ref()
    }

    /// Comes after an operation's last copy.
    pub fn end_copies(&self) -> Result<()> {
        let Some(side) = &self.side else { return Ok(()) };
        let _entered = side.context().enter()?;
        self.event.record(side).inspect_err(|_| side.drain())
    }

    /// Orders the later work of the program's stream after the end of the operation's copies.
    pub fn join(&self) -> Result<()> {
        let Some(side) = &self.side else { return Ok(()) };
        let _entered = self.user.context().enter()?;
        side.join_at(&self.event, &self.user)
    }
}

struct BounceBuffers {
    /// They pack into them. Each with the latest posting that it follows, in falling order.
    streams: Vec<(Arc<Stream>, u64)>,
    _memory: DeviceMemory,
    /// The longest free first, each with the event that follows the copy out of it.
    free: VecDeque<(u64, Event)>,
}

impl BounceBuffers {
    fn new(context: &Context) -> Result<Self> {
        let memory = DeviceMemory::new(context, BOUNCE_BUFFERS * BOUNCE_BYTES)?;
        let addresses = (memory.address()..).step_by(BOUNCE_BYTES).take(BOUNCE_BUFFERS);
        let free = addresses.map(|address| Ok((address, Event::new(context)?))).collect::<Result<_>>()?;
        Ok(BounceBuffers { streams: vec![(Arc::new(Stream::new(context)?), 0)], _memory: memory, free })
    }

    /// A stream that follows no posting after this one, and so no later kernel.
    fn stream_for(&mut self, posting: u64, context: &Context) -> Result<Arc<Stream>> {
        let index = self.streams.partition_point(|&(_, latest)| latest > posting).min(BOUNCE_BUFFERS - 1);
        if index == self.streams.len() {
            self.streams.push((Arc::new(Stream::new(context)?), posting));
        }
        let (stream, latest) = &mut self.streams[index];
        *latest = posting.max(*latest);
        Ok(stream.clone())
    }
}

struct Device {
    context: Context,
    side_streams: Vec<Arc<Stream>>,
    /// Those of eager links, which are never shared.
    eager_streams: Vec<Arc<Stream>>,
    spare: Vec<Event>,
    bounce: Option<BounceBuffers>,
    postings: u64,
}

impl Device {
    fn keep_spare(&mut self, event: Event) {
        if self.spare.len() < SPARE_EVENTS {
            self.spare.push(event);
        }
    }
}

#[derive(Default)]
pub(super) struct Devices(Vec<Device>);

impl Devices {
    /// A side stream for a new link on a device. The host has none.
    pub fn side_stream(&mut self, device: u16, usage: Usage) -> Result<Option<Arc<Stream>>> {
        let Some(device) = usize::from(device).checked_sub(1).and_then(|index| self.0.get_mut(index)) else {
            return Ok(None);
        };
        if usage == Usage::Eager {
            device.eager_streams.push(Arc::new(Stream::new(&device.context)?));
            return Ok(device.eager_streams.last().cloned());
        }
        let streams = &mut device.side_streams;
        if streams.len() < SIDE_STREAMS && streams.iter().all(|stream| Arc::strong_count(stream) > 1) {
            streams.push(Arc::new(Stream::new(&device.context)?));
        }
        Ok(streams.iter().min_by_key(|stream| Arc::strong_count(stream)).cloned())
    }

    /// Marks this point of `user` as the earliest at which an operation may touch its memory.
    pub fn order(&mut self, user: Option<&Arc<Stream>>, timing: Timing) -> Result<Box<StreamOrder>> {
        let user = usable_stream(user, "a message")?;
        let context = user.context();
        let _entered = context.enter()?;
        let index = self.0.iter().position(|device| device.context == *context).unwrap_or(self.0.len());
        if index == self.0.len() {
            let (side_streams, eager_streams, spare) = Default::default();
            self.0.push(Device {
                context: context.clone(),
                side_streams,
                eager_streams,
                spare,
                bounce: None,
                postings: 0,
            });
        }
        let event = self.0[index].spare.pop().map_or_else(|| Event::new(context), Ok)?;
        self.0[index].postings += 1;
        let posting = self.0[index].postings;
        let mut order =
            StreamOrder { index, posting, user: user.clone(), event, is_marked: false, side: None, slot: None };
        if timing == Timing::Started {
            order.mark()?;
        }
        Ok(Box::new(order))
    }

    /// Joins an operation that has ended, and keeps its event.
    pub fn retire(&mut self, order: StreamOrder) -> Result<()> {
        order.join().map(|()| self.0[order.index].keep_spare(order.event))
    }

    /// Packs a send into a bounce buffer, if it fits one that is free, and gives that one's address.
    ///
    /// # Safety
    /// The data must stay valid until the copy has run.
    pub unsafe fn bounce(&mut self, data: &Data, order: &mut StreamOrder) -> Result<Option<u64>> {
        let device = &mut self.0[order.index];
        if data.bytes > BOUNCE_BYTES {
            return Ok(None);
        } else if device.bounce.is_none() {
            device.bounce = BounceBuffers::new(&device.context).ok();
        }
        let Some(buffers) = device.bounce.as_mut().filter(|buffers| !buffers.free.is_empty()) else { return Ok(None) };
        let stream = &buffers.stream_for(order.posting, &device.context)?;
        let Some((address, emptied)) = buffers.free.pop_front() else { return Ok(None) };
        device.context.acquire(|| {
            stream.wait(&emptied)?;
            order.fork(stream)?;
            // SAFETY: the caller's promise, and the data fits.
            unsafe { data.pack(0..data.bytes, address, Some(stream))? };
            order.event.record(stream)
        })?;
        device.keep_spare(emptied);
        Ok(Some(address))
    }

    /// Takes back the bounce buffer of a send whose last copy has been enqueued.
    pub fn free_bounce_buffer(&mut self, order: StreamOrder, address: u64) -> Result<()> {
        order.end_copies()?;
        if let Some(buffers) = &mut self.0[order.index].bounce {
            buffers.free.push_back((address, order.event));
        }
        Ok(())
    }

    /// Frees each device's memory, and then `kept`, once the side streams are done with them.
    pub fn free_deferred(&mut self, runtime: &Runtime, kept: impl Send + 'static) {
        let kept = Arc::new(Mutex::new(kept));
        for mut device in self.0.drain(..) {
            let mut streams = std::mem::take(&mut device.side_streams);
            streams.append(&mut device.eager_streams);
            streams.extend(device.bounce.iter().flat_map(|buffers| &buffers.streams).map(|(stream, _)| stream.clone()));
            let remains = Arc::new(Mutex::new((device, kept.clone())));
            streams.iter().for_each(|stream| runtime.drop_after(Some(stream), remains.clone()));
        }
    }
}
