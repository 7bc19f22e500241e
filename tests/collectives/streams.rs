//! Device collectives keep to their stream's order, and the host never waits for that stream.

use selvedge::{Endpoint, Op, World};
use selvedge_test_support::{Case, Need, sim};

use crate::job::{Array, untracked_stream};
use crate::{on_all, on_jobs};

pub fn cases() -> Vec<Case> {
    let mut cases =
        on_jobs("stream_order", &["local-device", "local-single-queue", "ipc-gpus", "mpi-device"], in_order);
    cases.extend([
        Case::new("the_host_runs_ahead", runs_ahead).env("SELVEDGE_KERNEL", "portable").needs(Need::Sim),
        Case::new("streams_are_independent", streams_are_independent).needs(Need::Sim),
        Case::new("a_started_call_overlaps_later_kernels", overlaps_later_kernels).needs(Need::Sim),
        Case::new("many_streams", many_streams).needs(Need::Sim),
    ]);
    cases
}

/// Slow work writes the input just before each call, and reads the result just after it.
fn in_order(endpoint: &Endpoint) {
    let (rank, size) = (endpoint.rank() as u64, endpoint.size() as u64);
    for len in [10, 9000] {
        let array = |value| Array::new(endpoint, vec![value; len]);
        let (inputs, mut results) = ([1, 2].map(|step| array(step * 100 + rank)), [array(0), array(0)]);
        let mut work = array(0);
        work.slowly_copy_from(&inputs[0]);
        endpoint.allreduce_in_place(&mut work, Op::Sum).unwrap();
        results[0].slowly_copy_from(&work);
        work.slowly_copy_from(&inputs[1]);
        results[1].slowly_copy_from(&endpoint.start_allreduce_in_place(work, Op::Sum).unwrap().finish().unwrap());
        assert_eq!(
            results.map(|result| result.to_vec()),
            [1, 2].map(|step| vec![size * step * 100 + size * (size - 1) / 2; len])
        );
    }
}

fn on_streams(count: usize) -> Vec<Endpoint> {
    World::init().unwrap().endpoints(&Vec::from_iter((0..count).map(|_| untracked_stream(0)))).unwrap()
}

/// With every stream held up, calls still end: so they neither wait for the device nor reduce on the host.
fn runs_ahead() {
    let endpoints = on_streams(3);
    for len in [10, 20_000] {
        let round = |arrays: Vec<Array<f32>>| {
            let started =
                endpoints.iter().zip(arrays).map(|(endpoint, array)| endpoint.start_allreduce_in_place(array, Op::Sum));
            Vec::from_iter(Vec::from_iter(started).into_iter().map(|pending| pending.unwrap().finish().unwrap()))
        };
        let arrays = round(round(endpoints.iter().map(|endpoint| Array::new(endpoint, vec![1.0; len])).collect()));
        let holds = Vec::from_iter(endpoints.iter().map(|endpoint| sim::hold(endpoint.stream().unwrap())));
        let before = sim::counters();
        let arrays = round(arrays);
        let used = sim::counters() - before;
        assert!(used.launches > 0 && used.synchronizations() == 0 && used.device_allocations == 0, "{used:?}");
        drop(holds);
        arrays.iter().for_each(|array| assert_eq!(array.to_vec(), vec![27.0; len]));
    }
    // A call that nobody finishes still serves the other ranks, and keeps its buffer for as long as the device needs it.
    let start = |endpoint: &Endpoint| endpoint.start_allreduce_in_place(Array::new(endpoint, [1, 2]), Op::Sum);
    drop(start(&endpoints[0]));
    on_all(&endpoints[1..], start).iter().for_each(|array| assert_eq!(array.to_vec(), [3, 6]));
}

/// A started call is enqueued whole while its stream is held, and one on another stream runs past it.
fn streams_are_independent() {
    let held = World::init().unwrap().endpoints(&[0, 1].map(untracked_stream)).unwrap();
    let free = Vec::from_iter(held.iter().map(|it| it.on_stream(&untracked_stream(it.rank())).unwrap()));
    let sum =
        |endpoint: &Endpoint| endpoint.start_allreduce_in_place(Array::new(endpoint, [endpoint.rank() + 1]), Op::Sum);
    let mut sums = [&held, &free].map(|endpoints| on_all(endpoints, sum));
    let hold = sim::hold(held[0].stream().unwrap());
    for (endpoints, arrays) in [&held, &free].into_iter().zip(&mut sums) {
        let started =
            endpoints.iter().zip(arrays.drain(..)).map(|(it, array)| it.start_allreduce_in_place(array, Op::Sum));
        *arrays = Vec::from_iter(started).into_iter().map(|call| call.unwrap().finish().unwrap()).collect();
    }
    sums[1].iter().for_each(|array| assert_eq!(array.to_vec(), [6]));
    drop(hold);
    sums[0].iter().for_each(|array| assert_eq!(array.to_vec(), [6]));
}

/// What is queued between `start` and `finish` holds up neither this rank's part nor its peer.
fn overlaps_later_kernels() {
    let endpoints = World::init().unwrap().endpoints(&[0, 1].map(untracked_stream)).unwrap();
    let start = |endpoint: &Endpoint| endpoint.start_allreduce_in_place(Array::new(endpoint, vec![2.5; 900]), Op::Sum);
    drop(on_all(&endpoints, start));
    let first = start(&endpoints[0]).unwrap();
    let hold = sim::hold(endpoints[0].stream().unwrap());
    assert_eq!(start(&endpoints[1]).unwrap().finish().unwrap().to_vec(), vec![5.0; 900]);
    drop(hold);
    assert_eq!(first.finish().unwrap().to_vec(), vec![5.0; 900]);
}

/// More streams than a communicator keeps channels for, with calls in flight on those that it lets go.
fn many_streams() {
    let endpoints = World::init().unwrap().endpoints(&[0, 1].map(untracked_stream)).unwrap();
    crate::job::on_threads(endpoints, |endpoint| {
        let handles = Vec::from_iter((0..131).map(|_| endpoint.on_stream(&untracked_stream(endpoint.rank())).unwrap()));
        let start = |term: usize| {
            let handle = &handles[term % (130 + endpoint.rank())];
            handle.start_allreduce_in_place(Array::new(handle, [term + endpoint.rank()]), Op::Sum).unwrap()
        };
        for (term, sum) in Vec::from_iter((0..140).map(start)).into_iter().enumerate().rev() {
            assert_eq!(sum.finish().unwrap().to_vec(), [2 * term + 1]);
        }
    });
}
