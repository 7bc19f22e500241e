//! Starting MPI as the peers of a benchmark would want it.
#![allow(unsafe_code)]

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use selvedge::{Endpoint, Memory, World, cuda};

use super::gpu::Stream;
use super::report::Report;
use super::{Options, Placement};

/// Fields drop in order: the world, and then the MPI under it.
pub struct Job {
    pub world: World,
    #[cfg(feature = "mpi")]
    _universe: selvedge::mpi::environment::Universe,
}

impl Job {
    /// Between processes MPI gets its lowest thread level, so that it pays for no locks. A lone process plays its ranks
    /// on threads, which needs the highest.
    #[cfg(feature = "mpi")]
    pub fn start() -> Result<Job> {
        use anyhow::Context;
        use selvedge::mpi::{self, Threading};

        let level = if World::is_launched() { Threading::Single } else { Threading::Multiple };
        World::prepare_mpi();
        let (universe, _) = mpi::initialize_with_threading(level).context("MPI has already been started")?;
        Ok(Job { world: World::init()?, _universe: universe })
    }

    #[cfg(not(feature = "mpi"))]
    pub fn start() -> Result<Job> {
        Ok(Job { world: World::init()? })
    }

    /// The options with the first process's seed, since each process draws its own by default.
    pub fn agree_on(&self, options: &Options) -> Result<Options> {
        Ok(Options { seed: self.world.host_endpoint()?.allgather_value(options.seed)?[0], ..options.clone() })
    }

    /// So many endpoints in each process, or none with a note if they need a GPU that some process lacks. Collective.
    pub fn endpoints(
        &self,
        memory: Memory,
        count: usize,
        placement: &Placement,
        report: &Mutex<Report>,
    ) -> Result<Option<Vec<Endpoint>>> {
        let gpus = usize::from(placement.gpus);
        ensure!(gpus == 1 || self.world.processes() == 1, "--gpus is for a lone process: in a job each has one GPU");
        if memory == Memory::Host {
            return Ok(Some(self.world.host_endpoints(count)?));
        }
        ensure!(gpus <= count, "--gpus {gpus} is more than the {count} ranks");
        let visible = if gpus > 1 { cuda::device_count()? } else { gpus };
        ensure!(gpus <= visible, "--gpus {gpus} is more than the {visible} that are visible");
        match self.streams_on(count, gpus)? {
            Ok(streams) => Ok(Some(self.world.endpoints(&streams)?)),
            Err(reason) => {
                report.lock().note_once(&format!("device cases are skipped: {reason}"));
                Ok(None)
            }
        }
    }

    /// So many streams on this process's GPU, or why some process has none. Collective.
    pub fn streams(&self, count: usize) -> Result<selvedge::Result<Vec<Stream>>> {
        self.streams_on(count, 1)
    }

    /// The streams take turns on so many GPUs, from this process's own.
    fn streams_on(&self, count: usize, gpus: usize) -> Result<selvedge::Result<Vec<Stream>>> {
        let stream = |index| {
            let gpu = cuda::device((self.world.device_ordinal()? + index % gpus) % cuda::device_count()?)?;
            // SAFETY: no suite uses cudarc's slices, which are all that it would track.
            unsafe { gpu.disable_event_tracking() };
            Ok(gpu.new_stream()?)
        };
        let streams: selvedge::Result<Vec<_>> = (0..count).map(stream).collect();
        let refusals = self.world.host_endpoint()?.allgather_value(streams.as_ref().err().cloned())?;
        Ok(refusals.into_iter().flatten().next().map_or(streams, Err))
    }

    /// The first line of a report.
    pub fn describe(&self) -> String {
        let mpi = self.world.mpi().unwrap_or("no MPI, so no peers that need it".into());
        let gpu = self.world.device().ok().and_then(|gpu| gpu.name().ok()).unwrap_or("no GPU".into());
        format!("{} process(es); {mpi}; {gpu}", self.world.processes())
    }
}
