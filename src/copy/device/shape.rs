//! Shapes: all of a job but its size and its places, in the words that `kernels/copy.cu` reads.
//!
//! A shape is a head, a chain for the destination and for each source, and then the chains' nodes and lists.
//! Positions count from the head, so equal forms give equal words.

use std::collections::HashMap;

use super::job::{Job, NARROW};
use super::tile::Tiling;
use crate::copy::{Combine, Op, Scalar};
use crate::layout::form::Form;

const NODE_WORDS: usize = 3;

/// The kernel's ways through a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Path {
    Nest,
    Tree,
    Tile,
}

#[derive(Clone, Copy)]
enum Kind {
    Stride,
    List,
    WideList,
    Runs,
    Sequence,
}

/// Those that can be constants sort first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    /// Whether it has lists or several sources, and so is always read from the table.
    pub is_data: bool,
    pub path: Path,
    /// The widest word that the strides and run lengths allow.
    pub widest: u64,
    /// The size of the largest scalar, or 0 if there is no arithmetic.
    pub scalar: u64,
    pub words: Vec<u64>,
}

impl Shape {
    /// The job's shape, and its size: in tiles if it has them, else in bytes.
    pub fn of(job: &Job) -> (Shape, u64) {
        let sources = job.sources.len();
        let mut encoder = Encoder { words: vec![0; 2 + sources], is_tree: job.bytes >= NARROW, ..Encoder::default() };
        let tiling = Tiling::of(job);
        if let Some(tiling) = &tiling {
            encoder.tiles(tiling);
        } else {
            encoder.words[1] = encoder.chain(&job.to.form).0;
            for (turn, (from, combine)) in job.sources.iter().enumerate() {
                encoder.words[2 + turn] = encoder.chain(&from.form).0 | arithmetic(*combine);
            }
        }
        let Encoder { mut words, alignment, has_lists, is_tree, .. } = encoder;
        let untiled = if is_tree { Path::Tree } else { Path::Nest };
        let (path, size) = tiling.map_or((untiled, job.bytes), |tiling| (Path::Tile, tiling.tiles()));
        let widest = word_size(alignment);
        let scalar = job.sources.iter().map(|(_, combine)| scalar_size(*combine)).max().unwrap_or(0);
        words[0] = head(path, widest, scalar, sources);
        (Shape { is_data: has_lists || sources > 1, path, widest, scalar, words }, size)
    }

    /// The nodes in the longer of its first two chains.
    pub fn depth(&self) -> u16 {
        ((self.words[1] >> 32) as u16).max((self.words[2] >> 32) as u16)
    }

    /// Whether the smaller of the two portable kernels can run it.
    pub fn is_plain(&self) -> bool {
        self.path == Path::Nest && self.scalar == 0
    }
}

/// The largest power of two, up to 16, that divides each of the numbers that were or-ed into `bits`.
pub(super) fn word_size(bits: u64) -> u64 {
    1 << (bits | 16).trailing_zeros()
}

/// The size of the numbers that the kernel works on, or 0 for a plain copy.
pub(super) fn scalar_size(combine: Combine) -> u64 {
    arithmetic(combine) >> 59
}

/// The top of a source's chain word: the kernel's `Op`, its `Number`, and that number's size.
fn arithmetic(combine: Combine) -> u64 {
    let [op, number, size] = codes(combine).map(u64::from);
    op << 48 | number << 56 | size << 59
}

/// The kernels' `Op` and `Number`, and that number's size.
pub(super) fn codes(combine: Combine) -> [u8; 3] {
    let (op, scalar) = match combine {
        Combine::Replace => return [0; 3],
        Combine::Negate(scalar) => (None, scalar),
        Combine::Reduce(op, scalar) => (Some(op), scalar),
        Combine::Pick(pick) => (Some(if pick.greatest { Op::Max } else { Op::Min }), pick.value),
    };
    let scalar = match scalar {
        Scalar::Complex32 if op != Some(Op::Product) => Scalar::F32,
        Scalar::Complex64 if op != Some(Op::Product) => Scalar::F64,
        _ => scalar,
    };
    let number = match scalar {
        Scalar::I8 | Scalar::I16 | Scalar::I32 | Scalar::I64 => 0,
        Scalar::U8 | Scalar::U16 | Scalar::U32 | Scalar::U64 => 1,
        Scalar::F16 => 2,
        Scalar::Bf16 => 3,
        Scalar::F32 => 4,
        Scalar::F64 => 5,
        Scalar::Complex32 => 6,
        Scalar::Complex64 => 7,
    };
    [op.map_or(1, |op| 2 + op as u8), number, scalar.size() as u8]
}

#[derive(Default)]
struct Encoder {
    words: Vec<u64>,
    /// Every offset, stride and run length, or-ed together.
    alignment: u64,
    has_lists: bool,
    is_tree: bool,
    /// The chains and sizes of the forms met so far, by address, since sequences share their parts.
    seen: HashMap<*const Form, (u64, u64)>,
}

