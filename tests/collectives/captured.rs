//! Collectives in CUDA graphs.

use selvedge::cudarc::driver::sys::CUgraphInstantiate_flags;
use selvedge::{Endpoint, Layout, Op, Operator, Pending, Result, World};
use selvedge_test_support::{Case, Need, sim};

use crate::capture::{Graphs, begin, capture, end};
use crate::job::{Array, on_threads, untracked_stream};
use crate::{device_jobs, on_all};

pub fn cases() -> Vec<Case> {
    let routes = ["local-gpus", "local-no-peer-access", "local-single-queue", "ipc-gpus", "shm-device", "mpi-device"];
    let jobs = device_jobs(&[&routes[..], &["two-hosts-gpus"]].concat()).into_iter().zip(1..);
    let mut cases = Vec::from_iter(
        jobs.map(|(job, seed): (_, u64)| job.case("captured", |_, all| replays(&all)).env("CUDA_SIM_SEED", seed)),
    );
    let on_two = |name: &str, body: fn(&Endpoint)| {
        Case::new(format!("captured::{name}"), move || on_threads(on_gpus([0, 1]), body)).needs(Need::Sim)
    };
    cases.extend([
        on_two("blocking_calls_with_layouts", blocking_calls_with_layouts),
        on_two("refusals", refusals),
        on_two("forced_events", |it| is_refused(it, "SELVEDGE_SIGNALS=events", sum)).env("SELVEDGE_SIGNALS", "events"),
        Case::new("captured::separate_graphs_on_one_gpu", || {
            on_threads(on_gpus([0, 0]), |it| is_refused(it, "share a GPU but are in separate captures", sum));
        })
        .needs(Need::Gpu),
        Case::new("captured::a_start_without_its_finish", start_without_finish).needs(Need::Sim),
        Case::new("captured::a_dropped_call_fails_the_capture", dropped_call).needs(Need::Sim),
        Case::new("captured::different_graphs_stop_the_stream", different_graphs).needs(Need::Sim),
    ]);
    cases
}

fn on_gpus<const N: usize>(gpus: [usize; N]) -> Vec<Endpoint> {
    World::init().unwrap().endpoints(&gpus.map(untracked_stream)).unwrap()
}

type Pair = (Array<u64>, Array<u64>);

fn value(step: usize, rank: usize, at: usize) -> u64 {
    (step << 40 | rank << 24 | at) as u64
}

/// One graph holds every collective that can be captured, short and long. Plain calls come between its replays.
fn replays(endpoints: &[Endpoint]) {
    let size = endpoints[0].size();
    let sum = move |step, at| (0..size).map(|rank| value(step, rank, at)).sum::<u64>();
    type Start = fn(&Endpoint, Pair) -> Result<Pending<Pair>>;
    type Expected<'a> = &'a dyn Fn(usize, usize, usize) -> Option<u64>;
    let allreduce: Start = |it, (from, to)| it.start_allreduce(from, to, Op::Sum);
    let calls: [([usize; 2], Start, Expected); 6] = [
        ([1; 2], allreduce, &|step, _, at| Some(sum(step, at))),
        ([if size > 2 { 100_000 } else { 5000 }; 2], allreduce, &|step, _, at| Some(sum(step, at))),
        ([9; 2], |it, (from, to)| it.start_reduce(from, to, Op::Sum, 1), &|step, rank, at| {
            (rank == 1).then(|| sum(step, at))
        }),
        ([3 * size, 3], |it, (from, to)| it.start_reduce_scatter_block(from, to, Op::Sum), &|step, rank, at| {
            Some(sum(step, 3 * rank + at))
        }),
        ([3, 3 * size], |it, (from, to)| it.start_allgather(from, to), &|step, _, at| {
            Some(value(step, at / 3, at % 3))
        }),
        ([size; 2], |it, (from, to)| it.start_alltoall(from, to), &|step, rank, at| Some(value(step, at, rank))),
    ];
    let pair = |it, [from, to]: [usize; 2]| (Array::new(it, vec![0; from]), Array::new(it, vec![0; to]));
    let mut buffers = calls.map(|(lens, ..)| Vec::from_iter(endpoints.iter().map(|it| pair(it, lens))));
    let graphs = Graphs::capture(endpoints.iter().map(|it| it.stream().unwrap()), || {
        let started = calls.iter().zip(&mut buffers).map(|((_, start, _), pairs)| {
            Vec::from_iter(endpoints.iter().zip(pairs.drain(..)).map(|(it, pair)| start(it, pair).unwrap()))
        });
        for (index, started) in Vec::from_iter(started).into_iter().enumerate().rev() {
            buffers[index] = started.into_iter().map(|call| call.finish().unwrap()).collect();
        }
    });
    for step in 1..4 {
        for ((lens, ..), pairs) in calls.iter().zip(&mut buffers) {
            for (it, (send, _)) in endpoints.iter().zip(pairs) {
                let Array::Device(send) = send else { unreachable!() };
                let values = Vec::from_iter((0..lens[0]).map(|at| value(step, it.rank(), at)));
                it.stream().unwrap().memcpy_htod(&values, send).unwrap();
            }
        }
        graphs.launch();
        let plain = on_all(endpoints, |it| it.start_allreduce_in_place(Array::new(it, [step]), Op::Sum));
        assert!(plain.iter().all(|total| total.to_vec() == [step * size]));
        for (index, ((lens, _, expected), pairs)) in calls.iter().zip(&buffers).enumerate() {
            for (it, (_, received)) in endpoints.iter().zip(pairs) {
                let expected = (0..lens[1]).map(|at| expected(step, it.rank(), at).unwrap_or(0));
                assert!(
                    received.to_vec().into_iter().eq(expected),
                    "call {index} on rank {} in step {step}",
                    it.rank()
                );
            }
        }
    }
}

