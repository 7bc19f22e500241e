//! `events`: one kernel packs straight into the peers' buffers, and one unpacks after a wait for each peer's event.
//!
//! Two slots take turns, and a peer's event proves that it has unpacked the round before.

use anyhow::Result;
use bytemuck::Pod;

use super::kernels::Fused;
use super::moves::{Lists, Moves, Piece};
use crate::bench::halo::team::{Contender, Team};
use crate::bench::peers::{EVENTS, Links};

struct Rank {
    kernels: Fused,
    peers: Vec<usize>,
    _lists: Lists,
}

pub fn contender<'a, T: Pod>(team: &'a Team<T>) -> Result<Option<Contender<'a>>> {
    let (slot, mut round) = (Piece::total(team.case).next_multiple_of(256), 0);
    let Some(links) = Links::connect(team.seat, 2 * slot, &[])? else { return Ok(None) };
    let Some(ranks) = team.seat.unless_refused(EVENTS, ranks(team, &links))? else { return Ok(None) };
    Ok(Some(Contender::new(EVENTS, move |set, meanwhile| {
        round += 1;
        let (array, slot) = (team.offset(set), round % 2 * slot as u64);
        for (local, rank) in ranks.iter().enumerate() {
            rank.kernels.pack(array, slot)?;
            links.signal(local, round)?;
        }
        meanwhile()?;
        for (local, rank) in ranks.iter().enumerate() {
            rank.peers.iter().try_for_each(|&peer| links.wait(local, peer, round))?;
            rank.kernels.unpack(array, slot)?;
        }
        Ok(())
    })))
}

fn ranks<T: Pod>(team: &Team<T>, links: &Links) -> Result<Vec<Rank>> {
    let (case, kernel, mut ranks) = (team.case, Fused::load::<T>(&team.streams[0])?, Vec::new());
    for (rank, stream) in team.ranks.iter().zip(&team.streams) {
        let number = rank.endpoint.rank();
        let mut peers = Vec::from_iter(Piece::sent(case, number).iter().map(|piece| piece.peer));
        peers.dedup();
        let (moves, lists) =
            Moves::new(case, rank, |piece| links.slots(piece.peer) + piece.offset_at_peer(case), links.slots(number))?;
        ranks.push(Rank { kernels: Fused::new(&kernel, stream, &moves)?, peers, _lists: lists });
    }
    Ok(ranks)
}
