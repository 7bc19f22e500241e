//! `selvedge bench primitives`: the driver's costs on which the library's design rests. No case has a peer.
//!
//! The first process times everything. A second one only records the IPC events that the first waits for.

mod copies;
mod launches;
mod stamps;
mod waits;

use anyhow::{Result, ensure};
use selvedge::{Endpoint, Memory};

use super::Options;
use super::gpu::{Module, Stream};
use super::job::Job;
use super::measure::{Method, measure, measure_together};
use super::report::{OURS, Report, Row};

pub use launches::Empty;

const PTX: &str = include_str!("kernels.ptx");

/// What the cases share.
struct Bench<'a> {
    options: &'a Options,
    report: Report,
    /// The one that is timed, and one for each peer that it can wait for.
    streams: &'a [Stream],
    module: Module,
}

pub fn run(options: &Options, json: bool) -> Result<()> {
    let job = Job::start()?;
    let (world, all) = (&job.world, job.world.host_endpoint()?);
    ensure!(world.processes() <= 2, "this suite runs in 1 or 2 processes, not {}", world.processes());
    let streams = &job.streams(1 + waits::MOST_PEERS)??;
    let report = Report::new(options, json, world.process() == 0, &job.describe());
    let mut bench = Bench { options, report, streams, module: Module::load(&streams[0], PTX)? };
    if world.process() == 0 {
        launches::time(&mut bench)?;
        copies::time(&mut bench)?;
        stamps::time(&mut bench)?;
        waits::in_process(&mut bench)?;
    }
    match world.processes() {
        1 => bench.report.note("the IPC cases are skipped: they need two processes"),
        _ => waits::between_processes(&mut bench, &all)?,
    }
    bench.report.finish("Primitives")
}

impl Bench<'_> {
    fn wants(&self, case: &str) -> bool {
        self.options.wants(case, Memory::Device)
    }

    /// Times work that `once` enqueues on the first stream, back to back.
    fn enqueuing(&mut self, case: &str, group: &str, mut once: impl FnMut() -> Result<()>) -> Result<()> {
        self.add(case, group, None, Method::rotating(OURS, &self.streams[..1], 1, move |_| once())?)
    }

    /// The method runs in every process of `all`, or else in this one alone.
    fn add(&mut self, case: &str, group: &str, all: Option<&Endpoint>, method: Method) -> Result<()> {
        if self.wants(case) {
            let times = match all {
                Some(all) => measure_together(self.options, &mut [method], all)?,
                None => measure(self.options, &mut [method], Ok)?,
            };
            self.report.add(Row::new(case, Memory::Device, group, times));
        }
        Ok(())
    }
}
