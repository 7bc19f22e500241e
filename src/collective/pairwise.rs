//! Pairwise exchange, for large gathers, scatters and all-to-alls, and those whose sizes only each pair knows.
//!
//! Their agreement round sums a checksum, which comes to zero only if every block is expected as it is sent. Blocks for
//! neighbors in the tree are piggybacked on it if they can be, and the one-off executor moves the rest.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use super::arguments::Arguments;
use crate::buffer::Memory;
use crate::comm::{Agreement, Arrival, Call, Comm, Hop, InlineAgreement, fingerprint};
use crate::copy::{Data, DataRef};
use crate::error::{ErrorKind, Result};
use crate::exchange::{OneOff, OneOffPattern, copy_local};

#[derive(Default)]
pub(super) struct Pairwise {
    pattern: OneOffPattern,
    /// The ranks whose blocks have left in the agreement round, and those whose blocks it has delivered.
    piggybacked: [Vec<usize>; 2],
    /// Blocks that came before the verdict: the sender of each, and where it is among `early_bytes`.
    early: Vec<(usize, Range<usize>)>,
    early_bytes: Vec<u8>,
    /// How many hops of the agreement round have been taken, and the sum of the checksums that they have gathered.
    hops: usize,
    sum: u64,
    own_sum: u64,
}

fn find(blocks: &[(usize, Data)], peer: usize) -> Option<&Data> {
    blocks.iter().find(|(rank, _)| *rank == peer).map(|(_, block)| block)
}

/// The block of `peer` if its bytes are adjacent and on the host, or else an empty one.
#[inline]
fn plain(blocks: &[(usize, Data)], peer: usize) -> DataRef<'static> {
    let block = find(blocks, peer).filter(|block| block.layout().is_none() && !block.is_on_device());
    block.map_or(DataRef::EMPTY, |block| DataRef::contiguous(block.address, block.bytes, Memory::Host))
}

impl Pairwise {
    #[inline]
    pub fn clear(&mut self) {
        self.pattern.clear();
        self.restart();
    }

    /// Goes back to before the agreement round.
    #[inline]
    pub fn restart(&mut self) {
        (self.hops, self.sum) = (0, self.own_sum);
        self.piggybacked.iter_mut().for_each(Vec::clear);
        self.early.clear();
        self.early_bytes.clear();
    }

    /// For arguments that have been checked.
    pub fn begin(&mut self, comm: &Comm, arguments: &Arguments, send: &Data, receive: &Data) -> Result<()> {
        arguments.list_blocks(comm, send, receive, &mut self.pattern)?;
        let OneOffPattern { sends, receives } = &self.pattern;
        let sent = sends.iter().map(|(to, block)| fingerprint([comm.rank, *to, block.bytes]));
        let expected = receives.iter().map(|(from, block)| fingerprint([*from, comm.rank, block.bytes]));
        self.own_sum = sent.chain(expected.map(u64::wrapping_neg)).fold(0, u64::wrapping_add);
        self.sum = self.own_sum;
        Ok(())
    }

    pub fn bytes_to_send(&self, rank: usize) -> usize {
        self.pattern.sends.iter().filter(|(to, _)| *to != rank).map(|(_, block)| block.bytes).sum()
    }

