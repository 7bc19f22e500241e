//! One thread's place in a job, and the threads of a process.

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use selvedge::{Endpoint, World};

use super::Options;
use super::gpu::{self, Stream};
use super::measure::CHECKED_CALLS;
use super::report::{Report, Row};

pub struct Seat<'a> {
    pub world: &'a World,
    pub options: &'a Options,
    pub report: &'a Mutex<Report>,
    /// A host endpoint with a rank for each thread of the job.
    pub threads: Endpoint,
    /// The ranks that this thread drives. If they have streams, those are on one GPU.
    pub endpoints: &'a [Endpoint],
}

impl<'a> Seat<'a> {
    /// For a thread that drives one rank.
    pub fn of(endpoint: &'a Endpoint, world: &'a World, options: &'a Options, report: &'a Mutex<Report>) -> Self {
        Seat { world, options, report, threads: endpoint.on_host(), endpoints: std::slice::from_ref(endpoint) }
    }

    pub fn note(&self, text: &str) {
        self.report.lock().note_once(text);
    }

    /// The first rank's, or none on the host.
    pub fn stream(&self) -> Option<&'a Stream> {
        self.endpoints[0].stream()
    }

    /// The number of different GPUs in the job. Collective.
    pub fn gpus(&self) -> Result<usize> {
        let uuid = self.stream().map(|stream| stream.context().uuid()).transpose()?.map(|uuid| uuid.bytes);
        Ok(HashSet::<_>::from_iter(self.threads.allgather_value(uuid)?.into_iter().flatten()).len())
    }

    /// How many sets of arrays every rank goes round, if a call touches all of a set's bytes. Collective.
    pub fn sets(&self, bytes: usize) -> Result<usize> {
        let bytes = self.threads.allgather_value(bytes)?.into_iter().fold(1, usize::max);
        let sets = gpu::sets(self.stream(), self.options, bytes, bytes * self.threads.size())?;
        let sets = if self.options.quick && sets > 1 { CHECKED_CALLS } else { sets };
        Ok(self.threads.allgather_value(sets)?.into_iter().fold(sets, usize::min))
    }

    /// This thread's value, or none with a note if any thread has failed to set `peer` up. Collective.
    pub fn unless_refused<T>(&self, peer: &str, outcome: Result<T>) -> Result<Option<T>> {
        let refusals = self.threads.allgather_value(outcome.as_ref().err().map(|error| format!("{error:#}")))?;
        let Some(reason) = refusals.into_iter().flatten().next() else { return outcome.map(Some) };
        self.note(&format!("the {peer} peer is skipped: {reason}"));
        Ok(None)
    }

    /// Whether MPI is a fair peer on device memory. If it is not, a note says why.
    #[cfg(feature = "mpi")]
    pub fn has_device_mpi(&self) -> bool {
        let reason = match (self.world.processes(), self.world.mpi_is_cuda_aware()) {
            (1, _) => "within one process it stages through the host",
            (_, false) => "it is not CUDA-aware",
            _ => return true,
        };
        self.note(&format!("the device peers that use MPI are skipped: {reason}"));
        false
    }

    /// Reports a case, with where its ranks were. Collective.
    pub fn add(&self, row: Row, sets: usize) -> Result<()> {
        let mut row = row.with("ranks", self.endpoints[0].size()).with("processes", self.world.processes());
        if self.stream().is_some() {
            row = row.with("gpus", self.gpus()?).with("signals", gpu::signals()).with("sets", sets);
        }
        if self.endpoints[0].rank() == 0 {
            self.report.lock().add(row);
        }
        Ok(())
    }
}

/// Gives each endpoint a thread, on which its GPU is current. A lone one stays on this thread, as MPI may require.
pub fn on_threads(endpoints: Vec<Endpoint>, part: &(dyn Fn(&Endpoint) -> Result<()> + Sync)) -> Result<()> {
    let part = &|endpoint: &Endpoint| {
        endpoint.stream().iter().try_for_each(|stream| stream.context().bind_to_thread())?;
        part(endpoint)
    };
    if let [endpoint] = &endpoints[..] {
        return part(endpoint);
    }
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(endpoints.into_iter().map(|endpoint| scope.spawn(move || part(&endpoint))));
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("a rank panicked"))?)
    })
}

/// [`on_threads`] for two ranks in all, each with a CPU.
pub fn on_two_cpus(endpoints: Vec<Endpoint>, part: &(dyn Fn(&Endpoint) -> Result<()> + Sync)) -> Result<()> {
    // Left alone, the system can keep both ranks on one CPU for a long while. A launcher may have bound them already.
    let cpus = core_affinity::get_core_ids().filter(|cpus| cpus.len() > 1);
    on_threads(endpoints, &|endpoint| {
        cpus.iter().for_each(|cpus| _ = core_affinity::set_for_current(cpus[endpoint.rank()]));
        part(endpoint)
    })
}
