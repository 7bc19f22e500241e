//! Collectives whose data is on a device on every rank. Kernels store into each other's slots, and wait for stamps.
//!
//! After the agreement round a [`call`] takes its turn on one of the communicator's [`channels`], and enqueues the
//! [`steps`] that the pure [`algorithms`] wrote for the [`levels`] of the ranks.

mod algorithms;
mod call;
mod channels;
mod levels;
mod steps;
#[cfg(test)]
mod tests;

pub(super) use self::call::{DeviceCall, obstacle};
pub(super) use self::channels::Channels;
