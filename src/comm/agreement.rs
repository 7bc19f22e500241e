//! The agreement round that every collective call begins with: a barrier on the [`Tree`](super::Tree) that compares
//! call signatures.
//!
//! It is the same for all calls, so ranks that are in different ones still meet. A rank that has seen another signature
//! than its own poisons all that it sends from then on, so all reach the same verdict. Tree messages can carry data,
//! which makes the round the whole of a small collective.
#![allow(unsafe_code)]

use std::future::poll_fn;
use std::task::Poll;

use smallvec::SmallVec;

use super::communicator::Comm;
use super::fastbox::{Fastbox, TreeMessage};
use super::tree::Hop;
use super::tree_links::WARM;
use crate::buffer::Memory;
use crate::copy::{Data, DataRef};
use crate::error::{Error, ErrorKind, Result};
use crate::p2p::{MatchKey, Need, RawRequest};

/// The signature of a rank that has a fault, or knows of a disagreement.
pub(crate) const POISONED: u64 = 0;
/// Marks a call's number in the round that follows a poisoned one. Ranks may differ only in where their data is.
pub(crate) const SECOND_ROUND: u64 = 1 << 62;

/// A number that tells one list of words from another, and whose sums do too.
#[inline]
pub(crate) fn fingerprint<const N: usize>(words: [usize; N]) -> u64 {
    let mix = |state: u64, word: usize| {
        let wide = u128::from(state ^ word as u64) * 0x9e37_79b9_7f4a_7c15;
        wide as u64 ^ (wide >> 64) as u64
    };
    mix(words.into_iter().fold(0x243f_6a88_85a3_08d3, mix), 0)
}

/// The bytes that a hop has brought.
pub(crate) struct Arrival<'a> {
    pub address: u64,
    /// How many are there so far, unless all are.
    pub so_far: Option<usize>,
    pub piggyback: &'a [u8],
}

impl<'a> Arrival<'a> {
    #[inline]
    pub fn whole(address: u64, piggyback: &'a [u8]) -> Self {
        Arrival { address, so_far: None, piggyback }
    }
}

/// What a look at a fastbox found.
enum Received {
    /// The tree message has been dealt with.
    Done(Result<()>),
    /// Its bytes have to wait, or to go to a device.
    Kept(Vec<u8>),
    Elsewhere,
}

/// One rank's part in the agreement round of one call.
pub(crate) struct Agreement<'a> {
    comm: &'a Comm,
    name: &'static str,
    call: u64,
    signature: u64,
    /// Tree messages that went point to point, and are still being read from.
    sending: SmallVec<[RawRequest; 2]>,
}

impl<'a> Agreement<'a> {
    /// `call` is from [`Comm::count_call`].
    #[inline]
    pub fn new(comm: &'a Comm, name: &'static str, call: u64, signature: u64) -> Self {
        Agreement { comm, name, call, signature, sending: SmallVec::new() }
    }

    /// Whether all ranks heard from so far have this one's signature. After the last hop, that is all ranks.
    #[inline]
    pub fn is_agreed(&self) -> bool {
        self.signature != POISONED
    }

    /// The match key of the call's messages.
    #[inline]
    pub fn match_key(&self) -> MatchKey {
        MatchKey::new(self.comm.tree_and_context().1, self.call as u32, self.name).signed(self.signature)
    }

    /// Has `attempt` try the hop's fastbox, if it has one.
    #[inline]
    fn poll_fastbox<T>(&self, hop: &Hop, attempt: impl FnOnce(&mut Fastbox) -> Option<T>) -> Poll<Result<Option<T>>> {
        if self.call & !SECOND_ROUND < WARM {
            return Poll::Ready(Ok(None));
        }
        let mut fastboxes = self.comm.shared.fastboxes.lock();
        let Poll::Ready(fastboxes) = fastboxes.poll(self.comm, self.comm.tree()) else {
            self.comm.tree().peers.iter().for_each(|&peer| self.awaiting(peer));
            return Poll::Pending;
        };
        let Some(fastbox) = &mut fastboxes[hop.edge] else {
            return Poll::Ready(Ok(None));
        };
        let is_closed = fastbox.is_closed();
        match attempt(fastbox) {
            None if is_closed => Poll::Ready(Err(self.peer_gone(hop))),
            None => {
                self.awaiting(hop.peer);
                Poll::Pending
            }
            done => Poll::Ready(Ok(done)),
        }
    }

