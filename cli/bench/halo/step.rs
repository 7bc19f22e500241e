//! Exchanges inside time steps, and their check. A call is two steps, after which the arrays are back in their roles.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytemuck::Pod;

use super::cases::{Form, Loop};
use super::peers;
use super::stencil::{Part, Solution, Stencil};
use super::team::{Contender, Team};
use crate::bench::gpu::{self, Graph, Stopwatch, Stream};
use crate::bench::measure::Method;
use crate::bench::report::FLOOR;

const STEPS: usize = 2;

/// How the work of several streams is captured.
type Capture = fn(&[Stream], &mut dyn FnMut() -> Result<()>) -> Result<Graph>;
const SPANNING: Capture = |streams, enqueue| Graph::spanning(streams, enqueue);
const SEPARATE: Capture = |streams, enqueue| Graph::separate(streams, enqueue);

pub fn methods<'a, T: Pod>(team: &'a Team<T>, ours: Contender<'a>) -> Result<Vec<Method<'a>>> {
    let (stencil, peers) = (Stencil::new(team)?, peers::contenders(team)?);
    if team.streams.is_empty() {
        return Ok(std::iter::once(ours)
            .chain(peers)
            .map(|contender| on_host(team, stencil.clone(), contender))
            .collect());
    }
    // With stamps forced, the endpoints of one GPU stand for GPUs of their own, and so have graphs of their own.
    let replays = team.case.within == Loop::Replays;
    let mut entries = vec![(ours, replays.then_some(if gpu::signals() == "stamps" { SEPARATE } else { SPANNING }))];
    entries.extend(peers.into_iter().map(|peer| (peer, None)));
    // Events can be a graph's edges only within a process.
    if replays && team.seat.world.processes() == 1 {
        entries.extend(peers::events(team)?.map(|peer| (Contender { name: "events-graph", ..peer }, Some(SPANNING))));
    }
    entries.into_iter().map(|(contender, capture)| on_device(team, stencil.clone(), contender, capture)).collect()
}

/// On a device, the same steps with no exchange.
pub fn floor<'a, T: Pod>(team: &'a Team<T>) -> Result<Option<Method<'a>>> {
    let capture = (team.case.within == Loop::Replays).then_some(SPANNING);
    let method = |_| on_device(team, Stencil::new(team)?, Contender::new(FLOOR, |_, meanwhile| meanwhile()), capture);
    team.streams.first().map(method).transpose()
}

/// Times whole steps.
fn on_device<'a, T: Pod>(
    team: &Team<T>,
    stencil: Stencil<'a, T>,
    Contender { name, mut round }: Contender<'a>,
    capture: Option<Capture>,
) -> Result<Method<'a>> {
    let mut steps = move || {
        (0..STEPS).try_for_each(|set| {
            round(set, &mut || stencil.sweep(Part::Core, set))?;
            stencil.sweep(Part::Rim, set)
        })
    };
    let stopwatch = Stopwatch::new(&team.streams)?;
    // The first steps load the kernels.
    stopwatch.time(&mut steps)?;
    // In this order, a graph is dropped before what it refers to.
    let mut work = (capture.map(|capture| capture(&team.streams, &mut steps)).transpose()?, steps);
    Ok(Method::timing(name, move |times| {
        let (graph, steps) = &mut work;
        let seconds =
            stopwatch.time(|| (0..times).try_for_each(|_| graph.as_ref().map_or_else(&mut *steps, Graph::launch)))?;
        Ok(seconds / STEPS as f64)
    }))
}

/// Times only the calls of the exchange, with the caches as the sweep leaves them. The ranks line up before each, since
/// a wait for a slower sweep is no part of it.
fn on_host<'a, T: Pod>(
    team: &'a Team<T>,
    stencil: Stencil<'a, T>,
    Contender { name, mut round }: Contender<'a>,
) -> Method<'a> {
    let is_split = team.case.form == Form::SplitPhase;
    let line_up = || team.seat.threads.barrier().map(|()| Instant::now());
    Method::timing(name, move |times| {
        let mut counted = Duration::ZERO;
        for set in (0..times).flat_map(|_| 0..STEPS) {
            let mut began = line_up()?;
            round(set, &mut || {
                if is_split {
                    counted += began.elapsed();
                    stencil.sweep(Part::Core, set)?;
                    began = line_up()?;
                }
                Ok(())
            })?;
            counted += began.elapsed();
            stencil.sweep(if is_split { Part::Rim } else { Part::All }, set)?;
        }
        Ok(counted.as_secs_f64() / STEPS as f64)
    })
}

/// Runs four steps, and compares both sets, ghosts included. Gives a rank and a cell.
pub fn first_wrong_cell<T: Pod>(team: &Team<T>, method: &mut Method) -> Result<Option<(usize, usize)>> {
    // The values of an array whose own cells and ghosts have got to these steps, if to any.
    let values = |rank, steps: [Option<usize>; 2]| {
        let solutions = steps.map(|steps| steps.map(|steps| Solution::after(team.case, steps)));
        team.case
            .map_cells(rank, |cell, outside| solutions[outside.min(1)].as_ref().map_or(0.0, |field| field.at(cell)))
    };
    let arrays =
        || team.ranks.iter().flat_map(|rank| [0, 1].map(|set| (rank.endpoint.rank(), set, rank.fields[0].set(set))));
    for (rank, set, array) in arrays() {
        array.write(bytemuck::cast_slice(&values(rank, [[Some(0), None], [None, None]][set])))?;
    }
    method.run(2)?;
    for (rank, set, array) in arrays() {
        let expected = values(rank, [[4, 2], [3, 3]][set].map(Some));
        if let Some(cell) = array.first_difference(bytemuck::cast_slice(&expected))? {
            return Ok(Some((rank, cell)));
        }
    }
    Ok(None)
}
