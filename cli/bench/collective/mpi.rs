//! The cases in MPI's calls, which abort on an error.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use anyhow::Result;
use selvedge::mpi::datatype::Equivalence;
use selvedge::mpi::ffi;
use selvedge::mpi::raw::AsRaw;

use super::{Kind, Rank};
use crate::bench::measure::Method;

/// There is none unless MPI has the same ranks and can reach the memory. It knows no streams, so it reduces the whole
/// buffer in one call, which is its fastest way.
pub fn method<'a>(rank: &'a Rank) -> Result<Option<Method<'a>>> {
    let seat = rank.seat;
    if !seat.stream().map_or(seat.world.processes() > 1, |_| seat.has_device_mpi()) {
        return Ok(None);
    }
    let (kind, n, ty) = (rank.case.kind, rank.case.count as c_int, f32::equivalent_datatype().as_raw());
    let (counts, starts): (Vec<_>, Vec<_>) = rank.blocks.iter().map(|block| (n, block.start as c_int)).unzip();
    let method = rank.method("mpi", move |set, root| {
        let [send, receive] = rank.addresses(set).map(|address| address as *mut c_void);
        let (root, counts, starts) = (root as c_int, counts.as_ptr(), starts.as_ptr());
        // SAFETY: MPI is running, and the arrays are as long as the call needs.
        unsafe {
            let (comm, sum) = (ffi::RSMPI_COMM_WORLD, ffi::RSMPI_SUM);
            match kind {
                Kind::Barrier => ffi::MPI_Barrier(comm),
                Kind::Broadcast => ffi::MPI_Bcast(receive, n, ty, root, comm),
                Kind::Reduce => ffi::MPI_Reduce(send, receive, n, ty, sum, root, comm),
                Kind::Allreduce => ffi::MPI_Allreduce(send, receive, n, ty, sum, comm),
                Kind::ReduceScatter => ffi::MPI_Reduce_scatter_block(send, receive, n, ty, sum, comm),
                Kind::Scan => ffi::MPI_Scan(send, receive, n, ty, sum, comm),
                Kind::Gather => ffi::MPI_Gather(send, n, ty, receive, n, ty, root, comm),
                Kind::Scatter => ffi::MPI_Scatter(send, n, ty, receive, n, ty, root, comm),
                Kind::Allgather => ffi::MPI_Allgather(send, n, ty, receive, n, ty, comm),
                Kind::Alltoall => ffi::MPI_Alltoall(send, n, ty, receive, n, ty, comm),
                Kind::Alltoallv => ffi::MPI_Alltoallv(send, counts, starts, ty, receive, counts, starts, ty, comm),
            };
        }
        Ok(())
    });
    method.map(Some)
}
