//! Where in stream order device messages read and write.
#![allow(unsafe_code)]

use std::sync::Arc;

use selvedge::cudarc::driver::sys::{self, CUstreamCaptureMode};
use selvedge::cudarc::driver::{CudaContext, CudaStream, result};
use selvedge::{Endpoint, Memory, RawBuffer, World, wait_all};
use selvedge_test_support::{Case, Need, sim};

use crate::job::{Array, delay, untracked_stream};
use crate::support::*;

pub fn cases() -> Vec<Case> {
    let case = |name: &str, body: fn(), need| Case::new(format!("streams::{name}"), body).needs(need);
    vec![
        case("a_new_thread_keeps_its_context", a_new_thread_keeps_its_context, Need::Gpu),
        case("any_allocator_works_in_bounded_memory", any_allocator_works_in_bounded_memory, Need::Gpu),
        case("cudarc_orders_other_streams", cudarc_orders_other_streams, Need::Gpu),
        case("a_capture_is_refused_and_survives", a_capture_is_refused_and_survives, Need::Gpu),
        case("the_host_runs_ahead_of_held_streams", the_host_runs_ahead_of_held_streams, Need::Sim),
        case("later_work_holds_up_no_earlier_send", later_work_holds_up_no_earlier_send, Need::Sim),
        case("sends_are_buffered_in_any_order", sends_are_buffered_in_any_order, Need::Sim),
        case("bounce_buffers_outlast_a_held_receiver", bounce_buffers_outlast_a_held_receiver, Need::Sim),
    ]
}

pub fn a_send_waits_for_a_slow_writer(endpoint: &Endpoint) {
    let (left, right) = neighbors(endpoint);
    for len in [3, 9001] {
        let (new, later) = (message(endpoint, 1, len), message(endpoint, 2, len));
        let (mut field, mut received) = (message(endpoint, 0, len), room(endpoint, len));
        field.slowly_copy_from(&new);
        endpoint.send_receive(&field, right, 0, &mut received, left, 0).unwrap();
        field.slowly_copy_from(&later);
        assert_same(&received.to_vec(), &words(1, left, len));
    }
}

pub fn a_receive_waits_for_a_slow_reader_and_a_queued_fill(endpoint: &Endpoint) {
    let (left, right) = neighbors(endpoint);
    for len in [3, 9001] {
        let send = endpoint.start_send(message(endpoint, 1, len), right, 0).unwrap();
        let [mut ghosts, mut before, mut after, fill] = [(); 4].map(|()| room(endpoint, len));
        let old = message(endpoint, 0, len);
        ghosts.slowly_copy_from(&old);
        before.slowly_copy_from(&ghosts);
        ghosts.slowly_copy_from(&fill);
        let (ghosts, _) = endpoint.start_receive(ghosts, left, 0).unwrap().finish().unwrap();
        after.slowly_copy_from(&ghosts);
        send.finish().unwrap();
        assert_same(&after.to_vec(), &words(1, left, len));
        assert_same(&before.to_vec(), &old.to_vec());
    }
}

/// Blocking sends of short messages, received in the opposite order, from buffers that are overwritten at once.
pub fn both_ranks_send_first(endpoint: &Endpoint) {
    let (left, right) = neighbors(endpoint);
    let (mut buffer, steps) = (room(endpoint, 100), [0, 1, 2].map(|step| message(endpoint, step, 100)));
    for (step, values) in steps.iter().enumerate() {
        buffer.slowly_copy_from(values);
        endpoint.send(&buffer, right, step as u32).unwrap();
    }
    for step in (0..3).rev() {
        endpoint.receive(&mut buffer, left, step as u32).unwrap();
        assert_same(&buffer.to_vec(), &words(step, left, 100));
    }
}

fn pair(stream: impl Fn() -> Arc<CudaStream>) -> [Endpoint; 2] {
    World::init().unwrap().endpoints(&[stream(), stream()]).unwrap().try_into().unwrap()
}

fn a_new_thread_keeps_its_context() {
    let [first, second] = pair(|| untracked_stream(0));
    let (sent, mut received) = (message(&first, 0, 1100), room(&second, 1100));
    let use_endpoints = || {
        let send = first.start_send(sent, 1, 0).unwrap();
        second.receive(&mut received, 0, 0).unwrap();
        let sent = send.finish().unwrap();
        assert_eq!(result::ctx::get_current(), Ok(None));
        sent
    };
    std::thread::scope(|scope| scope.spawn(use_endpoints).join().unwrap());
    assert_same(&received.to_vec(), &words(0, 0, 1100));
}

