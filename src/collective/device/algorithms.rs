//! The algorithms of device collectives, which write [`Step`]s. They rest only on what all ranks have in common.
//!
//! A short reduction takes one round: each rank stores its buffer to all, and all combine. A longer one is a reduce-scatter
//! and an allgather, with the levels above in between. Operands are combined in the order of a clique's members either
//! way, so neither the number of rounds nor the size of the chunks changes a bit.

use std::ops::Range;

use super::levels::Level;
use super::steps::{Piece, Place, Reduces, Step, StepBuilder};
use crate::collective::signature::{CallSignature, Kind};

/// The traffic that takes about as long as another launch, within a node.
const WORTH_A_ROUND: usize = 512 << 10;
/// What the slots of a level above the first hold at least, and so the longest reduction that takes one round there.
pub(super) const SHORT: usize = 32 << 10;

/// A call, as far as its steps depend on it.
pub(super) struct Problem<'a> {
    pub signature: &'a CallSignature,
    /// Of a reduce-scatter, unless they are equal.
    pub blocks: &'a [Range<usize>],
    pub in_place: bool,
    pub rank: usize,
    pub size: usize,
    pub levels: &'a [Level],
}

/// The slots' size on each level, given that on the first.
pub(super) fn capacities(levels: &[Level], first: usize) -> Vec<usize> {
    let next = |capacity: &mut usize, level: &Level| {
        *capacity = capacity.div_ceil(level.holders).next_multiple_of(SHORT);
        Some(*capacity)
    };
    [first].into_iter().chain(levels[1..].iter().scan(first, next)).collect()
}

/// The `index`-th of `parts` nearly equal parts of `range`, cut at multiples of `unit` from its start.
fn part(range: &Range<usize>, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| {
        let units = range.len().div_ceil(unit) as u128 * index.min(parts) as u128;
        range.end.min(range.start + units.div_ceil(parts as u128) as usize * unit)
    };
    bound(index)..bound(index + 1)
}

fn meet(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl Problem<'_> {
    /// Cuts leave elements whole, and vectors aligned.
    fn unit(&self) -> usize {
        self.signature.operator.map_or(16, |_| num_integer::lcm(16, self.signature.element.size()))
    }

    fn is_flat(&self) -> bool {
        self.levels.len() == 1
    }

    /// Whether a reduction or a broadcast takes a single round, because a second would save too little traffic.
    fn takes_one_round(&self) -> bool {
        let saved = self.signature.bytes.saturating_mul((self.size - 1) * self.size.saturating_sub(2)) / self.size;
        self.is_flat() && saved <= WORTH_A_ROUND
    }

    /// The bytes of the result that a rank receives.
    fn wanted(&self, rank: usize) -> Range<usize> {
        let CallSignature { kind, bytes, root, .. } = *self.signature;
        let equal = bytes / self.size;
        match kind {
            Kind::ReduceScatter => self.blocks.get(rank).cloned().unwrap_or(rank * equal..(rank + 1) * equal),
            Kind::Reduce if root != Some(rank) => 0..0,
            _ => 0..bytes,
        }
    }

    /// The bytes that are cut into chunks, and how many slots of the first level share a chunk.
    fn extent(&self) -> (usize, usize) {
        let CallSignature { kind, bytes, .. } = *self.signature;
        let holders = self.levels[0].holders;
        match kind {
            Kind::Allgather | Kind::Alltoall => (bytes, 1),
            Kind::ReduceScatter if self.is_flat() => {
                ((0..self.size).map(|at| self.wanted(at).len()).fold(0, usize::max), 1)
            }
            _ if self.takes_one_round() => (bytes, 1),
            Kind::Broadcast => (bytes, holders - 1),
            _ => (bytes, holders),
        }
    }

    /// What the slots of the first level must hold for the call to need no chunks.
    pub fn demand(&self) -> usize {
        let (bytes, shares) = self.extent();
        bytes.div_ceil(self.unit()).div_ceil(shares) * self.unit()
    }

    /// Whether partial results need room besides the receive buffer, which is then as large as a chunk.
    pub fn needs_scratch(&self) -> bool {
        match self.signature.kind {
            Kind::Reduce => !self.takes_one_round(),
            kind => kind == Kind::ReduceScatter && !self.is_flat(),
        }
    }

    /// For slots that hold so many bytes on the first level.
    pub fn steps(&self, capacity: usize) -> Vec<Step> {
        let ((bytes, shares), unit, mut builder) = (self.extent(), self.unit(), StepBuilder::default());
        let (mut units, mut holders) = (capacity / unit * shares, shares);
        for (level, capacity) in self.levels.iter().zip(capacities(self.levels, capacity)).skip(1) {
            holders *= level.holders;
            units = units.min((capacity / unit).saturating_mul(holders));
        }
        let chunks = bytes.div_ceil(unit).div_ceil(units);
        for chunk in (0..chunks).map(|index| part(&(0..bytes), unit, chunks, index)) {
            let mut writer = Writer { problem: self, builder: &mut builder, chunk, is_whole: self.takes_one_round() };
            match self.signature.kind {
                _ if self.size == 1 => writer.alone(),
                Kind::Allgather | Kind::Alltoall => writer.exchange_blocks(),
                Kind::Broadcast => writer.broadcast(),
                Kind::ReduceScatter if self.is_flat() => writer.reduce_scatter(),
                _ => writer.reduce(),
            }
            builder.close();
        }
        builder.finish()
    }
}

