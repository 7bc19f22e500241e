//! What device collectives put on streams, and what their kernels load and store, with a rank a GPU.
#![allow(unsafe_code)]

use selvedge::cudarc::driver::{CudaSlice, DevicePtr};
use selvedge::{Endpoint, Op, World};
use selvedge_test_support::sim::{self, Counters};
use selvedge_test_support::{Case, Need};

use crate::job::{Array, Job, Placement, on_threads, untracked_stream};

#[path = "../../examples/train/model.rs"]
#[allow(dead_code, reason = "the example uses it all")]
mod model;
#[path = "../../examples/train/processor.rs"]
#[allow(dead_code, reason = "the example uses it all")]
mod processor;
#[path = "../../examples/train/step.rs"]
mod step;

const MIB: usize = 1 << 20;

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for gpus in [2, 3, 8] {
        let mut add = |name: &str, body: fn(Vec<Endpoint>)| {
            let case = Case::new(format!("device_costs::{name}/{gpus}-gpus"), move || body(on_gpus(gpus)));
            cases.push(case.env("CUDA_SIM_DEVICES", gpus));
        };
        add("launches", |endpoints| on_threads(endpoints, launches));
        add("traffic", traffic);
        add("chunks", chunks_are_counted);
    }
    let processes =
        Job::named("ipc-gpus").map(|job| Job { endpoints: &[1, 1, 1], placement: Placement::AllGpus, ..job });
    let each =
        |job: Job| job.case("device_costs::launches", |_, all| on_threads(all, launches)).env("CUDA_SIM_DEVICES", 3);
    cases.extend(processes.map(each));
    cases.push(Case::new("device_costs::chunks_add_up", || on_threads(on_gpus(2), |it| adds_up(it, 4 * MIB + 5))));
    cases.push(Case::new("device_costs::a_step_of_train", || on_threads(on_gpus(2), a_step_of_train)));
    let tight =
        Case::new("device_costs::slots_that_do_not_fit", || on_threads(on_gpus(2), |it| adds_up(it, 5 * MIB / 4)));
    cases.push(tight.env("CUDA_SIM_DEVICE_MEMORY", "16M"));
    cases.into_iter().map(|case| case.needs(Need::Sim)).collect()
}

fn on_gpus(count: usize) -> Vec<Endpoint> {
    World::init().unwrap().endpoints(&Vec::from_iter((0..count).map(untracked_stream))).unwrap()
}

/// Each rank's launches, and its other calls that put work on a stream, while all ranks do `work`.
fn cost(endpoint: &Endpoint, work: impl FnOnce()) -> [i64; 2] {
    let processes = endpoint.allgather_value(std::process::id()).unwrap();
    let ranks_here = processes.iter().filter(|&&id| id == std::process::id()).count() as u64;
    let read =
        || endpoint.barrier().map(|()| sim::counters()).and_then(|now| endpoint.barrier().map(|()| now)).unwrap();
    let before = read();
    work();
    let used: Counters = read() - before;
    assert_eq!((used.synchronizations(), used.allocations()), (0, 0), "{used:?}");
    let others = used.copies + used.memsets + used.event_records + used.event_waits;
    [used.launches, others].map(|count| (count as u64).div_ceil(ranks_here) as i64)
}

fn warm_cost(endpoint: &Endpoint, mut work: impl FnMut()) -> [i64; 2] {
    work();
    cost(endpoint, work)
}

fn launches(endpoint: &Endpoint) {
    let (size, array) = (endpoint.size(), |len| Array::new(endpoint, vec![1_f32; len]));
    let (mut one, mut other, mut all, mut long) = (array(2), array(2), array(2 * size), array(MIB / 4));
    let short = [
        warm_cost(endpoint, || endpoint.allreduce(&one, &mut other, Op::Sum).unwrap()),
        warm_cost(endpoint, || endpoint.reduce(&one, &mut other, Op::Max, 1).unwrap()),
        warm_cost(endpoint, || endpoint.broadcast(&mut one, 1).unwrap()),
        warm_cost(endpoint, || endpoint.allgather(&one, &mut all).unwrap()),
        warm_cost(endpoint, || endpoint.reduce_scatter_block(&all, &mut one, Op::Sum).unwrap()),
    ];
    assert_eq!(short, [[2, 0]; 5]);
    let mut blocks = array(2 * size);
    assert_eq!(warm_cost(endpoint, || endpoint.alltoall(&all, &mut blocks).unwrap()), [2, 0]);
    let expected = [if size == 2 { 2 } else { 3 }, 0];
    assert_eq!(warm_cost(endpoint, || endpoint.allreduce_in_place(&mut long, Op::Sum).unwrap()), expected);
    assert_eq!(long.to_vec(), vec![(size * size) as f32; MIB / 4]);
    // A started call also forks a stream, and joins it.
    let mut lent = Some(one);
    let started =
        || lent = lent.take().map(|it| endpoint.start_allreduce_in_place(it, Op::Sum).unwrap().finish().unwrap());
    assert_eq!(warm_cost(endpoint, started), [2, 4]);
}

