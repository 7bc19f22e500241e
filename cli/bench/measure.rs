//! Timing methods against each other: in turn, over several rounds, by their medians.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use anyhow::{Result, ensure};
use bytemuck::Pod;
use selvedge::Endpoint;

use super::Options;
use super::gpu::{Stopwatch, Stream};
use crate::array::Set;

/// How long one timing of one method lasts, unless a single call takes longer.
const SAMPLE_SECONDS: f64 = 2e-3;
/// A method whose single call takes longer than this is timed only three times.
const SLOW_SECONDS: f64 = 0.25;
/// How many calls a check makes if there are so many sets. The third uses the first one's slot again.
pub const CHECKED_CALLS: usize = 3;

/// One way to do a case's work.
pub struct Method<'a> {
    pub name: &'static str,
    repeat: Box<dyn FnMut(u64) -> Result<f64> + 'a>,
}

/// The seconds of one call: those that count, and those that passed.
struct Sample {
    counted: f64,
    passed: f64,
}

impl<'a> Method<'a> {
    /// `repeat` does the work so many times, returns once it is complete, and gives the seconds that count.
    pub fn timing(name: &'static str, repeat: impl FnMut(u64) -> Result<f64> + 'a) -> Self {
        Method { name, repeat: Box::new(repeat) }
    }

    /// `repeat` does the work so many times, and returns once it is complete.
    pub fn repeating(name: &'static str, mut repeat: impl FnMut(u64) -> Result<()> + 'a) -> Self {
        Self::timing(name, move |times| seconds_of(|| repeat(times)))
    }

    /// `repeat` enqueues the work so many times, and events time it. With no streams it is host work.
    pub fn enqueuing(
        name: &'static str,
        streams: &[Stream],
        mut repeat: impl FnMut(u64) -> Result<()> + 'a,
    ) -> Result<Self> {
        if streams.is_empty() {
            return Ok(Self::repeating(name, repeat));
        }
        let stopwatch = Stopwatch::new(streams)?;
        Ok(Self::timing(name, move |times| stopwatch.time(|| repeat(times))))
    }

    /// [`enqueuing`](Self::enqueuing) for work that takes each of so many sets of arrays in turn, from the last.
    pub fn rotating(
        name: &'static str,
        streams: &[Stream],
        sets: usize,
        mut once: impl FnMut(usize) -> Result<()> + 'a,
    ) -> Result<Self> {
        let mut turns = (0..sets).rev().cycle();
        Self::enqueuing(name, streams, move |times| turns.by_ref().take(times as usize).try_for_each(&mut once))
    }

    /// `once` does the work once.
    pub fn new(name: &'static str, mut once: impl FnMut() -> Result<()> + 'a) -> Self {
        Self::repeating(name, move |times| (0..times).try_for_each(|_| once()))
    }

    pub fn run(&mut self, times: u64) -> Result<()> {
        (self.repeat)(times).map(drop)
    }

    /// Makes a call for each result, back to back, and then compares them all on every rank. Collective.
    pub fn check<T: Pod>(&mut self, case: &str, all: &Endpoint, results: Vec<(Set<T>, &[T])>) -> Result<()> {
        // A peer may write into this rank's buffers as soon as it starts.
        all.barrier()?;
        self.run(results.len() as u64)?;
        let wrong =
            results.iter().find_map(|(set, expected)| set.first_difference(expected).transpose()).transpose()?;
        let wrong = all.allgather_value(wrong)?;
        ensure!(wrong.iter().all(Option::is_none), "{} left a word of {case} wrong: {wrong:?}", self.name);
        Ok(())
    }

    fn time(&mut self, times: u64, longest: &mut dyn FnMut(f64) -> Result<f64>) -> Result<Sample> {
        longest(0.0)?;
        // One call unseen, so that no method pays for what the one before it left in the caches.
        self.run(1)?;
        let began = Instant::now();
        let (counted, passed) = ((self.repeat)(times)?, began.elapsed().as_secs_f64());
        Ok(Sample { counted: longest(counted / times as f64)?, passed: longest(passed / times as f64)? })
    }
}

