//! Short device messages, which wait in their receiver's slots: when there is none, and what may not wait for what.

use selvedge::{Endpoint, ErrorKind, Layout, Tag, World, wait_all};
use selvedge_test_support::{Case, Need, sim};

use crate::job::{Array, untracked_stream};
use crate::support::*;

pub fn cases() -> Vec<Case> {
    type Check = fn(&[Endpoint; 3]);
    let checks: [(_, Check); 9] = [
        ("a_received_slot_waits_for_no_later_kernel", a_received_slot_waits_for_no_later_kernel),
        ("sends_beside_a_graph_are_buffered", sends_beside_a_graph_are_buffered),
        ("slots_come_back_from_unwanted_messages", slots_come_back_from_unwanted_messages),
        ("a_slot_reaches_the_host_and_another_gpu", a_slot_reaches_the_host_and_another_gpu),
        ("kernels_overlap_started_messages", kernels_overlap_started_messages),
        ("a_posted_receive_waits_for_no_later_kernel", a_posted_receive_waits_for_no_later_kernel),
        ("a_waiting_receive_holds_up_no_other", a_waiting_receive_holds_up_no_other),
        ("slots_are_emptied_in_any_order", slots_are_emptied_in_any_order),
        ("a_receive_ends_beside_a_capture", a_receive_ends_beside_a_capture),
    ];
    let on = |(gpus, seed): (usize, u32)| {
        let body = move || {
            for (name, check) in checks {
                println!("{name}");
                check(&linked(gpus));
            }
            a_received_send_is_cancelled_without_its_receiver(linked(gpus));
            slots_outlast_their_endpoints(linked(gpus));
        };
        let case = Case::new(format!("eager::on_{gpus}_gpus::seed_{seed}"), body).needs(Need::Sim).timeout(60);
        case.env("CUDA_SIM_DEVICES", 3).env("CUDA_SIM_SEED", seed)
    };
    [(1, 0), (1, 1), (3, 0), (3, 1), (3, 2)].map(on).into()
}

/// In bytes, from an odd address: around a packet, the two sizes of small slot, and an eager slot.
pub fn sizes_around_each_threshold(endpoint: &Endpoint) {
    const ROOM: usize = (64 << 10) + 8;
    let (left, right) = neighbors(endpoint);
    let values = |rank: usize| Vec::from_iter((0..ROOM).map(|index| (index % 251 + rank) as u8));
    let sent = Array::new(endpoint, values(endpoint.rank()));
    for bytes in [1, 7].into_iter().chain([8 << 10, 32 << 10, 64 << 10].into_iter().flat_map(|edge| [edge, edge + 1])) {
        let (layout, mut received) = (Layout::bytes(bytes as u64).shifted(3).unwrap(), Array::new(endpoint, [0; ROOM]));
        let status = endpoint.send_receive((&sent, &layout), right, 0, &mut received, left, 0).unwrap();
        assert_eq!(status.bytes, bytes);
        assert!(received.to_vec() == [&values(left)[3..3 + bytes], &vec![0; ROOM - bytes]].concat(), "{bytes} bytes");
    }
}

pub fn an_unreceived_message_holds_up_no_later_one(endpoint: &Endpoint) {
    let ((left, right), mut received) = (neighbors(endpoint), room(endpoint, 2));
    endpoint.send(&message(endpoint, 99, 2), right, 1).unwrap();
    // More than the slots and the bounce buffers hold.
    let mut sends =
        Vec::from_iter((0..40).map(|step| endpoint.start_send(message(endpoint, step, 2), right, 0).unwrap()));
    for (step, tag) in (0..40).map(|step| (step, 0)).chain([(99, 1)]) {
        endpoint.receive(&mut received, left, tag).unwrap();
        assert_same(&received.to_vec(), &words(step, left, 2));
    }
    wait_all(&mut sends).unwrap();
}

pub fn protocols_and_memories_keep_their_order(endpoint: &Endpoint) {
    let (left, right) = neighbors(endpoint);
    let place = |on_host, values| if on_host { Array::Host(values) } else { Array::new(endpoint, values) };
    let messages = [(9001, false), (3, false), (3, true), (1100, false), (1100, true), (3, false)];
    for first_on_host in 0..2 {
        let send =
            |(step, (len, on_host))| endpoint.start_send(place(on_host, words(step, endpoint.rank(), len)), right, 0);
        let mut sends = Vec::from_iter(messages.into_iter().enumerate().map(send).map(Result::unwrap));
        for (step, (len, _)) in messages.into_iter().enumerate() {
            let mut received = place(step % 2 == first_on_host, vec![UNTOUCHED; 9001]);
            assert_eq!(endpoint.receive(&mut received, left, Tag::Any).unwrap().count::<u64>(), Some(len));
            assert_same(&received.to_vec()[..len], &words(step, left, len));
        }
        wait_all(&mut sends).unwrap();
        barrier(endpoint);
    }
}

