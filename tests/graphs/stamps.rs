//! Each guard of the kernels that signal each other, in a case that fails without it.

use std::time::Duration;

use selvedge::{Endpoint, Field, Grid, MultiHalo, Plan, Route};
use selvedge_test_support::{Case, Need, sim};

use crate::capture::capture;
use crate::job::{Array, Job, on_threads};
use crate::ring::{Ring, blocks, value};
use crate::{assert_says, case, on_gpus};

pub fn cases() -> Vec<Case> {
    let case = |name: &str, body: fn()| case(format!("stamps::{name}"), Need::Sim, body);
    let lossy = |name| Job::named(name).map(|job| job.case("stamps::lossy_peer_access", falls_back).needs(Need::Sim));
    let lossy = ["local-gpus", "ipc-gpus"].into_iter().filter_map(lossy);
    let cases = [
        case("a_sender_waits_for_its_credit", || a_sender_waits_for_its_credit(false)),
        case("a_replayed_sender_waits_for_its_credit", || a_sender_waits_for_its_credit(true)),
        case("a_waiting_grid_leaves_room", a_waiting_grid_leaves_room)
            .env("SELVEDGE_SIGNALS", "stamps")
            .env("CUDA_SIM_MULTIPROCESSORS", 2),
        case("different_graphs_stop_the_stream", different_graphs_stop_the_stream),
        case("a_graph_that_outlives_its_world_stops_the_stream", a_graph_that_outlives_its_world),
    ];
    cases.into_iter().chain(lossy.map(|case| case.env("CUDA_SIM_LOSSY_PEER_ACCESS", "1"))).collect()
}

/// Plans in which rank 0 sends `len` words to rank 1, and with `replies` gets as many back.
fn pair_of_plans(endpoints: &[Endpoint], len: usize, replies: bool) -> Vec<Plan> {
    let back = |rank| Vec::from_iter(replies.then_some(rank));
    let edges = [(back(1), vec![1]), (vec![0], back(0))];
    let graphs =
        endpoints.iter().zip(&edges).map(|(endpoint, (from, to))| endpoint.start_dist_graph(from, to).unwrap());
    let plans = Vec::from_iter(graphs).into_iter().zip(&edges).map(|(graph, (from, to))| {
        graph.finish().unwrap().start_neighbor_alltoallw_init(&blocks(to.len(), len), &blocks(from.len(), len)).unwrap()
    });
    Vec::from_iter(plans).into_iter().map(|plan| plan.finish().unwrap()).collect()
}

