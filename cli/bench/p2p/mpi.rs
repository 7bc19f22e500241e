//! The cases in MPI's calls, which abort on an error.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use anyhow::Result;
use selvedge::mpi::datatype::{Equivalence, UserDatatype};
use selvedge::mpi::ffi::{self, MPI_Comm, RSMPI_REQUEST_NULL, RSMPI_STATUS_IGNORE, RSMPI_STATUSES_IGNORE};
use selvedge::mpi::raw::AsRaw;
use selvedge::mpi::topology::{Communicator, SimpleCommunicator};

use super::{Rank, Side};
use crate::bench::measure::Method;

/// A communicator for the messages to each rank, so that two threads do not share a matching queue.
pub struct Channels([SimpleCommunicator; 2]);

// SAFETY: threads share them only under `MPI_THREAD_MULTIPLE`.
unsafe impl Sync for Channels {}

impl Channels {
    pub fn new() -> Self {
        Channels([(); 2].map(|()| SimpleCommunicator::world().duplicate()))
    }
}

pub fn method<'a>(rank: &'a Rank, channels: &Channels) -> Result<Option<Method<'a>>> {
    let (case, me, world) = (rank.case, rank.endpoint.rank(), rank.seat.world);
    if rank.endpoint.stream().is_some() && !rank.seat.has_device_mpi() {
        return Ok(None);
    }
    let (inward, outward): (MPI_Comm, MPI_Comm) = (channels.0[me].as_raw(), channels.0[1 - me].as_raw());
    let (other, word) = ((world.processes() - 1 - world.process()) as c_int, f64::equivalent_datatype());
    let vector = |run: usize| UserDatatype::vector((case.words / run) as c_int, run as c_int, 2 * run as c_int, &word);
    let strided = case.run.map(vector);
    let (count, datatype) =
        strided.as_ref().map_or((case.words as c_int, word.as_raw()), |vector| (1, vector.as_raw()));
    // SAFETY: MPI is running.
    let mut requests = vec![unsafe { RSMPI_REQUEST_NULL }; case.window.unwrap_or(0)];
    let method = rank.method("mpi", move |set| {
        let at = |side, message| rank.address(side, set, message) as *mut c_void;
        let _kept = &strided;
        // SAFETY: each address has room for a message, and every request ends here.
        unsafe {
            let send = || ffi::MPI_Send(at(Side::Sent, 0), count, datatype, other, 0, outward);
            let receive =
                || ffi::MPI_Recv(at(Side::Received, 0), count, datatype, other, 0, inward, RSMPI_STATUS_IGNORE);
            if requests.is_empty() {
                let _ = if me == 0 { (send(), receive()) } else { (receive(), send()) };
                return Ok(());
            }
            for (message, request) in requests.iter_mut().enumerate() {
                match me {
                    0 => ffi::MPI_Isend(at(Side::Sent, message), count, datatype, other, 0, outward, request),
                    _ => ffi::MPI_Irecv(at(Side::Received, message), count, datatype, other, 0, inward, request),
                };
            }
            ffi::MPI_Waitall(requests.len() as c_int, requests.as_mut_ptr(), RSMPI_STATUSES_IGNORE);
            match me {
                0 => ffi::MPI_Recv(null_mut(), 0, word.as_raw(), other, 1, inward, RSMPI_STATUS_IGNORE),
                _ => ffi::MPI_Send(null_mut(), 0, word.as_raw(), other, 1, outward),
            };
        }
        Ok(())
    });
    method.map(Some)
}
