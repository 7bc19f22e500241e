//! `selvedge bench p2p`: two ranks, as two processes or as two threads of one.
//!
//! A latency is half a ping-pong. A rate case sends a window of messages, waits for them and for an empty reply, and
//! gives the time a message.
#![allow(unsafe_code)]

mod cases;
mod events;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod ours;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use selvedge::{Endpoint, Memory, RawBuffer};

use self::cases::Case;
use self::events::Events;
use super::job::Job;
use super::measure::{CHECKED_CALLS, Method, measure_together};
use super::peers::Kernels;
use super::peers::nccl::Nccl;
use super::report::{Report, Row};
use super::seat::{self, Seat};
use super::{Options, Placement};
use crate::array::Array;

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Sent,
    Received,
}

/// One rank's part in a case. Every method uses the same arrays.
struct Rank<'a> {
    case: &'a Case,
    seat: &'a Seat<'a>,
    endpoint: &'a Endpoint,
    /// For each side, sets of the messages in flight one after another, and the length of a set.
    arrays: [Array<u64>; 2],
    lengths: [usize; 2],
    sets: usize,
}

pub fn run(options: &Options, placement: &Placement, json: bool) -> Result<()> {
    let job = Job::start()?;
    let (options, world, processes) = (&job.agree_on(options)?, &job.world, job.world.processes());
    ensure!(processes <= 2, "this suite has two ranks, so it runs in 1 or 2 processes, not {processes}");
    let report = Mutex::new(Report::new(options, json, world.process() == 0, &job.describe()));
    #[cfg(feature = "mpi")]
    let channels = mpi::Channels::new();
    let play = |seat: &Seat, cases: &[Case]| {
        let (kernels, nccl) = (seat.stream().map(Kernels::load).transpose()?, Nccl::new(seat)?);
        cases.iter().try_for_each(|case| {
            let rank = &Rank::new(case, seat)?;
            let events = kernels.as_ref().map(|kernels| Events::new(rank, kernels)).transpose()?.flatten();
            let mut methods = vec![ours::method(rank)?];
            if let (Some(kernels), Some(nccl)) = (&kernels, &nccl) {
                methods.push(nccl::method(rank, kernels, nccl)?);
            }
            methods.extend(events.as_ref().map(Events::methods).transpose()?.into_iter().flatten());
            #[cfg(feature = "mpi")]
            methods.extend(mpi::method(rank, &channels)?);
            rank.time(methods)
        })
    };
    // Devices come first, and bind no CPU: NCCL's threads and the driver's would inherit it.
    for memory in [Memory::Device, Memory::Host] {
        let cases = Vec::from_iter(cases::all(options).into_iter().filter(|case| options.wants(&case.name, memory)));
        if !cases.is_empty()
            && let Some(endpoints) = job.endpoints(memory, 2 / processes, placement, &report)?
        {
            let run = if memory == Memory::Host { seat::on_two_cpus } else { seat::on_threads };
            run(endpoints, &|endpoint| play(&Seat::of(endpoint, world, options, &report), &cases))?;
        }
    }
    report.into_inner().finish("Messages between two ranks: how many times faster Selvedge is")
}

fn value(rank: usize, set: usize, word: usize) -> u64 {
    (((2 * set + rank) as u64 + 1) << 40) + word as u64
}

impl<'a> Rank<'a> {
    fn new(case: &'a Case, seat: &'a Seat<'a>) -> Result<Self> {
        let endpoint = &seat.endpoints[0];
        let is_used = |side| case.window.is_none() || endpoint.rank() == side;
        let lengths = [0, 1].map(|side| if is_used(side) { case.messages() * case.extent() } else { 0 });
        let sets = seat.sets(8 * (lengths[0] + lengths[1]))?;
        let [sent, received] = lengths.map(|len| Array::exportable(endpoint.stream(), len, sets));
        Ok(Rank { case, seat, endpoint, arrays: [sent?, received?], lengths, sets })
    }

    /// What this rank does in a call, in order, apart from any empty reply.
    fn sides(&self) -> &'static [Side] {
        let both =
            if self.endpoint.rank() == 0 { &[Side::Sent, Side::Received] } else { &[Side::Received, Side::Sent] };
        if self.case.window.is_some() { &both[..1] } else { both }
    }

    #[inline]
    fn address(&self, side: Side, set: usize, message: usize) -> u64 {
        let array = &self.arrays[side as usize];
        self.case.laid_out(array.address() + array.offset(set), message).address
    }

    #[inline]
    fn buffer(&self, side: Side, set: usize, message: usize) -> RawBuffer<u64> {
        // SAFETY: only messages that the array has room for are used, and each has ended before the array is read.
        unsafe { RawBuffer::new(self.address(side, set, message), self.case.extent(), self.endpoint.memory()) }
    }

    /// A method that gives `once` each call's set.
    fn method<'m>(&self, name: &'static str, once: impl FnMut(usize) -> Result<()> + 'm) -> Result<Method<'m>> {
        Method::rotating(name, self.endpoint.stream().map_or(&[], std::slice::from_ref), self.sets, once)
    }

    fn time(&self, mut methods: Vec<Method>) -> Result<()> {
        let (case, threads, me) = (self.case, &self.seat.threads, self.endpoint.rank());
        let ([sent, received], mut expected) = (&self.arrays, Vec::new());
        for set in (0..self.sets).rev().take(CHECKED_CALLS) {
            sent.set(set).write(&Vec::from_iter((0..self.lengths[0]).map(|word| value(me, set, word))))?;
            let words = (0..self.lengths[1]).map(|word| if case.is_sent(word) { value(1 - me, set, word) } else { 0 });
            expected.push((set, Vec::from_iter(words)));
        }
        for method in &mut methods {
            expected.iter().try_for_each(|(set, words)| received.set(*set).write(&vec![0; words.len()]))?;
            method.check(
                &case.name,
                threads,
                expected.iter().map(|(set, words)| (received.set(*set), &words[..])).collect(),
            )?;
        }
        let mut times = measure_together(self.seat.options, &mut methods, threads)?;
        times.iter_mut().for_each(|(_, time)| *time /= case.window.unwrap_or(2) as f64);
        let row = Row::new(&case.name, self.endpoint.memory(), case.group, times);
        self.seat.add(row.with("bytes", 8 * case.words), self.sets)
    }
}
