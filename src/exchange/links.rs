//! The slot protocol of a plan's uncaptured rounds: acquire and publish to send, await and release to receive.
//!
//! Every rank takes part in every round, even when its own call is at fault: it then sends a marked, empty message. So
//! no peer waits in vain, and the next round finds all ranks in step.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::header::{FAULT, compare_headers, meets};
use super::link_setup::{Link, link_all};
use super::phase::Phase;
use super::schedule::Schedule;
use crate::comm::{Call, Comm};
use crate::copy::Program;
use crate::cuda::Signals;
use crate::error::{Error, ErrorKind, Result};
use crate::p2p::ContextId;
use crate::transport::link::{LinkParameters, Receiver, Sender, Signaller, SlotEvents, Usage, pair};
use crate::transport::{Header, Step, WHOLE};

/// How far the wait for a round's messages has come.
pub(super) enum Arrivals {
    /// The link with this index has not got that far.
    Missing(usize),
    Sound,
    /// All are there, but one is not what this rank expects.
    Faulty,
}

pub(super) struct Links {
    comm: Comm,
    /// The call that made them, which names their rounds in reports.
    name: &'static str,
    /// Where a rank explains a message that it has marked as faulty.
    faults: ContextId,
    senders: Vec<Link<Sender>>,
    receivers: Vec<Link<Receiver>>,
    /// Recorded after each pack and each unpack, if a link reads them.
    packed: Option<Arc<SlotEvents>>,
    unpacked: Option<Arc<SlotEvents>>,
    /// Whether some link needs the pack's event even when no message takes a detour.
    always_records: bool,
    /// Whether this round's messages take one.
    detours: bool,
    signaller: Option<Signaller>,
    /// The number of the round in flight, or else of the next.
    round: u64,
    in_flight: bool,
    /// Why no round can complete any more.
    broken: Option<Error>,
}

impl Links {
    /// For links to some peers and from some.
    pub fn unconnected(call: &Call, comm: Comm, [to, from]: [&[usize]; 2]) -> Result<Self> {
        let slot_events = |peers: &[usize]| if peers.is_empty() { Ok(None) } else { comm.slot_events() };
        Ok(Links {
            name: call.name,
            faults: call.context_for("faults"),
            senders: Vec::new(),
            receivers: Vec::new(),
            packed: slot_events(to)?,
            unpacked: slot_events(from)?,
            always_records: false,
            detours: false,
            signaller: None,
            round: 0,
            in_flight: false,
            broken: None,
            comm,
        })
    }

    /// Each side has its peers in order, with their largest messages. Also says whether every peer's message can be read
    /// while it is being written.
    pub async fn connect(
        &mut self,
        context_id: ContextId,
        [sends, receives]: [Vec<(usize, usize)>; 2],
        usage: Usage,
    ) -> Result<bool> {
        let comm = &self.comm;
        let back = |peer| receives.binary_search_by_key(&peer, |&(from, _)| from).ok();
        let parameters = |&(peer, bytes): &(usize, usize)| {
            (peer, LinkParameters { bytes, paired: back(peer).is_some_and(|index| receives[index].1 > 0), usage })
        };
        let parameters = (sends.iter().map(parameters).collect(), self.packed.as_ref());
        (self.senders, self.receivers) =
            link_all(comm, context_id, parameters, (receives.clone(), self.unpacked.as_ref())).await?;
        for sender in &mut self.senders {
            if let Some(index) = back(sender.peer) {
                pair(&mut sender.end, &mut self.receivers[index].end);
            }
        }
        let takes_parts = self.receivers.iter_mut().all(|link| link.end.takes_parts());
        if !self.receivers.iter_mut().any(|link| link.end.needs_events()) {
            self.unpacked = None;
        }
        self.always_records = self.senders.iter_mut().any(|link| link.end.needs_events());
        self.signaller = Signaller::new(
            (comm.runtime(), comm.worker.rank),
            comm.stream.as_ref(),
            self.name,
            self.senders.iter().map(|link| (link.peer, &link.end)),
            self.receivers.iter().map(|link| (link.peer, &link.end)),
        )?;
        Ok(takes_parts)
    }

    /// For links that outlast the call that made them. It must come before they are connected.
    pub fn rename(&mut self, name: &'static str) {
        self.name = name;
    }

    pub fn ends(&self) -> (&[Link<Sender>], &[Link<Receiver>]) {
        (&self.senders, &self.receivers)
    }

