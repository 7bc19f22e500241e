//! The stream that device work goes to, and its order against the streams of the arrays' libraries.
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use selvedge::cudarc::driver::CudaStream;
use selvedge::{Result, cuda};

use crate::error::{invalid, refused};

/// The handle that CUDA and DLPack have for the legacy default stream, which CUDA also takes null for.
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// Where an array's library works on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Producer {
    Stream(usize),
    /// It does not say, so on the stream that the program chose, if it chose one.
    Unnamed,
    /// On streams that the program cannot choose.
    Private,
}

impl FromPyObject<'_, '_> for Producer {
    type Error = PyErr;

    /// The numbers are those of `_interop.streams_of`.
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(match object.extract::<isize>()? {
            -1 => Producer::Unnamed,
            -2 => Producer::Private,
            handle => Producer::Stream(handle as usize),
        })
    }
}

#[derive(Default)]
pub struct Queue {
    /// If it is not set, the first device array settles it.
    stream: OnceLock<Arc<CudaStream>>,
    /// Whether the program named it.
    is_chosen: bool,
    /// Whether that array's own stream is taken, and not its GPU's default stream. Only for a single call.
    borrows: bool,
}

impl Queue {
    /// For a handle or a library's stream object, which the caller keeps alive.
    pub fn of(stream: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        let Some(stream) = stream else { return Ok(Queue::default()) };
        let handle = crate::interop(stream.py()).and_then(|it| it.call_method1("stream_handle", (stream,))?.extract());
        let handle: usize = handle.map_err(|cause| refused(stream.py(), "cannot use the stream", cause))?;
        // Until the program has picked a GPU, nothing says whose default stream it means.
        if handle <= LEGACY && cuda::current_gpu()?.is_none() {
            return Ok(Queue { is_chosen: true, ..Queue::default() });
        }
        // SAFETY: the program says that it is a stream.
        let stream = unsafe { cuda::wrap_stream(if handle == LEGACY { 0 } else { handle } as _)? };
        Ok(Queue { stream: stream.into(), is_chosen: true, borrows: false })
    }

    /// For one call.
    #[inline]
    pub fn for_call(stream: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        Ok(Queue { borrows: stream.is_none(), ..Queue::of(stream)? })
    }

    pub fn stream(&self) -> Option<&Arc<CudaStream>> {
        self.stream.get()
    }

    /// Whether a graph is capturing the stream. A broken GPU does not count, since host arrays can do without it.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.stream().is_some_and(|stream| handle(stream) != LEGACY && cuda::is_capturing(stream).unwrap_or(false))
    }

    /// The stream, for an array on this GPU.
    pub fn settle(&self, gpu: usize, producer: Producer) -> Result<&Arc<CudaStream>> {
        let stream = match (self.stream(), producer) {
            (Some(stream), _) => stream.clone(),
            // SAFETY: the producer has just named it as its current stream.
            (None, Producer::Stream(handle)) if self.borrows && handle > PER_THREAD => unsafe {
                cuda::wrap_stream(handle as _)?
            },
            (None, _) => cuda::default_stream(gpu)?,
        };
        let stream = self.stream.get_or_init(|| stream);
        match stream.context().ordinal() {
            own if own == gpu => Ok(stream),
            own => Err(invalid(format!("the array is on GPU {gpu}, but this work is bound to GPU {own}"))),
        }
    }

    /// Makes the producer wait for the work that `stream` holds. If it has no known stream, only the host can.
    pub fn hand_over(&self, stream: &Arc<CudaStream>, producer: Producer) -> Result<()> {
        let follower = match producer {
            Producer::Stream(own) if own == handle(stream) => return Ok(()),
            Producer::Unnamed if self.is_chosen => return Ok(()),
            Producer::Stream(follower) => Some(follower as _),
            Producer::Unnamed | Producer::Private => None,
        };
        // SAFETY: the producer named its stream during this call.
        unsafe { cuda::hand_over(stream, follower) }
    }
}

/// Makes `stream` wait for the work that the producer's stream holds, for a protocol that leaves this to its consumer.
pub fn take_over(stream: &Arc<CudaStream>, producer: Producer) -> Result<()> {
    match producer {
        // SAFETY: `stream` is alive.
        Producer::Stream(own) if own != handle(stream) => unsafe {
            cuda::hand_over(&beside(stream, own), Some(stream.cu_stream()))
        },
        _ => Ok(()),
    }
}

/// Whether `stream` is to be ordered against the producer. A graph cannot wait for work outside it, nor be waited for
/// while it is captured, so the program orders its launches itself.
pub fn is_ordered(stream: &Arc<CudaStream>, producer: Producer) -> Result<bool> {
    match handle(stream) {
        own if producer == Producer::Stream(own) => Ok(true),
        LEGACY if is_captured(stream, producer)? => Err(invalid(
            "the array's stream is capturing a CUDA graph, but this work goes to the default stream, which cannot be \
             captured: make the endpoint with world.endpoint(stream)",
        )),
        LEGACY => Ok(true),
        _ => Ok(!cuda::is_capturing(stream)? || is_captured(stream, producer)?),
    }
}

/// Whether a graph is capturing the stream of a producer on the GPU of `stream`.
pub fn is_captured(stream: &CudaStream, producer: Producer) -> Result<bool> {
    match producer {
        Producer::Stream(own) if own != LEGACY => cuda::is_capturing(&beside(stream, own)),
        _ => Ok(false),
    }
}

/// A producer's stream, in the context of `stream`, which gives a default stream's handle its meaning.
fn beside(stream: &CudaStream, producer: usize) -> Arc<CudaStream> {
    // SAFETY: the producer named it during this call, for an array on this GPU.
    unsafe { stream.context().wrap_borrowed_stream(producer as _) }
}

pub fn handle(stream: &CudaStream) -> usize {
    (stream.cu_stream() as usize).max(LEGACY)
}

/// Something of the library's for host arrays, and its twin for device arrays.
pub struct Twins<T> {
    pub host: T,
    device: OnceLock<T>,
    bind: fn(&T, &Arc<CudaStream>) -> Result<T>,
}

impl<T> Twins<T> {
    pub fn new(host: T, bind: fn(&T, &Arc<CudaStream>) -> Result<T>) -> Self {
        Twins { host, device: OnceLock::new(), bind }
    }

    #[inline]
    pub fn on(&self, stream: Option<&Arc<CudaStream>>) -> Result<&T> {
        match (stream, self.device.get()) {
            (None, _) => Ok(&self.host),
            (_, Some(device)) => Ok(device),
            (Some(stream), None) => (self.bind)(&self.host, stream).map(|twin| self.device.get_or_init(|| twin)),
        }
    }
}
