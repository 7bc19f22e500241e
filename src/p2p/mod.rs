//! Point-to-point messages: MPI's matching rules, for host and device memory with any layout, on every route.
//!
//! A short host message is sent eagerly, in a packet, while its sender has credit, and a short device message into a
//! slot on its receiver's GPU, while one is free. Any other goes by rendezvous: an RTS, and then a single copy, or a CTS
//! and a stream of chunks through a connection. Matching sees only packets, which keep their order, so messages never
//! overtake, and none that is wanted waits behind one that is not.
//!
//! The [`engine`] ties the protocols together, under the lock of an endpoint's [`Worker`]. The layers above post to it
//! through a [`Group`], and follow each operation by a [`RawRequest`].

mod connections;
mod control;
mod control_queue;
mod credits;
mod device;
mod device_eager;
mod eager;
mod eager_link;
mod engine;
mod group;
mod inline;
mod inquiry;
mod match_key;
mod match_queue;
mod matching;
mod operation;
mod pipeline;
mod post;
mod probe;
mod protocol;
mod rendezvous;
mod request;
mod request_table;
mod single_copy;
mod slot_copy;
mod wait;
mod wireup;
mod worker;

pub(crate) use self::control::encode;
pub(crate) use self::device::Timing;
pub(crate) use self::group::Group;
pub(crate) use self::inline::Batch;
pub(crate) use self::inquiry::{LongWaitCheck, Need};
pub use self::match_key::Status;
pub(crate) use self::match_key::{ContextId, MatchKey};
pub(crate) use self::matching::Unexpected;
pub(crate) use self::probe::Probed;
pub(crate) use self::request::RawRequest;
pub(crate) use self::single_copy::Offers as Desks;
pub(crate) use self::wireup::Declined;
pub(crate) use self::worker::Worker;
