//! What people write without Selvedge. It calls the driver and MPI directly, and MPI aborts on an error.

#[cfg(feature = "mpi")]
mod alltoallw;
mod events;
mod kernels;
mod loops;
#[cfg(feature = "mpi")]
mod messages;
mod moves;
#[cfg(feature = "mpi")]
mod over_mpi;
mod window;

use anyhow::Result;
use bytemuck::Pod;

pub use self::events::contender as events;
use super::cases::Loop;
use super::team::{Contender, Team};

/// The peers that suit the case and can run here.
pub fn contenders<'a, T: Pod>(team: &'a Team<T>) -> Result<Vec<Contender<'a>>> {
    let mut peers = Vec::new();
    #[cfg(feature = "mpi")]
    peers.extend(over_mpi::contenders(team)?);
    match (team.streams.is_empty(), team.case.within) {
        (true, Loop::BackToBack) => {}
        (true, _) => peers.extend(window::contender(team)?),
        (false, _) => peers.extend(events(team)?),
    }
    Ok(peers)
}
