//! The ranks that one thread drives, and their arrays.

use anyhow::Result;
use bytemuck::Pod;
use selvedge::Endpoint;

use super::cases::{Case, Loop};
use super::floor;
use crate::array::Array;
use crate::bench::gpu::{self, Stream};
use crate::bench::seat::Seat;

/// One thread's part in a case.
pub struct Team<'a, T> {
    pub case: &'a Case,
    pub seat: &'a Seat<'a>,
    pub ranks: Vec<Rank<'a, T>>,
    /// Of each rank, or none on the host.
    pub streams: Vec<Stream>,
    /// How many sets each array has. Calls use them in turn.
    pub sets: usize,
}

pub struct Rank<'a, T> {
    pub endpoint: &'a Endpoint,
    pub fields: Vec<Array<T>>,
}

/// What a solver does while its messages travel.
pub type Meanwhile<'m> = &'m mut dyn FnMut() -> Result<()>;

/// Takes the number of the set. A form that has a start and a finish calls back between them.
type Round<'a> = dyn FnMut(usize, Meanwhile) -> Result<()> + 'a;

/// One way to fill a team's ghosts.
pub struct Contender<'a> {
    pub name: &'static str,
    pub round: Box<Round<'a>>,
}

impl<'a> Contender<'a> {
    pub fn new(name: &'static str, round: impl FnMut(usize, Meanwhile) -> Result<()> + 'a) -> Self {
        Contender { name, round: Box::new(round) }
    }
}

impl<'a, T: Pod> Team<'a, T> {
    pub fn new(seat: &'a Seat, case: &'a Case) -> Result<Self> {
        let streams = Vec::from_iter(seat.endpoints.iter().filter_map(Endpoint::stream).cloned());
        let len: usize = case.shape().iter().product();
        let (touched, allocated) = (floor::sector_bytes(case), len * case.fields * size_of::<T>());
        let sets = match case.within {
            Loop::BackToBack => {
                gpu::sets(streams.first(), seat.options, touched * seat.endpoints.len(), allocated * case.ranks())?
            }
            Loop::Steps | Loop::Replays => 2,
        };
        let rank = |endpoint: &'a Endpoint| {
            let fields = (0..case.fields).map(|_| Array::zeros(endpoint.stream(), len, sets)).collect::<Result<_>>()?;
            Ok(Rank { endpoint, fields })
        };
        let ranks = seat.endpoints.iter().map(rank).collect::<Result<_>>()?;
        Ok(Team { case, seat, ranks, streams, sets })
    }

    /// The bytes from the first set of any array to this one.
    pub fn offset(&self, set: usize) -> u64 {
        self.ranks[0].fields[0].offset(set)
    }
}
