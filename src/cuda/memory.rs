//! The library's own device memory, and mappings of its peers'. Both come from the [`pool`] and go back to it.
#![allow(unsafe_code)]

use std::ops::RangeBounds;

use cudarc::driver::sys;
use parking_lot::{Condvar, Mutex};

use super::pool::{self, Kind, Spare};
use super::reads::Reads;
use super::refcount::{MAPPED, Name, RefCount, USED};
use super::{Capture, Context, IpcHandle};
use crate::error::{Error, ErrorKind, Result};

/// The mapping that the pool is closing, which must not be opened again meanwhile.
static CLOSING: Mutex<Option<IpcHandle>> = Mutex::new(None);
static CLOSED: Condvar = Condvar::new();

/// An allocation or a mapping, which dropping releases.
#[derive(Debug)]
struct Block {
    context: Context,
    address: u64,
    bytes: usize,
    shared: Option<(IpcHandle, RefCount)>,
    is_imported: bool,
    reads: Reads,
}

impl Block {
    /// A spare of about the right size, or else new memory, or else any spare that is large enough.
    fn get(context: &Context, bytes: usize, exported: bool) -> Result<Block> {
        let fitting = Self::spare(context, bytes..=bytes.saturating_mul(2), |shared| shared == exported);
        let any = |error| Self::spare(context, bytes.., |shared| shared || !exported).ok_or(error);
        fitting.map_or_else(|| Self::allocate(context, bytes).or_else(any), Ok)
    }

    fn spare(context: &Context, sizes: impl RangeBounds<usize>, suits: impl Fn(bool) -> bool) -> Option<Block> {
        let is_usable = |spare: &Block| spare.context == *context && !spare.is_imported && !spare.reads.has_unseen;
        pool::take(|spare| is_usable(spare) && sizes.contains(&spare.bytes) && suits(spare.shared.is_some()))
    }

    fn allocate(context: &Context, bytes: usize) -> Result<Block> {
        let mut address = 0;
        // SAFETY: `address` outlives the call.
        let allocate = || context.acquire(|| unsafe { driver!(cuMemAlloc_v2(&mut address, bytes)) });
        // Closing mappings lets peers that are as short of memory free theirs.
        pool::making_room(context, &[Kind::Device, Kind::Imported], allocate).map_err(|error| {
            ErrorKind::OutOfMemory { kind: "device".into(), bytes: bytes as u64, cause: error.to_string() }
        })?;
        Ok(Block {
            context: context.clone(),
            address,
            bytes,
            shared: None,
            is_imported: false,
            reads: Reads::default(),
        })
    }

    fn export(&mut self) -> Result<IpcHandle> {
        if let Some((handle, count)) = &self.shared {
            return Ok(IpcHandle { offer: count.offer(), ..*handle });
        }
        let mut raw = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the address is the base of an allocation, and `raw` outlives the call.
        self.context.acquire(|| unsafe { driver!(cuIpcGetMemHandle(&mut raw, self.address)) })?;
        let count = RefCount::new()?;
        let handle = IpcHandle { memory: Some((count.name, self.bytes)), ..IpcHandle::new(raw.reserved) };
        self.shared = Some((handle, count));
        self.export()
    }

    fn import(context: &Context, handle: &IpcHandle, name: Name, bytes: usize) -> Result<Block> {
        let is_closing = |closing: &mut Option<IpcHandle>| *closing == Some(*handle);
        if CLOSED.wait_while_for(&mut CLOSING.lock(), is_closing, pool::DEVICE_PATIENCE).timed_out() {
            return Err(Error::unsupported(
                "an earlier mapping of the peer's memory is waiting for the GPU to close it",
            ));
        }
        let (mut address, raw, count) = (0, sys::CUipcMemHandle { reserved: handle.raw() }, RefCount::open(name)?);
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: `address` outlives the call, and the driver checks the handle.
        let open = || context.acquire(|| unsafe { driver!(cuIpcOpenMemHandle_v2(&mut address, raw, flags)) });
        pool::making_room(context, &[Kind::Imported], open)?;
        count.add(MAPPED);
        let (shared, reads) = (Some((*handle, count)), Reads::default());
        Ok(Block { context: context.clone(), address, bytes, shared, is_imported: true, reads })
    }

