//! Launching the kernels of `kernels.cu`.
#![allow(unsafe_code)]

use anyhow::Result;
use bytemuck::Zeroable;

use crate::bench::gpu::{Kernel, Module, Stream, THREADS, pointer};

/// `kernels.cu` has the twins of these two.
pub const MOST_RANKS: usize = 16;

#[derive(Zeroable)]
#[repr(C)]
struct Blocks {
    to: [u64; MOST_RANKS],
    from: [u64; MOST_RANKS],
    targets: u32,
    sources: u32,
    vectors: u32,
    len: u32,
}

impl Blocks {
    #[inline]
    fn new(to: impl IntoIterator<Item = u64>, from: impl IntoIterator<Item = u64>, len: usize) -> Self {
        let mut blocks = Blocks { len: len as u32, ..Blocks::zeroed() };
        blocks.targets = blocks.to.iter_mut().zip(to).map(|(place, address)| *place = address).count() as u32;
        blocks.sources = blocks.from.iter_mut().zip(from).map(|(place, address)| *place = address).count() as u32;
        if blocks.to.iter().chain(&blocks.from).all(|address| address.is_multiple_of(16)) {
            blocks.vectors = blocks.len / 4;
        }
        blocks
    }
}

/// One end of a message of 8-byte words: where it starts, and the words that follow each run unused.
#[derive(Clone, Copy)]
pub struct Runs {
    pub address: u64,
    pub gap: usize,
}

pub struct Kernels {
    stream: Stream,
    /// For up to 2, 4, 8 and 16 sources.
    sums: Vec<Kernel>,
    copy: Kernel,
    /// For words of 8 and of 16 bytes.
    runs: [Kernel; 2],
}

impl Kernels {
    pub fn load(stream: &Stream) -> Result<Self> {
        let module = Module::load(stream, include_str!("kernels.ptx"))?;
        let sums = (1..=MOST_RANKS.ilog2()).map(|power| module.kernel(&format!("sum_{}", 1 << power)));
        Ok(Kernels {
            stream: stream.clone(),
            sums: sums.collect::<Result<_>>()?,
            copy: module.kernel("copy")?,
            runs: [module.kernel("runs_8")?, module.kernel("runs_16")?],
        })
    }

    /// Gives every target the sum of the sources.
    ///
    /// # Safety
    /// Each address must have `len` floats that the GPU can reach, until the stream has run this.
    #[inline]
    pub unsafe fn sum(
        &self,
        to: impl IntoIterator<Item = u64>,
        from: impl IntoIterator<Item = u64>,
        len: usize,
    ) -> Result<()> {
        let blocks = Blocks::new(to, from, len);
        // SAFETY: the caller's promise.
        unsafe { self.launch(&self.sums[(blocks.sources.max(2) - 1).ilog2() as usize], &blocks, 1) }
    }

    /// Copies each source to its own target.
    ///
    /// # Safety
    /// As for [`sum`](Self::sum).
    #[inline]
    pub unsafe fn copy(
        &self,
        to: impl IntoIterator<Item = u64>,
        from: impl IntoIterator<Item = u64>,
        len: usize,
    ) -> Result<()> {
        let blocks = Blocks::new(to, from, len);
        // SAFETY: the caller's promise.
        unsafe { self.launch(&self.copy, &blocks, blocks.sources.min(blocks.targets)) }
    }

    unsafe fn launch(&self, kernel: &Kernel, blocks: &Blocks, rows: u32) -> Result<()> {
        match (blocks.len - 3 * blocks.vectors).div_ceil(THREADS) {
            0 => Ok(()),
            // SAFETY: the argument is the kernel's, and the caller answers for its addresses.
            columns => unsafe { kernel.launch(&self.stream, [columns, rows], THREADS, &mut [pointer(blocks)]) },
        }
    }

    /// Copies so many words in runs of `run`, two at a time where that is aligned.
    ///
    /// # Safety
    /// The GPU must be able to reach both ends, until the stream has run this.
    #[inline]
    pub unsafe fn runs(&self, to: Runs, from: Runs, words: usize, run: usize) -> Result<()> {
        let in_pairs = (run | to.gap | from.gap).is_multiple_of(2) && (to.address | from.address).is_multiple_of(16);
        let [len, run, to_gap, from_gap] =
            &[words, run, to.gap, from.gap].map(|words| words as u32 >> u32::from(in_pairs));
        let arguments = &mut [
            pointer(&to.address),
            pointer(&from.address),
            pointer(len),
            pointer(run),
            pointer(to_gap),
            pointer(from_gap),
        ];
        // SAFETY: the arguments are the kernel's, and the caller answers for the addresses.
        unsafe { self.runs[usize::from(in_pairs)].launch(&self.stream, [len.div_ceil(THREADS), 1], THREADS, arguments) }
    }
}