/// Ranks 0 and 2 have eager links to rank 1.
fn linked(gpus: usize) -> [Endpoint; 3] {
    let endpoints = World::init().unwrap().endpoints(&[0, 1, 2].map(|rank| untracked_stream(rank % gpus))).unwrap();
    for from in [0, 2] {
        endpoints[from].send(&message(&endpoints[from], 0, 1), 1, 0).unwrap();
        assert_receives(&endpoints[1], from, 0, 0);
    }
    endpoints.try_into().unwrap()
}

#[track_caller]
fn assert_receives(receiver: &Endpoint, from: usize, tag: u32, step: usize) {
    let mut received = room(receiver, 1);
    receiver.receive(&mut received, from, tag).unwrap();
    assert_same(&received.to_vec(), &words(step, from, 1));
}

/// Only an eager send ends without a receive, and with no more than a wait, a copy and a record.
#[track_caller]
fn assert_both_slots_are_free([sender, receiver, _]: &[Endpoint; 3]) {
    for step in [7, 8] {
        let (sent, before) = (message(sender, step, 1), sim::counters());
        sender.send(&sent, 1, 77).unwrap();
        assert!(stream_calls(sim::counters() - before) <= 3, "{:?}", sim::counters() - before);
    }
    [7, 8].into_iter().for_each(|step| assert_receives(receiver, 0, 77, step));
}

fn slots_come_back_from_unwanted_messages(endpoints @ [sender, receiver, _]: &[Endpoint; 3]) {
    let (sent, mut small) = (message(sender, 1, 2), room(receiver, 1));
    sender.send(&sent, 1, 5).unwrap();
    let truncated = ErrorKind::Truncated { from: 0, tag: 5, sent: 16, room: 8 };
    assert_eq!(receiver.receive(&mut small, 0, 5), Err(truncated.into()));
    assert_same(&small.to_vec(), &[UNTOUCHED]);
    assert_both_slots_are_free(endpoints);

    (0..2).for_each(|_| sender.send(&sent, 1, 0).unwrap());
    drop(receiver.matched_probe(0, 0).unwrap());
    receiver.probe(0, 0).unwrap();
    drop(receiver.start_receive(room(receiver, 2), 0, 0).unwrap());
    assert_both_slots_are_free(endpoints);

    let mut sends = [1, 2].map(|step| sender.start_send(message(sender, step, 1), 1, 0).unwrap());
    assert_receives(receiver, 0, 0, 1);
    sends.iter_mut().for_each(|send| send.cancel());
    // The receiver has to make progress to answer.
    assert_eq!(receiver.try_probe(0, 9), Ok(None));
    assert_eq!(sends.map(|send| send.finish().unwrap().1.cancelled), [false, true]);
    assert_eq!(receiver.try_probe(0, Tag::Any), Ok(None));
    assert_both_slots_are_free(endpoints);

    drop(sender.start_send(message(sender, 3, 1), 1, 0).unwrap());
    assert_receives(receiver, 0, 0, 3);
    let pending = Vec::from_iter(endpoints.iter().map(|endpoint| endpoint.start_duplicate().unwrap()));
    let copies = Vec::from_iter(pending.into_iter().map(|pending| pending.finish().unwrap()));
    (0..2).for_each(|_| copies[0].send(&sent, 1, 0).unwrap());
    drop(copies);
    assert_eq!(receiver.try_probe(0, Tag::Any), Ok(None));
    assert_both_slots_are_free(endpoints);
}

fn a_slot_reaches_the_host_and_another_gpu([sender, receiver, _]: &[Endpoint; 3]) {
    let elsewhere = receiver.on_stream(&untracked_stream(2)).unwrap();
    (1..3).for_each(|step| sender.send(&message(sender, step, 1), 1, 0).unwrap());
    assert_receives(&receiver.on_host(), 0, 0, 1);
    assert_receives(&elsewhere, 0, 0, 2);
}

