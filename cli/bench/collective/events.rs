//! `events`: kernels that read and write the other ranks' memory, ordered by events, with no synchronisation.
//!
//! Every rank's arrays are mapped once, outside the timing. Which form is faster depends on the machine, so both are timed.
#![allow(unsafe_code)]

use std::cell::Cell;

use anyhow::{Result, bail};

use super::{Kind, Rank};
use crate::bench::measure::Method;
use crate::bench::peers::{EVENTS, Kernels, Links, MOST_RANKS};

/// The greatest block for which fewer waits may be worth more traffic.
const FEW_WAITS_BYTES: usize = 1 << 20;
/// Ranks share a buffer out in whole cache lines of so many floats.
const LINE: usize = 32;

pub struct Events<'a> {
    rank: &'a Rank<'a>,
    kernels: &'a Kernels,
    links: Links<'a>,
    me: usize,
    size: usize,
    /// The bytes that a slot has for each rank, or none if the case is too large for slots.
    pitch: usize,
    /// The latest, which is the same on all ranks.
    step: Cell<u64>,
}

impl<'a> Events<'a> {
    /// Collective, as is the drop.
    pub fn new(rank: &'a Rank<'a>, kernels: &'a Kernels) -> Result<Option<Self>> {
        let (seat, bytes) = (rank.seat, rank.case.bytes());
        let (me, size) = (seat.threads.rank(), seat.threads.size());
        if size > MOST_RANKS {
            seat.note(&format!("the {EVENTS} peer is skipped: it takes {MOST_RANKS} ranks at most"));
            return Ok(None);
        }
        let pitch = if bytes <= FEW_WAITS_BYTES { bytes.next_multiple_of(LINE * size_of::<f32>()) } else { 0 };
        let links = Links::connect(seat, 2 * size * pitch, &rank.addresses(0))?;
        Ok(links.map(|links| Events { rank, kernels, links, me, size, pitch, step: Cell::new(0) }))
    }

    /// They do the whole buffer in one call, however many streams the case has.
    pub fn methods(&self) -> Result<Vec<Method<'_>>> {
        let mut methods = vec![self.rank.method(EVENTS, |set, root| self.least_traffic(set, root))?];
        match self.rank.case.kind {
            _ if self.pitch == 0 => {}
            Kind::Broadcast | Kind::Reduce => {
                methods.push(self.rank.method(EVENTS, |set, root| self.rooted(set, root))?)
            }
            _ => methods.push(self.rank.method(EVENTS, |set, _| self.through_slots(set))?),
        }
        Ok(methods)
    }

    /// The addresses of a rank's send and receive buffers.
    fn buffers(&self, rank: usize, set: usize) -> [u64; 2] {
        [0, 1].map(|array| self.links.array(rank, array) + self.rank.arrays[array].offset(set))
    }

    /// One step, in which each rank of which `waits` holds waits for each other of which `signals` does.
    fn order(&self, signals: impl Fn(usize) -> bool, waits: impl Fn(usize) -> bool) -> Result<()> {
        let step = self.step.get() + 1;
        self.step.set(step);
        if signals(self.me) {
            self.links.signal(0, step)?;
        }
        let mut peers = (0..self.size).filter(|&peer| waits(self.me) && peer != self.me && signals(peer));
        peers.try_for_each(|peer| self.links.wait(0, peer, step))
    }

    fn barrier(&self) -> Result<()> {
        self.order(|_| true, |_| true)
    }

    /// One kernel between two barriers, straight from buffer to buffer. Each rank does an equal share.
    fn least_traffic(&self, set: usize, root: usize) -> Result<()> {
        let (case, kernels, all) = (self.rank.case, self.kernels, 0..self.size);
        let share = case.count.div_ceil(self.size).next_multiple_of(LINE);
        let (start, block) = ((self.me * share * size_of::<f32>()) as u64, case.block(self.me));
        let share = share.min(case.count.saturating_sub(self.me * share));
        let [send, receive] = [0, 1].map(|array| move |rank, offset| self.buffers(rank, set)[array] + offset);
        let [sends, receives] =
            [send, receive].map(|buffer| move |offset| (0..self.size).map(move |rank| buffer(rank, offset)));
        self.barrier()?;
        // SAFETY: the blocks lie in the ranks' arrays, which the barriers lend to this rank.
        unsafe {
            match case.kind {
                Kind::Allreduce => kernels.sum(receives(start), sends(start), share),
                Kind::Reduce => kernels.sum([receive(root, start)], sends(start), share),
                Kind::Broadcast => {
                    let others = all.filter(|&rank| rank != root).map(|rank| receive(rank, start));
                    kernels.sum(others, [receive(root, start)], share)
                }
                Kind::ReduceScatter => kernels.sum([receive(self.me, 0)], sends(block), case.count),
                Kind::Allgather => kernels.sum(receives(block), [send(self.me, 0)], case.count),
                Kind::Alltoall => {
                    kernels.copy(receives(block), all.map(|rank| send(self.me, case.block(rank))), case.count)
                }
                _ => bail!("no kernel is written for {}", case.name),
            }?;
        }
        self.barrier()
    }

    /// Only the root and each other rank wait for each other. Those that need the data read it where it lies.
    fn rooted(&self, set: usize, root: usize) -> Result<()> {
        let (case, own) = (self.rank.case, self.buffers(self.me, set)[1]);
        let reads = |rank| (rank == root) == (case.kind == Kind::Reduce);
        self.order(|rank| !reads(rank), reads)?;
        // SAFETY: the blocks are the ranks' arrays, which the two steps lend to this rank.
        unsafe {
            match case.kind {
                _ if !reads(self.me) => Ok(()),
                Kind::Reduce => {
                    self.kernels.sum([own], (0..self.size).map(|rank| self.buffers(rank, set)[0]), case.count)
                }
                _ => self.kernels.sum([own], [self.buffers(root, set)[1]], case.count),
            }?;
        }
        self.order(reads, |rank| !reads(rank))
    }

    /// One barrier between two kernels. Two slots take turns, and a rank's event proves that it has emptied the last.
    fn through_slots(&self, set: usize) -> Result<()> {
        let (case, kernels, [send, receive]) = (self.rank.case, self.kernels, self.buffers(self.me, set));
        let turn = self.step.get() as usize % 2;
        let place = |owner, sender| self.links.slots(owner) + ((turn * self.size + sender) * self.pitch) as u64;
        let theirs = (0..self.size).map(|rank| place(rank, self.me));
        let own = (0..self.size).map(|rank| place(self.me, rank));
        let blocks = |buffer: u64| (0..self.size).map(move |rank| buffer + case.block(rank));
        // SAFETY: the blocks lie in this rank's arrays, and in the places that are its own in this turn.
        unsafe {
            match case.kind {
                Kind::Allreduce | Kind::Allgather => kernels.sum(theirs, [send], case.count),
                _ => kernels.copy(theirs, blocks(send), case.count),
            }?;
            self.barrier()?;
            match case.kind {
                Kind::Allreduce | Kind::ReduceScatter => kernels.sum([receive], own, case.count),
                _ => kernels.copy(blocks(receive), own, case.count),
            }
        }
    }
}
