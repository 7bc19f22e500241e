//! Messages whose every word says where it came from.

use selvedge::{Endpoint, World};
use selvedge_test_support::sim::Counters;

use crate::job::Array;

/// Lengths in words: in a cell, in a packet, just past a packet, and in several slots of a device's connection.
pub const LENGTHS: [usize; 4] = [1, 300, 1025, 9001];
/// What receive buffers start with.
pub const UNTOUCHED: u64 = 0xdead;

/// A value that no other message, rank or cell has.
pub fn word(message: usize, rank: usize, cell: usize) -> u64 {
    ((message as u64 + 1) << 44) + ((rank as u64) << 32) + cell as u64
}

pub fn words(message: usize, rank: usize, len: usize) -> Vec<u64> {
    (0..len).map(|cell| word(message, rank, cell)).collect()
}

/// This rank's message, in its kind of memory.
pub fn message(endpoint: &Endpoint, message: usize, len: usize) -> Array<u64> {
    Array::new(endpoint, words(message, endpoint.rank(), len))
}

pub fn room(endpoint: &Endpoint, len: usize) -> Array<u64> {
    Array::new(endpoint, vec![UNTOUCHED; len])
}

/// The left and the right neighbor on a ring.
pub fn neighbors(endpoint: &Endpoint) -> (usize, usize) {
    ((endpoint.rank() + endpoint.size() - 1) % endpoint.size(), (endpoint.rank() + 1) % endpoint.size())
}

pub fn barrier(endpoint: &Endpoint) {
    endpoint.allgather_value(()).unwrap();
}

pub fn hosts(count: usize) -> Vec<Endpoint> {
    World::init().unwrap().host_endpoints(count).unwrap()
}

/// The driver calls that have put work on a stream.
pub fn stream_calls(spent: Counters) -> i64 {
    spent.launches + spent.copies + spent.memsets + spent.event_records + spent.event_waits
}

#[track_caller]
pub fn assert_same(found: &[u64], expected: &[u64]) {
    assert_eq!(found.len(), expected.len());
    let wrong = (0..found.len()).find(|&cell| found[cell] != expected[cell]);
    assert_eq!(wrong.map(|cell| format!("cell {cell} is {:#x}, not {:#x}", found[cell], expected[cell])), None);
}
