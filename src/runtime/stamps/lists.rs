//! The lists of stamps that one owner's kernels wait for and post, in device memory, and the launches that use them.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::gpu::Gpu;
use super::monitor::{Awaited, Monitor, Watch};
use super::quota::BlockQuota;
use crate::copy::Program;
use crate::cuda::{DeviceMemory, SignalState, Signals, Stream};
use crate::error::Result;

const STATE_WORDS: usize = size_of::<SignalState>() / size_of::<u64>();

/// The words that follow a [`SignalState`] in device memory, while they are being laid out.
#[derive(Default)]
pub(crate) struct Lists {
    words: Vec<u64>,
    /// What each position stands for, if kernels wait for it.
    awaited: Vec<(u32, Awaited)>,
}

impl Lists {
    /// The position of the first word.
    pub const FIRST: u32 = STATE_WORDS as u32;

    /// Appends any words, and gives their position.
    pub fn words(&mut self, words: impl IntoIterator<Item = u64>) -> u32 {
        let position = STATE_WORDS + self.words.len();
        self.words.extend(words);
        position as u32
    }

    /// Appends a list of stamps, and gives its position, or 0 if it is empty.
    pub fn stamps(&mut self, stamps: impl IntoIterator<Item = u64>) -> u32 {
        let stamps = Vec::from_iter(stamps);
        if stamps.is_empty() { 0 } else { self.words([stamps.len() as u64].into_iter().chain(stamps)) }
    }

    /// [`stamps`](Self::stamps) that kernels will wait for.
    pub fn waits(&mut self, waits: impl IntoIterator<Item = (u64, Awaited)>) -> u32 {
        let (stamps, awaited): (Vec<_>, Vec<_>) = waits.into_iter().unzip();
        let position = self.stamps(stamps);
        self.awaited.extend((position..).zip(awaited));
        position
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }
}

/// One owner's lists in device memory. Launches that use them must have run before it drops.
pub(crate) struct Stamps {
    gpu: Arc<Gpu>,
    memory: DeviceMemory,
    quota: Arc<BlockQuota>,
    watch: Watch,
}

impl Stamps {
    /// Room for lists of so many words, for launches on `stream`. It must be cleared or connected before any.
    pub(super) fn allocate(gpu: Arc<Gpu>, monitor: &Monitor, stream: &Stream, words: usize) -> Result<Self> {
        let memory = DeviceMemory::new(stream.context(), (STATE_WORDS + words) * size_of::<u64>())?;
        Ok(Stamps { quota: BlockQuota::of(stream)?, watch: monitor.watch(), memory, gpu })
    }

    pub(super) fn clear(&self) -> Result<()> {
        self.write(SignalState::default(), &[])
    }

    /// Fills in the lists, which must fit, before any launch can use them.
    pub fn connect(&self, lists: Lists) -> Result<()> {
        self.watch.describe(lists.awaited);
        self.write(SignalState { is_connected: 1, ..SignalState::default() }, &lists.words)
    }

    /// Has any later replay stop its stream, before it touches a slot.
    pub fn revoke(&self) -> Result<()> {
        self.write(SignalState { is_connected: 1, ended: 1, ..SignalState::default() }, &[])
    }

    /// Has a kernel wait for a stamp that nobody posts. With the abort word set, that ends all work of the context.
    pub(super) fn stop_context(gpu: &Arc<Gpu>, monitor: &Monitor) -> Result<()> {
        let stream = &gpu.stream;
        let (stamps, mut lists) = (Self::allocate(gpu.clone(), monitor, stream, 4)?, Lists::default());
        let never = stamps.address(lists.words([0, 0]));
        let awaited = Awaited { endpoint: 0, what: "an event of another process".into(), is_gone: Box::new(|| false) };
        let signals = Signals { waits: lists.waits([(never, awaited)]), number: 1, ..Signals::default() };
        stamps.connect(lists)?;
        // SAFETY: there is no batch, and the lists are kept until the launch has ended.
        stream.context().acquire(|| unsafe { stamps.launch(signals, false, None, stream) })?;
        stream.finish()
    }

    fn write(&self, state: SignalState, lists: &[u64]) -> Result<()> {
        let (abort, report) = self.watch.addresses(self.gpu.monitor_page);
        let state = SignalState { abort, report, name: self.watch.name(), ..state };
        // SAFETY: the memory was made for these words, and no launch is using it.
        unsafe { self.gpu.write(self.memory.address(), &[bytemuck::cast_slice(&[state]), lists].concat()) }
    }

    /// The address of the word at a position.
    pub fn address(&self, position: u32) -> u64 {
        self.memory.address() + u64::from(position) * size_of::<u64>() as u64
    }

    /// Enqueues `batch` between the waits and the posts of `signals`, as one launch where it can. `may_spin` says that
    /// no event has put the stream behind the stamps.
    ///
    /// # Safety
    /// As for [`Program::run`], and the positions must be those of lists.
    #[inline]
    pub unsafe fn launch(
        &self,
        signals: Signals,
        may_spin: bool,
        batch: Option<(&Program, &[u64])>,
        stream: &Stream,
    ) -> Result<()> {
        let sized = batch.and_then(|(program, bases)| {
            let program = program.on_device()?;
            Some((program, bases, program.blocks()?))
        });
        // SAFETY: the caller's promise, and the state lives as long as `self`.
        unsafe {
            if let Some((program, bases, blocks)) = sized {
                return program.run(bases, self.bind(signals, may_spin, blocks, stream)?, stream);
            }
            let is_idle = signals.waits == 0 && signals.posts == 0 && signals.flags & Signals::ENDS_REPLAY == 0;
            if is_idle { Ok(()) } else { self.gpu.kernel.launch(self.bind(signals, false, 1, stream)?, stream) }
        }
    }

    /// Completes `signals` for the next launch on `stream`. If so many `blocks` may not wait, one block does so first.
    ///
    /// # Safety
    /// The positions must be those of lists.
    #[inline]
    pub unsafe fn bind(&self, signals: Signals, may_spin: bool, blocks: u32, stream: &Stream) -> Result<Signals> {
        let signals = Signals { state: self.memory.address(), ..signals };
        if signals.waits == 0 || !may_spin || self.quota.allows(blocks) {
            return Ok(signals);
        }
        // SAFETY: the caller's promise, and the state lives as long as `self`.
        unsafe { self.gpu.kernel.launch(Signals { posts: 0, ..signals }, stream)? };
        Ok(Signals { waits: 0, ..signals })
    }
}
