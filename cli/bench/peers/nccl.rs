//! NCCL, loaded at run time and left at its defaults. cudarc's binding would not find `libnccl.so.2`.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};

use anyhow::{Result, anyhow, ensure};
use libloading::Library;
use selvedge::cudarc::driver::sys::CUstream;

use crate::bench::gpu::Stream;
use crate::bench::seat::Seat;

pub const NAME: &str = "nccl";
/// `ncclFloat32` and `ncclSum`.
pub const FLOAT: c_int = 7;
pub const SUM: c_int = 0;

type Comm = *mut c_void;

#[repr(C)]
pub struct UniqueId([u8; 128]);

/// The functions of `nccl.h` that the peers call. Buffers are device addresses.
macro_rules! functions {
    ($($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Functions {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            fn load() -> Result<Self> {
                // SAFETY: NCCL's initialisers are harmless. It has threads of its own, so it is never unloaded.
                let library = std::mem::ManuallyDrop::new(unsafe { Library::new("libnccl.so.2") }?);
                // SAFETY: each field has the type of its function.
                unsafe { Ok(Functions { $($field: *library.get($symbol)?,)* }) }
            }
        }
    };
}

functions! {
    version = "ncclGetVersion"(*mut c_int) -> c_int;
    error_string = "ncclGetErrorString"(c_int) -> *const c_char;
    unique_id = "ncclGetUniqueId"(*mut UniqueId) -> c_int;
    init_rank = "ncclCommInitRank"(*mut Comm, c_int, UniqueId, c_int) -> c_int;
    destroy = "ncclCommDestroy"(Comm) -> c_int;
    group_start = "ncclGroupStart"() -> c_int;
    group_end = "ncclGroupEnd"() -> c_int;
    send = "ncclSend"(u64, usize, c_int, c_int, Comm, CUstream) -> c_int;
    receive = "ncclRecv"(u64, usize, c_int, c_int, Comm, CUstream) -> c_int;
    broadcast = "ncclBroadcast"(u64, u64, usize, c_int, c_int, Comm, CUstream) -> c_int;
    reduce = "ncclReduce"(u64, u64, usize, c_int, c_int, c_int, Comm, CUstream) -> c_int;
    allreduce = "ncclAllReduce"(u64, u64, usize, c_int, c_int, Comm, CUstream) -> c_int;
    reduce_scatter = "ncclReduceScatter"(u64, u64, usize, c_int, c_int, Comm, CUstream) -> c_int;
    allgather = "ncclAllGather"(u64, u64, usize, c_int, Comm, CUstream) -> c_int;
}

impl Functions {
    #[inline]
    fn check(&self, code: c_int) -> Result<()> {
        // SAFETY: NCCL has a static text for any code.
        ensure!(code == 0, "NCCL failed: {}", unsafe { CStr::from_ptr((self.error_string)(code)) }.to_string_lossy());
        Ok(())
    }
}

/// One rank's communicator.
pub struct Nccl {
    functions: Functions,
    comm: Comm,
    stream: Stream,
}

impl Nccl {
    /// There is none unless NCCL is installed and each rank has a GPU of its own. Collective, over a thread a rank.
    pub fn new(seat: &Seat) -> Result<Option<Self>> {
        let Some(stream) = seat.stream() else { return Ok(None) };
        let (rank, size) = (seat.threads.rank(), seat.threads.size());
        let loaded = if seat.gpus()? < size { Err(anyhow!("some ranks share a GPU")) } else { Functions::load() };
        let Some(functions) = seat.unless_refused(NAME, loaded)? else { return Ok(None) };

        let (mut id, mut comm, mut version) = (UniqueId([0; 128]), std::ptr::null_mut(), 0);
        // SAFETY: the calls write the version and the id.
        let codes =
            unsafe { [(functions.version)(&mut version), if rank == 0 { (functions.unique_id)(&mut id) } else { 0 }] };
        if seat.unless_refused(NAME, codes.into_iter().try_for_each(|code| functions.check(code)))?.is_none() {
            return Ok(None);
        }
        seat.threads.broadcast(&mut id.0, 0)?;
        // SAFETY: the call writes the handle. It takes the GPU whose primary context is current, which is the stream's.
        let made = functions.check(unsafe { (functions.init_rank)(&mut comm, size as c_int, id, rank as c_int) });
        let nccl = seat.unless_refused(NAME, made.map(|()| Nccl { functions, comm, stream: stream.clone() }))?;
        Ok(nccl.inspect(|_| seat.note(&format!("NCCL has the version code {version}"))))
    }

    /// Makes one call on this rank's communicator and stream, and checks its result.
    #[inline]
    pub fn call(&self, call: impl FnOnce(&Functions, Comm, CUstream) -> c_int) -> Result<()> {
        self.functions.check(call(&self.functions, self.comm, self.stream.cu_stream()))
    }

    /// Fuses the sends and receives of `calls`.
    #[inline]
    pub fn group(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: it takes nothing.
        self.call(|nccl, _, _| unsafe { (nccl.group_start)() })?;
        // SAFETY: a group is open.
        calls().and(self.call(|nccl, _, _| unsafe { (nccl.group_end)() }))
    }

    /// # Safety
    /// The address must have so many floats, until the stream has run this.
    #[inline]
    pub unsafe fn send(&self, from: u64, floats: usize, peer: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|nccl, comm, stream| unsafe { (nccl.send)(from, floats, FLOAT, peer as c_int, comm, stream) })
    }

    /// # Safety
    /// As for [`send`](Self::send).
    #[inline]
    pub unsafe fn receive(&self, to: u64, floats: usize, peer: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|nccl, comm, stream| unsafe { (nccl.receive)(to, floats, FLOAT, peer as c_int, comm, stream) })
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: the communicator is ours.
        unsafe { (self.functions.destroy)(self.comm) };
    }
}
