//! What the peers of several suites have in common.

mod kernels;
mod links;
pub mod nccl;
mod shared;

pub use kernels::{Kernels, MOST_RANKS, Runs};
pub use links::{EVENTS, Links};
pub use shared::Shared;
