//! Checked calls to the CUDA driver, which is loaded at run time.
//!
//! The handles here are thinner than cudarc's: they never synchronise or allocate behind the caller's back, and they
//! leave the thread's current context as they found it. Methods expect `Context::enter` to be in force, so that a
//! call pays for it once; constructors and destructors enter for themselves.

/// Calls the driver and checks the result. Needs an `unsafe` block around it.
macro_rules! driver {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::check(stringify!($call), cudarc::driver::sys::$call($($argument),*))
    };
}

mod capture;
mod context;
mod event;
mod foreign;
mod ipc;
mod library;
mod memory;
mod module;
mod nvrtc;
mod ordering;
mod peer;
mod pinned;
pub(crate) mod pool;
mod reads;
mod refcount;
mod resident;
mod side_stream;
mod signal;
mod stream;
mod upload;

pub(crate) use capture::Capture;
pub(crate) use context::{Context, Entered, check, check_ordinal, is_code};
pub use context::{device, device_count, driver_version};
pub(crate) use event::Event;
pub use foreign::{current_gpu, gpu_of, is_capturing, memory_of, wrap_stream};
pub(crate) use ipc::IpcHandle;
pub(crate) use memory::DeviceMemory;
pub(crate) use module::{Grid, Module};
pub(crate) use nvrtc::compile;
pub use nvrtc::nvrtc_version;
pub use ordering::{default_stream, graph_memory, hand_over};
pub(crate) use ordering::{is_same, is_suspended};
pub(crate) use pinned::Pinned;
pub(crate) use resident::Resident;
pub(crate) use side_stream::SideStream;
pub(crate) use signal::{SignalKernel, SignalState, Signals};
pub(crate) use stream::Stream;
pub(crate) use upload::Upload;
