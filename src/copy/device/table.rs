//! Lays out the table: room for the bases, two words a job, wide records if needed, lists of places, and the shapes.

use std::collections::{BTreeMap, BTreeSet};

use super::deal::{BLOCK_THREADS, Demand, GROUPS, Group, deal};
use super::job::{Job, Operand};
use super::shape::{Path, Shape, word_size};
use crate::error::{Error, Result};
use crate::layout::form::Form;

const JOB_WORDS: usize = 2;
const WIDE_JOB_WORDS: usize = 4;
const PAIR_BYTES: i64 = 32;
/// The low bits of a place say from which base its offset counts.
const BASE_BITS: u32 = 10;
const MAX_OFFSET: usize = (i64::MAX >> BASE_BITS) as usize;
/// Runs shorter than a cache line share it with their neighbors.
const LINE: u64 = 128;

pub(super) struct Table {
    /// In an order that depends only on the shapes themselves.
    pub shapes: Vec<Shape>,
    /// The bases that the places count from.
    pub bases: Vec<usize>,
    entries: Vec<Entry>,
    groups: Vec<Group>,
}

struct Entry {
    job: Job,
    shape: usize,
    /// In tiles, pairs or bytes.
    size: u64,
    /// The word that it gets if its bases are aligned.
    word: u64,
}

/// The table as the kernel reads it.
pub(super) struct Encoded {
    /// The kernel's `Group`s.
    pub groups: [u64; GROUPS],
    pub words: Vec<u64>,
    /// The position of the wide records, or 0 if there are none.
    pub wide_jobs: usize,
    /// The position of the shapes, which come last because a kernel that holds them all needs none here.
    pub shapes: usize,
}

/// One half of a pair.
#[derive(Clone, Copy)]
struct Half<'a> {
    entry: &'a Entry,
    size: u64,
    /// The low bits of its record.
    share: u32,
}

impl Table {
    pub fn new(jobs: Vec<Job>) -> Result<Table> {
        let mut by_shape = BTreeMap::<_, Vec<_>>::new();
        for job in jobs {
            let (shape, size) = Shape::of(&job);
            by_shape.entry(shape).or_default().push((job, size));
        }
        let (mut shapes, mut entries) = (Vec::new(), Vec::new());
        for (shape, mut jobs) in by_shape {
            jobs.sort_by_key(|(job, size)| (*size, thin_end(job).map(|(end, _)| (end.base, end.start))));
            entries.extend(jobs.into_iter().map(|(job, size)| {
                let word = word_size(ends(&job).fold(shape.widest, |bits, end| bits | end.start as u64));
                Entry { job, shape: shapes.len(), size, word }
            }));
            shapes.push(shape);
        }
        let bases: BTreeSet<_> = entries.iter().flat_map(|entry| ends(&entry.job)).map(|end| end.base).collect();
        let groups = deal(&demands(&entries, &shapes))?;
        Ok(Table { shapes, bases: bases.into_iter().collect(), entries, groups })
    }

    fn threads(&self) -> u64 {
        self.groups.iter().map(Group::threads).sum()
    }

    pub fn blocks(&self) -> u32 {
        self.threads().div_ceil(BLOCK_THREADS.into()) as u32
    }

    /// The word sizes that aligned bases give.
    pub fn word_sizes(&self) -> BTreeSet<u64> {
        self.entries.iter().map(|entry| entry.word).collect()
    }

    /// Where each shape starts, and then where the last one ends.
    pub fn positions(&self) -> Vec<usize> {
        let mut positions = vec![0];
        self.shapes.iter().for_each(|shape| positions.push(positions[positions.len() - 1] + shape.words.len()));
        positions
    }

    pub fn encode(&self) -> Result<Encoded> {
        let (positions, halves) = (self.positions(), self.halves());
        let mut words = vec![0; self.bases.len()];
        let narrow: Option<Vec<_>> = halves.iter().map(|half| self.narrow_record(half, &positions)).collect();
        let mut wide_jobs = 0;
        if let Some(records) = narrow {
            words.extend(records.as_flattened());
        } else {
            words.extend(halves.iter().flat_map(|half| [0, u64::from(half.share) << 32]));
            wide_jobs = words.len();
            words.resize(wide_jobs + WIDE_JOB_WORDS * halves.len(), 0);
            for (index, Half { entry: Entry { job, shape, .. }, size, .. }) in halves.iter().enumerate() {
                let from = if let [(from, _)] = &job.sources[..] {
                    self.place(from)?
                } else {
                    let list = words.len();
                    job.sources.iter().try_for_each(|(from, _)| self.place(from).map(|place| words.push(place)))?;
                    (list as u64) << BASE_BITS
                };
                let record = [positions[*shape] as u64, *size, self.place(&job.to)?, from];
                words[wide_jobs + WIDE_JOB_WORDS * index..][..WIDE_JOB_WORDS].copy_from_slice(&record);
            }
        }
        let shapes = words.len();
        self.shapes.iter().for_each(|shape| words.extend(&shape.words));
        Error::check_limit("the number of words in a kernel's table", words.len(), u32::MAX as usize)?;
        Ok(Encoded { groups: self.group_words(), words, wide_jobs, shapes })
    }

