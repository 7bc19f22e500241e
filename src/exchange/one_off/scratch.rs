//! Scratch memory for one-off calls, which is kept between them so that a warm call allocates nothing.

use std::sync::Arc;

use crate::buffer::Memory;
use crate::comm::Comm;
use crate::copy::bound_stream;
use crate::cuda::{self, SideStream, Stream};
use crate::error::Result;
use crate::os::Slots;
use crate::runtime::Runtime;

/// Sizes are rounded up, so that counts that creep up do not allocate on every call: to a power of two below this, and
/// to a multiple of it above.
const GRAIN: usize = 8 << 20;

/// Memory on the host, or on a device for the work of one stream. Another stream could overtake that work.
pub(crate) struct Scratch {
    slots: Option<Slots>,
    capacity: usize,
    stream: Option<Arc<Stream>>,
    /// For calls that run beside the program's kernels.
    side_stream: Option<SideStream>,
    runtime: Arc<Runtime>,
}

impl Scratch {
    /// None yet: on the device of `stream`, or on the host.
    pub fn new(comm: &Comm, stream: Option<&Arc<Stream>>) -> Self {
        let runtime = comm.runtime().clone();
        Scratch { slots: None, capacity: 0, stream: stream.cloned(), side_stream: None, runtime }
    }

    #[inline]
    pub fn is_for(&self, stream: Option<&Arc<Stream>>) -> bool {
        match (&self.stream, stream) {
            (Some(own), Some(stream)) => cuda::is_same(own, stream),
            (own, stream) => own.is_none() && stream.is_none(),
        }
    }

    #[inline]
    pub fn memory(&self) -> Memory {
        if self.stream.is_some() { Memory::Device } else { Memory::Host }
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.slots.as_ref().map_or(0, |slots| slots.address(0))
    }

    /// The address of at least `bytes`. What was there before may be lost.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<u64> {
        if bytes > self.capacity {
            self.grow(bytes)?;
        }
        Ok(self.address())
    }

    #[cold]
    fn grow(&mut self, bytes: usize) -> Result<()> {
        self.free();
        self.runtime.sweep();
        let rounded =
            if bytes < GRAIN { bytes.next_power_of_two() } else { bytes.div_ceil(GRAIN).saturating_mul(GRAIN) };
        self.slots = Some(Slots::new(self.stream.as_deref().map(Stream::context), 1, rounded)?);
        self.capacity = rounded;
        Ok(())
    }

    /// Frees its memory if that is more than `bytes`.
    #[inline]
    pub fn limit(&mut self, bytes: usize) {
        if self.capacity > bytes {
            self.free();
        }
    }

    /// The memory goes once both streams are past their work so far.
    fn free(&mut self) {
        let Some(slots) = self.slots.take() else { return };
        self.side_stream.iter().for_each(|side_stream| self.runtime.drop_after(Some(side_stream), slots.clone()));
        self.runtime.drop_after(self.stream.as_ref(), slots);
        self.capacity = 0;
    }

    /// On a device, a side stream that goes on from this point of its stream.
    pub fn fork(&mut self) -> Result<Option<Arc<Stream>>> {
        let Some(stream) = &self.stream.clone() else { return Ok(None) };
        let side_stream = self.side_stream()?;
        self.side_stream.iter().try_for_each(|side_stream| side_stream.fork(stream)).map(|()| Some(side_stream))
    }

    /// On a device, a side stream that the caller orders. The memory is freed only after its work too.
    pub fn side_stream(&mut self) -> Result<Arc<Stream>> {
        let stream = bound_stream(self.stream.as_ref(), "a device buffer")?;
        Ok(Arc::clone(match &mut self.side_stream {
            Some(side_stream) => side_stream,
            none => none.insert(SideStream::new(stream.context())?),
        }))
    }

    /// Orders its stream's later work after the side stream's work so far.
    pub fn join(&self) -> Result<()> {
        self.side_stream.iter().zip(&self.stream).try_for_each(|(side_stream, stream)| side_stream.join(stream))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.free();
    }
}
