//! The address table of the endpoints that one collective call made: where each is, and how to reach it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};

use super::cma::{CmaState, Remote};
use super::receive_queue::ReceiveQueue;
use crate::config::Route;
use crate::error::{Error, Result};
use crate::os::{Doorbell, HostMemory, Segment};
use crate::runtime::Runtime;
use crate::transport::link::LocalHandles;

/// The most endpoints in one process. Each has a receive queue of about 48 KiB.
const MOST_IN_PROCESS: u64 = 1 << 16;
const MOST_IN_JOB: u64 = i32::MAX as u64;

/// What each process contributes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ProcessEntry {
    endpoints: u64,
    /// Where the receive queues are in the process's arena; all zeros if they are private.
    receive_queues: Segment,
}

pub(crate) struct AddressTable {
    pub runtime: Arc<Runtime>,
    /// The same in all processes, and different for each address table of a world.
    pub(super) id: u32,
    /// The first rank of each process, and then the size.
    starts: Vec<u32>,
    /// Each process's receive queues, if this process can write to them.
    receive_queues: Vec<Option<Arc<HostMemory>>>,
    /// Each process's id, or 0 if this one cannot reach into its memory.
    pids: Vec<AtomicI32>,
    /// Whether any of its packets go through MPI.
    pub uses_network: bool,
    /// Whether this node has more endpoints than CPUs.
    pub oversubscribed: bool,
    pub(in crate::transport) handles: LocalHandles,
}

impl AddressTable {
    /// The count of a process that cannot make its endpoints.
    pub const DECLINED: usize = usize::MAX - 1;

    pub(super) fn form(runtime: &Arc<Runtime>, id: u32, count: usize) -> Result<Arc<Self>> {
        const WHAT: &str = "the other processes to create their endpoints";
        let kept = if count as u64 > MOST_IN_PROCESS { 0 } else { count };
        let (own, receive_queues) =
            allocate(runtime, kept * size_of::<ReceiveQueue>()).map_err(|error| runtime.fail(error))?;
        let entries = runtime.allgather(ProcessEntry { endpoints: count as u64, receive_queues }, WHAT)?;
        let mut table = AddressTable::of(runtime, id, &entries)?;
        table.receive_queues[runtime.job.process] = Some(Arc::new(own));
        // Packets may come through MPI as soon as the next step ends in any process.
        if let Some(packets) = &runtime.job.mpi_packets {
            table.local().for_each(|rank| _ = packets.open_queue(id, rank, table.doorbell(rank)));
        }
        let reaches_all =
            table.receive_queues.iter().zip(&entries).all(|(map, its)| map.is_some() || its.endpoints == 0);
        table.uses_network = runtime.allgather(u8::from(reaches_all), WHAT)?.contains(&0);
        Ok(Arc::new(table))
    }

    fn of(runtime: &Arc<Runtime>, id: u32, entries: &[ProcessEntry]) -> Result<Self> {
        let within = |what: &str, value: u64, limit: u64| {
            Error::check_limit(&format!("the number of endpoints in {what}"), value as usize, limit as usize)
                .map(|()| value)
        };
        let (mut starts, mut receive_queues, mut size, mut on_node) = (vec![0], Vec::new(), 0, 0);
        for (process, entry) in entries.iter().enumerate() {
            if entry.endpoints == AddressTable::DECLINED as u64 {
                return Err(Error::invalid(format!(
                    "process {process} could not make its endpoints: its own error says why"
                )));
            }
            size += within(&format!("process {process}"), entry.endpoints, MOST_IN_PROCESS)?;
            starts.push(within("the job", size, MOST_IN_JOB)? as u32);
            on_node += if runtime.job.is_on_node(process) { entry.endpoints } else { 0 };
            let bytes = entry.endpoints as usize * size_of::<ReceiveQueue>();
            let arena = runtime.job.arenas(process).ok().filter(|_| process != runtime.job.process);
            receive_queues.push(arena.and_then(|(_, arena)| arena.map(entry.receive_queues, bytes).ok()).map(Arc::new));
        }
        let node = runtime.job.node().filter(|_| runtime.settings.single_copy && runtime.allows(Route::Shm));
        let pid = |(process, receive_queues): (usize, &Option<_>)| {
            receive_queues.as_ref().and_then(|_| node?.proven_pid_of(process))
        };
        let pids = receive_queues.iter().enumerate().map(|process| AtomicI32::new(pid(process).unwrap_or(0))).collect();
        let oversubscribed = runtime.job.node().is_some_and(|node| on_node as usize > node.parallelism());
        let (runtime, handles) = (runtime.clone(), LocalHandles::default());
        Ok(AddressTable { runtime, id, starts, receive_queues, pids, uses_network: false, oversubscribed, handles })
    }

