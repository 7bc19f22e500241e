//! Links: standing one-way connections that lend slots, on any route and for either kind of memory.
//!
//! The owner of a [`Sender`] acquires a slot, fills it, and publishes it. The owner of a [`Receiver`] waits for an
//! arrival, empties the slot, and releases it. On a device, filling and emptying are only enqueued: the owner does
//! them between the stamps of its [`Signaller`], and records its [`SlotEvents`] before it publishes or releases. The
//! host waits for the peer, so the GPU never waits for work that has not been submitted.
//!
//! A link is *direct* when the two owners share its slots: two hosts, or two devices. Otherwise each end has a *proxy*:
//! background work that calls MPI, watches for kernels to end, and stages large messages in chunks.

mod context;
mod device_ring;
mod direct;
mod ends;
mod handles;
mod parameters;
mod proxied_receiver;
mod proxied_sender;
mod proxy;
mod routes;
mod signaller;
mod slot_events;
mod staging;
mod stamped;

pub(crate) use self::context::LinkContext;
pub(crate) use self::device_ring::Answer;
pub(crate) use self::ends::{Receiver, Sender, pair};
pub(super) use self::handles::LocalHandles;
pub(crate) use self::parameters::{IN_FLIGHT, LinkParameters, Path, Proposal, Usage};
pub(crate) use self::routes::{LONGEST_PINNED, Offer};
pub(crate) use self::signaller::Signaller;
pub(crate) use self::slot_events::SlotEvents;
