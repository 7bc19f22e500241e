//! Dense collectives, over a whole communicator. Types and operators are values here, so nothing is generic.
//!
//! A [`call`] checks its [`arguments`] locally, and finds in its [`workspace`] a [`schedule`] that the pure
//! [`algorithms`] wrote. Every schedule starts with the communicator's agreement round, in which the ranks compare
//! their call [`signature`]s. Small collectives travel in that round and large ones follow it, some of them
//! [`pairwise`]. Where all ranks have their data on a [`device`], the common collectives need no schedule.

mod algorithms;
mod areas;
mod arguments;
mod call;
mod device;
mod execute;
mod mean;
mod operator;
mod overlap;
mod pairwise;
mod pool;
mod schedule;
mod signature;
mod workspace;

pub(crate) use self::arguments::{Arguments, BlockSpec};
pub(crate) use self::call::Collective;
pub use self::operator::Operator;
pub(crate) use self::pool::Pool;
pub(crate) use self::signature::Kind;