/// Memory of one of CUDA's four allocators, and how to free it once the stream is idle.
fn allocate(stream: &CudaStream, kind: usize, bytes: usize) -> (u64, Box<dyn FnOnce()>) {
    let raw = stream.cu_stream();
    // SAFETY: each allocation is freed once, by its own allocator.
    unsafe {
        let address = match kind {
            0 => result::malloc_sync(bytes),
            1 => result::malloc_async(raw, bytes),
            2 => result::malloc_managed(bytes, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL),
            _ => return map_virtual_memory(),
        };
        let address = address.unwrap();
        let free = move || if kind == 1 { result::free_async(address, raw) } else { result::free_sync(address) };
        (address, Box::new(move || free().unwrap()))
    }
}

fn map_virtual_memory() -> (u64, Box<dyn FnOnce()>) {
    const BYTES: usize = 2 << 20;
    let (mut handle, mut address) = (0, 0);
    // SAFETY: the structures are plain numbers, valid once their kinds are set, and each step undoes its own.
    unsafe {
        let mut properties = std::mem::MaybeUninit::<sys::CUmemAllocationProp>::zeroed();
        let fields = properties.as_mut_ptr();
        (*fields).type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        (*fields).location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: (*fields).location, flags };
        sys::cuMemCreate(&mut handle, BYTES, fields, 0).result().unwrap();
        sys::cuMemAddressReserve(&mut address, BYTES, 0, 0, 0).result().unwrap();
        sys::cuMemMap(address, BYTES, 0, handle, 0).result().unwrap();
        sys::cuMemSetAccess(address, BYTES, &access, 1).result().unwrap();
        let free = move || {
            sys::cuMemUnmap(address, BYTES).result().unwrap();
            sys::cuMemAddressFree(address, BYTES).result().unwrap();
            sys::cuMemRelease(handle).result().unwrap();
        };
        (address, Box::new(free))
    }
}

fn any_allocator_works_in_bounded_memory() {
    const LEN: usize = 500;
    let [first, second] = pair(|| untracked_stream(0));
    let (from, to) = (first.stream().unwrap(), second.stream().unwrap());
    let mut live = Vec::new();
    for round in 0..200 {
        let (source, free_source) = allocate(from, round % 4, 8 * LEN);
        let (destination, free_destination) = allocate(to, round / 4 % 4, 8 * LEN);
        let (values, mut found) = (words(round, 0, LEN), vec![0u64; LEN]);
        // SAFETY: both allocations hold `LEN` words, and are freed once both streams are idle.
        unsafe {
            result::memcpy_htod_async(source, &values, from.cu_stream()).unwrap();
            let receive = second.start_receive(RawBuffer::<u64>::new(destination, LEN, Memory::Device), 0, 0).unwrap();
            first.send(&RawBuffer::<u64>::new(source, LEN, Memory::Device), 1, 0).unwrap();
            receive.finish().unwrap();
            result::memcpy_dtoh_async(&mut found, destination, to.cu_stream()).unwrap();
        }
        from.synchronize().and(to.synchronize()).unwrap();
        assert_same(&found, &values);
        free_source();
        free_destination();
        from.synchronize().and(to.synchronize()).unwrap();
        live.extend(sim::active().then(|| sim::allocations().iter().map(|range| range.end - range.start).sum::<u64>()));
    }
    assert!(live.iter().all(|&bytes| bytes <= 4 << 20), "{live:?}");
}

/// With cudarc's tracking on, a buffer can be written and read on a third stream with no ordering by hand.
fn cudarc_orders_other_streams() {
    let context = CudaContext::new(0).unwrap();
    let [first, second] = pair(|| context.new_stream().unwrap());
    let other = context.new_stream().unwrap();
    for step in 0..10 {
        let (new, mut sent) = (other.clone_htod(&words(step, 0, 1100)).unwrap(), other.alloc_zeros(1100).unwrap());
        delay(&other);
        other.memcpy_dtod(&new, &mut sent).unwrap();
        let receive = second.start_receive(other.alloc_zeros::<u64>(1100).unwrap(), 0, 0).unwrap();
        let (mut sent, _) = first.start_send(sent, 1, 0).unwrap().finish().unwrap();
        other.memset_zeros(&mut sent).unwrap();
        assert_same(&Array::Device(receive.finish().unwrap().0).to_vec(), &words(step, 0, 1100));
    }
}

