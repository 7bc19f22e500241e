//! Each rank's device memory and events, within reach of all others: by peer access in a process, and by IPC between.
//!
//! Nothing is synchronised. A flag in host memory tells that an event has been recorded, since a wait binds to the
//! latest record. Two events take turns.
#![allow(unsafe_code)]

use anyhow::{Context, Result, ensure};
use selvedge::cuda;
use selvedge::cudarc::driver::sys::{self, CUevent, CUipcMem_flags, CUipcMemHandle};
use serde::{Deserialize, Serialize};

use super::Shared;
use crate::array::Array;
use crate::bench::gpu::{self, Event, Stream};
use crate::bench::seat::Seat;

/// The name of the peers that are built on this.
pub const EVENTS: &str = "events";

type Handle = Vec<u8>;

/// What one of the thread's ranks owns.
struct Exports {
    rank: usize,
    stream: Stream,
    slots: Array<u8>,
    events: [Event; 2],
}

/// How other ranks find a rank's slots, then its arrays, and its events.
#[derive(Clone, Serialize, Deserialize)]
struct Address {
    gpu: usize,
    memory: Vec<u64>,
    events: [usize; 2],
    /// The IPC handles of the same, if there are several processes.
    handles: Option<(Vec<Handle>, [Handle; 2])>,
}

/// A rank's memory and events, as this thread sees them.
struct Mapping {
    memory: Vec<u64>,
    events: [CUevent; 2],
    opened: Option<[Event; 2]>,
}

pub struct Links<'a> {
    seat: &'a Seat<'a>,
    ranks: Vec<Mapping>,
    exports: Vec<Exports>,
    flags: Shared<'a>,
}

impl<'a> Links<'a> {
    /// Gives each rank so many bytes of slots. A thread with one rank can also share [exportable](Array::exportable)
    /// arrays, by their addresses. There is none if the driver refuses any rank. Collective, as is the drop.
    pub fn connect(seat: &'a Seat<'a>, slots: usize, arrays: &[u64]) -> Result<Option<Self>> {
        let Some(flags) = Shared::new(seat, 0)? else { return Ok(None) };
        let mut links = Links { seat, ranks: Vec::new(), exports: Vec::new(), flags };
        let Some(own) = seat.unless_refused(EVENTS, links.export(slots, arrays))? else { return Ok(None) };
        let addresses = seat.threads.allgather_value(own)?.concat();
        Ok(seat.unless_refused(EVENTS, links.open(addresses))?.map(|()| links))
    }

    fn export(&mut self, slots: usize, arrays: &[u64]) -> Result<Vec<Address>> {
        let mut addresses = Vec::new();
        for endpoint in self.seat.endpoints {
            let stream = endpoint.stream().context("it needs a GPU")?.clone();
            let slots = Array::exportable(Some(&stream), slots, 1)?;
            let memory = [&[slots.address()], arrays].concat();
            let (events, handles) = if self.seat.world.processes() == 1 {
                ([Event::new()?, Event::new()?], None)
            } else {
                let ((even, even_handle), (odd, odd_handle)) = (Event::exported()?, Event::exported()?);
                let handles = memory.iter().map(|&address| export(address)).collect::<Result<_>>()?;
                ([even, odd], Some((handles, [even_handle, odd_handle])))
            };
            let raw = events.each_ref().map(|event| event.raw() as usize);
            addresses.push(Address { gpu: stream.context().ordinal(), memory, events: raw, handles });
            self.exports.push(Exports { rank: endpoint.rank(), stream, slots, events });
        }
        Ok(addresses)
    }

    fn open(&mut self, addresses: Vec<Address>) -> Result<()> {
        let near = self.exports[0].stream.context();
        for (rank, Address { gpu, memory, events, handles }) in addresses.into_iter().enumerate() {
            if rank != self.exports[0].rank
                && let Some((memory, events)) = handles
            {
                self.ranks.push(Mapping::import(&memory, &events)?);
                continue;
            }
            let reaches = gpu == near.ordinal() || gpu::enable_peer_access(near, &cuda::device(gpu)?)?;
            ensure!(reaches, "GPU {} has no peer access to GPU {gpu}", near.ordinal());
            self.ranks.push(Mapping { memory, events: events.map(|event| event as CUevent), opened: None });
        }
        Ok(())
    }

    #[inline]
    pub fn slots(&self, rank: usize) -> u64 {
        self.ranks[rank].memory[0]
    }

    #[inline]
    pub fn array(&self, rank: usize, array: usize) -> u64 {
        self.ranks[rank].memory[1 + array]
    }

    /// Marks the end of a step on the stream of the thread's `local`th rank. Steps count up from 1.
    #[inline]
    pub fn signal(&self, local: usize, step: u64) -> Result<()> {
        let Exports { rank, stream, events, .. } = &self.exports[local];
        events[step as usize % 2].record(stream).map(|()| self.flags.raise(*rank, step))
    }

    /// Makes that stream wait for a step that `peer` signals.
    #[inline]
    pub fn wait(&self, local: usize, peer: usize, step: u64) -> Result<()> {
        self.flags.wait(peer, step)?;
        let (stream, event) = (self.exports[local].stream.cu_stream(), self.ranks[peer].events[step as usize % 2]);
        // SAFETY: the peer keeps its event until all ranks drop theirs.
        Ok(unsafe { sys::cuStreamWaitEvent(stream, event, 0) }.result()?)
    }
}

impl Drop for Links<'_> {
    fn drop(&mut self) {
        // What a rank exports must outlast the others' work on it, and their handles.
        self.exports.iter().for_each(|exports| _ = exports.stream.synchronize());
        self.ranks.clear();
        if self.seat.threads.barrier().is_err() {
            self.exports.drain(..).for_each(|exports| std::mem::forget((exports.slots, exports.events)));
        }
    }
}

fn export(allocation: u64) -> Result<Handle> {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the call checks the address, and writes the handle.
    unsafe { sys::cuIpcGetMemHandle(&mut handle, allocation) }.result()?;
    Ok(bytemuck::cast_slice(&handle.reserved).to_vec())
}

impl Mapping {
    fn import(memory: &[Handle], [even, odd]: &[Handle; 2]) -> Result<Self> {
        let events = [Event::open(even)?, Event::open(odd)?];
        let mut mapping =
            Mapping { memory: Vec::new(), events: events.each_ref().map(Event::raw), opened: Some(events) };
        for handle in memory {
            let (handle, mut address) = (CUipcMemHandle { reserved: bytemuck::cast_slice(handle).try_into()? }, 0);
            let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            // SAFETY: the call checks the handle, and writes the address.
            unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }.result()?;
            mapping.memory.push(address);
        }
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        for &address in self.memory.iter().filter(|_| self.opened.is_some()) {
            // SAFETY: this process opened it, and its stream is done with it.
            unsafe { sys::cuIpcCloseMemHandle(address) };
        }
    }
}
