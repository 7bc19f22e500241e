//! Long runs leave memory, descriptors and threads flat.

use std::sync::Barrier;
use std::thread;

use selvedge::{Endpoint, Grid, Halo, World};
use selvedge_test_support::Case;

use crate::job::{Array, Job, on_threads};
use crate::ring::{Ring, neighbors};
use crate::usage::Usage;
use crate::{is_full, job, trials};

const STRETCHES: usize = 8;

pub fn cases() -> Vec<Case> {
    let names = ["local-host", "local-mixed", "shm-host", "ipc-gpus", "mpi-host", "mpi-device"];
    // A process with no endpoints waits through all the others' exchanges.
    let timeout = if is_full() { 3600 } else { 60 };
    let case =
        |name: &&str| job(name).case("soak", soak).env("SELVEDGE_POOL_LIMIT", 0).env("SELVEDGE_TIMEOUT", timeout);
    names.iter().take(if cfg!(feature = "mpi") { 6 } else { 2 }).map(case).collect()
}

fn soak(job: &Job, endpoints: Vec<Endpoint>) {
    // The simulated driver takes a hundred times as long over a round as the host does.
    let slowness = if job.placement == crate::job::Placement::Host { 1 } else { 10 };
    let count = trials(5000 / slowness, 1_000_000).div_ceil(STRETCHES);
    // This thread measures, while the others stand at the gate.
    let gate = Barrier::new(endpoints.len() + 1);
    thread::scope(|scope| {
        scope.spawn(|| on_threads(endpoints, |endpoint| exchanges(endpoint, count, &gate)));
        assert_flat(&format!("{count} exchanges"), || _ = (gate.wait(), gate.wait()));
        gate.wait();
    });

    let (world, count) = (World::init().unwrap(), trials(200 / slowness, 10_000));
    let rounds = |count| (0..count).for_each(|_| on_threads(job.start(&world), create_and_drop));
    rounds(count / 10 + 2);
    let before = Usage::now();
    rounds(count);
    // MPI's pools grow in steps, whenever the timing first calls for it.
    let pools = if world.processes() > 1 { 256 << 10 } else { 0 };
    // So do the simulated driver's registers, with the number of kernels that wait for stamps at once.
    let registers = if job.placement == crate::job::Placement::AllGpus { 2 << 20 } else { 0 };
    Usage { heap: before.heap + pools + registers, ..before }.assert_not_exceeded();
    println!("{count} creations: {before:?}, then {:?}", Usage::now());
}

/// Runs `stretch` once to warm up, and then [`STRETCHES`] times.
///
/// A leak grows in every one. Pools and queues, here and in MPI, grow whenever the timing first calls for it.
fn assert_flat(what: &str, stretch: impl Fn()) {
    let usages = [(); STRETCHES + 1].map(|()| {
        stretch();
        Usage::now()
    });
    usages.iter().for_each(|usage| println!("after {what}: {usage:?}"));
    let always_grows = |figure: &dyn Fn(&Usage) -> i64, by| usages.is_sorted_by(|a, b| figure(b) > figure(a) + by);
    assert!(!always_grows(&Usage::host, 8 << 10), "host memory leaks");
    assert!(!(0..4).any(|kind| always_grows(&|usage| usage.system[kind], 0)), "the system's resources leak");
    assert!(!(0..5).any(|kind| always_grows(&|usage| usage.driver[kind], 0)), "the driver's resources leak");
    // A list that doubles would not grow in every one.
    assert!(usages[STRETCHES].host() - usages[0].host() < 1 << 20, "host memory leaks in steps");
}

fn exchanges(endpoint: &Endpoint, count: usize, gate: &Barrier) {
    let ([left, right], mut ring) = (neighbors(endpoint), Ring::new(endpoint, 4));
    let (sent, mut received, mut message) = (ring.sent(0), ring.zeros(), ring.zeros());
    for _ in 0..=STRETCHES {
        gate.wait();
        for step in 0..count {
            ring.plan.run(&sent, &mut received).unwrap();
            if step % 10 == 0 {
                endpoint.send_receive(&sent, right, step as u32, &mut message, left, step as u32).unwrap();
                // The simulated driver's queues are on the heap too.
                message.to_vec();
            }
        }
        endpoint.allgather_value(received.to_vec()).unwrap();
        gate.wait();
    }
    gate.wait();
    ring.check(0, &received);
}

fn create_and_drop(endpoint: &Endpoint) {
    let ([left, right], mut ring) = (neighbors(endpoint), Ring::new(endpoint, 8));
    ring.round(0);
    let copy = endpoint.duplicate().unwrap();
    copy.send_receive(&ring.sent(1), right, 0, &mut ring.zeros(), left, 0).unwrap();
    let mut halo = Halo::<f64>::new(&copy, &Grid::new([12]).ghosts(1).periodic([true])).unwrap();
    halo.exchange(&mut Array::new(endpoint, vec![0.0; halo.tile().len()])).unwrap();
}
