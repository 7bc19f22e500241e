//! The wire format of messages: the kinds of packet, and their headers.

use bytemuck::{Pod, Zeroable};

use super::match_key::MatchKey;
use crate::error::{Error, Result};
use crate::transport::packet::{Envelope, LONGEST_PACKET, PacketSender};

/// A fragment of a control message.
pub(super) const CONTROL: u16 = 0;
/// An eager message.
pub(super) const EAGER: u16 = 1;
/// A signature, and then an eager message.
pub(super) const EAGER_SIGNED: u16 = 2;
/// An [`Rts`].
pub(super) const RTS: u16 = 3;
/// An error in place of a message.
pub(super) const FAULT: u16 = 4;
/// A [`Cts`].
pub(super) const CTS: u16 = 5;
/// The bytes of a short rendezvous. The tag is the receive.
pub(super) const DATA: u16 = 6;
/// An error in place of those.
pub(super) const DATA_FAULT: u16 = 7;
/// Takes back an RTS, if it has not been matched. The bytes are the send.
pub(super) const CANCEL: u16 = 8;
/// Gives back credit.
pub(super) const CREDIT: u16 = 9;
/// A connection's sender asks for it to be closed.
pub(super) const DISCONNECT: u16 = 10;
/// A connection's receiver has closed it.
pub(super) const DISCONNECTED: u16 = 11;
/// A [`Put`].
pub(super) const PUT: u16 = 12;
/// A [`PutDone`].
pub(super) const PUT_DONE: u16 = 13;
/// An [`InSlot`].
pub(super) const IN_SLOT: u16 = 14;
/// A [`Recall`].
pub(super) const RECALL: u16 = 15;

/// An operation's index in its worker's request table.
pub(super) type OperationId = u32;

/// An eager device message, which is in the next slot of its link.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct InSlot {
    pub bytes: u64,
    pub signature: u64,
    /// What its sender would recall it by.
    pub name: u32,
    /// Which of its sender's devices the link starts on.
    pub device: u32,
}

/// Takes back an eager device message, if it has not been matched. It is answered either way, as an RTS is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Recall {
    pub send: OperationId,
    pub name: u32,
}

/// Ready to send: a message whose bytes stay with its sender. It fits one cell of a receive queue.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rts {
    pub bytes: u64,
    pub signature: u64,
    /// The address to read by CMA, or which of its sender's devices the message is on.
    pub address: u64,
    pub send: OperationId,
    /// A location, plus [`LOCATIONS`] times the access epoch of a message that is read by CMA.
    pub location: u32,
}

/// Where the bytes of an RTS lie.
pub(super) const ON_HOST: u32 = 0;
pub(super) const ON_DEVICE: u32 = 1;
/// On the host, and offered to a receiver in the same process.
pub(super) const IN_PROCESS: u32 = 2;
/// On the host, for the receiver's process to read.
pub(super) const BY_CMA: u32 = 3;
pub(super) const LOCATIONS: u32 = 4;

/// Clear to send, or any other answer to an RTS. There is exactly one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Cts {
    pub send: OperationId,
    pub receive: OperationId,
    pub answer: u32,
    pub connection: ConnectionKey,
}

/// The answers. This one says that the message was matched, but none of its bytes are wanted.
pub(super) const UNWANTED: u32 = 0;
pub(super) const CANCELLED: u32 = 1;
pub(super) const BY_PACKET: u32 = 2;
pub(super) const BY_CONNECTION: u32 = 3;
/// A single copy is over.
pub(super) const COPIED: u32 = 4;
/// The receiver has taken the offer, and both ends copy.
pub(super) const SHARE_COPY: u32 = 5;
/// Nothing matched it before its communicator was gone.
pub(super) const DISCARDED: u32 = 6;

/// Which of the connections between two endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ConnectionKey {
    /// The size of a slot.
    pub slot: u32,
    /// Which of its own devices each end is on, or 0 for the host.
    pub from_device: u16,
    pub to_device: u16,
    /// For an eager message that its receiver sends on to itself: one more than its sender's address. Otherwise 0.
    pub origin: u32,
}

/// Asks a sender to write its message from `start` on, by CMA.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Put {
    pub address: u64,
    pub start: u64,
    pub send: OperationId,
    pub receive: OperationId,
    pub epoch: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PutDone {
    pub send: OperationId,
    pub receive: OperationId,
    pub succeeded: u32,
}

/// The two ends of a send: their ranks in the communicator, and the receiver's address.
#[derive(Clone, Copy)]
pub(super) struct Addressing {
    pub source: u32,
    pub to: u32,
    pub address: u32,
}

impl Addressing {
    #[inline]
    pub fn envelope(self, match_key: &MatchKey, kind: u16) -> Envelope {
        let (context, tag) = (match_key.context_id.0, match_key.tag.unwrap_or(0));
        Envelope { context, source: self.source, from: 0, tag, kind, len: 0 }
    }
}

pub(super) fn write(tx: &mut PacketSender, to: u32, envelope: Envelope, bytes: &[u8]) {
    tx.send(to, Envelope { len: bytes.len() as u16, ..envelope }, |room| room.copy_from_slice(bytes));
}

/// Sends a packet that takes no part in matching.
pub(super) fn notify(tx: &mut PacketSender, to: u32, kind: u16, value: &impl Pod) {
    write(tx, to, Envelope { kind, ..Envelope::zeroed() }, bytemuck::bytes_of(value));
}

/// Answers an RTS whose sender has no bytes to send.
pub(super) fn answer(tx: &mut PacketSender, to: u32, send: OperationId, answer: u32) {
    notify(tx, to, CTS, &Cts { send, answer, ..Cts::zeroed() });
}

pub(super) fn read<T: Pod>(envelope: &Envelope, bytes: &[u8]) -> Result<T> {
    bytemuck::try_pod_read_unaligned(bytes).map_err(|_| violation(envelope.kind, envelope.from))
}

/// Sends a serialised error. One that is too long for a packet goes as the start of its text.
pub(super) fn write_fault(tx: &mut PacketSender, to: u32, envelope: Envelope, fault: &Error) {
    let encode = |fault: &Error| postcard::to_stdvec(fault).ok().filter(|bytes| bytes.len() <= LONGEST_PACKET);
    let shortened = || encode(&Error::invalid(String::from_iter(fault.to_string().chars().take(LONGEST_PACKET / 8))));
    write(tx, to, envelope, &encode(fault).or_else(shortened).unwrap_or_default());
}

pub(super) fn read_fault(envelope: &Envelope, bytes: &[u8]) -> Result<Error> {
    postcard::from_bytes(bytes).map_err(|_| violation(envelope.kind, envelope.from))
}

/// For a packet that no sound peer would send.
#[cold]
pub(super) fn violation(kind: u16, from: u32) -> Error {
    Error::protocol(format_args!("packet kind {kind} from endpoint {from}"))
}
