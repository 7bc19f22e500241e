//! Working in step with another library that owns the streams.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUresult, CUstream};
use parking_lot::Mutex;

use super::{Capture, Context, DeviceMemory, Event, Stream, device, device_count, is_code};
use crate::error::Result;

/// The legacy default stream of a GPU's primary context, which CUDA's runtime uses unless told otherwise.
///
/// The thread's current context is left as it was, and the primary context is kept for good.
pub fn default_stream(ordinal: usize) -> Result<Arc<CudaStream>> {
    static STREAMS: Mutex<Vec<Arc<CudaStream>>> = Mutex::new(Vec::new());
    let mut streams = STREAMS.lock();
    // After a reset, the context has to be retained again.
    let is_live = |known: &&Arc<CudaStream>| !Context::new(known.context()).is_gone();
    if let Some(known) = streams.iter().filter(|known| known.context().ordinal() == ordinal).find(is_live) {
        return Ok(known.clone());
    }
    device_count()?;
    let mut before = null_mut();
    // SAFETY: the driver is present, and `before` outlives the call.
    unsafe { driver!(cuCtxGetCurrent(&mut before))? };
    let context = device(ordinal);
    // SAFETY: it was current a moment ago.
    unsafe { driver!(cuCtxSetCurrent(before))? };
    let stream = context?.default_stream();
    streams.push(stream.clone());
    Ok(stream)
}

/// Makes `follower` wait for the work that `stream` holds now. Without a follower, this thread waits.
///
/// # Safety
/// `follower` must be a live stream. The handle of a default stream means that of `stream`'s context.
pub unsafe fn hand_over(stream: &Arc<CudaStream>, follower: Option<CUstream>) -> Result<()> {
    let stream = Stream::user(stream);
    let _entered = stream.context().enter()?;
    let Some(follower) = follower else { return stream.synchronize() };
    let event = Event::new(stream.context())?;
    event.record(&stream)?;
    // SAFETY: the caller's promise, and the driver keeps an event that is still awaited.
    unsafe { driver!(cuStreamWaitEvent(follower, event.raw(), 0)) }
}

/// The address of new device memory, which the graph that is capturing `stream` keeps until it is destroyed.
pub fn graph_memory(stream: &Arc<CudaStream>, bytes: usize) -> Result<u64> {
    let stream = Stream::user(stream);
    let _entered = stream.context().enter()?;
    let capture = Capture::of(&stream)?;
    DeviceMemory::new(stream.context(), bytes)?.give_to(&capture)
}

/// Whether work that is put on `stream` now would not run: a graph is capturing the stream, or it is the legacy default
/// stream while a graph captures a blocking one. The context must be current.
pub(crate) fn is_suspended(stream: &Stream) -> Result<bool> {
    let is_capturing = stream.is_capturing();
    if is_code(&is_capturing, CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) { Ok(true) } else { is_capturing }
}

/// Whether the two are one stream, whose work is in order.
pub(crate) fn is_same(stream: &Stream, other: &Stream) -> bool {
    stream.raw() == other.raw() && stream.context() == other.context()
}