/// Writes the steps of one chunk.
struct Writer<'a> {
    problem: &'a Problem<'a>,
    builder: &'a mut StepBuilder,
    chunk: Range<usize>,
    /// Whether the chunk goes to each rank in one piece.
    is_whole: bool,
}

/// The slots of these other members.
fn slots(level: &Level, members: impl Iterator<Item = usize>) -> Vec<Place> {
    members.filter(|&member| member != level.own).map(|member| Place::Slot(level.link(member))).collect()
}

/// Each member's operand in the round that has arrived.
fn operands(level: &Level, range: Range<usize>, own: Place) -> Piece {
    let place = |member| if member == level.own { own } else { Place::Slot(level.link(member)) };
    Piece { range, sources: (0..level.members.len()).map(place).collect() }
}

impl Writer<'_> {
    fn input(&self, at: usize) -> Place {
        if self.problem.in_place && self.problem.signature.kind != Kind::Broadcast {
            Place::Receive(at)
        } else {
            Place::Send(at)
        }
    }

    /// Where a partial result is kept.
    fn work(&self, at: usize) -> Place {
        if self.problem.needs_scratch() { Place::Scratch(at - self.chunk.start) } else { Place::Receive(at) }
    }

    /// The chunk of the block that starts here.
    fn chunk_of(&self, start: usize) -> Piece {
        Piece::new(self.chunk.clone(), self.input(start + self.chunk.start))
    }

    fn alone(&mut self) {
        if !self.problem.in_place {
            self.builder.store(&self.chunk_of(0), &[Place::Receive(self.chunk.start)]);
        }
    }

    /// An allgather or an alltoall.
    fn exchange_blocks(&mut self) {
        let (level, CallSignature { kind, bytes, .. }) = (&self.problem.levels[0], *self.problem.signature);
        let start = self.chunk.start;
        let block = |member: usize| Place::Receive(level.members[member] * bytes + start);
        if kind == Kind::Allgather {
            self.builder.store(&self.chunk_of(0), &[slots(level, level.others()), vec![block(level.own)]].concat());
        } else {
            for (member, rank) in level.members.iter().enumerate() {
                let to = if member == level.own { block(member) } else { Place::Slot(level.link(member)) };
                self.builder.store(&self.chunk_of(rank * bytes), &[to]);
            }
        }
        self.builder.post(0, level);
        for member in level.others() {
            self.builder.store(&Piece::new(self.chunk.clone(), Place::Slot(level.link(member))), &[block(member)]);
        }
    }

    /// A long one is scattered to the other members, who pass their shares on.
    fn broadcast(&mut self) {
        let (level, chunk, unit) = (&self.problem.levels[0], self.chunk.clone(), self.problem.unit());
        let root = level.members.iter().position(|&rank| Some(rank) == self.problem.signature.root).unwrap_or(0);
        let leaves = || (0..level.members.len()).filter(|&member| member != root);
        let share = |member: usize| match self.is_whole {
            true => chunk.clone(),
            false => part(&chunk, unit, level.members.len() - 1, member - usize::from(member > root)),
        };
        let from = |member, range| Piece::new(range, Place::Slot(level.link(member)));
        if level.own == root && self.is_whole {
            self.builder.store(&self.chunk_of(0), &slots(level, leaves()));
        } else if level.own == root {
            for (member, whole) in leaves().map(|member| (member, Piece::new(chunk.clone(), Place::Send(chunk.start))))
            {
                self.builder.job(&whole, share(member), &[Place::Slot(level.link(member))], share(member).start);
            }
        }
        self.builder.post(0, level);
        if level.own != root {
            let mut to = slots(level, leaves().filter(|_| !self.is_whole));
            to.push(Place::Receive(share(level.own).start));
            self.builder.store(&from(root, share(level.own)), &to);
        }
        if !self.is_whole {
            self.builder.post(0, level);
            for member in leaves().filter(|&member| level.own != root && member != level.own) {
                self.builder.store(&from(member, share(member)), &[Place::Receive(share(member).start)]);
            }
        }
    }

    /// On one level, where each rank combines its own block.
    fn reduce_scatter(&mut self) {
        let (problem, level, chunk) = (self.problem, &self.problem.levels[0], self.chunk.clone());
        for member in level.others() {
            let block = problem.wanted(level.members[member]);
            let to = [Place::Slot(level.link(member))];
            self.builder.job(&self.chunk_of(block.start), 0..block.len(), &to, chunk.start);
        }
        self.builder.post(0, level);
        self.builder.open.reduces = Some(Reduces { is_first: true, is_last: true });
        let block = problem.wanted(problem.rank);
        let total = operands(level, chunk.clone(), self.input(block.start + chunk.start));
        self.builder.job(&total, 0..block.len(), &[Place::Receive(chunk.start)], chunk.start);
    }

    /// An allreduce, of which each rank takes the part that it wants.
    fn reduce(&mut self) {
        let wanted = self.problem.wanted(self.problem.rank);
        let origin = wanted.start.max(self.chunk.start);
        for piece in self.total(0, self.chunk_of(0)) {
            if self.builder.open.reduces.is_some() || piece.sources != [Place::Receive(piece.range.start)] {
                self.builder.job(&piece, wanted.clone(), &[Place::Receive(origin - wanted.start)], origin);
            }
        }
    }

    /// Takes what the open step can make of this rank's operand on a level. Gives what the step that is then open can make
    /// of the total.
    fn total(&mut self, index: usize, operand: Piece) -> Vec<Piece> {
        let (problem, level, range) = (self.problem, &self.problem.levels[index], operand.range.clone());
        let (is_first, is_last) = (index == 0, index + 1 == problem.levels.len());
        let reduces = Some(Reduces { is_first, is_last });
        if level.members.len() == 1 {
            self.builder.open.reduces = reduces;
            return self.total(index + 1, operand);
        }
        let wanting = |range: &Range<usize>| {
            slots(level, level.others().filter(|&at| !is_first || meet(&problem.wanted(level.members[at]), range)))
        };
        // The program's own data stays where it is.
        let kept = |writer: &Self, at| if is_first { writer.input(at) } else { writer.work(at) };
        if is_last && if is_first { self.is_whole } else { range.len() <= SHORT } {
            let own = kept(self, range.start);
            self.builder
                .store(&operand, &Vec::from_iter(wanting(&range).into_iter().chain((!is_first).then_some(own))));
            self.builder.post(index, level);
            self.builder.open.reduces = reduces;
            return vec![operands(level, range, own)];
        }

        let share = |member| part(&range, problem.unit(), level.holders, member);
        let (mine, own) = (share(level.own), kept(self, share(level.own).start));
        for member in (0..level.holders).filter(|&member| member != level.own || !is_first) {
            let to = if member == level.own { own } else { Place::Slot(level.link(member)) };
            self.builder.job(&operand, share(member), &[to], share(member).start);
        }
        self.builder.post(index, level);
        self.builder.open.reduces = reduces;
        let partial = operands(level, mine.clone(), own);
        let pieces = if is_last || mine.is_empty() { vec![partial] } else { self.total(index + 1, partial) };

        let to = [wanting(&mine), vec![self.work(mine.start)]].concat();
        for piece in pieces {
            let is_kept = self.builder.open.reduces.is_none() && piece.sources == [self.work(piece.range.start)];
            self.builder.job(&piece, mine.clone(), &to[..to.len() - usize::from(is_kept)], mine.start);
        }
        self.builder.post(index, level);
        let place = |member| if member == level.own { self.work(mine.start) } else { Place::Slot(level.link(member)) };
        (0..level.holders).map(|member| Piece::new(share(member), place(member))).collect()
    }
}
