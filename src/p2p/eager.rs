//! The eager protocol: a short host message travels in one packet, while its sender has credit.
#![allow(unsafe_code)]

use super::credits::Credits;
use super::match_key::MatchKey;
use super::matching::MessageHeader;
use super::protocol::{self, Addressing, OperationId};
use super::rendezvous::Rendezvous;
use super::request_table::RequestTable;
use crate::buffer::Memory;
use crate::copy::{Data, DataRef};
use crate::error::Result;
use crate::transport::packet::{Envelope, LONGEST_PACKET, PacketSender};

const SIGNATURE: usize = size_of::<u64>();

/// Sends a message, if it is short and there is credit for it.
///
/// # Safety
/// The data must be valid for reading.
#[inline(always)]
pub(super) unsafe fn send(
    tx: &mut PacketSender,
    credits: &mut Credits,
    data: DataRef,
    ends: Addressing,
    key: &MatchKey,
) -> bool {
    let (kind, front) = if key.signature == 0 { (protocol::EAGER, 0) } else { (protocol::EAGER_SIGNED, SIGNATURE) };
    if data.bytes > LONGEST_PACKET - front || !credits.spend(ends.address, data.bytes) {
        return false;
    }
    let envelope = Envelope { len: (front + data.bytes) as u16, ..ends.envelope(key, kind) };
    tx.send(ends.address, envelope, |room| {
        if front > 0 {
            room[..SIGNATURE].copy_from_slice(&key.signature.to_ne_bytes());
        }
        // SAFETY: the caller's promise, and the room is as long as the data.
        unsafe { data.copy(false, room[front..].as_mut_ptr() as u64, data.bytes) };
    });
    true
}

/// Delivers a message to the receive that it matched, if that needs no more than a copy.
#[inline(always)]
pub(super) fn deliver_inline(table: &mut RequestTable, id: OperationId, header: &MessageHeader, bytes: &[u8]) -> bool {
    table.finish_inline(
        id,
        #[inline(always)]
        |receive| {
            let data = receive.data.as_ref().filter(|data| receive.is_simple() && receive.takes(header, data))?;
            // SAFETY: an operation's data is valid until it is done, and has room.
            unsafe { data.view().copy(true, bytes.as_ptr() as u64, bytes.len()) };
            Some(header.status())
        },
    )
}

/// Delivers a message to any receive that it matched.
#[inline(never)]
pub(super) fn deliver(
    tx: &mut PacketSender,
    table: &mut RequestTable,
    rendezvous: &mut Rendezvous,
    id: OperationId,
    header: &MessageHeader,
    bytes: &[u8],
) -> Result<()> {
    let unpacked = match table[id].accept(header) {
        Ok(_) if bytes.is_empty() => Ok(()),
        Ok(data) if data.memory == Memory::Device => {
            let bytes = bytes.to_vec();
            return rendezvous.loop_back(tx, table, id, (Data::of_slice(&bytes), Box::new(bytes)), None);
        }
        // SAFETY: an operation's data is valid until it is done, and `accept` has checked the message against it.
        Ok(data) => unsafe { data.unpack(0..bytes.len(), bytes.as_ptr() as u64, None) },
        Err(mismatch) => Err(mismatch),
    };
    table.finish(id, unpacked.err())
}
