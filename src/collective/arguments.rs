//! The arguments of a dense collective, typed at run time, and the checks that a rank can make alone.

use std::ops::Range;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::operator::{Operator, UserCode};
use super::signature::{CallSignature, Kind};
use crate::comm::Comm;
use crate::copy::{Data, Element};
use crate::error::{Error, ErrorKind, Result};
use crate::exchange::OneOffPattern;
use crate::layout::{Layout, find_overlap};

/// Each rank's bytes in a buffer, if all ranks know their sizes and these may differ.
pub(super) type BlockRanges = SmallVec<[Range<usize>; 8]>;

/// Where each rank's block lies in the buffers: MPI's counts, displacements and datatypes.
#[derive(Clone, Copy)]
pub(crate) enum BlockSpec<'a> {
    Equal,
    /// In elements, one block after another.
    Counts(&'a [usize]),
    /// In elements, of the send buffer and of the receive buffer.
    Ranges(&'a [Range<usize>], &'a [Range<usize>]),
    Layouts(&'a [Layout], &'a [Layout]),
}

/// A call as it was made, short of its buffers.
pub(crate) struct Arguments<'a> {
    signature: CallSignature,
    blocks: BlockSpec<'a>,
    code: Option<UserCode>,
    /// The receive buffer is also the one to send from.
    in_place: bool,
}

impl<'a> Arguments<'a> {
    #[inline]
    pub fn new<T: Pod>(kind: Kind) -> Self {
        let signature = CallSignature { kind, element: Element::of::<T>(), operator: None, root: None, bytes: 0 };
        Arguments { signature, blocks: BlockSpec::Equal, code: None, in_place: false }
    }

    #[inline]
    pub fn reduction<T>(kind: Kind, operator: impl Into<Operator<T>>) -> Self {
        let Operator { kind: operator, element, code, .. } = operator.into();
        let signature = CallSignature { kind, element, operator: Some(operator), root: None, bytes: 0 };
        Arguments { signature, blocks: BlockSpec::Equal, code, in_place: false }
    }

    #[inline]
    pub fn root(self, root: usize) -> Self {
        Arguments { signature: CallSignature { root: Some(root), ..self.signature }, ..self }
    }

    #[inline]
    pub fn blocks(self, blocks: BlockSpec<'a>) -> Self {
        Arguments { blocks, ..self }
    }

    #[inline]
    pub fn in_place(self) -> Self {
        Arguments { in_place: true, ..self }
    }

    /// Takes the type that a buffer names. An operator keeps its own, unless that one is an alias of it.
    #[inline]
    pub fn retype(&mut self, element: Option<Element>) {
        let CallSignature { element: own, operator, .. } = &mut self.signature;
        let fits = |new: &Element| operator.is_none() || (new.scalar(), new.size()) == (own.scalar(), own.size());
        if let Some(element) = element.filter(fits) {
            *own = element;
        }
    }

    #[inline]
    pub(super) fn signature(&self) -> &CallSignature {
        &self.signature
    }

    #[inline]
    pub(super) fn is_in_place(&self) -> bool {
        self.in_place
    }

    #[inline]
    pub(super) fn take_code(&mut self) -> Option<UserCode> {
        self.code.take()
    }

    /// Completes the call signature from the buffers, and empties a buffer that this rank has no use for.
    #[inline(always)]
    pub(super) fn check(
        &mut self,
        comm: &Comm,
        send: &mut Data,
        receive: &mut Data,
        blocks: &mut BlockRanges,
    ) -> Result<()> {
        let (CallSignature { kind, root, operator, element, .. }, size) = (self.signature, comm.size());
        root.map_or(Ok(()), |root| comm.check_rank("the root", root))?;
        let is_root = root == Some(comm.rank);
        match kind {
            Kind::Broadcast if is_root => std::mem::swap(send, receive),
            Kind::Reduce | Kind::Gather | Kind::Gatherv if !is_root => *receive = Data::EMPTY,
            Kind::Scatter | Kind::Scatterv if !is_root => *send = Data::EMPTY,
            _ => {}
        }
        let (sent, room) = (send.bytes, receive.bytes);
        let (bytes, needed) = match (kind, self.blocks) {
            (Kind::Allreduce | Kind::Broadcast, _) if self.in_place => (sent.max(room), [sent, room]),
            (Kind::Reduce | Kind::Gather, _) if !is_root => (sent, [sent, 0]),
            (Kind::Reduce | Kind::Allreduce | Kind::Scan | Kind::Exscan, _) => (sent, [sent, sent]),
            (Kind::Gather | Kind::Allgather, _) => (sent, [sent, sent.saturating_mul(size)]),
            (Kind::Scatter, _) => (room, [if is_root { room.saturating_mul(size) } else { 0 }, room]),
            (Kind::Alltoall, _) => (self.block_bytes(sent, size)?, [sent, sent]),
            (Kind::ReduceScatter, BlockSpec::Counts(counts)) => {
                self.lay_out(counts, size, blocks)?;
                (sent, [blocks[size - 1].end, blocks[comm.rank].len()])
            }
            (Kind::ReduceScatter, _) => (sent, [sent, self.block_bytes(sent, size)?]),
            (Kind::Allgatherv, BlockSpec::Ranges(_, ranges)) => {
                blocks.extend(self.in_bytes("receive", ranges, size, room)?);
                (0, [blocks[comm.rank].len(), room])
            }
            _ => (0, [sent, room]),
        };
        self.signature.bytes = bytes;
        if needed != [sent, room] {
            return Err(self.wrong_size(size, [sent, room], needed));
        }
        if let Some(operator) = operator {
            self.block_bytes(bytes, 1)?;
            element.scalar().into_iter().try_for_each(|scalar| operator.check(scalar))?;
        }
        receive.check_writable()
    }

