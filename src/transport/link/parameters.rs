//! Plain descriptions of a link: what its sender asks for, the path that it got, and a message in it.

use serde::{Deserialize, Serialize};

use crate::config::Route;
use crate::transport::wire::Header;

/// How many messages an owner on a device can have in flight.
pub(crate) const IN_FLIGHT: u64 = 2;

/// A message in its slot.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrival {
    pub header: Header,
    pub address: u64,
}

/// How a link carries its messages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Path {
    pub route: Route,
    /// The size of the chunks, if messages are staged in chunks.
    pub chunk: Option<usize>,
    /// Whether the sender has a bounce buffer on its own GPU, from which a stream of the library's copies.
    pub detours: bool,
    /// Whether the two ends are streams of one context.
    pub shares_context: bool,
}

impl Path {
    pub const OWN: Path = Path { route: Route::Local, chunk: None, detours: false, shares_context: true };
}

/// What a sender wants of a link.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct LinkParameters {
    /// The size of the largest message.
    pub bytes: usize,
    /// The two owners send to each other in rounds, and each receives a round before it sends the next.
    pub paired: bool,
    pub usage: Usage,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Usage {
    /// Device ends work on a stream of the library's.
    Messages,
    /// The same, for messages that their owner has cut into chunks. They are not staged again.
    Chunks,
    /// Messages that wait in device slots for their receives. Such a link is direct, and its ends work on any stream.
    Eager,
    /// Device ends work on the program's stream, which a large transfer should leave free.
    Rounds,
    /// Rounds in a CUDA graph, which only kernels and a proxy take part in.
    Replays,
}

/// The first message of a link's set-up, from the sender.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub(super) parameters: LinkParameters,
    pub(super) gpu: Option<[u8; 16]>,
    pub(super) context: Option<usize>,
}