/// The graph keeps the scratch, the layout's program and the slots, when the program has dropped what it could.
fn blocking_calls_with_layouts(endpoint: &Endpoint) {
    let (stream, mut array) =
        (endpoint.stream().unwrap(), Array::new(endpoint, [1.0, -1.0, endpoint.rank() as f64, -1.0]));
    let (copy, mut root) = (endpoint.duplicate().unwrap(), Array::new(endpoint, [endpoint.rank()]));
    let graph = capture(stream, || {
        let every_other = Layout::of::<f64>().vector(2, 1, 2).unwrap();
        copy.allreduce_in_place((&mut array, &every_other), Op::Sum).unwrap();
        copy.broadcast(&mut root, 1).unwrap();
    });
    drop(copy);
    endpoint.barrier().unwrap();
    for _ in 0..3 {
        graph.launch().unwrap();
        endpoint.allreduce_in_place(&mut Array::new(endpoint, [9.0; 4]), Operator::mean()).unwrap();
    }
    assert_eq!((array.to_vec(), root.to_vec()), (vec![8.0, -1.0, 4.0, -1.0], vec![1]));
}

fn sum(endpoint: &Endpoint, array: &mut Array<u64>) -> Result<()> {
    endpoint.allreduce_in_place(array, Op::Sum)
}

/// The capture stays valid and holds nothing of the call, and plain calls go on.
#[track_caller]
fn is_refused(endpoint: &Endpoint, why: &str, call: impl Fn(&Endpoint, &mut Array<u64>) -> Result<()>) {
    let mut array = Array::new(endpoint, [1]);
    let graph = capture(endpoint.stream().unwrap(), || {
        let error = call(endpoint, &mut array).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    });
    graph.launch().unwrap();
    sum(endpoint, &mut array).unwrap();
    assert_eq!(array.to_vec(), [2]);
}

fn refusals(endpoint: &Endpoint) {
    let other = Array::new(endpoint, [1]);
    is_refused(endpoint, "scan cannot be captured in a CUDA graph: only allreduce", |it, to| {
        it.scan(&other, to, Op::Sum)
    });
    is_refused(endpoint, "its operator runs on the host", |it, array| {
        it.allreduce_in_place(array, Operator::ordered(|a, _| a))
    });
    is_refused(endpoint, "would not move its host buffer", |it, array| it.allreduce(&[1], array, Op::Sum));
    is_refused(endpoint, "with Max", |it, array| it.allreduce_in_place(array, [Op::Min, Op::Max][it.rank()]));
    let plain = endpoint.on_stream(&untracked_stream(endpoint.rank())).unwrap();
    is_refused(endpoint, "in the capture of a CUDA graph, but rank 1", |it, array| sum([it, &plain][it.rank()], array));
}

fn start_without_finish() {
    let endpoints = on_gpus([0, 1]);
    let mut arrays = Vec::from_iter(endpoints.iter().map(|it| Array::new(it, [1])));
    let mut start = |it: &Endpoint| {
        begin(it.stream().unwrap());
        let call = it.start_allreduce_in_place(arrays.remove(0), Op::Sum).unwrap();
        if it.rank() == 0 {
            end(it.stream().unwrap());
        }
        call
    };
    for mut call in [start(&endpoints[0]), start(&endpoints[1])] {
        let error = call.wait().unwrap_err().to_string();
        assert!(error.contains("its start and its finish must be in the same capture"), "{error}");
        std::mem::forget(call.finish().unwrap());
    }
    end(endpoints[1].stream().unwrap());
}

fn dropped_call() {
    let endpoints = on_gpus([0, 1]);
    let (stream, array) = (endpoints[0].stream().unwrap(), Array::new(&endpoints[0], [1]));
    begin(stream);
    drop(endpoints[0].start_allreduce_in_place(array, Op::Sum).unwrap());
    assert!(stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH).is_err());
    let error = endpoints[1].barrier().unwrap_err().to_string();
    assert!(error.contains("dropped without its finish"), "{error}");
}

fn different_graphs() {
    let endpoints = on_gpus([0, 1]);
    let mut arrays = Vec::from_iter(endpoints.iter().map(|it| Array::new(it, [1])));
    let graphs = [Op::Sum, Op::Max].map(|op| {
        endpoints.iter().for_each(|it| begin(it.stream().unwrap()));
        let started = Vec::from_iter(
            endpoints.iter().zip(arrays.drain(..)).map(|(it, array)| it.start_allreduce_in_place(array, op)),
        );
        arrays = started.into_iter().map(|call| call.unwrap().finish().unwrap()).collect();
        Vec::from_iter(endpoints.iter().map(|it| end(it.stream().unwrap())))
    });
    let before = sim::counters();
    (0..2).for_each(|rank| graphs[rank][rank].launch().unwrap());
    assert_eq!((sim::counters() - before).launches, 0);
    assert!(endpoints.iter().all(|it| it.stream().unwrap().synchronize().is_err()));
}
