//! Seeded programs of every collective, on every route.

use selvedge::{Endpoint, World};
use selvedge_test_support::Case;

use crate::job::{Placement, jobs, on_threads};
use crate::oracle::{Call, KINDS, Kind, OPS, Rule};
use crate::ours::{Made, Style, make, make_on_all};

/// More elements than an agreement round carries.
const LARGE: usize = 8200;

pub fn cases() -> Vec<Case> {
    let on_route = jobs().into_iter().map(|job| {
        job.case("random", |job, endpoints| {
            let (seed, rounds) =
                (job.name.bytes().map(u64::from).sum(), if job.placement == Placement::Host { 3 } else { 1 });
            on_threads(endpoints, |endpoint| program(endpoint, seed, rounds));
        })
    });
    let others = [
        Case::new("one_to_nine_threads", one_to_nine_threads),
        Case::new("one_thread_drives_eight", one_thread_drives_eight),
        Case::new("a_thousand_endpoints", a_thousand_endpoints),
    ];
    let names = ["local-five", "local-single-queue", "ipc-gpus", "shm-device", "cuda-mpi", "two-hosts-gpus"];
    let on_devices = crate::device_jobs(&names).into_iter().zip(1..).map(|(job, seed): (_, u64)| {
        let body = move |_: &_, endpoints| on_threads(endpoints, |endpoint| around_the_thresholds(endpoint, seed));
        job.case("thresholds", body).env("CUDA_SIM_SEED", seed)
    });
    on_route.chain(others).chain(on_devices).collect()
}

/// Calls that run on channels, on each side of where the slots grow and where a second round pays. Ranks use one form.
fn around_the_thresholds(endpoint: &Endpoint, seed: u64) {
    let (mut random, size) = (fastrand::Rng::with_seed(seed), endpoint.size());
    // In elements of 8 bytes.
    let one_round = if size > 2 { (64 << 10) * size / ((size - 1) * (size - 2)) } else { 32 << 10 };
    let kinds = [Kind::Allreduce, Kind::AllreduceInPlace, Kind::Reduce, Kind::Broadcast];
    let blocks = [Kind::ReduceScatter, Kind::ReduceScatterBlock, Kind::Allgather, Kind::Alltoall];
    let short = [1, 257, 4096, 4097]
        .into_iter()
        .flat_map(|count| kinds.into_iter().chain(blocks).map(move |kind| (kind, count)));
    for (kind, count) in short.chain([(Kind::Allreduce, one_round)]).chain(kinds.map(|kind| (kind, one_round + 1))) {
        let call =
            Call { rule: Rule::BuiltIn(OPS[random.usize(..OPS.len())]), ..Call::draw(&mut random, kind, size, count) };
        make(endpoint, call, if random.bool() { Style::STARTED } else { Style::BLOCKING }).check();
    }
}

/// Ranks agree on the calls, but each has its own buffers and forms, and finishes its calls when it likes.
pub fn program(endpoint: &Endpoint, seed: u64, rounds: usize) {
    let mut common = fastrand::Rng::with_seed(seed);
    let (mut own, mut open) = (fastrand::Rng::with_seed(seed + 1 + endpoint.rank() as u64), Vec::new());
    for is_large in (0..rounds).flat_map(|_| [false, true]) {
        for kind in KINDS {
            let count = if is_large { LARGE + common.usize(..99) } else { [0, 1, 3, 100, 1100][common.usize(..5)] };
            open.push(make(endpoint, Call::draw(&mut common, kind, endpoint.size(), count), Style::draw(&mut own)));
            while open.len() > own.usize(..6) {
                open.swap_remove(own.usize(..open.len())).check();
            }
        }
    }
    open.into_iter().for_each(Made::check);
}

fn one_to_nine_threads() {
    let world = World::init().unwrap();
    for size in 1..=9 {
        on_threads(world.host_endpoints(size).unwrap(), |endpoint| program(endpoint, size as u64, 1));
    }
}

fn one_thread_drives_eight() {
    let (endpoints, mut random) = (World::init().unwrap().host_endpoints(8).unwrap(), fastrand::Rng::with_seed(8));
    for count in [2, 500, LARGE] {
        KINDS.into_iter().for_each(|kind| make_on_all(&endpoints, Call::draw(&mut random, kind, 8, count)));
    }
}

fn a_thousand_endpoints() {
    let (endpoints, mut random) = (World::init().unwrap().host_endpoints(1024).unwrap(), fastrand::Rng::with_seed(9));
    let kinds = [Kind::Barrier, Kind::Broadcast, Kind::Scatter, Kind::Gather, Kind::Gatherv, Kind::Reduce];
    kinds.into_iter().for_each(|kind| make_on_all(&endpoints, Call::draw(&mut random, kind, 1024, 2)));
    for step in 0..12 {
        let sums = crate::on_all(&endpoints, |endpoint| {
            endpoint.start_allreduce_in_place([endpoint.rank() + step], selvedge::Op::Sum)
        });
        assert_eq!(sums, [[1023 * 512 + 1024 * step]; 1024]);
    }
    let prefixes = crate::on_all(&endpoints, |endpoint| endpoint.start_scan([1], [0], selvedge::Op::Sum));
    assert!(prefixes.iter().enumerate().all(|(rank, (_, prefix))| *prefix == [rank + 1]));
    let all = crate::on_all(&endpoints, |endpoint| endpoint.start_allgather([endpoint.rank()], vec![0; 1024]));
    assert!(all.into_iter().all(|(_, ranks)| ranks.into_iter().eq(0..1024)));
}
