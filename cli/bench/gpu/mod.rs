//! The driver calls that hand-written peers make. They are raw, so that a peer pays for nothing else.
//!
//! All of it expects the context to be current, as it is once a stream or an array has been made on the thread.
#![allow(unsafe_code)]

mod event;
mod graph;
mod kernel;
mod pinned;

use std::sync::Arc;

use anyhow::Result;
use selvedge::cudarc::driver::sys::{self, CUresult};
use selvedge::cudarc::driver::{CudaContext, CudaStream};

pub use event::{Event, Stopwatch};
pub use graph::Graph;
pub use kernel::{Kernel, Module, THREADS, pointer, words_a_block};
pub use pinned::Pinned;

use super::Options;

/// Device cases go round enough arrays that what they touch does not stay in a GPU's L2 cache.
const BEYOND_L2: usize = 128 << 20;
/// A case too small to leave the cache in so many calls is bound by its launches anyway.
const MOST_SETS: usize = 256;

pub type Stream = Arc<CudaStream>;

/// How many sets of arrays a case goes round, if a call touches so many of a set's bytes.
pub fn sets(stream: Option<&Stream>, options: &Options, touched: usize, allocated: usize) -> Result<usize> {
    Ok(match stream {
        None => 1,
        Some(_) if options.quick => 2,
        Some(stream) => {
            BEYOND_L2.div_ceil(touched).min(stream.context().total_mem()? / 4 / allocated).clamp(2, MOST_SETS)
        }
    })
}

/// Lets one GPU use another's memory, and tells whether it can. The first is then current.
pub fn enable_peer_access(from: &CudaContext, to: &Arc<CudaContext>) -> Result<bool> {
    from.bind_to_thread()?;
    // SAFETY: both contexts are alive.
    let result = unsafe { sys::cuCtxEnablePeerAccess(to.cu_ctx(), 0) };
    Ok(matches!(result, CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED))
}

/// The value of `SELVEDGE_SIGNALS`.
pub fn signals() -> String {
    let setting = selvedge::config::TABLE.iter().find(|setting| setting.name == "SELVEDGE_SIGNALS");
    setting.map_or("auto".into(), |setting| setting.value().to_lowercase())
}
