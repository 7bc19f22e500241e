//! The peers whose bytes MPI carries.
#![allow(unsafe_code)]

use anyhow::Result;
use bytemuck::Pod;

use super::kernels::{Fused, PerRegion};
use super::messages::Messages;
use super::moves::{Moves, Piece};
use super::{alltoallw, loops};
use crate::bench::gpu::Event;
use crate::bench::halo::cases::Loop;
use crate::bench::halo::team::{Contender, Team};

const ONE_A_PEER: fn(&Piece, &Piece) -> bool = |a, b| a.peer == b.peer;

pub fn contenders<'a, T: Pod>(team: &'a Team<T>) -> Result<Vec<Contender<'a>>> {
    let (is_alone, is_back_to_back) = (team.seat.world.processes() == 1, team.case.within == Loop::BackToBack);
    let mut peers = Vec::new();
    if team.streams.is_empty() {
        peers.extend((is_back_to_back && !is_alone).then(|| alltoallw::contender(team)));
        peers.push(merged(team)?);
    } else if team.seat.has_device_mpi() {
        if is_back_to_back {
            peers.extend([alltoallw::contender(team), per_region(team)?]);
        }
        peers.push(fused(team)?);
    }
    Ok(peers)
}

fn for_each_set<T: Pod>(team: &Team<T>, moves: &Moves) -> Vec<Moves> {
    (0..team.sets).map(|set| moves.shifted(team.offset(set), 0)).collect()
}

/// Pack loops, one persistent message a peer, and own edges copied in place while it travels.
fn merged<'a, T: Pod>(team: &Team<T>) -> Result<Contender<'a>> {
    let (mut messages, moves) = Messages::new(team, ONE_A_PEER)?;
    let sets = for_each_set(team, &moves);
    Ok(Contender::new("merged", move |set, meanwhile| {
        // SAFETY: the moves lie in the rank's arrays, and in buffers that MPI is not using.
        let (moves, run) = (&sets[set], |moves| unsafe { loops::run::<T>(moves) });
        messages.start_receives();
        run(&moves.pack);
        messages.start_sends();
        run(&moves.own);
        let result = meanwhile();
        messages.wait();
        run(&moves.unpack);
        result
    }))
}

/// A kernel for each field and region, and a message for each region.
fn per_region<'a, T: Pod>(team: &'a Team<T>) -> Result<Contender<'a>> {
    let ((mut messages, moves), stream) = (Messages::new(team, |_, _| false)?, &team.streams[0]);
    let (sets, kernel) = (for_each_set(team, &moves), PerRegion::new::<T>(stream)?);
    Ok(Contender::new("per-region", move |set, _| {
        kernel.run(&sets[set].pack)?;
        // MPI knows nothing of streams, so the pack, and the last exchange's unpack, must have ended first.
        stream.synchronize()?;
        messages.start_receives();
        messages.start_sends();
        let result = kernel.run(&sets[set].own);
        messages.wait();
        result.and_then(|()| kernel.run(&sets[set].unpack))
    }))
}

/// One kernel before and one after a single message a peer.
fn fused<'a, T: Pod>(team: &'a Team<T>) -> Result<Contender<'a>> {
    let ((mut messages, moves), stream) = (Messages::new(team, ONE_A_PEER)?, &team.streams[0]);
    let (kernels, packed) = (Fused::new(&Fused::load::<T>(stream)?, stream, &moves)?, Event::new()?);
    let overlaps = team.case.within != Loop::BackToBack;
    Ok(Contender::new("fused", move |set, meanwhile| {
        kernels.pack(team.offset(set), 0)?;
        // The host waits for the pack alone, so a stencil behind it runs while the messages travel.
        if overlaps {
            packed.record(stream)?;
            meanwhile()?;
            packed.synchronize()?;
        } else {
            stream.synchronize()?;
        }
        messages.start_receives();
        messages.start_sends();
        messages.wait();
        kernels.unpack(team.offset(set), 0)
    }))
}