    /// Spare groups repeat the first.
    fn group_words(&self) -> [u64; GROUPS] {
        let (mut byte, mut thread) = (8 * self.bases.len() as i64, 0);
        let words = Vec::from_iter(self.groups.iter().map(|group| {
            let offset = byte - (thread >> group.shift) * PAIR_BYTES;
            byte += group.pairs.len() as i64 * PAIR_BYTES;
            thread += group.threads() as i64;
            u64::from(group.shift) | (offset as u64) << 32
        }));
        std::array::from_fn(|index| *words.get(index).unwrap_or(&words[0]))
    }

    /// In the order of their records. An empty pair fills the last block, so the kernel need not test for the end.
    fn halves(&self) -> Vec<Half<'_>> {
        let mut halves = Vec::new();
        for Group { shift, pairs } in &self.groups {
            for pair in pairs {
                let share = shift | u32::from(pair[0] != pair[1]) << 5;
                halves.extend(pair.map(|job| Half { entry: &self.entries[job], size: self.entries[job].size, share }));
            }
        }
        if !self.threads().is_multiple_of(BLOCK_THREADS.into()) {
            halves.extend([Half { size: 0, ..halves[0] }; 2]);
        }
        halves
    }

    /// `None` if a number does not fit, or there are several sources.
    fn narrow_record(&self, half: &Half, positions: &[usize]) -> Option<[u64; JOB_WORDS]> {
        let Entry { job: Job { to, sources, .. }, shape, .. } = half.entry;
        let [(from, _)] = &sources[..] else { return None };
        let base = |end| u8::try_from(self.base(end)).ok().map(u32::from);
        let shape = u32::try_from(positions[*shape]).ok()?.checked_mul(1 << 22)?;
        let bits = half.share | base(to)? << 6 | base(from)? << 14 | shape;
        let [to, from] = [to, from].map(|end| u32::try_from(end.start).ok());
        Some(bytemuck::cast([to?, from?, u32::try_from(half.size).ok()?, bits]))
    }

    fn base(&self, end: &Operand) -> usize {
        self.bases.partition_point(|&base| base < end.base)
    }

    fn place(&self, end: &Operand) -> Result<u64> {
        Error::check_limit("an offset in device memory", end.start.unsigned_abs() as usize, MAX_OFFSET)?;
        Ok((end.start << BASE_BITS) as u64 | self.base(end) as u64)
    }
}

fn ends(job: &Job) -> impl Iterator<Item = &Operand> {
    std::iter::once(&job.to).chain(job.sources.iter().map(|(from, _)| from))
}

fn demands(entries: &[Entry], shapes: &[Shape]) -> Vec<Demand> {
    let words = entries.iter().fold(0, |words: u64, entry| words.saturating_add(entry.job.bytes / entry.word));
    let share = words_per_warp(words);
    // A thread has one word of arithmetic in flight, where a copy has four.
    let arithmetic_share = (share / 4).max(32);
    let mut demands = Vec::<Demand>::with_capacity(entries.len());
    for (index, entry) in entries.iter().enumerate() {
        let shape = &shapes[entry.shape];
        let share = match shape.path {
            Path::Tile => 1,
            _ if shape.scalar > 0 => arithmetic_share * entry.word.max(shape.scalar),
            _ => share * entry.word,
        };
        let is_twin = demands.last().is_some_and(|last| !last.is_twin && are_twins(&entries[index - 1], entry));
        demands.push(Demand { warps: entry.size.div_ceil(share), is_twin });
    }
    demands
}

/// A small batch is spread thin, to use more multiprocessors. In a large one, each warp does enough to make up for
/// finding its job, while there are still several waves of them.
fn words_per_warp(words: u64) -> u64 {
    match words {
        ..0x2000 => 32,
        0x2000..0x4000 => 64,
        0x4000..0x100_0000 => 128,
        _ => 512,
    }
}

/// The end of a job that is short runs at a stride, and that stride.
fn thin_end(job: &Job) -> Option<(&Operand, u64)> {
    ends(job).find_map(|end| {
        let (mut form, mut step) = (&end.form, None);
        while let Form::Strided { stride, inner, .. } = form {
            (form, step) = (inner, Some(stride.unsigned_abs()));
        }
        step.filter(|_| matches!(form, Form::Run(..LINE))).map(|step| (end, step))
    })
}

/// Whether two jobs take their runs from the same rows, as the two faces across an array's fastest axis do.
fn are_twins(first: &Entry, second: &Entry) -> bool {
    let (Some((one, stride)), Some((other, _))) = (thin_end(&first.job), thin_end(&second.job)) else { return false };
    (first.shape, first.size, one.base) == (second.shape, second.size, other.base)
        && one.start.abs_diff(other.start) < stride
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::{Combine, Side};
    use crate::layout::Layout;

    #[test]
    fn only_faces_that_share_rows_are_twins() {
        let face = |base, start| {
            let layout = Layout::of::<f64>().view(&[16, 16], &[18 * 144, 144]).and_then(|face| face.shifted(start));
            let from = Operand::from(&Side { base, layout: layout.unwrap() });
            let to = Operand { base: 2, start: 0, form: Form::Run(2048) };
            Job { bytes: 2048, to, sources: [(from, Combine::Replace)].into() }
        };
        let table = Table::new(vec![face(0, 128), face(1, 8), face(0, 4096), face(0, 8)]).unwrap();
        let twins = Vec::from_iter(demands(&table.entries, &table.shapes).iter().map(|demand| demand.is_twin));
        assert_eq!((&twins[..], table.threads()), (&[false, true, false, false][..], 32 * 32));
    }
}