    /// Says whether the ranks agreed, and so carried the call out.
    ///
    /// # Safety
    /// The blocks must be valid, and those to receive writable and free of other use, while `messages` lives.
    pub async unsafe fn run(
        &mut self,
        comm: &Comm,
        agreement: &mut Agreement<'_>,
        messages: &mut OneOff<'_>,
    ) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe {
            self.finish_agreement(comm, agreement).await?;
            if self.sum != 0 || !agreement.is_agreed() {
                return Ok(false);
            }
            for (from, range) in &self.early {
                if let Some(block) = find(&self.pattern.receives, *from).filter(|block| block.bytes == range.len()) {
                    let early = DataRef::of_slice(&self.early_bytes[range.clone()]);
                    messages.copy(early, block.view(), agreement.match_key())?;
                    self.piggybacked[1].push(*from);
                }
            }
            self.pattern.sends.retain(|(to, _)| !self.piggybacked[0].contains(to));
            self.pattern.receives.retain(|(from, _)| !self.piggybacked[1].contains(from));
            messages.run(&self.pattern, agreement.match_key()).await.map(|()| true)
        }
    }

    /// Takes in what the next hop has brought.
    #[inline]
    unsafe fn absorb(&mut self, comm: &Comm, arrival: Arrival) -> Result<()> {
        let Arrival { address, so_far: None, piggyback } = arrival else { return Ok(()) };
        let (hop, later) = (&comm.tree().hops[self.hops], &comm.tree().hops[self.hops + 1..]);
        // SAFETY: the tree message is one word.
        let theirs = unsafe { (address as *const u64).read_unaligned() };
        self.sum = hop.add_up(self.sum, theirs);
        if piggyback.is_empty() {
            return Ok(());
        }
        let block = plain(&self.pattern.receives, hop.peer);
        if self.sum == 0 && block.bytes == piggyback.len() && later.iter().all(|hop| hop.sends) {
            self.piggybacked[1].push(hop.peer);
            // SAFETY: the caller's promise for `run`.
            return unsafe { copy_local(comm, DataRef::of_slice(piggyback), block) };
        }
        self.early.push((hop.peer, self.early_bytes.len()..self.early_bytes.len() + piggyback.len()));
        self.early_bytes.extend_from_slice(piggyback);
        Ok(())
    }

    /// Takes the agreement round's hops for as long as they go well, and says whether that has moved every block.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline]
    pub unsafe fn run_inline(&mut self, comm: &Comm, mut inline: InlineAgreement) -> Result<bool> {
        for hop in &comm.tree().hops {
            // SAFETY: the caller's promise.
            unsafe {
                if hop.sends {
                    let sent = inline.send_hop(hop, &self.sum.to_ne_bytes(), self.piggyback(hop));
                    let Some(has_piggyback) = sent else { return Ok(false) };
                    self.piggybacked[0].extend(has_piggyback.then_some(hop.peer));
                } else {
                    let Some(arrival) = inline.receive_hop(hop, size_of::<u64>()) else { return Ok(false) };
                    self.absorb(comm, arrival)?;
                }
            }
            self.hops += 1;
        }
        let OneOffPattern { sends, receives } = &self.pattern;
        let [from, to] = [sends, receives].map(|blocks| plain(&blocks[..blocks.len().min(1)], comm.rank));
        let moved = [0, 1].map(|side| self.piggybacked[side].len() + usize::from(from.bytes > 0));
        if self.sum != 0 || from.bytes != to.bytes || moved != [sends.len(), receives.len()] {
            return Ok(false);
        }
        // SAFETY: the caller's promise.
        unsafe { copy_local(comm, from, to) }.map(|()| true)
    }

    /// The bytes that can go along with a hop that sends.
    #[inline]
    unsafe fn piggyback<'a>(&self, hop: &Hop) -> &'a [u8] {
        // SAFETY: the caller's promise for `run`.
        unsafe { plain(&self.pattern.sends, hop.peer).slice() }
    }

    /// The hops that the inline path has left.
    async unsafe fn finish_agreement(&mut self, comm: &Comm, agreement: &mut Agreement<'_>) -> Result<()> {
        let word = |word: *mut u64| DataRef::contiguous(word as u64, size_of::<u64>(), Memory::Host);
        let (mut sent, mut spare) = (self.sum, 0);
        for hop in &comm.tree().hops[self.hops..] {
            // SAFETY: the caller's promise, and what is sent changes only when a hop has been received.
            unsafe {
                if hop.sends {
                    let has_piggyback = agreement.send_hop(hop, word(&raw mut sent), self.piggyback(hop)).await?;
                    self.piggybacked[0].extend(has_piggyback.then_some(hop.peer));
                } else {
                    agreement.receive_hop(hop, word(&raw mut spare), |arrival| self.absorb(comm, arrival)).await?;
                    sent = self.sum;
                }
            }
            self.hops += 1;
        }
        agreement.finish().await
    }

    /// Finds a pair of ranks that disagree on a block's size, and fails on all.
    pub async fn find_mismatch(&self, call: &mut Call) -> Result<()> {
        let [sends, receives] = [&self.pattern.sends, &self.pattern.receives]
            .map(|blocks| Vec::from_iter(blocks.iter().map(|(peer, block)| (*peer, block.bytes))));
        let mut pairs = BTreeMap::<usize, [usize; 2]>::new();
        for (side, sizes) in [call.exchange(sends).await?, receives].into_iter().enumerate() {
            sizes.into_iter().for_each(|(peer, bytes)| pairs.entry(peer).or_default()[side] = bytes);
        }
        let mismatch = pairs.into_iter().find(|(_, [sent, room])| sent != room).map(|(rank, [sent, room])| {
            let (has, other_has) = (format!("{sent} bytes to send"), format!("{room} bytes to receive"));
            let what = format!("a block of {}", call.name);
            ErrorKind::Mismatch { what, rank, has, other: call.comm.rank, other_has }.into()
        });
        call.agree(mismatch.map_or(Ok(()), Err)).await
    }
}
