//! Sparse exchanges: edges become one pack, a message a peer, and one unpack.
//!
//! A [`Pattern`] lists the edges, and a schedule is a pattern compiled to batches. The [`Executor`] runs a schedule over
//! [`links`], or under stream capture records it ([`capture`], [`replay`]). [`Channels`] are an executor with its
//! schedules. None of them knows a user's address: each round binds its buffers anew. [`Cliques`] lend the same
//! links to the kernels of dense collectives.

mod alternatives;
mod capture;
mod channels;
mod cliques;
mod executor;
mod explain;
mod graphs;
mod header;
mod link_setup;
mod links;
mod load;
mod one_off;
mod pattern;
mod phase;
mod plan;
mod replay;
mod round;
mod schedule;

pub(crate) use self::channels::{Channels, Variant};
pub(crate) use self::cliques::{Cliques, Membership, Rounds};
pub(crate) use self::executor::{Executor, Loans};
pub use self::explain::{Explanation, Traffic};
pub(crate) use self::load::{Load, TypeCode, disagreement};
pub(crate) use self::one_off::{OneOff, OneOffPattern, Scratch, copy_local};
pub(crate) use self::pattern::{Echo, Edge, Pattern};
pub use self::plan::{Plan, Round};
pub(crate) use self::round::Executes;
pub use self::round::{Persistent, RoundOf};
