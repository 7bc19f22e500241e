//! `selvedge bench halo` and `bench step`: a rank in each process, or all of a case's ranks in one.

mod back_to_back;
mod cases;
mod floor;
mod ours;
mod peers;
mod stencil;
mod step;
mod team;

use std::slice;

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use parking_lot::Mutex;
use selvedge::{Endpoint, Memory};

use self::cases::{Case, Loop};
use self::team::Team;
use super::job::Job;
use super::measure::{Method, measure_together};
use super::report::{OURS, Report, Row};
use super::seat::{self, Seat};
use super::{Options, Placement};

const RANKS: [usize; 3] = [2, 8, 27];

pub fn run(options: &Options, json: bool) -> Result<()> {
    run_cases(options, json, cases::back_to_back, "Halo exchange: how many times faster Selvedge is")
}

pub fn run_steps(options: &Options, json: bool) -> Result<()> {
    run_cases(options, json, cases::steps, "Halo exchange in a time step: how many times faster Selvedge is")
}

fn run_cases(options: &Options, json: bool, list: fn(&Options, Memory) -> Vec<Case>, title: &str) -> Result<()> {
    let job = Job::start()?;
    let (world, options, processes) = (&job.world, &job.agree_on(options)?, job.world.processes());
    ensure!(
        processes == 1 || RANKS.contains(&processes),
        "this suite runs in 1, 2, 8 or 27 processes, not {processes}"
    );
    let report = Mutex::new(Report::new(options, json, world.process() == 0, &job.describe()));
    for (memory, ranks) in [Memory::Host, Memory::Device].into_iter().flat_map(|memory| RANKS.map(|n| (memory, n))) {
        let cases = Vec::from_iter(list(options, memory).into_iter().filter(|case| case.ranks() == ranks));
        if cases.is_empty() || ![1, ranks].contains(&processes) {
            continue;
        }
        let Some(endpoints) = job.endpoints(memory, ranks / processes, &Placement::ONE_GPU, &report)? else { break };
        let play = |threads: Endpoint, endpoints: &[Endpoint]| {
            let seat = Seat { world, options, report: &report, threads, endpoints };
            cases.iter().try_for_each(|case| {
                if case.single_precision { time::<f32>(&seat, case) } else { time::<f64>(&seat, case) }
            })
        };
        // A one-call exchange needs a thread for each rank. Many streams, or one graph, are better served by one in all.
        if memory == Memory::Host || (ranks == 2 && cases[0].within == Loop::BackToBack) {
            seat::on_two_cpus(endpoints, &|endpoint| play(endpoint.on_host(), slice::from_ref(endpoint)))?;
        } else {
            play(world.host_endpoint()?, &endpoints)?;
        }
    }
    report.into_inner().finish(title)
}

fn time<T: Pod>(seat: &Seat, case: &Case) -> Result<()> {
    let team = Team::<T>::new(seat, case)?;
    let (ours, explanation) = ours::contender(&team)?;
    let (candidates, floor, first_wrong_cell): (_, _, fn(&Team<T>, &mut Method) -> _) = match case.within {
        Loop::BackToBack => (
            back_to_back::methods(&team, ours)?,
            Some(floor::method(&team, &explanation)?),
            back_to_back::first_wrong_cell,
        ),
        Loop::Steps | Loop::Replays => (step::methods(&team, ours)?, step::floor(&team)?, step::first_wrong_cell),
    };
    let mut methods = Vec::new();
    for mut method in candidates {
        let wrong = seat.threads.allgather_value(first_wrong_cell(&team, &mut method)?)?;
        match (wrong.into_iter().flatten().next(), method.name) {
            (None, _) => methods.push(method),
            // Some MPIs match the edges between two ranks in another order.
            (Some(_), "alltoallw") => seat.note("alltoallw gives wrong ghosts on this MPI, and is not timed"),
            (Some((rank, cell)), name) => {
                let name = if name == OURS { "Selvedge" } else { name };
                bail!("{name} left cell {cell} of rank {rank} wrong in {}", case.name)
            }
        }
    }
    methods.extend(floor);
    let times = measure_together(seat.options, &mut methods, &seat.threads)?;

    let me = &seat.endpoints[0];
    let sends = Vec::from_iter(explanation.sends.iter().filter(|sent| sent.peer != me.rank()));
    let mut routes = Vec::from_iter(sends.iter().map(|sent| sent.route.name()));
    routes.sort_unstable();
    routes.dedup();
    let mut row = Row::new(&case.name, me.memory(), case.group, times).with("route", routes.join(","));
    row = row.with("kernel", explanation.kernel.to_string()).with("neighbors", sends.len()).with("cells", case.owned());
    seat.add(row, team.sets)
}
