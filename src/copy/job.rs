//! One pack, unpack or copy within one kind of memory, run by a program that its layout caches.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::cache::{Direction, Recipe};
use super::data::DataRef;
use super::{Combine, Program};
use crate::cuda::Stream;
use crate::error::Result;
use crate::layout::Layout;

/// Moves a range of the bytes of `from` to the same range of `to`. To be run, one of them at least must have a layout.
pub(super) struct CopyJob<'a> {
    pub from: DataRef<'a>,
    pub to: DataRef<'a>,
    pub bytes: Range<u64>,
    /// Whether the stream is capturing a graph.
    pub captured: bool,
}

impl CopyJob<'_> {
    /// The layout that caches the program, and how to make it.
    fn recipe(&self) -> (&Layout, Recipe<'_>) {
        let (layout, direction) = match (self.from.layout(), self.to.layout()) {
            (Some(from), Some(to)) => (from, Direction::CopyTo(to)),
            (Some(from), None) => (from, Direction::Pack),
            (None, to) => (to.expect("one end has a layout"), Direction::Unpack),
        };
        (layout, Recipe { combine: self.to.combine(), ..Recipe::plain(direction) })
    }

    /// One program serves every range.
    ///
    /// # Safety
    /// The range must be valid in both ends, and the destination writable.
    pub unsafe fn run_on_host(&self) -> Result<()> {
        let (bases, bytes) = ([self.from.address, self.to.address], self.bytes.start as usize..self.bytes.end as usize);
        // SAFETY: the caller's promise.
        unsafe {
            match self.recipe() {
                (layout, Recipe { direction: Direction::Pack, combine: Combine::Replace, .. }) => {
                    layout.copy_range_on_host(false, bases, bytes)
                }
                (layout, Recipe { direction: Direction::Unpack, combine: Combine::Replace, .. }) => {
                    layout.copy_range_on_host(true, bases, bytes)
                }
                (layout, recipe) => {
                    layout.program(&recipe, None, false)?.on_host().run_range(&bases, |_| bytes.clone());
                    Ok(())
                }
            }
        }
    }

    /// Compiling makes the checks that only a device needs.
    pub fn device_program(&self, stream: &Stream) -> Result<Arc<Program>> {
        let (layout, recipe) = self.recipe();
        let bytes = (self.bytes != (0..layout.size())).then(|| self.bytes.clone());
        layout.program(&Recipe { bytes, ..recipe }, Some(stream), self.captured)
    }

    /// A device program is compiled for its range, and counts packed bytes from the start of that.
    pub fn device_bases(&self) -> [u64; 2] {
        let base = |end: DataRef| end.address.wrapping_add(if end.layout().is_some() { 0 } else { self.bytes.start });
        [base(self.from), base(self.to)]
    }

    /// # Safety
    /// As for [`run_on_host`](Self::run_on_host), until the stream has run it. The stream's context must be current.
    pub unsafe fn run_on_device(&self, stream: &Stream) -> Result<()> {
        let program = self.device_program(stream)?;
        // SAFETY: the caller's promise.
        unsafe { program.run(&self.device_bases(), Some(stream))? };
        program.on_device().filter(|_| self.captured).map_or(Ok(()), |program| program.keep_for_graph(stream))
    }
}

impl Layout {
    /// A plain pack or unpack of some bytes, from the first base to the second. The packed one is that of byte 0.
    ///
    /// # Safety
    /// As for [`CopyJob::run_on_host`].
    #[inline]
    pub(crate) unsafe fn copy_range_on_host(&self, unpacks: bool, bases: [u64; 2], bytes: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.plain_program(unpacks).map(|program| unsafe { program.run_range(&bases, |_| bytes.clone()) })
    }
}
