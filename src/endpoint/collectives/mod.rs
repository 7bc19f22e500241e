//! The dense collectives of an [`Endpoint`]: typed, safe shells that lend their buffers to the untyped core.
#![allow(unsafe_code)]

/// Defines the blocking and the start/finish form of collectives that have a send and a receive buffer of `T`. The
/// parameters follow the buffers, and the body turns them into [`Arguments`].
macro_rules! collectives {
    ($($(#[$doc:meta])* pub fn $name:ident, $start:ident($($parameter:ident: $type:ty),*) $arguments:block)*) => {
        impl $crate::Endpoint {$(
            $(#[$doc])*
            #[inline]
            pub fn $name<'a, 'b, T: bytemuck::Pod>(
                &self,
                send: impl $crate::Outgoing<'a, Buffer: $crate::Buffer<Element = T>>,
                receive: impl $crate::Incoming<'b, Buffer: $crate::Buffer<Element = T>>,
                $($parameter: $type),*
            ) -> $crate::Result<()> {
                self.collective($arguments, send, receive)
            }

            #[doc = concat!("The start/finish form of [`", stringify!($name), "`](Self::", stringify!($name), ").")]
            pub fn $start<T: bytemuck::Pod, S, R>(
                &self,
                send: S,
                receive: R,
                $($parameter: $type),*
            ) -> $crate::Result<$crate::Pending<(S::Buffer, R::Buffer)>>
            where
                S: $crate::Owned<Buffer: $crate::Buffer<Element = T>>,
                R: $crate::Owned<Buffer: $crate::BufferMut<Element = T>>,
            {
                self.start_collective($arguments, send, receive, |both| both)
            }
        )*}
    };
}

mod movement;
mod reduction;

use std::sync::Arc;

use super::Endpoint;
use super::messages::{Incoming, Outgoing, Owned};
use super::pending::Pending;
use crate::buffer::{Buffer, BufferMut, Memory};
use crate::collective::{Arguments, Collective, Pool};
use crate::comm::Comm;
use crate::cuda::Entered;
use crate::error::Result;

/// In place of a buffer that a call does not have.
const NOTHING: [u8; 0] = [];

/// The context in which loans of such buffers begin and end.
#[inline]
fn enter(comm: &Comm, memories: [Memory; 2]) -> Result<Option<Entered>> {
    if memories == [Memory::Host; 2] { Ok(None) } else { comm.enter() }
}

impl Endpoint {
    #[inline]
    fn collective<'a, 'b>(
        &self,
        mut arguments: Arguments,
        send: impl Outgoing<'a>,
        receive: impl Incoming<'b>,
    ) -> Result<()> {
        arguments.retype(receive.element());
        let ((send, send_layout), (receive, receive_layout)) = (send.into_parts(), receive.into_parts());
        let _entered = enter(&self.comm, [send.memory(), receive.memory()])?;
        let stream = self.stream().map(|stream| &**stream);
        let (send, receive) = (send.lend(stream), receive.lend_mut(stream));
        // SAFETY: the loans last until after the call.
        unsafe { self.tasks.run(&self.comm, &mut arguments, [(&send, send_layout), (&receive, receive_layout)]) }
    }

    /// `pick` says what the program gets back.
    fn start_collective<S: Owned, R: Owned<Buffer: BufferMut>, T: 'static>(
        &self,
        mut arguments: Arguments,
        send: S,
        receive: R,
        pick: fn((S::Buffer, R::Buffer)) -> T,
    ) -> Result<Pending<T>> {
        let ((send, send_layout), (receive, receive_layout)) = (send.into_parts(), receive.into_parts());
        let mut buffers = Box::new((send, receive));
        let call = {
            let _entered = enter(&self.comm, [buffers.0.memory(), buffers.1.memory()])?;
            let stream = self.stream().map(|stream| &**stream);
            let (send, receive) = (buffers.0.lend(stream), buffers.1.lend_mut(stream));
            let loans = [(&send, send_layout.as_ref()), (&receive, receive_layout.as_ref())];
            self.tasks.start(&self.comm, &mut arguments, loans)?
        };
        let is_captured = call.is_captured();
        let mut started = InFlight { parts: Some((call, buffers)), pool: self.tasks.clone(), comm: self.comm.clone() };
        let work = async move {
            let fault = match &mut started {
                // SAFETY: the buffers stay in their box until the call's stream is done with them.
                InFlight { parts: Some((call, _)), comm, .. } => unsafe { call.run_started(comm) }.await?,
                _ => None,
            };
            Ok(((started, pick), fault))
        };
        let mut pending = self.start_owning(work, |(started, pick), _| pick(started.finish()));
        pending.must_finish = is_captured;
        Ok(pending)
    }

    fn start_in_place<B: Owned<Buffer: BufferMut>>(
        &self,
        arguments: Arguments,
        buffer: B,
    ) -> Result<Pending<B::Buffer>> {
        self.start_collective(arguments.in_place(), NOTHING, buffer, |(_, buffer)| buffer)
    }

    /// The bytes of data that this rank has sent to other ranks in the communicator's finished collectives, not
    /// counting neighbor collectives.
    pub fn collective_bytes_sent(&self) -> u64 {
        self.tasks.bytes_sent()
    }
}

/// A non-blocking call, with the buffers that it works on.
struct InFlight<B: Send + 'static> {
    parts: Option<(Box<Collective>, Box<B>)>,
    pool: Arc<Pool>,
    comm: Comm,
}

impl<S: Buffer + Send + 'static, R: BufferMut + Send + 'static> InFlight<(S, R)> {
    fn finish(mut self) -> (S, R) {
        let (call, buffers) = self.parts.take().expect("taken only here and by drop");
        self.pool.give_back(&self.comm, call);
        let (send, mut receive) = *buffers;
        // Loans that end here tell cudarc that the stream has used the buffers until now.
        if let (Ok(Some(_entered)), Some(user)) =
            (enter(&self.comm, [send.memory(), receive.memory()]), &self.comm.stream)
        {
            let stream = user.cudarc().map(|stream| &**stream);
            drop((send.lend(stream), receive.lend_mut(stream)));
        }
        (send, receive)
    }
}

impl<B: Send + 'static> Drop for InFlight<B> {
    /// Nobody will order the program's stream after the call, so its memory has to wait for the side stream.
    fn drop(&mut self) {
        if let Some((call, buffers)) = self.parts.take() {
            self.comm.runtime().drop_after(call.side_stream().cloned().as_ref(), (call, buffers));
        }
    }
}
