//! The executor of persistent exchanges: it binds a call's buffers, then packs, sends, receives and unpacks a round.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::alternatives::Alternative;
use super::capture::Captures;
use super::explain::Explanation;
use super::graphs::Kept;
use super::link_setup::compare_edges;
use super::links::{Arrivals, Links};
use super::schedule::{Programs, Schedule};
use crate::buffer::Loan;
use crate::comm::{Call, Comm};
use crate::copy::{Pace, Program};
use crate::error::{Error, Result};
use crate::os::Slots;
use crate::transport::WHOLE;
use crate::transport::link::Usage;

/// The buffers of a call, or why they could not be borrowed.
pub(crate) type Loans<'a> = Result<&'a [Loan<'a>], &'a Error>;

pub(crate) struct Executor {
    /// A duplicate, so that a plan can be an attribute of the communicator that it was made on.
    comm: Comm,
    links: Links,
    captures: Captures,
    /// The addresses that this round's batches run on.
    bases: Vec<u64>,
    has_links: bool,
    can_detour: bool,
    /// Whether every peer can read a message while it is being written.
    shares_parts: bool,
    /// Whether the latest round was recorded in a graph, and whether it awaits its finish.
    is_captured: bool,
    is_started: bool,
    alternative: Option<Alternative>,
}

impl Executor {
    /// Collective. All ranks get the same error, if any has one.
    pub(super) async fn connect(call: &mut Call, schedule: &Schedule) -> Result<Self> {
        let sent = schedule.sends.messages.iter().map(|(&peer, message)| (peer, message.loads.clone()));
        let sent = call.exchange(sent.collect()).await?;
        let comm = call.duplicate();
        let made = compare_edges(comm.rank, sent, schedule).and_then(|()| Self::unconnected(call, comm, schedule));
        let mut executor = call.agree(made).await?;
        let links = [&schedule.sends, &schedule.receives]
            .map(|flow| flow.peers().iter().map(|&peer| (peer, flow.bytes(peer) as usize)).collect());
        let linked = executor.links.connect(call.step(), links, Usage::Rounds).await;
        let (senders, receivers) = executor.links.ends();
        executor.can_detour = senders.iter().any(|link| link.end.path.detours);
        let obstacle = executor.captures.survey(senders, receivers);
        let (shares_parts, obstacle) = call.agree_with(linked, obstacle).await?;
        executor.shares_parts = shares_parts;
        executor.captures.set_obstacle(obstacle);
        Ok(executor)
    }

    fn unconnected(call: &Call, comm: Comm, schedule: &Schedule) -> Result<Self> {
        comm.runtime().sweep();
        let own_bytes = schedule.sends.bytes(comm.rank) as usize;
        let own_slot = || Slots::new(comm.stream.as_ref().map(|stream| stream.context()), 1, own_bytes);
        let own_slot = (own_bytes > 0).then(own_slot).transpose()?;
        let mut bases = vec![0; schedule.receive_base() + schedule.receives.peers().len()];
        bases[schedule.own_base()] = own_slot.as_ref().map_or(0, |slot| slot.address(0));
        let links = Links::unconnected(call, comm.clone(), [schedule.sends.peers(), schedule.receives.peers()])?;
        let mut captures = Captures::new(call, comm.clone(), own_bytes);
        own_slot.into_iter().for_each(|slot| captures.keep_memory(Box::new(slot)));
        Ok(Executor {
            comm,
            links,
            captures,
            bases,
            has_links: schedule.sends.peers().len() + schedule.receives.peers().len() > 0,
            can_detour: false,
            shares_parts: false,
            is_captured: false,
            is_started: false,
            alternative: None,
        })
    }

    #[inline]
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    /// Keeps memory that rounds read for as long as a graph may replay one.
    pub fn keep(&mut self, memory: Kept) {
        self.captures.keep_memory(memory);
    }

    pub(super) fn alternative(&mut self) -> &mut Option<Alternative> {
        &mut self.alternative
    }

    /// The other ranks that it sends to or receives from.
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> {
        let (senders, receivers) = self.links.ends();
        senders.iter().map(|link| link.peer).chain(receivers.iter().map(|link| link.peer))
    }

    pub(super) fn explain(&self, schedule: &Schedule) -> Result<Explanation> {
        let _entered = self.comm.enter()?;
        Explanation::new(schedule, self.links.ends())
    }

    /// Packs the sources and starts the transfers.
    pub(super) fn start(&mut self, schedule: &Schedule, sources: Loans) -> Result<()> {
        let is_capturing = self.begin()?;
        let bound = sources.map_err(Error::clone).and_then(|loans| self.bind("send", loans, 0, &schedule.sends.reach));
        let programs = bound.and_then(|()| schedule.programs(false));
        if self.is_captured {
            self.captures.pack(schedule, programs, &self.bases, false)?;
        } else {
            let programs = self.admit(schedule, is_capturing, programs)?;
            self.send(schedule, &programs.pack, self.can_detour)?;
        }
        self.is_started = true;
        Ok(())
    }

    #[inline]
    pub(super) fn is_started(&self) -> bool {
        self.is_started
    }

    /// Leaves what the round that was started receives for the next to throw away.
    pub(super) fn abandon(&mut self) {
        self.is_started = false;
    }

    /// Whether [`finish`](Self::finish) would return without waiting for a peer, if only with an error.
    pub(super) fn is_ready(&mut self) -> bool {
        let mut poll = || {
            let _entered = self.comm.enter()?;
            self.check_finish()?;
            if self.is_captured { self.captures.is_ready() } else { self.links.is_ready(&mut self.bases) }
        };
        poll().unwrap_or(true) || self.alternative.iter_mut().any(|alternative| alternative.check_if_due().is_err())
    }

    /// Ends the round that [`start`](Self::start) began with the same schedule.
    pub(super) fn finish(&mut self, schedule: &Schedule, destinations: &[Loan]) -> Result<()> {
        let is_capturing = self.check_finish()?;
        self.bind("receive", destinations, schedule.destination_base(), &schedule.receives.reach)?;
        let programs = self.keep_if(is_capturing, schedule.programs(false))?;
        self.is_started = false;
        match self.is_captured {
            true => self.captures.unpack(schedule, programs, &self.bases),
            false => self.receive(schedule, programs, 0..1),
        }
    }

    /// A whole round. The loans are the sources and then the destinations, which are the same ones if in place.
    pub(super) fn exchange(&mut self, schedule: &Schedule, buffers: Loans) -> Result<()> {
        let is_capturing = self.begin()?;
        let bound = buffers.map_err(Error::clone).and_then(|loans| self.bind_both(schedule, loans));
        let stages = if self.shares_parts && matches!(bound, Ok(true)) { schedule.stages } else { 1 };
        let programs = bound.and_then(|apart| schedule.programs(apart));
        if self.is_captured {
            self.captures.pack(schedule, programs.clone(), &self.bases, true)?;
            return self.captures.unpack(schedule, programs?, &self.bases);
        }
        let programs = self.admit(schedule, is_capturing, programs)?;
        let unpacked = match stages {
            // Nothing can overlap the transfer, so a detour would only make it longer.
            1 => self.send(schedule, &programs.pack, false).map(|()| 0)?,
            _ => self.send_in_stages(schedule, programs, stages)?,
        };
        self.receive(schedule, programs, unpacked..stages)
    }

    /// Fails if no round can complete any more.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.links.check()
    }

    #[inline]
    fn is_capturing(&self) -> Result<bool> {
        self.check()?;
        let is_capturing = self.comm.stream.as_ref().map_or(Ok(false), |stream| stream.is_capturing());
        is_capturing.map_err(|error| self.comm.runtime().fail(error))
    }

    /// Says whether the stream is being captured. A plan with no links then runs as ever.
    #[inline]
    fn begin(&mut self) -> Result<bool> {
        self.is_started = false;
        self.alternative.iter_mut().for_each(Alternative::count);
        let is_capturing = self.is_capturing()?;
        self.is_captured = is_capturing && self.has_links;
        if !self.is_captured {
            self.links.drain(&mut self.bases)?;
        }
        Ok(is_capturing)
    }

    /// Says whether the stream is being captured.
    #[inline]
    fn check_finish(&self) -> Result<bool> {
        let is_capturing = self.is_capturing()?;
        if self.is_captured != (is_capturing && self.has_links) {
            return Err(self.captures.refusal("its start and its finish must be in the same capture"));
        } else if !self.is_started {
            return Err(Error::invalid("there is no round to finish: none has been started"));
        }
        Ok(is_capturing)
    }

    /// The batches to run. If the call is at fault instead, the peers have been told.
    #[inline]
    fn admit<'a>(
        &mut self,
        schedule: &Schedule,
        is_capturing: bool,
        programs: Result<&'a Arc<Programs>>,
    ) -> Result<&'a Arc<Programs>> {
        self.keep_if(is_capturing, programs).or_else(|fault| self.links.send_fault(schedule, fault, &mut self.bases))
    }

    #[inline]
    fn keep_if<'a>(&mut self, is_capturing: bool, programs: Result<&'a Arc<Programs>>) -> Result<&'a Arc<Programs>> {
        if let (true, Ok(programs)) = (is_capturing, &programs) {
            self.captures.keep_programs(programs)?;
        }
        programs
    }

    /// Checks buffers against the bytes that edges reach in them, and enters their addresses among the bases.
    #[inline]
    fn bind(&mut self, name: &str, loans: &[Loan], first: usize, reach: &[Range<i64>]) -> Result<()> {
        let memory = self.comm.memory();
        if loans.len() != reach.len() {
            return Err(Error::invalid(format!("the plan takes {} {name} buffers, not {}", reach.len(), loans.len())));
        }
        for ((loan, reach), base) in loans.iter().zip(reach).zip(&mut self.bases[first..]) {
            if loan.memory != memory && !reach.is_empty() {
                return Err(Error::invalid(format!(
                    "the {name} buffer is in {} memory, but the plan was made on an endpoint bound to the {memory}",
                    loan.memory
                )));
            }
            loan.check(name, reach)?;
            *base = loan.address;
        }
        Ok(())
    }

    /// Says whether nothing that the round reads can be written by it. Only foreign pointers can alias.
    #[inline]
    fn bind_both(&mut self, schedule: &Schedule, loans: &[Loan]) -> Result<bool> {
        let (reads, writes, first) = (&schedule.sends.reach, &schedule.receives.reach, schedule.destination_base());
        let sources = &loans[..reads.len().min(loans.len())];
        let destinations = loans.get(first..(first + writes.len()).min(loans.len())).unwrap_or_default();
        self.bind("send", sources, 0, reads)?;
        self.bind("receive", destinations, first, writes)?;
        let meet =
            |a: &Loan, b: &Loan| a.address < b.address + b.bytes as u64 && b.address < a.address + a.bytes as u64;
        Ok(schedule.in_place || !sources.iter().any(|source| destinations.iter().any(|other| meet(source, other))))
    }

    fn send(&mut self, schedule: &Schedule, pack: &Program, detours: bool) -> Result<()> {
        let _phase = self.links.phase(c"pack");
        self.links.acquire(schedule, detours, &mut self.bases)?;
        // SAFETY: the sources have been checked against the layouts, and the slots are as long as the messages.
        unsafe { self.links.run(true, Some((pack, &self.bases)))? };
        self.links.publish(|link| schedule.sent_header(link))
    }

    /// Packs a stage at a time, and between stages unpacks what the peers have got to, while the cache lines that the
    /// two share are still close. It never waits for a peer. Gives the number of stages unpacked.
    fn send_in_stages(&mut self, schedule: &Schedule, programs: &Programs, stages: usize) -> Result<usize> {
        let _phase = self.links.phase(c"pack");
        self.links.acquire(schedule, false, &mut self.bases)?;
        let mut unpacked = 0;
        for stage in 0..stages {
            // SAFETY: as in `send`.
            unsafe { programs.pack.run_stage(&self.bases, stage, stages, Pace::Ahead) };
            if stage + 1 == stages {
                break;
            }
            self.links.publish_part(schedule, part(stage, stages));
            // Catching up by two stages at most keeps the peers fed.
            for _ in 0..2 {
                if unpacked <= stage
                    && matches!(
                        self.links.poll_arrivals(Some(schedule), part(unpacked, stages), &mut self.bases),
                        Ok(Arrivals::Sound)
                    )
                {
                    // SAFETY: as in `receive`, and no stage of the unpack writes what the pack reads.
                    unsafe { programs.unpack.run_stage(&self.bases, unpacked, stages, Pace::Behind) };
                    unpacked += 1;
                }
            }
        }
        self.links.publish(|link| schedule.sent_header(link)).map(|()| unpacked)
    }

    /// Unpacks the stages that are left, of `stages.end` in all.
    fn receive(&mut self, schedule: &Schedule, programs: &Programs, stages: Range<usize>) -> Result<()> {
        let Programs { unpack, echoes, .. } = programs;
        for stage in stages.clone() {
            if let Arrivals::Faulty =
                self.links.await_arrivals(Some(schedule), part(stage, stages.end), &mut self.bases)?
            {
                return Err(self.links.explain_fault(schedule, &mut self.bases));
            }
            let _phase = self.links.phase(c"unpack");
            match stages.end {
                // SAFETY: the destinations have been checked against the layouts, and the headers against the messages.
                1 => unsafe { self.links.run(false, Some((unpack, &self.bases)))? },
                // SAFETY: as above.
                _ => unsafe { unpack.run_stage(&self.bases, stage, stages.end, Pace::Behind) },
            }
        }
        if let Some(echoes) = echoes {
            // SAFETY: as above, and the messages are whole.
            unsafe { echoes.run(&self.bases, None) }.map_err(|error| self.comm.runtime().fail(error))?;
        }
        self.links.release()
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.comm.worker.fail_if_broken();
        self.captures.defer_free();
    }
}

/// How much of a message the stages up to `stage` cover. `stages` is a power of two, so this is exact.
#[inline]
fn part(stage: usize, stages: usize) -> u64 {
    ((stage as u64 + 1) * WHOLE) >> stages.trailing_zeros()
}
