//! One call of a dense collective: it checks the buffers, runs on a channel or by a schedule, and explains a disagreement.
//!
//! A rank with device data first tries for a channel, which takes all ranks. If the first agreement round fails, all
//! ranks take a second, in which those that can fall back on the schedule.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::pin::{Pin, pin};
use std::sync::Arc;

use super::areas::Areas;
use super::arguments::{Arguments, BlockRanges};
use super::device::{self, Channels, DeviceCall};
use super::execute::Executor;
use super::operator::UserCode;
use super::overlap::Overlap;
use super::pairwise::Pairwise;
use super::signature::Kind;
use super::workspace::{Prepared, Workspace};
use crate::buffer::{Loan, Memory};
use crate::comm::{Agreement, Call, Comm, InlineAgreement, POISONED, SECOND_ROUND};
use crate::copy::reduce::Kernel;
use crate::copy::{Data, bound_stream};
use crate::cuda::{Capture, DeviceMemory, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::exchange::OneOff;
use crate::layout::Layout;

/// The send and the receive buffer, or why this rank cannot lend them, each with its layout.
pub(super) type Buffers<'a, 'b> = [(&'a Result<Loan<'b>>, Option<&'a Layout>); 2];

/// Gives the error of a call that the ranks refused, and fails if the world has.
type Running<'a> = Pin<Box<dyn Future<Output = Result<Option<Error>>> + Send + 'a>>;

/// How an attempt has ended, alike on all ranks.
enum Outcome {
    Done,
    /// The agreement round met different signatures.
    Poisoned,
    /// They were the same, but the sizes of pairwise blocks were not.
    Uneven,
    Refused(Error),
}

/// The state of a call. It is filled in place and used again, since moving it would cost as much as a short call.
#[derive(Default)]
pub(crate) struct Collective {
    number: u64,
    name: &'static str,
    code: Option<UserCode>,
    /// Why this rank cannot take part. It still tells the others.
    fault: Option<Error>,
    areas: Areas,
    /// For a call that works on a device.
    kernel: Option<Arc<Kernel>>,
    on_channel: Option<DeviceCall>,
    overlap: Overlap,
    /// How many steps of the schedule the inline path has taken.
    taken: usize,
    sent: usize,
    blocks: BlockRanges,
    pairwise: Pairwise,
    workspace: Workspace,
}

impl Collective {
    /// Where the device work of a non-blocking call runs.
    pub fn side_stream(&self) -> Option<&Arc<Stream>> {
        self.overlap.side_stream()
    }

    pub fn is_captured(&self) -> bool {
        self.areas.is_captured
    }

    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        (comm, channels): (&Comm, &Arc<Channels>),
        arguments: &mut Arguments,
        buffers: Buffers,
        is_blocking: bool,
    ) -> Result<()> {
        let kind = arguments.signature().kind;
        (self.name, self.number) = (kind.name(), comm.count_call(kind.name())?);
        self.areas.reset(matches!((kind, arguments.is_in_place()), (Kind::Allgatherv, _) | (Kind::Allreduce, true)));
        (self.code, self.taken) = (arguments.take_code(), 0);
        self.fault = self.prepare((comm, channels), arguments, buffers, is_blocking).err();
        Ok(())
    }

    #[inline(always)]
    fn prepare(
        &mut self,
        (comm, channels): (&Comm, &Arc<Channels>),
        arguments: &mut Arguments,
        [from, to]: Buffers,
        is_blocking: bool,
    ) -> Result<()> {
        let [send, receive] = &mut self.areas.buffers;
        *send = Data::of("send", from.0.as_ref().map_err(Clone::clone)?, from.1)?;
        *receive = Data::of("receive", to.0.as_ref().map_err(Clone::clone)?, to.1)?;
        arguments.check(comm, send, receive, &mut self.blocks)?;
        self.workspace.prepare(comm, arguments.signature(), &self.blocks, arguments.is_in_place());
        if self.workspace.prepared().is_pairwise {
            self.pairwise.begin(comm, arguments, send, receive)?;
        }
        if send.is_on_device() || receive.is_on_device() || matches!(self.code, Some(UserCode::Cuda(_))) {
            return self.prepare_device((comm, channels), is_blocking);
        }
        self.prepare_schedule(comm)
    }

    #[inline(never)]
    fn prepare_device(&mut self, (comm, channels): (&Comm, &Arc<Channels>), is_blocking: bool) -> Result<()> {
        let operator = if let Some(UserCode::Cuda(operator)) = &self.code { Some(&**operator) } else { None };
        let stream =
            bound_stream(comm.stream.as_ref(), if operator.is_some() { "a CUDA operator" } else { "a device buffer" })?;
        let (context, prepared) = (stream.context(), self.workspace.prepared());
        let _entered = context.enter()?;
        let capture = stream.is_capturing()?.then(|| Capture::of(stream)).transpose()?;
        let (id, obstacle) =
            (capture.as_ref().map(|it| it.id), device::obstacle(&prepared.signature, comm, capture.is_some()));
        let is_on_host = self.areas.buffers.iter().any(|buffer| buffer.bytes > 0 && !buffer.is_on_device());
        if let Some(why) =
            obstacle.or(is_on_host.then_some("a replay would not move its host buffer")).filter(|_| id.is_some())
        {
            return Err(Error::invalid(format!("{} cannot be captured in a CUDA graph: {why}", self.name)));
        }
        (self.areas.on_device, self.areas.is_captured) = (!matches!(self.code, Some(UserCode::Host(_))), id.is_some());
        if self.areas.on_device && (obstacle.is_none() || prepared.signature.operator.is_some()) {
            let kernel = self.kernel.insert(Kernel::load(context, operator)?);
            capture.iter().try_for_each(|capture| kernel.keep_for(capture))?;
        }
        if !is_blocking {
            self.overlap.mark(stream, id)?;
        }
        if obstacle.is_some() {
            return self.prepare_device_schedule(comm);
        }
        let call = DeviceCall::new((comm, channels), (self.number, prepared), (stream, id), is_blocking);
        self.areas.place(call.scratch, false, |bytes| match &capture {
            // A replay can come at any time, so it has scratch of its own.
            Some(capture) if bytes > 0 => DeviceMemory::new(context, bytes)?.give_to(capture),
            _ => self.workspace.scratch(comm, Memory::Device).reserve(bytes),
        })?;
        self.on_channel = Some(call);
        Ok(())
    }

    fn prepare_device_schedule(&mut self, comm: &Comm) -> Result<()> {
        if self.overlap.is_marked() {
            self.overlap.fork(self.workspace.scratch(comm, Memory::Device).side_stream()?)?;
        }
        self.prepare_schedule(comm)
    }

    #[inline(always)]
    fn prepare_schedule(&mut self, comm: &Comm) -> Result<()> {
        let Prepared { mean, schedule, is_pairwise, .. } = self.workspace.prepared();
        if *is_pairwise {
            return Ok(());
        }
        let alters_input = mean.is_some_and(|mean| mean.divisor(true, false) != 1.0);
        let (scratch, memory) = (schedule.scratch, self.areas.memory());
        self.areas.place(scratch, alters_input, |bytes| self.workspace.scratch(comm, memory).reserve(bytes))
    }

    /// All of a blocking call but its [`end`](Self::end).
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    pub(super) unsafe fn run_blocking(
        &mut self,
        (comm, channels): (&Comm, &Arc<Channels>),
        arguments: &mut Arguments,
        buffers: Buffers,
    ) -> Result<()> {
        self.begin((comm, channels), arguments, buffers, true)?;
        // SAFETY: the caller's promise.
        unsafe { if self.run_inline(comm)? { Ok(()) } else { self.run_rest(comm) } }
    }

    /// Takes the inline path as far as it goes, and says whether that was the whole call.
    #[inline(always)]
    unsafe fn run_inline(&mut self, comm: &Comm) -> Result<bool> {
        if self.fault.is_some() || !self.areas.are_plain() {
            return Ok(false);
        }
        let Prepared { digest, schedule, is_pairwise, .. } = self.workspace.prepared();
        let Some(inline) = InlineAgreement::new(comm, self.number, *digest) else { return Ok(false) };
        let fail = |error| comm.runtime().fail(error);
        if *is_pairwise {
            // SAFETY: the caller's promise.
            let is_over = unsafe { self.pairwise.run_inline(comm, inline) }.map_err(fail)?;
            self.sent = if is_over { self.pairwise.bytes_to_send(comm.rank) } else { 0 };
            return Ok(is_over);
        }
        // SAFETY: as in `attempt`.
        unsafe {
            self.taken = self.executor(comm).run_inline(&schedule.steps, inline).map_err(fail)?;
            if self.taken < schedule.steps.len() {
                return Ok(false);
            }
            self.sent = schedule.sent;
            self.divide(comm, false).map(|()| true)
        }
    }

    #[inline(never)]
    unsafe fn run_rest(&mut self, comm: &Comm) -> Result<()> {
        // SAFETY: the caller's promise.
        comm.block_on(pin!(unsafe { self.run(comm) }))
    }

    /// Carries out a non-blocking call. The box keeps this code out of the typed shells.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_started<'a>(&'a mut self, comm: &'a Comm) -> Running<'a> {
        Box::pin(async move {
            // SAFETY: the caller's promise.
            match unsafe { self.run(comm) }.await {
                // After a failure, nothing says when the device is done with the buffers.
                Err(error) if !comm.runtime().is_sound() => Err(error),
                outcome => Ok(outcome.err()),
            }
        })
    }

    /// Takes part in what is left of the call.
    ///
    /// # Safety
    /// The buffers must stay valid, and free of other use, until this has ended or been dropped, and on a device until
    /// the stream has got that far.
    #[inline]
    async unsafe fn run(&mut self, comm: &Comm) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            let first = match self.on_channel.take() {
                Some(call) => self.attempt_on_channel(comm, call).await,
                None => self.attempt(comm, self.number).await,
            };
            if let Ok(Outcome::Poisoned) = first { Box::pin(self.attempt_again(comm)).await } else { first }
        };
        match outcome {
            Ok(Outcome::Done) => Ok(()),
            Ok(Outcome::Refused(error)) => Err(error),
            Ok(Outcome::Poisoned | Outcome::Uneven) => Box::pin(self.explain(comm)).await,
            // The other ranks cannot know how far this one got.
            Err(error) => Err(comm.runtime().fail(error)),
        }
    }

    /// The communicator, on the stream that the call's device work runs on.
    #[inline]
    fn at_work<'a>(&self, comm: &'a Comm) -> Cow<'a, Comm> {
        let mut comm = Cow::Borrowed(comm);
        self.side_stream().into_iter().for_each(|stream| comm.to_mut().stream = Some(stream.clone()));
        comm
    }

    async unsafe fn attempt_on_channel(&mut self, comm: &Comm, mut call: DeviceCall) -> Result<Outcome> {
        if !call.agree(comm, self.workspace.prepared()).await? {
            if !self.areas.is_captured {
                self.fault = self.prepare_device_schedule(comm).err();
            }
            return Ok(Outcome::Poisoned);
        }
        let prepared = self.workspace.prepared();
        match call.open(comm, prepared).await {
            Ok(stream) if self.overlap.is_marked() => self.overlap.fork(stream)?,
            Ok(_) => {}
            Err(error) => return Ok(Outcome::Refused(error)),
        }
        let (comm, kernel) = (&self.at_work(comm), self.kernel.as_ref().expect("a call on a channel has one"));
        let key = Agreement::new(comm, self.name, self.number, prepared.digest).match_key();
        // SAFETY: the caller's promise. The buffers fit the call signature, and the scratch is this call's alone.
        unsafe {
            self.areas.load(comm, key).await?;
            self.sent = call.enqueue(comm, prepared, kernel, self.areas.bases).await?;
            self.areas.store(comm, key).await?;
        }
        self.overlap.end_work().map(|()| Outcome::Done)
    }

    #[cold]
    async unsafe fn attempt_again(&mut self, comm: &Comm) -> Result<Outcome> {
        self.taken = 0;
        self.pairwise.restart();
        // SAFETY: the caller's promise.
        unsafe { self.attempt(comm, self.number | SECOND_ROUND) }.await
    }

    /// By the schedule, or pairwise, in the agreement round with this number.
    #[inline]
    async unsafe fn attempt(&mut self, comm: &Comm, round: u64) -> Result<Outcome> {
        if self.fault.is_some() || self.areas.is_captured {
            return Box::pin(Agreement::new(comm, self.name, round, POISONED).run()).await.map(|_| Outcome::Poisoned);
        }
        let (comm, Prepared { digest, schedule, is_pairwise, .. }) = (&self.at_work(comm), self.workspace.prepared());
        let (mut agreement, mut messages) = (Agreement::new(comm, self.name, round, *digest), OneOff::new(comm));
        // SAFETY: the caller's promise. The buffers fit the call signature, and the scratch is this call's alone.
        let sent = unsafe {
            if *is_pairwise {
                let sent = self.pairwise.bytes_to_send(comm.rank);
                self.pairwise.run(comm, &mut agreement, &mut messages).await?.then_some(sent)
            } else {
                self.areas.load(comm, agreement.match_key()).await?;
                self.divide(comm, true)?;
                self.executor(comm).run(&schedule.steps[self.taken..], &mut agreement, &mut messages).await?;
                if agreement.is_agreed() && schedule.writes {
                    self.divide(comm, false)?;
                    self.areas.store(comm, agreement.match_key()).await?;
                }
                agreement.is_agreed().then_some(schedule.sent)
            }
        };
        self.overlap.end_work()?;
        self.sent = sent.unwrap_or(0);
        Ok(match sent {
            Some(_) => Outcome::Done,
            None if agreement.is_agreed() => Outcome::Uneven,
            None => Outcome::Poisoned,
        })
    }

    #[inline]
    fn executor<'a>(&'a self, comm: &'a Comm) -> Executor<'a> {
        let (bases, memory, combine) = (self.areas.bases, self.areas.memory(), self.workspace.prepared().combine);
        let function = if let Some(UserCode::Host(function)) = &self.code { Some(function) } else { None };
        let kernel = self.kernel.as_deref().map(|kernel| (kernel, self.workspace.prepared().signature.element.size()));
        Executor { comm, bases, memory, combine, function, kernel }
    }

    /// A mean's division before its schedule, or after it.
    #[inline(always)]
    unsafe fn divide(&self, comm: &Comm, is_before: bool) -> Result<()> {
        let Prepared { mean, schedule, .. } = self.workspace.prepared();
        let Some(mean) = mean.filter(|_| is_before || schedule.writes) else { return Ok(()) };
        let area = self.areas.area(if is_before { self.areas.input() } else { 1 });
        // SAFETY: the area is the result's, or a copy of the input.
        unsafe { self.executor(comm).divide(area, mean, mean.divisor(is_before, !is_before)) }
    }

    /// Finds out with the other ranks what went wrong, and fails as they do.
    async fn explain(&mut self, comm: &Comm) -> Result<()> {
        let mut call = Call::after_agreement(comm.clone(), self.name, self.number);
        call.agree(self.fault.take().map_or(Ok(()), Err)).await?;
        let compare = |has: String, other, other_has: String| {
            let (what, rank) = ("a collective call".into(), comm.rank);
            if has == other_has {
                Ok(has)
            } else {
                Err(ErrorKind::Mismatch { what, rank, has, other, other_has }.into())
            }
        };
        let place = if self.areas.is_captured { " on device buffers in the capture of a CUDA graph" } else { "" };
        let own = call.allreduce(self.workspace.prepared().signature.describe(&self.blocks) + place, compare).await?;
        self.pairwise.find_mismatch(&mut call).await?;
        Err(Error::protocol(format!("ranks disagree on how to carry out {own}: do they run the same build?")))
    }

    /// Orders the stream of `comm`, the one that the call began with, after all its work. Gives the bytes that it sent.
    #[inline(always)]
    pub(super) fn end(&mut self, comm: &Comm) -> u64 {
        if self.areas.on_device || self.overlap.is_marked() {
            self.end_on_device(comm);
        }
        (self.code, self.areas.buffers) = Default::default();
        self.blocks.clear();
        self.pairwise.clear();
        self.workspace.trim();
        std::mem::take(&mut self.sent) as u64
    }

    #[inline(never)]
    fn end_on_device(&mut self, comm: &Comm) {
        let joined = comm.stream.iter().try_for_each(|stream| self.overlap.join(stream));
        joined.map_err(|error| comm.runtime().fail(error)).ok();
        (self.kernel, self.on_channel) = (None, None);
    }
}