/// By the host's clock.
#[inline]
pub fn seconds_of(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    work().map(|()| began.elapsed().as_secs_f64())
}

/// Spins for a moment, then lets other threads run as well, and gives up after a minute.
#[inline]
pub fn spin_until(what: &str, is_there: impl Fn() -> bool) -> Result<()> {
    if (0..1 << 14).any(|_| is_there()) {
        return Ok(());
    }
    let began = Instant::now();
    while !is_there() {
        ensure!(began.elapsed().as_secs() < 60, "waited a minute for {what}");
        std::thread::yield_now();
    }
    Ok(())
}

/// The median microseconds a call of each method. `longest` gives the greatest of all ranks' values, which also lines
/// the ranks up; a lone process passes `Ok`.
pub fn measure(
    options: &Options,
    methods: &mut [Method],
    mut longest: impl FnMut(f64) -> Result<f64>,
) -> Result<Vec<(&'static str, f64)>> {
    let mut runs = Vec::new();
    for method in methods.iter_mut() {
        let (mut times, mut sample) = (1, method.time(1, &mut longest)?);
        while !options.quick && sample.passed * (times as f64) < SAMPLE_SECONDS / 2.0 {
            times = ((SAMPLE_SECONDS / sample.passed) as u64).clamp(2 * times, 100 * times);
            sample = method.time(times, &mut longest)?;
        }
        let rounds = if sample.passed > SLOW_SECONDS { options.rounds.min(3) } else { options.rounds };
        runs.push(if options.quick { (times, 0, vec![sample.counted]) } else { (times, rounds, Vec::new()) });
    }
    for round in 0..options.rounds {
        for (method, (times, _, samples)) in methods.iter_mut().zip(&mut runs).filter(|(_, run)| round < run.1) {
            samples.push(method.time(*times, &mut longest)?.counted);
        }
    }
    let median = |(method, (_, _, mut samples)): (&Method, (_, _, Vec<f64>))| {
        samples.sort_by(f64::total_cmp);
        (method.name, 1e6 * samples[samples.len() / 2])
    };
    Ok(methods.iter().zip(runs).map(median).collect())
}

/// [`measure`] for the ranks of an endpoint: a call takes as long as on the slowest.
pub fn measure_together(options: &Options, methods: &mut [Method], all: &Endpoint) -> Result<Vec<(&'static str, f64)>> {
    measure(options, methods, |seconds| Ok(all.allgather_value(seconds)?.into_iter().fold(0.0, f64::max)))
}

/// The microseconds that a cache line takes from one core to another. It depends on where the machine has put the two,
/// and it moves every ratio. There is none to measure on one CPU.
pub fn cache_line_trip() -> Option<f64> {
    const TRIPS: u32 = 20_000;
    // A launcher may have bound this process to one CPU. Its neighbor is then the likely home of the next rank.
    let mut cpus = core_affinity::get_core_ids().filter(|cpus| !cpus.is_empty())?;
    cpus.push(core_affinity::CoreId { id: cpus[0].id + 1 });
    let (turn, began) = (AtomicU32::new(0), Instant::now());
    let play = |side: u32| {
        core_affinity::set_for_current(cpus[side as usize]).then_some(())?;
        let mut first = began;
        for mine in (side..TRIPS).step_by(2) {
            let mut spins = 0u32;
            while turn.load(Ordering::Acquire) != mine {
                spins += 1;
                // On a busy machine the two may never run at once.
                if spins.is_multiple_of(1 << 16) && began.elapsed().as_secs() >= 1 {
                    return None;
                }
            }
            turn.store(mine + 1, Ordering::Release);
            first = if mine < 4 { Instant::now() } else { first };
        }
        Some(1e6 * first.elapsed().as_secs_f64() / f64::from(TRIPS))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(1));
        scope.spawn(|| play(0)).join().ok()?
    })
}