    #[cold]
    fn peer_gone(&self, hop: &Hop) -> Error {
        // A peer that leaves because the world has failed says so first.
        self.comm.runtime().listen_to_node();
        let gone = format!("rank {} dropped its communicator without taking part in {}", hop.peer, self.name);
        self.comm.runtime().check().err().unwrap_or_else(|| Error::peer_gone(gone))
    }

    #[inline]
    fn awaiting(&self, peer: usize) {
        if self.comm.worker.is_inquiring() {
            let need = Need::Start(self.comm.address(peer), self.comm.collectives());
            self.comm.worker.awaiting(Some(need), || format!("rank {peer} to take its part in {}", self.name));
        }
    }

    /// Takes a hop that sends. Says whether the `piggyback` went along, which it does only where that is cheap.
    ///
    /// # Safety
    /// The data must be contiguous, and stay valid and unchanged until the next [`receive_hop`](Self::receive_hop) or [`finish`](Self::finish) has come
    /// to its end, or this is dropped.
    #[inline]
    pub async unsafe fn send_hop(&mut self, hop: &Hop, data: DataRef<'_>, piggyback: &[u8]) -> Result<bool> {
        let (data, piggyback) =
            if self.is_agreed() && data.bytes > 0 { (data, piggyback) } else { (DataRef::EMPTY, &[][..]) };
        let write = |fastbox: &mut Fastbox| {
            if data.is_on_device() || data.bytes > fastbox.capacity {
                return fastbox.try_write(self.call, self.signature, None).then_some(None);
            }
            // SAFETY: the caller's promise.
            fastbox.try_send(self.call, self.signature, unsafe { data.slice() }, piggyback).map(Some)
        };
        if let Some(Some(piggybacked)) = poll_fn(|_| self.poll_fastbox(hop, write)).await? {
            return Ok(piggybacked);
        }
        // SAFETY: the caller's promise.
        if let Some(request) = unsafe { self.comm.post_send(data.owned(), hop.peer, self.match_key())? } {
            self.sending.push(request);
        }
        Ok(false)
    }

    /// Takes a hop that receives as many bytes as `spare` has. If all is well so far, `consume` is shown them,
    /// in the same kind of memory: in part any number of times, and then once in whole.
    ///
    /// # Safety
    /// `spare` must be contiguous, writable and free of other use.
    #[inline]
    pub async unsafe fn receive_hop(
        &mut self,
        hop: &Hop,
        spare: DataRef<'_>,
        mut consume: impl FnMut(Arrival) -> Result<()>,
    ) -> Result<()> {
        let (mut differs, is_in_place) = (!self.is_agreed(), !spare.is_on_device() && self.sending.is_empty());
        let mut read = |TreeMessage { signature, bytes, is_whole }: TreeMessage| {
            let Some(bytes) = bytes else { return Some(Received::Elsewhere) };
            differs |= signature != self.signature || (is_whole && bytes.len() < spare.bytes);
            if differs || !is_in_place {
                return is_whole.then(|| if differs { Received::Done(Ok(())) } else { Received::Kept(bytes.to_vec()) });
            }
            let (so_far, piggyback) =
                if is_whole { (None, &bytes[spare.bytes..]) } else { (Some(bytes.len()), &[][..]) };
            let consumed = consume(Arrival { address: bytes.as_ptr() as u64, so_far, piggyback });
            (is_whole || consumed.is_err()).then_some(Received::Done(consumed))
        };
        let mut piggyback = Vec::new();
        match poll_fn(|_| self.poll_fastbox(hop, |fastbox| fastbox.try_read(self.call, spare.bytes, &mut read))).await?
        {
            Some(Received::Done(result)) => {
                self.signature = if differs { POISONED } else { self.signature };
                return result;
            }
            Some(Received::Kept(mut bytes)) => {
                piggyback = bytes.split_off(spare.bytes);
                let kept = Data::of_slice(&bytes);
                // SAFETY: the caller's promise, and the bytes outlive the copy.
                unsafe { self.copy_by_message(kept, spare.owned()).await? };
            }
            // SAFETY: the caller's promise.
            _ => unsafe { self.receive_message(hop, spare).await? },
        }
        self.finish().await?;
        if self.is_agreed() { consume(Arrival::whole(spare.address, &piggyback)) } else { Ok(()) }
    }

