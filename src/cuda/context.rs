//! Finding the driver and its devices, and making a context current for a while.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use cudarc::driver::{CudaContext, DriverError};

use crate::error::{Error, ErrorKind, Result};

#[inline]
pub(crate) fn check(call: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(call, result)) }
}

/// Whether a driver call has failed with this code.
pub(crate) fn is_code<T>(outcome: &Result<T>, wanted: CUresult) -> bool {
    outcome.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::Cuda { code, .. } if *code == wanted as u32))
}

#[cold]
fn failure(call: &str, result: CUresult) -> Error {
    let mut text = c"unknown error".as_ptr();
    // SAFETY: the driver has just answered, so it is loaded, and it returns a static string or fails.
    let detail = unsafe {
        let known = sys::cuGetErrorString(result, &mut text) == CUresult::CUDA_SUCCESS;
        if known { CStr::from_ptr(text).to_string_lossy().into_owned() } else { String::new() }
    };
    ErrorKind::Cuda { call: call.into(), code: result as u32, detail }.into()
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        failure("a cudarc call", error.0)
    }
}

/// The number of GPUs, at least 1, or why there is none. Unlike cudarc, it does not panic without a driver.
pub fn device_count() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    COUNT.get_or_init(count_devices).clone()
}

fn count_devices() -> Result<usize> {
    if !super::library::load() {
        return Err(ErrorKind::NoDevice("the NVIDIA driver (libcuda.so.1) was not found".into()).into());
    }
    let mut count = 0;
    // SAFETY: the driver is present, and `count` outlives the call.
    let asked = unsafe { driver!(cuInit(0)).and_then(|()| driver!(cuDeviceGetCount(&mut count))) };
    match asked {
        Err(error) => Err(ErrorKind::NoDevice(error.to_string()).into()),
        Ok(()) if count == 0 => Err(ErrorKind::NoDevice("the driver sees no GPU".into()).into()),
        Ok(()) => Ok(count as usize),
    }
}

/// The CUDA version that the driver supports, such as 12040 for 12.4.
pub fn driver_version() -> Result<u32> {
    device_count()?;
    let mut version = 0;
    // SAFETY: the driver is present, and `version` outlives the call.
    unsafe { driver!(cuDriverGetVersion(&mut version))? };
    Ok(version as u32)
}

/// The primary context of GPU number `ordinal`.
pub fn device(ordinal: usize) -> Result<Arc<CudaContext>> {
    Ok(CudaContext::new(check_ordinal(ordinal)?)?)
}

pub(crate) fn check_ordinal(ordinal: usize) -> Result<usize> {
    let count = device_count()?;
    if ordinal >= count {
        return Err(ErrorKind::NoDevice(format!("GPU {ordinal} was asked for, but {count} are visible")).into());
    }
    Ok(ordinal)
}

/// A CUDA context that stays alive while this does, unless the program resets or destroys it.
#[derive(Clone, Debug)]
pub(crate) struct Context(Arc<CudaContext>, u64);

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.1 == other.1
    }
}

/// The driver's number for a context. Unlike the handle, it changes at a reset, and no later context has it.
fn id_of(context: &CudaContext) -> Result<u64> {
    let mut id = 0;
    // SAFETY: the wrapper's handle is that of a context, and `id` outlives the call.
    let mut ask = || unsafe { driver!(cuCtxGetId(context.cu_ctx(), &mut id)) };
    // Only an error that lasts says something about the context.
    ask().or_else(|_| ask()).map(|()| id)
}

impl Context {
    /// If the context is broken, the first call in it says so.
    pub fn new(context: &Arc<CudaContext>) -> Self {
        Context(context.clone(), id_of(context).unwrap_or(context.cu_ctx() as u64))
    }

    /// The same for all wrappers of one context, between two resets.
    pub fn id(&self) -> usize {
        self.1 as usize
    }

    /// Whether the program has reset or destroyed it, and with it all that it held.
    pub fn is_gone(&self) -> bool {
        let id = id_of(&self.0);
        let mut codes = [CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED, CUresult::CUDA_ERROR_INVALID_CONTEXT].into_iter();
        codes.any(|code| is_code(&id, code)) || id.is_ok_and(|id| id != self.1)
    }