fn kernels_overlap_started_messages([sender, receiver, _]: &[Endpoint; 3]) {
    let mut rooms = [(); 3].map(|()| room(receiver, 1));
    let [first, second, third, marker] = [1, 2, 3, 4].map(|step| message(sender, step, 1));
    let hold = sim::hold(receiver.stream().unwrap());
    for (sent, room) in [first, second].iter().zip(&mut rooms) {
        sender.send(sent, 1, 0).and_then(|()| receiver.receive(room, 0, 0)).unwrap();
    }
    // Its slot is not empty until the receiver's stream goes on.
    let send = sender.start_send(third, 1, 0).unwrap();
    assert_same(&marker.to_vec(), &words(4, 0, 1));
    drop(hold);
    send.finish().and_then(|_| receiver.receive(&mut rooms[2], 0, 0)).unwrap();
    rooms.iter().zip(1..).for_each(|(room, step)| assert_same(&room.to_vec(), &words(step, 0, 1)));

    let (sent, marker) = (message(sender, 5, 1), message(receiver, 4, 1));
    let hold = sim::hold(sender.stream().unwrap());
    sender.send(&sent, 1, 0).and_then(|()| receiver.probe(0, 0)).unwrap();
    let receive = receiver.start_receive(room(receiver, 1), 0, 0).unwrap();
    assert_same(&marker.to_vec(), &words(4, 1, 1));
    drop(hold);
    assert_same(&receive.finish().unwrap().0.to_vec(), &words(5, 0, 1));
}

/// The later kernel could be one that waits for the sender's stream, such as NCCL's.
fn a_posted_receive_waits_for_no_later_kernel([sender, receiver, _]: &[Endpoint; 3]) {
    let mut receives = [(); 5].map(|()| receiver.start_receive(room(receiver, 1), 0, 0).unwrap());
    let hold = sim::hold(receiver.stream().unwrap());
    for (step, receive) in receives.iter_mut().enumerate() {
        sender.send(&message(sender, step, 1), 1, 0).and_then(|()| receive.wait()).unwrap();
    }
    sender.stream().unwrap().synchronize().unwrap();
    drop(hold);
    for (step, receive) in receives.iter().enumerate() {
        assert_same(&receive.buffer().unwrap().to_vec(), &words(step, 0, 1));
    }
}

/// One receive waits for its sender's GPU, or for its own stream, and is matched before another from another rank.
fn a_waiting_receive_holds_up_no_other([slow, receiver, fast]: &[Endpoint; 3]) {
    let (on_host, beside) =
        (receiver.on_host(), receiver.on_stream(&receiver.stream().unwrap().context().new_stream().unwrap()).unwrap());
    let (slow_host, fast_host) = (slow.on_host(), fast.on_host());
    let settings = [
        ([slow, fast], [&on_host, &on_host], slow, 1),
        ([slow, fast], [receiver, receiver], slow, 1),
        ([slow, fast], [receiver, receiver], slow, 9001),
        ([&slow_host, &fast_host], [&beside, receiver], &beside, 1),
    ];
    for (senders, receivers, held, len) in settings {
        let [first, second] = senders.map(|sender| message(sender, 1, len));
        let [first_room, mut second_room] = receivers.map(|receiver| room(receiver, len));
        let hold = sim::hold(held.stream().unwrap());
        let first = senders[0].start_send(first, 1, 0).unwrap();
        receiver.probe(0, 0).unwrap();
        let waiting = receivers[0].start_receive(first_room, 0, 0).unwrap();
        let second = senders[1].start_send(second, 1, 0).unwrap();
        receivers[1].receive(&mut second_room, 2, 0).unwrap();
        assert_same(&second_room.to_vec(), &words(1, 2, len));
        drop(hold);
        assert_same(&waiting.finish().unwrap().0.to_vec(), &words(1, 0, len));
        wait_all(&mut [first, second]).unwrap();
    }
}

/// The second message is behind a later kernel, and is matched first.
fn slots_are_emptied_in_any_order(endpoints @ [sender, receiver, _]: &[Endpoint; 3]) {
    let [first, second] = [1, 2].map(|step| message(sender, step, 1));
    let first = sender.start_send(first, 1, 1).unwrap();
    let hold = sim::hold(sender.stream().unwrap());
    let second = sender.start_send(second, 1, 2).unwrap();
    receiver.probe(0, 2).unwrap();
    let waiting = receiver.start_receive(room(receiver, 1), 0, 2).unwrap();
    assert_receives(receiver, 0, 1, 1);
    drop(hold);
    assert_same(&waiting.finish().unwrap().0.to_vec(), &words(2, 0, 1));
    wait_all(&mut [first, second]).unwrap();

    (3..5).for_each(|step| sender.send(&message(sender, step, 1), 1, step as u32).unwrap());
    (3..5).rev().for_each(|step| assert_receives(receiver, 0, step as u32, step));
    assert_both_slots_are_free(endpoints);
}

