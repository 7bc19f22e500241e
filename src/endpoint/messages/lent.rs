//! A caller's buffer, borrowed for one call, and the posting of a send or a receive on it.
#![allow(unsafe_code)]

use std::ops::Deref;

use cudarc::driver::CudaStream;

use super::arguments::{Peer, Tag};
use crate::buffer::{Buffer, BufferMut, Loan, Memory};
use crate::copy::{Data, DataRef};
use crate::cuda::Entered;
use crate::error::Result;
use crate::layout::Layout;
use crate::p2p::{Group, RawRequest, Timing, Unexpected};

/// A buffer that is lent for a call, with the context in which the loan must end.
pub(super) struct Lent<'a> {
    pub loan: Loan<'a>,
    layout: Option<&'a Layout>,
    _entered: Option<Entered>,
}

#[inline]
fn enter_for(group: &Group, memory: Memory) -> Result<(Option<Entered>, Option<&CudaStream>)> {
    match memory {
        Memory::Host => Ok((None, None)),
        Memory::Device => Ok((group.enter()?, group.stream.as_ref().and_then(|stream| Some(&**stream.cudarc()?)))),
    }
}

impl<'a> Lent<'a> {
    #[inline]
    pub fn new<B: Buffer + ?Sized>(group: &'a Group, parts: (&'a B, Option<&'a Layout>)) -> Result<Self> {
        let (_entered, stream) = enter_for(group, parts.0.memory())?;
        Ok(Lent { loan: parts.0.lend(stream)?, layout: parts.1, _entered })
    }

    #[inline]
    pub fn new_mut<B: BufferMut + ?Sized>(group: &'a Group, parts: (&'a mut B, Option<&'a Layout>)) -> Result<Self> {
        let (_entered, stream) = enter_for(group, parts.0.memory())?;
        Ok(Lent { loan: parts.0.lend_mut(stream)?, layout: parts.1, _entered })
    }

    #[inline]
    pub fn data(&self, name: &str) -> Result<Data> {
        Data::of(name, &self.loan, self.layout)
    }
}

/// What is done with a buffer.
pub(super) enum Action {
    Send {
        to: Peer,
        tag: u32,
        synchronous: bool,
    },
    Receive {
        from: Peer,
        tag: Tag,
    },
    /// Of a message that a matched probe took. It can be posted once.
    ReceiveMatched(Option<Box<Unexpected>>),
}

impl Action {
    #[inline]
    pub fn name(&self) -> &'static str {
        if matches!(self, Action::Send { .. }) { "send" } else { "receive" }
    }

    /// The matched message, if it has not been posted.
    pub fn take_message(&mut self) -> Option<Box<Unexpected>> {
        if let Action::ReceiveMatched(message) = self { message.take() } else { None }
    }

    /// With the null peer it posts nothing.
    ///
    /// # Safety
    /// As for the methods of [`RawRequest`].
    #[inline(always)]
    pub unsafe fn post<G: Deref<Target = Group>>(
        &mut self,
        request: &mut RawRequest<G>,
        data: Data,
        timing: Timing,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Action::Send { to, tag, synchronous } => match to.destination()? {
                    Some(to) => request.send(data, to, Tag::Is(*tag).on(request.group()), *synchronous, timing),
                    None => Ok(()),
                },
                Action::Receive { from, tag } => match from.source() {
                    Some(from) => request.receive(data, from, tag.on(request.group()), timing),
                    None => Ok(()),
                },
                Action::ReceiveMatched(message) => {
                    request.receive_matched(data, Tag::Any.on(request.group()), message, timing)
                }
            }
        }
    }
}

/// Sends host data, if that takes only a packet.
#[inline(always)]
pub(super) fn send_inline<G: Deref<Target = Group>, B: Buffer + ?Sized>(
    request: &mut RawRequest<G>,
    (buffer, layout): (&B, Option<&Layout>),
    to: Peer,
    tag: u32,
) -> bool {
    let (Memory::Host, Peer::Rank(to)) = (buffer.memory(), to) else { return false };
    let Ok(loan) = buffer.lend(None) else { return false };
    let Some(data) = DataRef::of(&loan, layout) else { return false };
    // SAFETY: the loan outlasts the send, which ends here.
    unsafe { request.send_inline(data, to, &Tag::Is(tag).on(request.group())) }
}

/// Posts a receive into host data, if that is simple.
///
/// # Safety
/// As for the methods of [`RawRequest`].
#[inline(always)]
pub(super) unsafe fn receive_inline<G: Deref<Target = Group>>(
    request: &mut RawRequest<G>,
    (loan, layout): (&Loan, Option<&Layout>),
    from: Peer,
    tag: Tag,
) -> bool {
    let (Some(room), Some(from)) = (DataRef::of(loan, layout), from.source()) else { return false };
    // SAFETY: the caller's promise.
    unsafe { request.receive_inline(room, from, &tag.on(request.group())) }
}
