//! Packets that no sound peer would write must give an error or be ignored: never a panic, or a write out of bounds.

use bytemuck::Zeroable;
use fastrand::Rng;

use super::Endpoint;
use super::world::World;
use crate::transport::packet::Envelope;

const GUARD: u8 = 0xEE;

/// Small numbers are valid ids, ranks and answers often enough to get past the first checks.
fn word(rng: &mut Rng) -> u32 {
    [0, rng.u32(..4), rng.u32(..4), rng.u32(..100_000), u32::MAX][rng.usize(..5)]
}

fn write_nonsense(from: &Endpoint, rng: &mut Rng) {
    let words = Vec::from_iter((0..[0, 1, 2, 4, 5, 6, 8, 500][rng.usize(..8)]).map(|_| word(rng)));
    let (kind, len) = (rng.u16(..16), size_of_val(&words[..]) as u16);
    let envelope = Envelope { source: word(rng), tag: word(rng), kind, len, ..Envelope::zeroed() };
    from.comm.worker.send_packet(0, envelope, bytemuck::cast_slice(&words));
}

#[test]
fn lengths_and_ids_from_a_peer_are_checked() {
    let mut refused = 0;
    for mut rng in (0..200).map(Rng::with_seed) {
        let endpoints = World::alone().unwrap().host_endpoints(2).unwrap();
        let room = crate::Layout::bytes(100);
        let receive =
            |_| endpoints[0].start_receive((vec![GUARD; 200], room.clone()), crate::Peer::Any, crate::Tag::Any);
        let mut receives = Vec::from_iter((0..2).map(receive).map(Result::unwrap));
        let _send = endpoints[0].start_send(vec![0u8; 20_000], 1, 0).unwrap();
        (0..rng.usize(1..4)).for_each(|_| write_nonsense(&endpoints[1], &mut rng));
        for receive in &mut receives {
            let outcome = receive.test();
            assert!(!matches!(outcome, Ok(Some(status)) if status.bytes > 100));
            assert!(receive.buffer().is_none_or(|buffer| buffer[100..] == [GUARD; 100]));
        }
        refused += usize::from(endpoints[0].comm.runtime().check().is_err());
        // The nonsense may have begun a conversation that nobody will finish.
        endpoints[0].comm.runtime().fail(crate::Error::invalid("the trial is over"));
    }
    assert!((60..200).contains(&refused), "{refused}");
}