fn a_capture_is_refused_and_survives() {
    let [first, second] = pair(|| untracked_stream(0));
    let (stream, sent) = (second.stream().unwrap(), message(&first, 0, 1100));
    let mut earlier = second.start_receive(room(&second, 1100), 0, 0).unwrap();
    let (mut refused, mut scratch) = (room(&second, 1), stream.alloc_zeros::<u8>(8).unwrap());
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    stream.memset_zeros(&mut scratch).unwrap();
    let error = second.receive(&mut refused, 0, 1).unwrap_err().to_string();
    assert!(error.starts_with("a message cannot be captured in a CUDA graph"), "{error}");
    // One that was started before the capture goes on beside it.
    first.send(&sent, 1, 0).unwrap();
    earlier.wait().unwrap();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    assert!(stream.end_capture(flags).unwrap().is_some());
    assert_same(&earlier.buffer().unwrap().to_vec(), &words(0, 0, 1100));
}

fn the_host_runs_ahead_of_held_streams() {
    let [first, second] = pair(|| untracked_stream(0));
    let mut requests =
        [second.persistent_receive(room(&second, 1100), 0, 0), first.persistent_send(message(&first, 0, 1100), 1, 0)];
    let mut round = || {
        requests.iter_mut().for_each(|request| request.start().unwrap());
        wait_all(&mut requests).unwrap();
    };
    round();
    let (holds, before) = ([&first, &second].map(|endpoint| sim::hold(endpoint.stream().unwrap())), sim::counters());
    (0..10).for_each(|_| round());
    let spent = sim::counters() - before;
    assert_eq!((spent.synchronizations(), spent.allocations(), spent.launches + spent.copies), (0, 0, 20));
    drop(holds);
    assert_same(&requests[0].buffer().unwrap().to_vec(), &words(0, 0, 1100));
}

/// The later work could be a kernel that waits for the first message's receiver, such as NCCL's.
fn later_work_holds_up_no_earlier_send() {
    // The first message is buffered or not, and the second is buffered or received.
    for (len, second_is_buffered) in [(100, false), (100, true), (9001, false), (9001, true)] {
        let endpoints = World::init().unwrap().endpoints(&[(); 3].map(|()| untracked_stream(0))).unwrap();
        let [sender, first, second] = &endpoints[..] else { unreachable!() };
        let (early, late) = (message(sender, 0, len), message(sender, 1, 100));
        let (mut first_room, mut second_room) = (room(first, len), room(second, 100));
        let mut send = sender.start_send(early, 1, 0).unwrap();
        if len == 100 {
            send.wait().unwrap();
        }
        let hold = sim::hold(sender.stream().unwrap());
        let mut later_send = sender.start_send(late, 2, 0).unwrap();
        if second_is_buffered {
            later_send.wait().unwrap();
        }
        second.receive(&mut second_room, 0, 0).unwrap();
        first.receive(&mut first_room, 0, 0).unwrap();
        assert_same(&first_room.to_vec(), &words(0, 0, len));
        drop(hold);
        assert_same(&second_room.to_vec(), &words(1, 0, 100));
    }
}

fn sends_are_buffered_in_any_order() {
    let [sender, receiver] = pair(|| untracked_stream(0));
    let ([early, late], mut received) = ([0, 1].map(|step| message(&sender, step, 100)), room(&receiver, 100));
    let early = sender.start_send(early, 1, 0).unwrap();
    let hold = sim::hold(sender.stream().unwrap());
    let _buffers = [sender.start_send(late, 1, 1).unwrap(), early].map(|send| send.finish().unwrap());
    receiver.receive(&mut received, 0, 0).unwrap();
    assert_same(&received.to_vec(), &words(0, 0, 100));
    drop(hold);
    receiver.receive(&mut received, 0, 1).unwrap();
    assert_same(&received.to_vec(), &words(1, 0, 100));
}

/// A bounce buffer is packed on one stream and emptied on another, which here runs far behind.
fn bounce_buffers_outlast_a_held_receiver() {
    let [first, second] = pair(|| untracked_stream(0));
    let mut messages = Vec::from_iter((0..80).map(|step| (message(&first, step, 100), room(&second, 100))));
    // Messages that are never received keep the eager slots, so all the others are buffered.
    first.send(&messages[0].0, 1, 0).and_then(|()| second.receive(&mut messages[0].1, 0, 0)).unwrap();
    (0..2).for_each(|_| first.send(&messages[0].0, 1, 1).unwrap());
    let hold = sim::hold(second.stream().unwrap());
    for (sent, received) in &mut messages {
        first.send(&*sent, 1, 0).unwrap();
        second.receive(received, 0, 0).unwrap();
    }
    // The simulated driver runs whatever it can once the program is idle.
    std::thread::sleep(std::time::Duration::from_millis(200));
    drop(hold);
    for (step, (_, received)) in messages.iter().enumerate() {
        assert_same(&received.to_vec(), &words(step, 0, 100));
    }
}
