//! Fails each driver call of a whole program in turn. Every step must give an error or the right data, and the world
//! must close with nothing left.
//!
//! Calls are numbered within their [site](sim::sites), so a poll that takes longer in one run does not move the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use selvedge::cudarc::driver::CudaStream;
use selvedge::{Endpoint, Result, Route, World};
use selvedge_test_support::{Case, Need, sim};

use crate::job::{Array, Job, Placement, untracked_stream};
use crate::pool::with_mpi;
use crate::ring::{Ring, blocks, neighbors, value};
use crate::usage::{Usage, eventually};
use crate::{is_full, number, trials};

/// Past the direct limit of the jobs that stage.
const LEN: usize = 1100;
const STEPS: usize = 5;
/// How often a poll, or a call that surrounds one, is failed at one site. Its count has no bound.
const MOST_POLLS: u64 = 24;
const POLLS: [&str; 5] =
    ["cuEventQuery", "cuStreamQuery", "cuCtxGetCurrent", "cuCtxSetCurrent", "cuThreadExchangeStreamCaptureMode"];
/// If one of these fails, what it should have freed is lost.
const RELEASES: [&str; 8] = [
    "cuMemFree",
    "cuMemHostUnregister",
    "cuIpcCloseMemHandle",
    "cuEventDestroy",
    "cuStreamDestroy",
    "cuThreadExchangeStreamCaptureMode",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
];

/// A site, and which of its calls.
type Call = (String, u64);

pub fn cases() -> Vec<Case> {
    let short = ["local-gpus", "local-mixed", "ipc-gpus", "shm-device", "mpi-device", "cuda-mpi"];
    let rest = ["local-device", "local-no-peer-access", "ipc-refused", "mpi-pageable", "two-hosts"];
    let (mut cases, parts) = (Vec::new(), number("TEST_PARTS").unwrap_or(1));
    for job in short.iter().chain(rest.iter().filter(|_| is_full())).filter_map(|name| Job::named(name)) {
        for part in 0..parts {
            let prefix = if parts > 1 { format!("driver::part{part}") } else { "driver".into() };
            cases.push(case(&prefix, &job, move |calls| share(calls, part, parts)).env("SELVEDGE_POOL_LIMIT", 0));
        }
        if job.placement == Placement::AllGpus && short.contains(&job.name) {
            // What a failure leaves in the pool must not spoil the next world.
            cases.push(case("driver::pooled", &job, |calls| share(calls, 0, 1)));
        }
        if ["local-gpus", "local-mixed"].contains(&job.name) && !is_full() {
            // Only an event keeps a link's slots for its own copies, and orders a message's stream after it.
            let events = |(site, n): &Call| site.starts_with("cuEventRecord") || (site.contains("Query") && *n == 1);
            let pick = move |calls: Vec<Call>| calls.into_iter().filter(events).collect();
            cases.push(case("driver::events", &job, pick).env("SELVEDGE_POOL_LIMIT", 0));
        }
    }
    let closing = |job: Job| job.bare_case("driver::closing_after_a_peer", |job| with_mpi(job, closes_after_a_peer));
    cases.extend(Job::named("mpi-host").map(closing));
    let beside = |job: Job| job.bare_case("driver::beside_a_host_world", advances_beside_a_host_world);
    // No progress thread may get to the receive first.
    cases.extend(Job::named("cuda-mpi").map(|job| beside(job).env("SELVEDGE_MPI_THREAD_LEVEL", "serialized")));
    cases
}

/// Any MPI call can complete another world's device receive. Open MPI aborts if no context is current then.
fn advances_beside_a_host_world(job: &Job) {
    let (endpoint, host) = (job.start(&World::init().unwrap()).remove(0), World::init().unwrap().host_endpoint());
    let (host, me, layouts) = (host.unwrap(), endpoint.rank(), blocks(1, LEN));
    let graph = endpoint.dist_graph(&[1][me..], &[0][..me]).unwrap();
    let mut plan = graph.neighbor_alltoallw_init(&layouts[..me], &layouts[me..]).unwrap();
    let values = Vec::from_iter((0..LEN).map(|cell| value(0, 1, cell)));
    let (sent, mut received) = (Array::new(&endpoint, values.clone()), Array::new(&endpoint, [0_u64; LEN]));
    let barrier = || thread::scope(|scope| scope.spawn(|| host.barrier()).join()).unwrap().unwrap();
    if me == 0 {
        let round = plan.start(&sent).unwrap();
        barrier();
        round.finish(&mut received).unwrap();
        assert_eq!(received.to_vec(), values);
    } else {
        plan.run(&sent, &mut received).unwrap();
        barrier();
    }
}

