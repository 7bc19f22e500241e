//! `selvedge bench collective`: a rank a process, or a rank a thread in a lone process.
//!
//! Calls follow each other with nothing between them, and a case's time is that of its slowest rank.

mod cases;
mod events;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod ours;

use std::ops::Range;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use selvedge::{Endpoint, Memory};

use self::cases::{Case, Element, Kind};
use self::events::Events;
use super::job::Job;
use super::measure::{CHECKED_CALLS, Method, measure_together};
use super::peers::Kernels;
use super::peers::nccl::Nccl;
use super::report::{OURS, Report, Row};
use super::seat::{self, Seat};
use super::{Options, Placement};
use crate::array::Array;

/// One rank's part in a case. Every method uses the same arrays.
struct Rank<'a> {
    case: &'a Case,
    seat: &'a Seat<'a>,
    /// One for each stream.
    endpoints: &'a [Endpoint],
    /// The send and the receive buffer, in words of 4 bytes, and the length of a set of each.
    arrays: [Array<u32>; 2],
    lengths: [usize; 2],
    sets: usize,
    blocks: Vec<Range<usize>>,
}

/// `ranks` is the number that a lone process plays.
pub fn run(options: &Options, placement: &Placement, ranks: Option<u16>, json: bool) -> Result<()> {
    let job = Job::start()?;
    let (options, world) = (&job.agree_on(options)?, &job.world);
    ensure!(ranks.is_none() || world.processes() == 1, "--ranks is for a lone process: in a job each has one rank");
    let own = if world.processes() == 1 { ranks.unwrap_or(2).into() } else { 1 };
    let report = Mutex::new(Report::new(options, json, world.process() == 0, &job.describe()));
    for memory in [Memory::Host, Memory::Device] {
        let cases = cases::all(options, memory, own * world.processes());
        if !cases.is_empty()
            && let Some(endpoints) = job.endpoints(memory, own, placement, &report)?
        {
            seat::on_threads(endpoints, &|endpoint| play(&Seat::of(endpoint, world, options, &report), &cases))?;
        }
    }
    report.into_inner().finish("Collectives: how many times faster Selvedge is")
}

fn play(seat: &Seat, cases: &[Case]) -> Result<()> {
    let first = &seat.endpoints[0];
    let mut endpoints = vec![seat.stream().map_or(Ok(first.on_host()), |stream| first.on_stream(stream))?];
    while let Some(stream) = seat.stream().filter(|_| cases.iter().any(|case| case.streams > endpoints.len())) {
        endpoints.push(first.duplicate()?.on_stream(&stream.context().new_stream()?)?);
    }
    let (kernels, nccl) = (seat.stream().map(Kernels::load).transpose()?, Nccl::new(seat)?);
    // New processes can share a core until the system spreads them, so the first timing is not counted.
    for (number, case) in cases[..1].iter().chain(cases).enumerate() {
        let rank = Rank::new(case, seat, &endpoints[..case.streams])?;
        let row = rank.time(kernels.as_ref(), nccl.as_ref())?;
        if number > 0 {
            seat.add(row, rank.sets)?;
        }
    }
    Ok(())
}

impl<'a> Rank<'a> {
    fn new(case: &'a Case, seat: &'a Seat<'a>, endpoints: &'a [Endpoint]) -> Result<Self> {
        let size = seat.threads.size();
        let lengths = case.lengths(size);
        let sets = seat.sets((lengths[0] + lengths[1]) * size_of::<u32>())?;
        let [send, receive] = lengths.map(|len| Array::exportable(seat.stream(), len, sets));
        let blocks = (0..size).map(|rank| rank * case.count..(rank + 1) * case.count).collect();
        Ok(Rank { case, seat, endpoints, arrays: [send?, receive?], lengths, sets, blocks })
    }

    /// Of a set's send and receive buffers.
    #[inline]
    fn addresses(&self, set: usize) -> [u64; 2] {
        self.arrays.each_ref().map(|array| array.address() + array.offset(set))
    }

    fn roots(&self) -> impl Iterator<Item = usize> + use<> {
        (0..if self.case.rotates { self.blocks.len() } else { 1 }).cycle()
    }

    /// A method that gives `once` each call's set and root.
    fn method<'m>(
        &self,
        name: &'static str,
        mut once: impl FnMut(usize, usize) -> Result<()> + 'm,
    ) -> Result<Method<'m>> {
        let (streams, mut roots) =
            (Vec::from_iter(self.endpoints.iter().filter_map(Endpoint::stream).cloned()), self.roots());
        Method::rotating(name, &streams, self.sets, move |set| once(set, roots.next().unwrap_or(0)))
    }

    fn time(&self, kernels: Option<&Kernels>, nccl: Option<&Nccl>) -> Result<Row> {
        let case = self.case;
        let events = kernels.map(|kernels| Events::new(self, kernels)).transpose()?.flatten();
        let mut peers = Vec::from_iter(nccl.map(|nccl| nccl::method(self, nccl)).transpose()?);
        peers.extend(events.as_ref().map(Events::methods).transpose()?.into_iter().flatten());
        match case.element {
            #[cfg(feature = "mpi")]
            Element::F32 => peers.extend(mpi::method(self)?),
            #[cfg(not(feature = "mpi"))]
            Element::F32 => {}
            // MPI has no standard type for halves.
            _ => peers.push(ours::method(self, "f32", Element::F32)?),
        }
        let mut methods = vec![ours::method(self, OURS, case.element)?];
        // The values of the last check stay. Pairs of halves are ordinary floats too, but the reverse is not so.
        self.check(&mut peers, Element::F32)?;
        self.check(&mut methods, case.element)?;
        methods.extend(peers);
        let times = measure_together(self.seat.options, &mut methods, &self.seat.threads)?;
        let row = Row::new(&case.name, self.endpoints[0].memory(), case.group, times);
        Ok(row.with("bytes", case.bytes()).with("streams", case.streams))
    }

    /// Runs new methods back to back on their first sets and roots, each set with values of its own.
    fn check(&self, methods: &mut [Method], element: Element) -> Result<()> {
        let (case, threads) = (self.case, &self.seat.threads);
        let (rank, size) = (threads.rank(), threads.size());
        let calls = (0..self.sets).rev().take(CHECKED_CALLS).zip(self.roots()).map(|(set, root)| {
            let value = element.values(size, set);
            let before = self.lengths.map(|len| element.words(len, |index| value(rank, index)));
            (set, before, element.words(self.lengths[1], |index| case.expected(&value, [rank, root, size], index)))
        });
        let calls = Vec::from_iter(calls);
        for method in methods {
            for (set, before, _) in &calls {
                self.arrays.iter().zip(before).try_for_each(|(array, words)| array.set(*set).write(words))?;
            }
            let results = calls.iter().map(|(set, _, expected)| (self.arrays[1].set(*set), &expected[..]));
            method.check(&case.name, threads, results.collect())?;
        }
        Ok(())
    }
}
