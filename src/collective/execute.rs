//! The executor of schedules, with an inline path for small collectives on the host.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::mean::Mean;
use super::operator::UserFunction;
use super::schedule::{Action, Area, LocalStep, Segment, Step};
use crate::buffer::Memory;
use crate::comm::{Agreement, Arrival, Comm, InlineAgreement};
use crate::copy::reduce::{Arithmetic, Kernel};
use crate::copy::{Combine, DataRef};
use crate::error::{ErrorKind, Result};
use crate::exchange::{OneOff, copy_local};
use crate::layout::Layout;

pub(super) struct Executor<'a> {
    pub comm: &'a Comm,
    /// The addresses of the send, receive and scratch areas.
    pub bases: [u64; 3],
    pub memory: Memory,
    /// How to reduce, unless the program has its own function.
    pub combine: Combine,
    pub function: Option<&'a UserFunction>,
    /// What reduces on a device, and the size of an element.
    pub kernel: Option<(&'a Kernel, usize)>,
}

impl Executor<'_> {
    /// Takes the first steps on the host, for as long as they go well and need no message, and counts them.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline]
    pub unsafe fn run_inline(&self, steps: &[Step], mut inline: InlineAgreement) -> Result<usize> {
        let (hops, nothing) = (&self.comm.tree().hops, || Arrival::whole(0, &[]));
        for (taken, step) in steps.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                let arrival = match step.action {
                    Action::Begin | Action::Verdict => Some(nothing()),
                    Action::SendHop { hop, from } => {
                        inline.send_hop(&hops[hop], self.locate(from, 0).slice(), &[]).map(|_| nothing())
                    }
                    Action::ReceiveHop { hop, spare } => inline.receive_hop(&hops[hop], spare.bytes),
                    _ => None,
                };
                let Some(arrival) = arrival else { return Ok(taken) };
                self.run_local(&step.then, arrival, &mut (0, 0))?;
            }
        }
        Ok(steps.len())
    }

    /// The agreement round has the verdict afterwards. If that is bad, only scratch has been written.
    ///
    /// # Safety
    /// The areas must be as large as the schedule takes them to be, and be free of other use.
    #[inline]
    pub async unsafe fn run(
        &self,
        steps: &[Step],
        agreement: &mut Agreement<'_>,
        messages: &mut OneOff<'_>,
    ) -> Result<()> {
        let hops = &self.comm.tree().hops;
        for step in steps {
            // SAFETY: the caller's promise. A schedule leaves a segment alone while a message is using it.
            unsafe {
                match step.action {
                    Action::Begin => {}
                    Action::SendHop { hop, from } => {
                        _ = agreement.send_hop(&hops[hop], self.locate(from, 0), &[]).await?
                    }
                    Action::ReceiveHop { hop, spare } => {
                        let mut done = (0, 0);
                        let follow = |arrival: Arrival| self.run_local(&step.then, arrival, &mut done);
                        agreement.receive_hop(&hops[hop], self.locate(spare, 0), follow).await?;
                        continue;
                    }
                    Action::Verdict if !agreement.is_agreed() => return agreement.finish().await,
                    Action::Verdict => agreement.finish().await?,
                    Action::Send { to, from } => {
                        messages.send(self.locate(from, 0).owned(), to, agreement.match_key())?
                    }
                    Action::Receive { from, into, reduces } => {
                        let combine = if reduces { self.combine } else { Combine::Replace };
                        messages.receive(
                            self.locate(into, 0).combining(combine).owned(),
                            from,
                            agreement.match_key(),
                        )?;
                    }
                    Action::Wait => messages.wait().await?,
                }
                if agreement.is_agreed() && !step.then.is_empty() {
                    self.run_local(&step.then, Arrival::whole(0, &[]), &mut (0, 0))?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn locate(&self, segment: Segment, arrival: u64) -> DataRef<'static> {
        let base = if segment.area == Area::Arrival { arrival } else { self.bases[segment.area as usize] };
        DataRef::contiguous(base + segment.offset as u64, segment.bytes, self.memory)
    }

    /// Takes local steps as far as the arrival allows. `done` counts the steps taken, and the bytes of the next.
    #[inline(always)]
    unsafe fn run_local(&self, locals: &[LocalStep], arrival: Arrival, done: &mut (usize, usize)) -> Result<()> {
        for local in &locals[done.0..] {
            let (LocalStep::Copy { from, to } | LocalStep::Reduce { from, into: to, .. }) = *local;
            let end = match arrival.so_far.filter(|_| from.area == Area::Arrival) {
                // Only plain numbers are sure to end where a piece does.
                Some(_) if self.function.is_some() || matches!(self.combine, Combine::Pick(_)) => return Ok(()),
                Some(so_far) => from.bytes.min(so_far.saturating_sub(from.offset)),
                None => from.bytes,
            };
            let [source, target] = [from, to].map(|segment| self.locate(segment.part(done.1..end), arrival.address));
            // SAFETY: as for `run`.
            unsafe {
                match local {
                    LocalStep::Copy { .. } => copy_local(self.comm, source, target)?,
                    LocalStep::Reduce { layout, .. } => self.reduce(source, target, layout)?,
                }
            }
            if end < from.bytes {
                done.1 = end;
                break;
            }
            *done = (done.0 + 1, 0);
        }
        Ok(())
    }

    #[inline]
    unsafe fn reduce(&self, from: DataRef, into: DataRef, layout: &Layout) -> Result<()> {
        // SAFETY: as for `run`. The operator has been checked, and a function of the program's gets host memory.
        unsafe {
            if let Some(function) = self.function {
                let into = std::slice::from_raw_parts_mut(into.address as *mut u8, into.bytes);
                // It may be running on a thread of the library's.
                return catch_unwind(AssertUnwindSafe(|| function(into, from.slice())))
                    .map_err(|_| ErrorKind::Panicked("a reduction operator panicked".into()).into());
            }
            if let Some(((kernel, size), stream)) = self.kernel.zip(self.comm.stream.as_ref()) {
                let places = (&[into.address, from.address][..], into.address);
                return kernel.combine(Arithmetic::of(self.combine), places, (into.bytes, size), stream);
            }
            let needs_program = matches!(self.combine, Combine::Pick(_));
            let into = if needs_program { DataRef::with_layout(into.address, layout, self.memory) } else { into };
            copy_local(self.comm, from, into.combining(self.combine))
        }
    }

    /// # Safety
    /// As for [`run`](Self::run), and the area must be writable.
    #[inline(never)]
    pub unsafe fn divide(&self, area: DataRef, mean: Mean, divisor: f32) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.kernel.zip(self.comm.stream.as_ref()) {
                _ if divisor == 1.0 || area.bytes == 0 => {}
                Some(((kernel, size), stream)) => {
                    let arithmetic = Arithmetic::of(self.combine).over(divisor);
                    kernel.combine(arithmetic, (&[area.address], area.address), (area.bytes, size), stream)?;
                }
                None => mean.divide_on_host(area, divisor),
            }
        }
        Ok(())
    }
}