    pub fn size(&self) -> usize {
        self.starts[self.starts.len() - 1] as usize
    }

    /// The ranks of this process.
    pub fn local(&self) -> Range<u32> {
        self.starts[self.runtime.job.process]..self.starts[self.runtime.job.process + 1]
    }

    #[inline]
    pub fn process_of(&self, rank: u32) -> usize {
        self.starts.partition_point(|&start| start <= rank) - 1
    }

    /// Whether `local` or `ipc` may join this process's GPUs to those of `rank`.
    pub fn may_map_device_of(&self, rank: u32) -> bool {
        let (process, job) = (self.process_of(rank), &self.runtime.job);
        process == job.process || (job.is_on_node(process) && self.runtime.allows(Route::Ipc))
    }

    #[inline]
    fn find(&self, rank: u32) -> Option<(&Arc<HostMemory>, usize)> {
        let process = self.process_of(rank);
        Some((
            self.receive_queues.get(process)?.as_ref()?,
            (rank - self.starts[process]) as usize * size_of::<ReceiveQueue>(),
        ))
    }

    /// The receive queue of `rank`, if this process can write to it.
    #[inline]
    pub(super) fn receive_queue(&self, rank: u32) -> Option<&ReceiveQueue> {
        // SAFETY: the memory holds a receive queue, valid from zeros, for each rank of its process.
        self.find(rank).map(|(memory, offset)| unsafe { memory.view(offset) })
    }

    /// Whether the process of `rank` has called `MPI_Finalize`. The notice takes the route of its packets, and follows
    /// them.
    pub fn has_finalised(&self, rank: u32) -> bool {
        let process = self.process_of(rank);
        match self.receive_queue(rank) {
            Some(_) => self.runtime.job.node().is_some_and(|node| node.has_finalised(process)),
            None => self.runtime.job.mpi_packets.iter().any(|mpi_packets| mpi_packets.has_finalised(process)),
        }
    }

    pub fn doorbell(&self, rank: u32) -> Option<Doorbell> {
        // SAFETY: a receive queue starts with its doorbell.
        self.find(rank).map(|(memory, offset)| unsafe { Doorbell::at(memory.clone(), offset) })
    }

    fn pid(&self, rank: u32) -> Option<&AtomicI32> {
        Some(&self.pids[self.process_of(rank)]).filter(|pid| pid.load(Relaxed) != 0)
    }

    fn cma(&self, rank: u32) -> Option<&CmaState> {
        self.receive_queue(rank).map(ReceiveQueue::cma)
    }

    /// Whether `rank` is in another process, with which CMA has not been found to fail.
    #[inline]
    pub fn can_use_cma(&self, rank: u32) -> bool {
        self.pid(rank).is_some()
    }

    /// The access epoch that goes with the addresses that a local `rank` gives out now.
    pub fn access_epoch(&self, rank: u32) -> u32 {
        self.cma(rank).map_or(0, CmaState::epoch)
    }

    /// Ends that epoch. Once this returns, `peer` will use no address that a local `rank` has given it.
    pub fn end_access_epoch(&self, rank: u32, peer: u32) {
        if let Some((own, theirs)) = self.cma(rank).zip(self.cma(peer)) {
            own.end_epoch(rank, theirs, peer, self.process_of(peer), &self.runtime);
        }
    }

    /// Copies `bytes` by CMA from `remote` to `local`, or the other way if `outward`. Says whether all were copied.
    ///
    /// # Safety
    /// `local` must be valid for that many bytes, and writable unless `outward`. The caller must be the only one at
    /// work for the local `rank`.
    pub unsafe fn copy_across(&self, rank: u32, remote: Remote, local: u64, bytes: usize, outward: bool) -> bool {
        let ends = self.cma(rank).zip(self.pid(remote.rank).zip(self.cma(remote.rank)));
        // SAFETY: the caller's promise.
        ends.is_some_and(|(own, theirs)| unsafe { own.copy(theirs, remote, local, bytes, outward) })
    }
}

/// Shared memory if the node's other processes may use it and it can be had, else private memory.
fn allocate(runtime: &Runtime, bytes: usize) -> Result<(HostMemory, Segment)> {
    let node = runtime
        .job
        .node()
        .filter(|node| node.peer_count() > 0 && (runtime.allows(Route::Shm) || runtime.allows(Route::Ipc)));
    match node.and_then(|node| node.arena().ok()?.allocate(bytes).ok()) {
        Some(shared) => Ok(shared),
        None => Ok((HostMemory::private(bytes, false)?, Segment::zeroed())),
    }
}