impl Encoder {
    /// Appends a form's nodes. Gives its chain word and its size.
    fn chain(&mut self, form: &Form) -> (u64, u64) {
        let levels = std::iter::successors(Some(form), |form| match form {
            Form::Strided { inner, .. } | Form::Indexed { inner, .. } => Some(&**inner),
            _ => None,
        });
        let levels: Vec<_> = levels.collect();
        let depth = levels.iter().filter(|level| !matches!(level, Form::Run(_))).count();
        let first = self.words.len();
        self.words.resize(first + depth * NODE_WORDS, 0);
        let mut size = 0;
        for (level, form) in levels.into_iter().enumerate().rev() {
            let node;
            (node, size) = match form {
                Form::Run(length) => {
                    self.alignment |= length;
                    size = *length;
                    continue;
                }
                Form::Strided { count, stride, .. } => (self.stride(size, *stride), size * count),
                Form::Indexed { offsets, .. } => (self.list(size, offsets), size * offsets.len() as u64),
                Form::Runs { offsets, ends } => self.parts(Kind::Runs, ends, offsets.iter().copied(), &[]),
                Form::Sequence(parts) => self.sequence(parts),
            };
            self.words[first + level * NODE_WORDS..][..NODE_WORDS].copy_from_slice(&node);
        }
        (chain_word(first, depth), size)
    }

    fn stride(&mut self, size: u64, stride: i64) -> [u64; NODE_WORDS] {
        self.alignment |= stride as u64;
        node(Kind::Stride, size, stride as u64, 0)
    }

    /// Entries count in words, so that they nearly always fit in 32 bits.
    fn list(&mut self, size: u64, offsets: &[i64]) -> [u64; NODE_WORDS] {
        let scale = word_size(offsets.iter().fold(0, |bits, &offset| bits | offset as u64));
        let (entry, position) = (|offset: &i64| offset >> scale.ilog2(), self.words.len());
        self.alignment |= scale;
        self.has_lists = true;
        if offsets.iter().any(|offset| i32::try_from(entry(offset)).is_err()) {
            self.is_tree = true;
            self.words.extend(offsets.iter().map(|offset| entry(offset) as u64));
            return node(Kind::WideList, size, scale, position);
        }
        let pack = |pair: &[i64]| pair.iter().rfold(0, |word, offset| word << 32 | u64::from(entry(offset) as u32));
        self.words.extend(offsets.chunks(2).map(pack));
        node(Kind::List, size, scale, position)
    }

    fn sequence(&mut self, parts: &[(i64, Form)]) -> ([u64; NODE_WORDS], u64) {
        let (mut chains, mut ends, mut end) = (Vec::new(), Vec::new(), 0);
        for (_, part) in parts {
            let known = self.seen.get(&(part as *const Form)).copied();
            let (chain, size) = known.unwrap_or_else(|| self.chain(part));
            self.seen.insert(part, (chain, size));
            end += size;
            chains.push(chain);
            ends.push(end);
        }
        self.parts(Kind::Sequence, &ends, parts.iter().map(|(offset, _)| *offset), &chains)
    }

    fn parts(
        &mut self,
        kind: Kind,
        ends: &[u64],
        offsets: impl Iterator<Item = i64>,
        chains: &[u64],
    ) -> ([u64; NODE_WORDS], u64) {
        let (position, size) = (self.words.len(), ends[ends.len() - 1]);
        self.words.push(0);
        self.words.extend(&ends[..ends.len() - 1]);
        self.words.extend(offsets.map(|offset| offset as u64));
        self.alignment |= self.words[position..].iter().fold(size, |bits, word| bits | word);
        self.words.extend(chains);
        (self.has_lists, self.is_tree) = (true, true);
        (node(kind, ends.len() as u64, 0, position), size)
    }

    /// The plane comes straight after the chain words, and the chains count in planes.
    fn tiles(&mut self, tiling: &Tiling) {
        let Tiling { element, columns, rows, planes } = tiling;
        let shifts = element.ilog2() | tiling.side().ilog2() << 8;
        self.words.extend([columns.count, rows.count, rows.from as u64, columns.to as u64, shifts.into()]);
        self.alignment |= element | rows.from as u64 | columns.to as u64;
        for side in [1, 2] {
            self.words[side] = chain_word(self.words.len(), planes.len());
            let mut size: u64 = planes.iter().map(|axis| axis.count).product();
            for axis in planes.iter().rev() {
                size /= axis.count;
                let node = self.stride(size, if side == 1 { axis.to } else { axis.from });
                self.words.extend(node);
            }
        }
    }
}

fn head(path: Path, widest: u64, scalar: u64, sources: usize) -> u64 {
    path as u64 | widest << 8 | scalar << 16 | (sources as u64) << 32
}

fn chain_word(first: usize, depth: usize) -> u64 {
    first as u64 | (depth as u64) << 32
}

/// A node that has a list has only a short stride: the bytes in which its entries count.
fn node(kind: Kind, size: u64, stride: u64, list: usize) -> [u64; NODE_WORDS] {
    [size | (kind as u64) << 61, u64::MAX / size, stride | (list as u64) << 32]
}