    /// Fills in the pattern of a pairwise call that has been checked.
    #[inline(always)]
    pub(super) fn list_blocks(
        &self,
        comm: &Comm,
        send: &Data,
        receive: &Data,
        pattern: &mut OneOffPattern,
    ) -> Result<()> {
        let gathers = matches!(self.signature.kind, Kind::Gather | Kind::Gatherv);
        for (is_send, buffer, blocks) in [(true, send, &mut pattern.sends), (false, receive, &mut pattern.receives)] {
            match self.signature.root {
                Some(root) if is_send == gathers => blocks.push((root, buffer.clone())),
                Some(root) if root != comm.rank => {}
                _ => self.split(is_send, buffer, comm.size(), blocks)?,
            }
        }
        pattern.sort(comm);
        Ok(())
    }

    /// Adds a block of `buffer` for each rank.
    #[inline(always)]
    fn split(&self, is_send: bool, buffer: &Data, size: usize, blocks: &mut Vec<(usize, Data)>) -> Result<()> {
        let (name, bytes) = (if is_send { "send" } else { "receive" }, self.signature.bytes);
        let mut add = |peer, range| buffer.part(range).map(|block| blocks.push((peer, block)));
        match self.blocks {
            BlockSpec::Ranges(sends, receives) => {
                let ranges = self.in_bytes(name, if is_send { sends } else { receives }, size, buffer.bytes)?;
                ranges.enumerate().try_for_each(|(peer, range)| add(peer, range))
            }
            BlockSpec::Layouts(sends, receives) => {
                let layouts = if is_send { sends } else { receives };
                check_count(if is_send { "send layouts" } else { "receive layouts" }, layouts.len(), size)?;
                for (peer, layout) in layouts.iter().enumerate() {
                    blocks.push((peer, buffer.through(name, layout)?));
                }
                let Some(offset) = (if is_send { None } else { find_overlap(layouts)? }) else { return Ok(()) };
                Err(ErrorKind::Overlap { what: "the receive layouts".into(), offset }.into())
            }
            _ => (0..size).try_for_each(|peer| add(peer, peer * bytes..(peer + 1) * bytes)),
        }
    }

    #[cold]
    fn wrong_size(&self, size: usize, has: [usize; 2], needed: [usize; 2]) -> Error {
        let (side, call) = (usize::from(has[0] == needed[0]), self.signature.kind.name());
        let (name, has, needed) = (["send", "receive"][side], has[side], needed[side]);
        Error::invalid(format!("the {name} buffer has {has} bytes, but this {call} on {size} ranks needs {needed}"))
    }

    /// The bytes in each of so many equal blocks of whole elements.
    #[inline]
    fn block_bytes(&self, bytes: usize, blocks: usize) -> Result<usize> {
        let (element, call) = (self.signature.element, self.signature.kind.name());
        let unit = element.size() * blocks;
        // Most are powers of two, which spares a division.
        if if unit.is_power_of_two() { bytes & (unit - 1) == 0 } else { bytes.is_multiple_of(unit) } {
            return Ok(bytes / blocks);
        }
        Err(Error::invalid(format!("{call} cannot cut {bytes} bytes into {blocks} equal block(s) of whole {element}")))
    }

    fn lay_out(&self, counts: &[usize], size: usize, blocks: &mut BlockRanges) -> Result<()> {
        check_count("counts", counts.len(), size)?;
        let mut end = 0usize;
        for count in counts {
            let start = end;
            end = start.saturating_add(count.saturating_mul(self.signature.element.size()));
            blocks.push(start..end);
        }
        Ok(())
    }

    /// Checks that ranges of elements lie within the `room` of the buffer with this `name`, and apart if it is written.
    #[inline(always)]
    fn in_bytes<'r>(
        &self,
        name: &str,
        ranges: &'r [Range<usize>],
        size: usize,
        room: usize,
    ) -> Result<impl Iterator<Item = Range<usize>> + use<'r>> {
        check_count(if name == "send" { "send blocks" } else { "receive blocks" }, ranges.len(), size)?;
        let element = self.signature.element.size();
        let fits = |range: &Range<usize>| {
            let is_within = range.end.checked_mul(element).is_some_and(|end| end <= room);
            range.start == range.end || (range.start < range.end && is_within)
        };
        if let Some(rank) = ranges.iter().position(|range| !fits(range)) {
            let (len, range) = (room / element.max(1), &ranges[rank]);
            let refusal = format!("the {name} buffer has {len} elements, but the block for rank {rank} is {range:?}");
            return Err(Error::invalid(refusal));
        }
        let scale = move |range: &Range<usize>| {
            if range.is_empty() { 0..0 } else { range.start * element..range.end * element }
        };
        if name != "send" && !ranges.is_sorted_by(|a, b| a.end <= b.start) {
            check_apart(ranges.iter().map(scale).filter(|block| !block.is_empty()).collect())?;
        }
        Ok(ranges.iter().map(scale))
    }
}

fn check_apart(mut blocks: BlockRanges) -> Result<()> {
    blocks.sort_unstable_by_key(|block| block.start);
    match blocks.windows(2).find(|pair| pair[1].start < pair[0].end) {
        Some(pair) => {
            Err(ErrorKind::Overlap { what: "the receive blocks".into(), offset: pair[1].start as i64 }.into())
        }
        None => Ok(()),
    }
}

#[inline]
fn check_count(what: &str, count: usize, size: usize) -> Result<()> {
    if count == size { Ok(()) } else { Err(Error::invalid(format!("there are {size} ranks, but {count} {what}"))) }
}