    #[inline]
    pub fn phase(&self, name: &'static std::ffi::CStr) -> Phase {
        Phase::begin(name, self.comm.rank, self.round)
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.comm.worker.check()?;
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// Runs a batch on `bases` between the stamps of a pack or an unpack. The stamps alone stand in for no batch.
    ///
    /// # Safety
    /// As for [`Program::run`].
    #[inline]
    pub unsafe fn run(&self, is_pack: bool, batch: Option<(&Program, &[u64])>) -> Result<()> {
        // SAFETY: the caller's promise.
        let launched = unsafe {
            match &self.signaller {
                Some(signaller) if is_pack => signaller.launch(signaller.of_pack(self.round, self.detours), batch),
                Some(signaller) => signaller.launch(signaller.of_unpack(self.round), batch),
                None => batch.iter().try_for_each(|(batch, bases)| batch.run(bases, self.comm.stream.as_deref())),
            }
        };
        launched.map_err(|error| self.comm.runtime().fail(error))
    }

    /// The signals of a launch of so many blocks that is no batch: one that fills the slots of a round, or empties them.
    #[inline]
    pub fn signals(&self, is_pack: bool, round: u64, blocks: u32) -> Result<Signals> {
        let Some(signaller) = &self.signaller else { return Ok(Signals::default()) };
        signaller.bind(if is_pack { signaller.of_pack(round, false) } else { signaller.of_unpack(round) }, blocks)
    }

    /// Waits for a free slot on each link, and enters its address in `bases`.
    #[inline]
    pub fn acquire(&mut self, schedule: &Schedule, detours: bool, bases: &mut [u64]) -> Result<()> {
        self.detours = detours;
        let slots = &mut bases[schedule.send_base()..];
        if self.poll_slots(slots)? {
            return Ok(());
        }
        self.comm.worker.clone().wait(|| Ok(self.poll_slots(slots)?.then_some(())))
    }

    /// Enters the address of each link's next slot, and says whether all are free.
    #[inline]
    pub fn poll_slots(&mut self, slots: &mut [u64]) -> Result<bool> {
        let Links { comm, senders, name, broken, detours, .. } = self;
        for (Link { peer, end, bytes, .. }, slot) in senders.iter_mut().zip(slots) {
            match end.try_acquire_for(*detours).map_err(|error| comm.runtime().fail(error))? {
                Step::Ready(address) => *slot = address,
                Step::Closed => return Err(broken.insert(dropped(comm, *peer, name)).clone()),
                Step::Later => {
                    let route = end.path.route;
                    comm.awaiting_link(*peer, || {
                        format!("rank {peer} to finish an earlier round of {name}, of {bytes} bytes by {route}")
                    });
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    #[inline]
    pub fn publish(&mut self, header: impl Fn(usize) -> Header) -> Result<()> {
        self.in_flight = true;
        let Links { comm, senders, receivers, packed, round, .. } = self;
        let packed = packed.as_ref().filter(|_| self.always_records || self.detours);
        let mut publish = || {
            packed.iter().zip(&comm.stream).try_for_each(|(slot_events, stream)| slot_events.record(*round, stream))?;
            receivers.iter_mut().try_for_each(|link| link.end.expect())?;
            senders.iter_mut().enumerate().try_for_each(|(index, link)| link.end.publish(header(index)))
        };
        publish().map_err(|error| comm.runtime().fail(error))
    }

    /// Lets the peers read the first `part` of each message.
    #[inline]
    pub fn publish_part(&mut self, schedule: &Schedule, part: u64) {
        for (index, link) in self.senders.iter_mut().enumerate() {
            link.end.publish_part(schedule.sent_header(index), part);
        }
    }

    #[inline]
    pub fn await_arrivals(&mut self, schedule: Option<&Schedule>, part: u64, bases: &mut [u64]) -> Result<Arrivals> {
        let arrivals = self.poll_arrivals(schedule, part, bases)?;
        let Arrivals::Missing(_) = arrivals else { return Ok(arrivals) };
        let _phase = self.phase(c"wait");
        self.comm.worker.clone().wait(|| {
            let arrivals = self.poll_arrivals(schedule, part, bases)?;
            let Arrivals::Missing(index) = arrivals else { return Ok(Some(arrivals)) };
            self.awaiting(schedule, index);
            Ok(None)
        })
    }

    #[inline]
    pub fn awaiting(&self, schedule: Option<&Schedule>, index: usize) {
        let (Link { peer, end, .. }, name, round) = (&self.receivers[index], self.name, self.round);
        self.comm.awaiting_link(*peer, || {
            let bytes = schedule.map_or(String::new(), |it| format!(" of {} bytes", it.receives.link_bytes[index]));
            format!("the message{bytes} from rank {peer} by {}, in round {round} of {name}", end.path.route)
        });
    }

    /// Whether the round in flight can end without a wait.
    pub fn is_ready(&mut self, bases: &mut [u64]) -> Result<bool> {
        let Arrivals::Missing(index) = self.poll_arrivals(None, WHOLE, bases)? else { return self.poll_sends() };
        self.awaiting(None, index);
        Ok(false)
    }

    /// Polls every link, so that each makes progress and the cache misses overlap, and enters the slots that have arrived
    /// in `bases`. With no schedule, any header is sound.
    #[inline]
    pub fn poll_arrivals(&mut self, schedule: Option<&Schedule>, part: u64, bases: &mut [u64]) -> Result<Arrivals> {
        let Links { comm, senders, receivers, name, broken, .. } = self;
        senders.iter_mut().try_for_each(|link| link.end.advance()).map_err(|error| comm.runtime().fail(error))?;
        let (first, mut found) = (bases.len() - receivers.len(), Arrivals::Sound);
        for (index, (link, base)) in receivers.iter_mut().zip(&mut bases[first..]).enumerate() {
            match link.end.try_arrive(part).map_err(|error| comm.runtime().fail(error))? {
                Step::Ready(arrival) => {
                    *base = arrival.address;
                    let is_faulty = |schedule: &Schedule| !meets(arrival.header, schedule.expected_header(index));
                    if matches!(found, Arrivals::Sound) && schedule.is_some_and(is_faulty) {
                        found = Arrivals::Faulty;
                    }
                }
                Step::Later => found = Arrivals::Missing(index),
                Step::Closed => return Err(broken.insert(dropped(comm, link.peer, name)).clone()),
            }
        }
        Ok(found)
    }

    #[inline]
    pub fn release(&mut self) -> Result<()> {
        self.release_slots()?;
        self.complete_sends()
    }

    /// Ends the round. Its sends may still need [`poll_sends`](Self::poll_sends).
    #[inline]
    pub fn release_slots(&mut self) -> Result<()> {
        let Links { comm, receivers, unpacked, round, .. } = self;
        let mut release = || {
            unpacked
                .iter()
                .zip(&comm.stream)
                .try_for_each(|(slot_events, stream)| slot_events.record(*round, stream))?;
            receivers.iter_mut().try_for_each(|link| link.end.release())
        };
        release().map_err(|error| comm.runtime().fail(error))?;
        (self.round, self.in_flight) = (self.round + 1, false);
        Ok(())
    }

    /// Waits for the sends that might never finish if they were left to the background.
    #[inline]
    fn complete_sends(&mut self) -> Result<()> {
        if self.poll_sends()? {
            return Ok(());
        }
        self.comm.worker.clone().wait(|| Ok(self.poll_sends()?.then_some(())))
    }

    #[inline]
    pub fn poll_sends(&mut self) -> Result<bool> {
        let Links { comm, senders, name, .. } = self;
        senders.iter_mut().try_fold(true, |all, link| {
            if link.end.is_self_sufficient().map_err(|error| comm.runtime().fail(error))? {
                return Ok(all);
            }
            comm.awaiting_link(link.peer, || format!("rank {} to receive a round of {name}", link.peer));
            Ok(false)
        })
    }

    /// Sends `fault` in place of this round's messages, and fails with it.
    #[cold]
    pub fn send_fault<T>(&mut self, schedule: &Schedule, fault: Error, bases: &mut [u64]) -> Result<T> {
        self.acquire(schedule, false, bases)?;
        // SAFETY: there is no batch.
        unsafe { self.run(true, None)? };
        self.senders.iter().try_for_each(|link| self.comm.send_control(link.peer, self.faults, &fault))?;
        self.publish(|_| FAULT)?;
        self.complete_sends()?;
        self.comm.flush_sends()?;
        Err(fault)
    }

    /// Throws away what a round that was never finished has received.
    #[inline]
    pub fn drain(&mut self, bases: &mut [u64]) -> Result<()> {
        if self.in_flight { self.discard(bases).map(drop) } else { Ok(()) }
    }

    /// Ends the round in flight without unpacking it, and gives each peer's header, or the fault that it reported.
    #[cold]
    fn discard(&mut self, bases: &mut [u64]) -> Result<Vec<Result<Header>>> {
        self.await_arrivals(None, WHOLE, bases)?;
        let mut headers = Vec::new();
        for link in &mut self.receivers {
            let Step::Ready(arrival) = link.end.try_arrive(WHOLE)? else {
                unreachable!("an arrival stays until released")
            };
            headers.push(match arrival.header {
                FAULT => {
                    let cause = self.comm.block_on(self.comm.receive_control(link.peer, self.faults, self.name))?;
                    Err(ErrorKind::Rank { rank: link.peer, cause }.into())
                }
                header => Ok(header),
            });
        }
        // SAFETY: there is no batch. The stamps must still be awaited, since they prove that slots are free.
        unsafe { self.run(false, None)? };
        self.release().map(|()| headers)
    }

    /// Ends a round whose arrivals are [`Arrivals::Faulty`], and says why they are.
    #[cold]
    pub fn explain_fault(&mut self, schedule: &Schedule, bases: &mut [u64]) -> Error {
        let round = format!("round {} of {}", self.round, self.name);
        let compared = self.discard(bases).and_then(|headers| {
            headers.into_iter().zip(&self.receivers).enumerate().try_for_each(|(index, (header, link))| {
                compare_headers(&round, (link.peer, header?), (self.comm.rank, schedule.expected_header(index)))
            })
        });
        compared.err().unwrap_or_else(|| self.comm.runtime().fail(Error::protocol("a peer changed a header in flight")))
    }
}

#[cold]
fn dropped(comm: &Comm, peer: usize, name: &str) -> Error {
    comm.runtime().listen_to_node();
    let cause = Error::peer_gone(format!("its end of {name} was dropped before this round"));
    comm.runtime().check().err().unwrap_or(ErrorKind::Rank { rank: peer, cause }.into())
}