fn a_receive_ends_beside_a_capture([sender, receiver, _]: &[Endpoint; 3]) {
    let mut receive = receiver.start_receive(room(receiver, 1), 0, 0).unwrap();
    sender.send(&message(sender, 1, 1), 1, 0).unwrap();
    let (stream, mut scratch) = (receiver.stream().unwrap(), receiver.stream().unwrap().alloc_zeros::<u8>(8).unwrap());
    let _never_launched = crate::capture::capture(stream, || {
        stream.memset_zeros(&mut scratch).unwrap();
        receive.wait().unwrap();
    });
    assert_same(&receive.buffer().unwrap().to_vec(), &words(1, 0, 1));
}

/// The receiver is idle, and then gone, so it would never answer.
fn a_received_send_is_cancelled_without_its_receiver([sender, receiver, _other]: [Endpoint; 3]) {
    let [mut first, mut second] = [1, 2].map(|step| sender.start_send(message(&sender, step, 1), 1, 0).unwrap());
    (1..3).for_each(|step| assert_receives(&receiver, 0, 0, step));
    first.cancel();
    assert!(!first.wait().unwrap().cancelled);
    drop(receiver);
    second.cancel();
    assert!(!second.wait().unwrap().cancelled);
}

/// The pack and the unpack are on the program's streams, and run after their endpoints have gone.
fn slots_outlast_their_endpoints([sender, receiver, other]: [Endpoint; 3]) {
    let (sent, mut received) = (message(&sender, 1, 1), room(&receiver, 1));
    let (hold, streams) = (sim::hold(sender.stream().unwrap()), [&sender, &receiver].map(|end| end.stream().cloned()));
    sender.send(&sent, 1, 0).unwrap();
    drop(sender);
    receiver.receive(&mut received, 0, 0).unwrap();
    drop(receiver);
    // New memory would be the slots again, if they had been freed.
    let scratch = untracked_stream(0);
    let others = World::init().unwrap().endpoints(&[scratch.clone(), scratch]).unwrap();
    others[0].send(&message(&others[0], 2, 1), 1, 0).unwrap();
    assert_receives(&others[1], 0, 0, 2);
    drop(hold);
    assert_same(&received.to_vec(), &words(1, 0, 1));
    streams.iter().flatten().for_each(|stream| stream.synchronize().unwrap());
    drop(other);
}

/// Sends three messages, of which `receive` takes the first. The sender's stream must then end, though the receiver's is held.
fn third_send_ends([sender, receiver, _]: &[Endpoint; 3], receive: impl FnOnce(&dyn Fn()) -> sim::Hold) {
    let sent = message(sender, 1, 1);
    let send = || sender.send(&sent, 1, 0).unwrap();
    let hold = receive(&send);
    (0..2).for_each(|_| send());
    sender.stream().unwrap().synchronize().unwrap();
    drop(hold);
    (0..2).for_each(|_| assert_receives(receiver, 0, 0, 1));
}

fn a_received_slot_waits_for_no_later_kernel(endpoints: &[Endpoint; 3]) {
    let mut receive = endpoints[1].start_receive(room(&endpoints[1], 1), 0, 0).unwrap();
    third_send_ends(endpoints, |send| {
        let hold = sim::hold(endpoints[1].stream().unwrap());
        send();
        receive.wait().map(|_| hold).unwrap()
    });
}

/// The hold stands for a replay that waits for the sender's.
fn sends_beside_a_graph_are_buffered(endpoints: &[Endpoint; 3]) {
    if endpoints[0].stream().unwrap().context() == endpoints[1].stream().unwrap().context() {
        return println!("skipped: on one GPU no replay waits");
    }
    let arrays = endpoints.iter().map(|it| message(it, 0, 1)).collect::<Vec<_>>();
    let _graphs = crate::capture::Graphs::capture(endpoints.iter().map(|it| it.stream().unwrap()), || {
        let started =
            Vec::from_iter(endpoints.iter().zip(arrays).map(|(it, array)| it.start_broadcast(array, 0).unwrap()));
        started.into_iter().for_each(|call| std::mem::forget(call.finish().unwrap()));
    });
    let mut into = room(&endpoints[1], 1);
    third_send_ends(endpoints, |send| {
        let hold = sim::hold(endpoints[1].stream().unwrap());
        send();
        endpoints[1].receive(&mut into, 0, 0).map(|_| hold).unwrap()
    });
}
