//! Persistent MPI messages to and from the other ranks.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::MaybeUninit;

use anyhow::Result;
use bytemuck::Pod;
use selvedge::mpi::ffi;

use super::moves::{Lists, Moves, Piece};
use crate::array::Array;
use crate::bench::halo::team::Team;

/// The buffers of a team of one rank, and the requests that move them: the receives, and then as many sends.
pub struct Messages<T> {
    requests: Vec<ffi::MPI_Request>,
    _buffers: [Array<T>; 2],
    _lists: Lists,
}

impl<T: Pod> Messages<T> {
    /// Neighboring pieces that `go_together` are one message. No message may be under way when the result drops.
    pub fn new(team: &Team<T>, go_together: fn(&Piece, &Piece) -> bool) -> Result<(Self, Moves)> {
        let (case, rank, me) = (team.case, &team.ranks[0], team.ranks[0].endpoint.rank());
        let buffer = || Array::zeros(rank.endpoint.stream(), Piece::total(case) / size_of::<T>(), 1);
        let (send, receive, mut requests) = (buffer()?, buffer()?, Vec::new());
        for (pieces, buffer, sends) in
            [(Piece::received(case, me), &receive, false), (Piece::sent(case, me), &send, true)]
        {
            for message in pieces.chunk_by(go_together) {
                let (&Piece { region, peer, offset, .. }, mut request) = (&message[0], MaybeUninit::uninit());
                let (at, bytes) =
                    ((buffer.address() + offset) as *mut c_void, message.iter().map(|piece| piece.bytes as i32).sum());
                // Two threads are one process to MPI, so tags also tell the senders apart.
                let process = (peer % team.seat.world.processes()) as i32;
                let tag = (2 * region + if sends { me } else { peer } % 2) as i32;
                // SAFETY: the buffers outlive the requests, and each call writes one.
                requests.push(unsafe {
                    let (byte, world) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD);
                    match sends {
                        true => ffi::MPI_Send_init(at, bytes, byte, process, tag, world, request.as_mut_ptr()),
                        false => ffi::MPI_Recv_init(at, bytes, byte, process, tag, world, request.as_mut_ptr()),
                    };
                    request.assume_init()
                });
            }
        }
        let (moves, lists) = Moves::new(case, rank, |piece| send.address() + piece.offset, receive.address())?;
        Ok((Messages { requests, _buffers: [send, receive], _lists: lists }, moves))
    }

    fn start(&mut self, half: usize) {
        let count = self.requests.len() / 2;
        // SAFETY: the requests are inactive, since every exchange ends with `wait`.
        unsafe { ffi::MPI_Startall(count as i32, self.requests[half * count..].as_mut_ptr()) };
    }

    pub fn start_receives(&mut self) {
        self.start(0);
    }

    pub fn start_sends(&mut self) {
        self.start(1);
    }

    pub fn wait(&mut self) {
        // SAFETY: the requests are valid.
        unsafe { ffi::MPI_Waitall(self.requests.len() as i32, self.requests.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE) };
    }
}

impl<T> Drop for Messages<T> {
    fn drop(&mut self) {
        // SAFETY: the requests are ours.
        self.requests.iter_mut().for_each(|request| _ = unsafe { ffi::MPI_Request_free(request) });
    }
}