/// A rank that learns of a dropped plan cancels its receives, and a failed world ends all that are left. Open MPI
/// crashes if one is cancelled twice.
fn closes_after_a_peer(_: &Job) {
    for _ in 0..5 {
        let world = World::init().unwrap();
        let endpoint = world.host_endpoint().unwrap();
        let mut ring = Ring::new(&endpoint, 5);
        ring.round(0);
        if endpoint.rank() == 0 {
            let (sent, mut received) = (ring.sent(1), ring.zeros());
            world.abort(&ring.plan.run(&sent, &mut received).unwrap_err());
        }
        drop(ring);
        assert!(endpoint.barrier().is_err());
    }
}

fn case(prefix: &str, job: &Job, pick: impl Fn(Vec<Call>) -> Vec<Call> + Send + Sync + 'static) -> Case {
    // Sites lie at the same depths in every run only in a thread that has been spawned.
    let body = move |job: &Job| with_mpi(job, |job| thread::scope(|scope| drop(scope.spawn(|| sweep(job, &pick)))));
    job.bare_case(prefix, body).needs(Need::Sim).env("SELVEDGE_TIMEOUT", 30)
}

/// One part's calls, or a sample of them.
fn share(mut calls: Vec<Call>, part: usize, parts: usize) -> Vec<Call> {
    calls.retain(|(site, n)| (site.bytes().map(usize::from).sum::<usize>() + *n as usize) % parts == part);
    fastrand::Rng::with_seed(7).shuffle(&mut calls);
    calls.truncate(trials(8, calls.len()));
    calls.into_iter().skip(number("TEST_FIRST").unwrap_or(0)).collect()
}

/// The calls of sound runs, in which a waiter or the progress thread may happen to do a piece of work.
fn list_calls(job: &Job, streams: &[Arc<CudaStream>]) -> Vec<Call> {
    let mut sites = BTreeMap::<String, u64>::new();
    // The first run loads the kernel, which stays.
    trial(job, streams, None);
    for _ in 0..if is_full() { 6 } else { 2 } {
        for (site, count) in trial(job, streams, None).sites {
            let count = if POLLS.iter().any(|poll| site.starts_with(poll)) { count.min(MOST_POLLS) } else { count };
            sites.entry(site).and_modify(|most| *most = count.max(*most)).or_insert(count);
        }
    }
    of_first_process(Vec::from_iter(sites.iter().flat_map(|(site, &count)| (1..=count).map(|n| (site.clone(), n)))))
}

fn of_first_process(calls: Vec<Call>) -> Vec<Call> {
    World::init().unwrap().host_endpoint().unwrap().allgather_value(calls).unwrap().remove(0)
}

fn sweep(job: &Job, pick: impl Fn(Vec<Call>) -> Vec<Call>) {
    let gpus = if job.placement == Placement::OneGpu { 1 } else { 2 };
    let streams = Vec::from_iter((0..job.endpoints.iter().sum()).map(|rank: usize| untracked_stream(rank % gpus)));
    let (mut calls, mut outcomes) = (pick(list_calls(job, &streams)), BTreeMap::new());
    let (listed, is_first, mut usage) = (calls.len(), World::init().unwrap().process() == 0, Usage::now());
    // Whether a call is made can depend on timing, so one that is missed gets another chance.
    for _ in 0..1 + usize::from(is_full()) {
        calls.retain(|call @ (site, n)| {
            is_first.then(|| println!("failing call {n} at {site}"));
            let Trial { error, has_failed, .. } = trial(job, &streams, Some(call));
            let has_lost = assert_nothing_is_left(job, site, error.as_ref(), &mut usage);
            let outcome = if has_lost { "lost what they should free" } else { "were survived" };
            *outcomes.entry(error.map_or(outcome, |_| "gave an error")).or_insert(0) += usize::from(has_failed);
            !has_failed
        });
        calls = of_first_process(calls);
    }
    if is_first {
        println!("{}: of {listed} calls, {} were not made again, and {outcomes:?}", job.name, calls.len());
        assert!(calls.len() < listed, "no call has failed");
    }
}

/// Says whether the one thing is left that the failed call should have freed. `before` becomes what is held now.
fn assert_nothing_is_left(job: &Job, site: &str, error: Option<&selvedge::Error>, before: &mut Usage) -> bool {
    let may_lose = error.is_none() && RELEASES.iter().any(|release| site.starts_with(release));
    // The progress thread polls a send's event after the last step too, so that can fail the world with no step failing.
    let may_have_failed = error.is_some() || site.starts_with("cuEventQuery");
    // MPI keeps the memory of a send that will never be received.
    let is_mpis = |kind| may_have_failed && job.routes.contains(&[Route::CudaMpi, Route::Mpi][kind]);
    let is_pooled = std::env::var_os("SELVEDGE_POOL_LIMIT").is_none();
    let is_kept = |kind| (kind < 2 && is_mpis(kind)) || (is_pooled && [0, 1, 4].contains(&kind));
    let (began, mut lost) = (Instant::now(), 0);
    // The pool frees in the background.
    eventually(|| {
        let now = Usage::of_driver();
        lost = (0..5).filter(|&kind| now[kind] > before.driver[kind] && !is_kept(kind)).count();
        let is_one = lost == 1 && (2..5).all(|kind| now[kind] <= before.driver[kind] + 1 || is_kept(kind));
        let is_fair = lost == 0 || (may_lose && is_one && began.elapsed() > Duration::from_millis(20));
        (!is_fair).then(|| format!("{error:?}: {:?} grew to {now:?}", before.driver))
    });
    // Memory that stays pinned stays mapped.
    let (mut system, driver) = (before.system, Usage::of_driver());
    eventually(|| {
        system = Usage::of_system();
        let has_grown = driver[1] <= before.driver[1] && (0..4).any(|kind| system[kind] > before.system[kind]);
        has_grown.then(|| format!("{:?} grew to {system:?}", before.system))
    });
    (before.system, before.driver) = (system, driver);
    lost > 0
}

