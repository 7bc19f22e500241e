//! Streams: a user's, or one of the library's own.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUresult, CUstreamCaptureStatus};

use super::{Context, Event, check};
use crate::error::Result;

#[derive(Debug)]
pub(crate) struct Stream {
    context: Context,
    raw: sys::CUstream,
    /// Keeps a user's stream alive. Without it, the stream is ours to destroy.
    user: Option<Arc<CudaStream>>,
}

// SAFETY: the driver allows a stream to be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn user(stream: &Arc<CudaStream>) -> Self {
        Stream { context: Context::new(stream.context()), raw: stream.cu_stream(), user: Some(stream.clone()) }
    }

    /// A stream for transfers, with no implicit order against any other. Its kernels are short and peers wait for
    /// them, so they go ahead of the program's.
    pub fn new(context: &Context) -> Result<Self> {
        /// The driver clamps it to the highest that there is.
        const PRIORITY: i32 = -100;
        let mut raw = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `raw` outlives the call.
        context.acquire(|| unsafe { driver!(cuStreamCreateWithPriority(&mut raw, flags, PRIORITY)) })?;
        Ok(Stream { context: context.clone(), raw, user: None })
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw
    }

    /// The user's handle, which buffers need to order themselves on this stream.
    pub fn cudarc(&self) -> Option<&Arc<CudaStream>> {
        self.user.as_ref()
    }

    /// Orders later work on this stream after the event's latest record.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { driver!(cuStreamWaitEvent(self.raw, event.raw(), 0)) }
    }

    /// Enqueues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges must stay valid, and free of other access, until the copy has run.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { driver!(cuMemcpyAsync(to, from, bytes, self.raw)) }
    }

    /// Whether all its work has run. Any thread may ask, whatever its context.
    pub fn query(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        self.context.acquire(|| match unsafe { sys::cuStreamQuery(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuStreamQuery", result).map(|()| true),
        })
    }

    /// Waits for a little work on a stream of the library's own.
    pub fn finish(&self) -> Result<()> {
        while !self.query().inspect_err(|_| self.drain())? {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// [`copy`](Self::copy), and then [`finish`](Self::finish).
    ///
    /// # Safety
    /// Both ranges must be valid, and free of other access.
    pub unsafe fn copy_now(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.acquire(|| unsafe { self.copy(to, from, bytes) })?;
        self.finish()
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { driver!(cuStreamSynchronize(self.raw)) }
    }

    /// Whether it has no work that may yet end.
    pub fn is_idle(&self) -> bool {
        self.query() != Ok(false)
    }

    /// For when an event has failed, and nothing else would keep memory until the copies that use it have run.
    #[cold]
    pub fn drain(&self) {
        let _already_failing = self.context().acquire(|| self.synchronize());
    }

    /// Has the end of its capture fail, if it is in one, by a call that no capture allows.
    #[cold]
    pub fn invalidate_capture(&self) {
        let _fails_by_design = self.query();
    }

    pub fn is_capturing(&self) -> Result<bool> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and `status` outlives the call.
        unsafe { driver!(cuStreamIsCapturing(self.raw, &mut status))? };
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.user.is_none() {
            // SAFETY: the stream is ours; the driver lets queued work finish.
            self.context.release(|| unsafe { driver!(cuStreamDestroy_v2(self.raw)) });
        }
    }
}

impl Event {
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { driver!(cuEventRecord(self.raw(), stream.raw())) }
    }
}