    /// Whether it has the handle that `other` had.
    pub(super) fn has_replaced(&self, other: &Context) -> bool {
        self.0.cu_ctx() == other.0.cu_ctx() && self != other
    }

    /// It uses no handle, so the context may have been destroyed.
    pub(super) fn is_primary(&self) -> bool {
        let (gpu, mut flags, mut is_active, mut primary) = (self.0.cu_device(), 0, 0, null_mut());
        // SAFETY: the results outlive the calls, and the context is retained only if it exists already.
        let mut ask = || unsafe {
            driver!(cuDevicePrimaryCtxGetState(gpu, &mut flags, &mut is_active))?;
            if is_active != 0 {
                driver!(cuDevicePrimaryCtxRetain(&mut primary, gpu))?;
                driver!(cuDevicePrimaryCtxRelease_v2(gpu))?;
            }
            Ok::<_, Error>(primary == self.0.cu_ctx())
        };
        self.0.is_primary() || ask() == Ok(true)
    }

    #[cfg(feature = "mpi")]
    pub fn ordinal(&self) -> usize {
        self.0.ordinal()
    }

    /// Names the GPU across processes, whose ordinals may differ.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        Ok(self.0.uuid()?.bytes.map(|byte| byte as u8))
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<i32> {
        Ok(self.0.attribute(attribute)?)
    }

    /// Its compute capability, such as 75 for 7.5.
    pub fn capability(&self) -> Result<u32> {
        let major = self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok((10 * major + minor) as u32)
    }

    pub fn multiprocessors(&self) -> Result<u32> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).map(|count| count as u32)
    }

    /// Makes this context current until the guard drops.
    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let mut before = null_mut();
        // SAFETY: `before` outlives the call, and the context is alive.
        unsafe {
            driver!(cuCtxGetCurrent(&mut before))?;
            if before == self.0.cu_ctx() {
                return Ok(Entered { before: None, thread: PhantomData });
            }
            driver!(cuCtxSetCurrent(self.0.cu_ctx()))?;
        }
        Ok(Entered { before: Some(before), thread: PhantomData })
    }

    /// Runs a destructor's driver call. A failure is only logged: the next call meets a broken context anyway.
    pub fn release(&self, call: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.try_release(call) {
            tracing::debug!(%error, "a CUDA resource was not released");
        }
    }

    /// Leaves the call out if the resource has gone with the context: its handle may be another's by now.
    pub(super) fn try_release(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.is_gone() {
            return Ok(());
        }
        // Restoring the context matters more than the call's result, so the guard is optional.
        let _entered = self.enter();
        outside_capture(call)
    }

    /// Runs a constructor's driver call, which must not disturb a graph capture in any thread.
    pub fn acquire<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = self.enter()?;
        outside_capture(call)
    }

    /// Waits for all its streams.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        self.acquire(|| unsafe { driver!(cuCtxSynchronize()) })
    }

    /// Lets this context's kernels use `peer`'s memory.
    pub fn enable_peer_access(&self, peer: &Context) -> Result<()> {
        if self == peer {
            return Ok(());
        }
        // SAFETY: both contexts are alive.
        self.acquire(|| match unsafe { sys::cuCtxEnablePeerAccess(peer.0.cu_ctx(), 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            result => check("cuCtxEnablePeerAccess", result),
        })
    }
}

/// Puts the thread's earlier context back when dropped.
#[must_use]
pub(crate) struct Entered {
    before: Option<sys::CUcontext>,
    thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(before) = self.before {
            // SAFETY: it was current on this thread a moment ago; null means no context.
            unsafe { sys::cuCtxSetCurrent(before) };
        }
    }
}

/// Runs calls that a graph capture, in this thread or another, would otherwise forbid. They must not touch a
/// capturing stream.
fn outside_capture<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` outlives the call.
    unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode))? };
    let result = call();
    // SAFETY: as above. It cannot fail with a mode that the driver gave us.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    result
}