/// Gives the simulated GPU the time to run all that is not blocked.
fn let_run(endpoint: &Endpoint) {
    let done = endpoint.stream().unwrap().record_event(None).unwrap();
    for _ in 0..30 {
        let _asking_runs_it = done.is_complete();
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The receiver's host is as far ahead as the sender's, but its GPU has not started.
fn a_sender_waits_for_its_credit(replays: bool) {
    let endpoints = on_gpus(0..2);
    let [sender, receiver] = &mut pair_of_plans(&endpoints, 40, false)[..] else { unreachable!() };
    let sent = Vec::from_iter((0..5).map(|step| Array::new(&endpoints[0], (0..40).map(|cell| value(step, 0, cell)))));
    let mut received = Vec::from_iter((0..5).map(|_| Array::new(&endpoints[1], [0; 40])));
    let mut nothing = endpoints.iter().map(|endpoint| Array::new(endpoint, [0_u64]));
    let (mut no_reply, no_send) = (nothing.next().unwrap(), nothing.next().unwrap());
    let mut rounds = || {
        for (sent, received) in sent.iter().zip(&mut received) {
            let rounds = (sender.start(sent).unwrap(), receiver.start(&no_send).unwrap());
            rounds.0.finish(&mut no_reply).and_then(|()| rounds.1.finish(received)).unwrap();
        }
    };
    let streams = endpoints.iter().map(|endpoint| endpoint.stream().unwrap());
    let graphs = replays.then(|| crate::capture::Graphs::capture(streams, &mut rounds));
    let slow = sim::hold(endpoints[1].stream().unwrap());
    graphs.as_ref().map_or_else(rounds, |graphs| graphs.launch());
    let_run(&endpoints[0]);
    drop(slow);
    sent.iter().zip(&received).for_each(|(sent, received)| assert_eq!(sent.to_vec(), received.to_vec()));
}

/// Rank 0's unpack would fill the GPU before rank 1's pack, which it waits for, has started there.
fn a_waiting_grid_leaves_room() {
    const LEN: usize = 100_000;
    let endpoints = on_gpus([0, 0]);
    let mut plans = pair_of_plans(&endpoints, LEN, true);
    let sent =
        Vec::from_iter(endpoints.iter().map(|on| Array::new(on, (0..LEN).map(|cell| value(0, on.rank(), cell)))));
    let mut received = Vec::from_iter(endpoints.iter().map(|endpoint| Array::new(endpoint, vec![0; LEN])));
    let slow = sim::hold(endpoints[1].stream().unwrap());
    let rounds = Vec::from_iter(plans.iter_mut().zip(&sent).map(|(plan, sent)| plan.start(sent).unwrap()));
    rounds.into_iter().zip(&mut received).for_each(|(round, received)| round.finish(received).unwrap());
    let_run(&endpoints[0]);
    drop(slow);
    assert!(received[0].to_vec() == sent[1].to_vec() && received[1].to_vec() == sent[0].to_vec());
}

fn different_graphs_stop_the_stream() {
    on_threads(on_gpus(0..2), |endpoint| {
        let (grid, stream) = (Grid::new([8]).periodic([true]), endpoint.stream().unwrap());
        let mut halo = MultiHalo::new(endpoint, &grid, &[Field::of::<u64>(), Field::of::<u64>()]).unwrap();
        let mut u = Array::new(endpoint, [0_u64; 6]);
        let graphs = [0, 1].map(|field| capture(stream, || halo.only(&[field]).exchange(&mut [&mut u]).unwrap()));
        graphs[endpoint.rank()].launch().unwrap();
        assert!(stream.synchronize().is_err());
        // The kernel's own account reaches the program through the world.
        let error = std::iter::repeat_with(|| endpoint.on_host().barrier()).find_map(Result::err).unwrap();
        assert_says(error, "replaying different graphs");
    });
}

fn a_graph_that_outlives_its_world() {
    let endpoints = on_gpus(0..2);
    let streams = Vec::from_iter(endpoints.iter().map(|endpoint| endpoint.stream().unwrap().clone()));
    let mut plans = pair_of_plans(&endpoints, 4, true);
    let mut arrays = Vec::from_iter(endpoints.iter().map(|endpoint| Array::new(endpoint, [0_u64; 4])));
    let graphs = crate::capture::Graphs::capture(&streams, || {
        let rounds = Vec::from_iter(plans.iter_mut().zip(&arrays).map(|(plan, array)| plan.start(array).unwrap()));
        rounds.into_iter().zip(&mut arrays).for_each(|(round, array)| round.finish(array).unwrap());
    });
    // What is queued when the world closes still runs, on whichever stream.
    let elsewhere = Vec::from_iter((0..2).map(crate::job::untracked_stream));
    streams.iter().for_each(|stream| stream.synchronize().unwrap());
    let slow = sim::hold(&elsewhere[1]);
    graphs.launch_on(&elsewhere);
    std::thread::scope(|scope| {
        scope.spawn(move || (std::thread::sleep(Duration::from_millis(500)), drop(slow)));
        drop((plans, endpoints));
    });
    elsewhere.iter().for_each(|stream| stream.synchronize().unwrap());
    graphs.launch();
    assert!(streams.iter().all(|stream| stream.synchronize().is_err()));
}

fn falls_back(_: &Job, endpoints: Vec<Endpoint>) {
    on_threads(endpoints, |endpoint| {
        let mut ring = Ring::new(endpoint, 100);
        (0..3).for_each(|step| ring.round(step));
        // Ranks 0 and 2 share a GPU, and rank 1 has the other.
        for message in ring.plan.explain().unwrap().receives.iter().filter(|from| from.peer + endpoint.rank() == 3) {
            if let Some((route, why)) = message.declined.first() {
                assert_eq!((*route, message.route), (Route::Ipc, Route::Shm));
                assert_says(why, "did not arrive");
            } else {
                assert_eq!(message.route, Route::Local);
            }
        }
        let [left, right] = crate::ring::neighbors(endpoint);
        let (sent, mut received) = (ring.sent(4), ring.zeros());
        endpoint.send_receive(&sent, right, 0, &mut received, left, 0).unwrap();
        assert!(received.to_vec().into_iter().eq((0..200).map(|cell| value(4, left, cell))));
    });
}
