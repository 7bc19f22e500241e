//! `window`: two ranks pack straight into each other's slots in shared memory, and raise one flag.
//!
//! Two slots take turns. A rank's flag proves that it has unpacked the round before, so nothing else is waited for.
#![allow(unsafe_code)]

use anyhow::Result;
use bytemuck::Pod;

use super::loops;
use super::moves::{Moves, Piece};
use crate::bench::halo::team::{Contender, Team};
use crate::bench::peers::Shared;

pub fn contender<'a, T: Pod>(team: &Team<'a, T>) -> Result<Option<Contender<'a>>> {
    let (case, rank, slot) = (team.case, &team.ranks[0], Piece::total(team.case).next_multiple_of(128));
    let Some(shared) = Shared::new(team.seat, 2 * slot)? else { return Ok(None) };
    let (me, mut round) = (rank.endpoint.rank(), 0);
    let (moves, lists) =
        Moves::new(case, rank, |piece| shared.bytes(piece.peer) + piece.offset_at_peer(case), shared.bytes(me))?;
    let sets =
        Vec::from_iter((0..team.sets).map(|set| [0, slot as u64].map(|slot| moves.shifted(team.offset(set), slot))));
    Ok(Some(Contender::new("window", move |set, meanwhile| {
        round += 1;
        let (moves, _kept) = (&sets[set][round as usize % 2], &lists);
        // SAFETY: the moves lie in the rank's arrays, and in slots that the flags have handed to it.
        let run = |moves| unsafe { loops::run::<T>(moves) };
        run(&moves.pack);
        shared.raise(me, round);
        run(&moves.own);
        meanwhile()?;
        shared.wait(1 - me, round)?;
        run(&moves.unpack);
        Ok(())
    })))
}