/// One endpoint's buffers, made while the driver is sound, and how many steps have succeeded.
struct Rank {
    sent: Array<u64>,
    received: Vec<Array<u64>>,
    done: usize,
}

struct Trial {
    error: Option<selvedge::Error>,
    /// Whether the call that was to fail has been made.
    has_failed: bool,
    sites: Vec<(String, u64)>,
}

fn trial(job: &Job, streams: &[Arc<CudaStream>], failing: Option<&Call>) -> Trial {
    let world = World::init().unwrap();
    let (first, count): (usize, _) = (job.endpoints[..world.process()].iter().sum(), job.endpoints[world.process()]);
    let streams = &streams[first..first + count];
    let on_host = |rank: usize| job.placement == Placement::Mixed && rank % 2 == 1;
    let mut ranks = Vec::from_iter((first..).zip(streams).map(|(rank, stream)| {
        let array = |values: Vec<u64>| match on_host(rank) {
            true => Array::Host(values),
            false => Array::Device(stream.clone_htod(&values).unwrap()),
        };
        let sent = array((0..2 * LEN).map(|cell| value(0, rank, cell)).collect());
        Rank { sent, received: (0..STEPS).map(|_| array(vec![0; 2 * LEN])).collect(), done: 0 }
    }));
    streams.iter().for_each(|stream| stream.synchronize().unwrap());

    failing.filter(|_| world.process() == 0).inspect(|(site, n)| sim::fail_named(site, *n));
    let (outcome, sites) = sim::sites(|| {
        let endpoints = world.endpoints(streams);
        drop(world);
        thread::scope(|scope| {
            let threads = endpoints?.into_iter().zip(&mut ranks).map(|(endpoint, rank)| {
                scope
                    .spawn(move || program(&if on_host(endpoint.rank()) { endpoint.on_host() } else { endpoint }, rank))
            });
            Vec::from_iter(threads).into_iter().map(|thread| thread.join().unwrap()).fold(Ok(()), Result::and)
        })
    });
    let has_failed = !sim::cancel_failure();

    let size: usize = job.endpoints.iter().sum();
    for (me, rank) in (first..).zip(&ranks) {
        for (step, received) in rank.received[..rank.done].iter().enumerate() {
            let (left, right) = ((me + size - 1) % size, (me + 1) % size);
            let expected = |cell| match step {
                0..3 => value(0, if cell < LEN { right } else { left }, cell),
                3 => value(0, left, cell),
                _ => (0..size).map(|rank| value(0, rank, cell)).sum(),
            };
            let wrong = received.to_vec().into_iter().enumerate().find(|&(cell, got)| got != expected(cell));
            assert_eq!(wrong, None, "step {step} of rank {me} is wrong, and the job ended with {outcome:?}");
        }
    }
    // Work that touches freed memory breaks the context.
    streams.iter().for_each(|stream| stream.context().synchronize().unwrap());
    let error = outcome.err();
    assert!(failing.is_some() || error.is_none(), "{error:?}");
    assert!(!error.iter().any(|error| error.to_string().contains("SELVEDGE_TIMEOUT")), "a wait hung: {error:?}");
    Trial { error, has_failed, sites }
}

fn program(endpoint: &Endpoint, Rank { sent, received, done }: &mut Rank) -> Result<()> {
    let ([left, right], layouts, sent) = (neighbors(endpoint), blocks(2, LEN), &*sent);
    let graph = endpoint.dist_graph(&[right, left], &[left, right])?;
    let mut plan = graph.neighbor_alltoallw_init(&layouts, &layouts)?;
    for (step, received) in received.iter_mut().enumerate() {
        match step {
            0 => plan.run(sent, received)?,
            1 => plan.start(sent)?.finish(received)?,
            2 => graph.neighbor_alltoall(sent, received)?,
            // The first sets up the slots, and the second is eager where there are any.
            3 => (0..2).try_for_each(|_| endpoint.send_receive(sent, right, 0, &mut *received, left, 0).map(drop))?,
            _ => endpoint.allreduce(sent, received, selvedge::Op::Sum)?,
        }
        *done += 1;
    }
    Ok(())
}