fn uninitialised(endpoint: &Endpoint, bytes: usize) -> CudaSlice<f32> {
    // SAFETY: any bits are a number, and nothing depends on them.
    unsafe { endpoint.stream().unwrap().alloc(bytes / 4) }.unwrap()
}

/// Each byte of a buffer is read once and written once, and each byte that travels is stored once and loaded once.
fn traffic(endpoints: Vec<Endpoint>) {
    let (size, bytes) = (endpoints.len() as u64, 3 * MIB / 2);
    let mut buffers = Vec::from_iter(endpoints.iter().map(|it| (uninitialised(it, bytes), uninitialised(it, bytes))));
    let address = |slice: &CudaSlice<f32>| slice.device_ptr(slice.stream()).0;
    let own = Vec::from_iter(buffers.iter().flat_map(|(send, receive)| [address(send), address(receive)]));
    let launches = sim::sectors(|| {
        let started =
            endpoints.iter().zip(buffers.drain(..)).map(|(it, (from, to))| it.start_allreduce(from, to, Op::Sum));
        buffers = Vec::from_iter(started).into_iter().map(|call| call.unwrap().finish().unwrap()).collect();
        endpoints.iter().for_each(|endpoint| endpoint.stream().unwrap().synchronize().unwrap());
    });
    let moved = |is_own: bool| {
        let rows = launches.iter().flat_map(|launch| &launch.traffic).filter(|row| own.contains(&row.base) == is_own);
        rows.fold([0; 2], |[loads, stores], row| [loads + row.loads, stores + row.stores]).map(|it| 32 * it / size)
    };
    let (bytes, sent) = (bytes as u64, 2 * (size - 1) * bytes as u64 / size);
    // Two ranks take one round, in which each reads its buffer to send it and again to add it.
    assert_eq!(moved(true), [if size == 2 { 2 * bytes } else { bytes }, bytes]);
    assert!(moved(false).iter().all(|slots| (sent..sent + sent / 20).contains(slots)), "{:?} for {sent}", moved(false));
    assert!(endpoints.iter().all(|endpoint| endpoint.collective_bytes_sent() == sent));
}

/// The kernels never run, which would take the simulator a minute.
fn chunks_are_counted(endpoints: Vec<Endpoint>) {
    let finished = std::sync::Barrier::new(endpoints.len());
    on_threads(endpoints, |endpoint| {
        let mut values = uninitialised(endpoint, 100 * MIB);
        std::mem::forget(sim::hold(endpoint.stream().unwrap()));
        let mut call = || endpoint.allreduce_in_place(&mut values, Op::Sum).unwrap();
        let [launches, others] = warm_cost(endpoint, &mut call);
        assert!(launches <= 3 * (100 / 16) && others == 0, "{launches} launches, and {others} other calls");
        let blocks = sim::submissions(call).iter().map(|launch| launch.blocks).max();
        assert!(blocks.is_none_or(|blocks| blocks <= 108 / 4), "{blocks:?} blocks");
        finished.wait();
        // SAFETY: it only ends the process, whose world would wait for the held streams.
        unsafe { libc::_exit(0) };
    });
}

fn adds_up(endpoint: &Endpoint, len: usize) {
    let value = |rank: usize, at: usize| (at + rank) as f32;
    let mut values = Array::new(endpoint, (0..len).map(|at| value(endpoint.rank(), at)));
    endpoint.allreduce_in_place(&mut values, Op::Sum).unwrap();
    assert!(values.to_vec().into_iter().eq((0..len).map(|at| value(0, at) + value(1, at))));
}

/// Each layer's sum is handed to its stream and back, and is forked and joined there. Launches bring no events.
fn a_step_of_train(endpoint: &Endpoint) {
    let gpu = processor::Gpu::new(untracked_stream(endpoint.rank())).unwrap();
    let mut model = model::Model::new(&gpu, 0..2, 0).unwrap();
    let mut buckets = Vec::from_iter((0..model::LAYERS).map(|layer| model.bucket(layer).unwrap()));
    let endpoints = std::slice::from_ref(endpoint);
    let [_, events] = warm_cost(endpoint, || step::step(&mut model, &mut buckets, endpoints).unwrap());
    assert_eq!(events, 8 * model::LAYERS as i64);
}
