//! Host memory that all the ranks of a node see: for each, a flag and some bytes behind it.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use selvedge::Endpoint;
#[cfg(feature = "mpi")]
use selvedge::mpi::ffi;

use crate::array::Array;
use crate::bench::measure::spin_until;
use crate::bench::seat::Seat;

/// Processors fetch cache lines in pairs.
const LINES: usize = 128;

pub struct Shared<'a> {
    threads: &'a Endpoint,
    /// Of each rank's flag.
    addresses: Vec<u64>,
    /// The thread's parts, if one process has all the ranks.
    parts: Vec<Array<u8>>,
    #[cfg(feature = "mpi")]
    window: Option<ffi::MPI_Win>,
}

impl<'a> Shared<'a> {
    /// Collective, as is the drop. There is none if the ranks are on several nodes.
    pub fn new(seat: &'a Seat, bytes: usize) -> Result<Option<Self>> {
        let (threads, processes, bytes) = (&seat.threads, seat.world.processes(), bytes + 2 * LINES);
        if seat.world.node().len() < processes {
            seat.note("the peers that share memory are skipped: the ranks are on several nodes");
            return Ok(None);
        }
        let parts = seat
            .endpoints
            .iter()
            .filter(|_| processes == 1)
            .map(|_| Array::zeros(None, bytes, 1))
            .collect::<Result<Vec<_>>>()?;
        let addresses = threads.allgather_value(Vec::from_iter(parts.iter().map(|part| part.address())))?.concat();
        #[cfg(feature = "mpi")]
        let (window, addresses) = if processes > 1 { allocate_window(processes, bytes) } else { (None, addresses) };
        let addresses = addresses.into_iter().map(|address| address.next_multiple_of(LINES as u64)).collect();
        threads.barrier()?;
        Ok(Some(Shared {
            threads,
            addresses,
            parts,
            #[cfg(feature = "mpi")]
            window,
        }))
    }

    /// The address of a rank's bytes.
    pub fn bytes(&self, rank: usize) -> u64 {
        self.addresses[rank] + LINES as u64
    }

    #[inline]
    fn flag(&self, rank: usize) -> &AtomicU64 {
        // SAFETY: it is aligned, lives as long as `self`, and is used only as this.
        unsafe { AtomicU64::from_ptr(self.addresses[rank] as *mut u64) }
    }

    #[inline]
    pub fn raise(&self, rank: usize, round: u64) {
        self.flag(rank).store(round, Ordering::Release);
    }

    #[inline]
    pub fn wait(&self, rank: usize, round: u64) -> Result<()> {
        spin_until("a hand-written peer's flag", || self.flag(rank).load(Ordering::Acquire) >= round)
    }
}

/// The window, and the address of each process's part, which its owner has filled with zeros.
#[cfg(feature = "mpi")]
fn allocate_window(processes: usize, bytes: usize) -> (Option<ffi::MPI_Win>, Vec<u64>) {
    let (mut own, mut window) = (std::ptr::null_mut::<u8>(), std::mem::MaybeUninit::uninit());
    // SAFETY: the calls write what they are pointed to, and this process's part has so many bytes.
    unsafe {
        let (info, world) = (ffi::RSMPI_INFO_NULL, ffi::RSMPI_COMM_WORLD);
        ffi::MPI_Win_allocate_shared(bytes as _, 1, info, world, (&raw mut own).cast(), window.as_mut_ptr());
        own.write_bytes(0, bytes);
        let (window, mut size, mut unit, mut first) = (window.assume_init(), 0, 0, 0u64);
        // With no info, each part follows the one before.
        ffi::MPI_Win_shared_query(window, 0, &mut size, &mut unit, (&raw mut first).cast());
        (Some(window), (0..processes).map(|process| first + (process * bytes) as u64).collect())
    }
}

impl Drop for Shared<'_> {
    fn drop(&mut self) {
        // Others may be using this rank's part until they get here. After a failure they may never.
        let are_done = self.threads.barrier().is_ok();
        if !are_done {
            std::mem::forget(std::mem::take(&mut self.parts));
        }
        #[cfg(feature = "mpi")]
        if let Some(window) = self.window.as_mut().filter(|_| are_done) {
            // SAFETY: the window is ours, and every process frees it now.
            unsafe { ffi::MPI_Win_free(window) };
        }
    }
}