    /// The handle and the count of a mapping.
    fn imported(&self) -> Option<&(IpcHandle, RefCount)> {
        self.shared.as_ref().filter(|_| self.is_imported)
    }

    /// What its importers have counted.
    fn references(&self) -> u64 {
        self.shared.as_ref().filter(|_| !self.is_imported).map_or(0, |(_, count)| count.get())
    }
}

impl Spare for Block {
    /// A peer that has failed may never let go, and may still write.
    fn is_idle(&self) -> bool {
        self.references() < USED && self.reads.are_over()
    }

    fn is_lent(&self) -> bool {
        self.references() > 0 || self.reads.is_in_a_graph()
    }

    fn leave(&self) {
        if let Some((handle, count)) = self.imported() {
            // Keeps the exporter from offering it again.
            count.add(USED);
            *CLOSING.lock() = Some(*handle);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Some((_, count)) = self.imported() else {
            // SAFETY: the allocation is ours, and no other process has it mapped.
            return self.context.release(|| unsafe { driver!(cuMemFree_v2(self.address)) });
        };
        // SAFETY: the mapping is ours.
        let is_closed = self.context.try_release(|| unsafe { driver!(cuIpcCloseMemHandle(self.address)) }).is_ok();
        *CLOSING.lock() = None;
        CLOSED.notify_all();
        count.subtract(USED + if is_closed { MAPPED } else { 0 });
    }
}

/// Device memory with any contents. It is never from CUDA's own pools, whose memory cannot be exported and upsets
/// CUDA-aware MPIs. Work that uses it must have run before it drops, since it may be reused at once.
#[derive(Debug)]
pub(crate) struct DeviceMemory {
    context: Context,
    address: u64,
    /// Only the destructor takes it.
    block: Option<Block>,
}

impl DeviceMemory {
    fn of(block: Block) -> Self {
        DeviceMemory { context: block.context.clone(), address: block.address, block: Some(block) }
    }

    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        Block::get(context, bytes.max(1), false).map(Self::of)
    }

    /// Lets it be dropped before these have run.
    pub(super) fn reads(&mut self) -> &mut Reads {
        &mut self.block.as_mut().expect("only the destructor takes it").reads
    }

    /// Leaves it to the graph of `capture`, and gives its address.
    pub fn give_to(mut self, capture: &Capture) -> Result<u64> {
        self.reads().has_unseen = true;
        capture.hold(self.reads().graphs.clone()).map(|()| self.address)
    }

    /// Memory that other processes can [`open`](Self::open).
    pub fn exported(context: &Context, bytes: usize) -> Result<(Self, IpcHandle)> {
        // Smaller allocations share a block with others, all of which the handle would expose.
        let bytes = bytes.max(1).checked_next_multiple_of(2 << 20).unwrap_or(bytes);
        // After a refusal, the block that it left serves the next try.
        let plain = || Block::spare(context, bytes..=bytes, |shared| !shared);
        let spare = Block::spare(context, bytes..=bytes, |shared| shared).or_else(plain);
        let mut block = spare.map_or_else(|| Block::get(context, bytes, true), Ok)?;
        let (handle, memory) = (block.export(), Self::of(block));
        Ok((memory, handle?))
    }

    /// Another process's memory, unless that process has dropped it. It is not reused or freed until this is dropped.
    pub fn open(context: &Context, handle: &IpcHandle) -> Result<Self> {
        let (name, bytes) = handle.memory.ok_or_else(|| Error::protocol("a peer offered an event as memory"))?;
        let count = RefCount::open(name)?;
        count.claim(handle.offer)?;
        let handle = &IpcHandle { offer: 0, ..*handle };
        let is_it = |spare: &Block| spare.context == *context && spare.imported().is_some_and(|(of, _)| of == handle);
        let block = pool::take(is_it).map_or_else(|| Block::import(context, handle, name, bytes), Ok);
        block.map(Self::of).inspect_err(|_| count.subtract(USED))
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            match &block.shared {
                Some((_, count)) if block.is_imported => count.subtract(USED),
                Some((_, count)) => count.withdraw(),
                None => {}
            }
            let kind = if block.is_imported { Kind::Imported } else { Kind::Device };
            pool::put(&self.context, kind, block.bytes, block);
        }
    }
}