    async unsafe fn receive_message(&mut self, hop: &Hop, spare: DataRef<'_>) -> Result<()> {
        let spare = if self.is_agreed() { spare } else { DataRef::EMPTY };
        // SAFETY: the caller's promise.
        match unsafe { self.comm.post_receive(spare.owned(), Some(hop.peer), self.match_key())? }.await {
            Err(error) if matches!(error.kind(), ErrorKind::Mismatch { .. }) => self.signature = POISONED,
            received => drop(received?),
        }
        Ok(())
    }

    /// Copies as a message from this rank to itself, which crosses between host and device without a synchronisation.
    ///
    /// # Safety
    /// Both must be valid, and `to` writable and free of other use.
    pub async unsafe fn copy_by_message(&self, from: Data, to: Data) -> Result<()> {
        let (comm, match_key) = (self.comm, self.match_key());
        // SAFETY: the caller's promise.
        let (received, sent) = unsafe {
            (comm.post_receive(to, Some(comm.rank), match_key)?, comm.post_send(from, comm.rank, match_key)?)
        };
        let received = received.await.map(drop);
        let Some(sent) = sent else { return received };
        received.and(sent.await.map(drop))
    }

    /// Waits until the tree messages so far need their bytes no more.
    #[inline]
    pub async fn finish(&mut self) -> Result<()> {
        while let Some(request) = self.sending.pop() {
            request.await?;
        }
        Ok(())
    }

    /// The whole agreement round, with no data. Says whether the ranks agreed.
    pub async fn run(mut self) -> Result<bool> {
        self.carry(0, 0).await.map(|_| self.is_agreed())
    }

    /// The whole agreement round. If the ranks agree, it gives the wrapping sum of their words.
    pub async fn sum(&mut self, word: u64) -> Result<u64> {
        self.carry(word, size_of::<u64>()).await
    }

    async fn carry(&mut self, mut sum: u64, bytes: usize) -> Result<u64> {
        let place = |word: *mut u64| DataRef::contiguous(word as u64, bytes, Memory::Host);
        let (mut sent, mut spare) = (sum, 0);
        for hop in &self.comm.tree().hops {
            // SAFETY: the words outlive the hops, what is sent changes only when a hop has been received, and an arrival
            // has as many bytes as the spare.
            unsafe {
                if hop.sends {
                    self.send_hop(hop, place(&raw mut sent), &[]).await?;
                    continue;
                }
                let add = |arrival: Arrival| {
                    if bytes > 0 && arrival.so_far.is_none() {
                        sum = hop.add_up(sum, (arrival.address as *const u64).read_unaligned());
                    }
                    Ok(())
                };
                self.receive_hop(hop, place(&raw mut spare), add).await?;
                sent = sum;
            }
        }
        self.finish().await.map(|()| sum)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::Pin;

    use super::*;
    use crate::endpoint::World;
    use crate::os::poll_once;

    /// A call on device data can be held up on one rank while its later calls go ahead.
    #[test]
    fn a_call_that_was_overtaken_still_sends_its_tree_message() {
        let endpoints = World::alone().unwrap().host_endpoints(2).unwrap();
        type Round<'a> = Pin<Box<dyn Future<Output = Result<bool>> + 'a>>;
        let round =
            |rank: usize, call| Box::pin(Agreement::new(&endpoints[rank].comm, "a test", call, 1).run()) as Round;
        let run = |mut rounds: Vec<Round>| {
            for _ in 0..1000 {
                rounds.retain_mut(|run| poll_once(run.as_mut()).map(Result::unwrap).is_pending());
                endpoints.iter().for_each(|endpoint| _ = endpoint.comm.worker.advance());
            }
            rounds.len()
        };
        assert_eq!(run(vec![round(0, WARM), round(1, WARM)]), 0);
        let overtaking = (2..12).chain([1]).map(|call| round(0, WARM + call));
        assert_eq!(run(overtaking.chain([round(1, WARM + 1)]).collect()), 10);
    }
}
