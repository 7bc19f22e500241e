//! `MPI_Send`, `Ssend`, `Recv` and `Sendrecv`: calls that borrow their buffers, and return when they are done with them.
#![allow(unsafe_code)]

use super::arguments::{Incoming, Outgoing, Peer, Tag};
use super::lent::{Action, Lent, receive_inline, send_inline};
use crate::buffer::{Buffer, BufferMut, Memory};
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::p2p::{Group, RawRequest, Status, Timing};

/// Posts an operation and waits for it. A receive's buffer must be lent for writing.
#[inline(never)]
pub(super) fn run(group: &Group, lent: &Lent, action: &mut Action) -> Result<Status> {
    let mut request = RawRequest::new(group);
    // SAFETY: the loan outlasts the request.
    unsafe { action.post(&mut request, lent.data(action.name())?, Timing::Blocking)? };
    request.wait()
}

fn send_receive(group: &Group, sent: (&Lent, Peer, u32), received: (&Lent, Peer, Tag)) -> Result<Status> {
    let (out, into) = (sent.0.data("send")?, received.0.data("receive")?);
    // Checked first, so that a call that is at fault takes no message.
    sent.1.destination()?.map_or(Ok(()), |to| group.check_rank("the destination", to))?;
    let (mut send, mut receive) = (RawRequest::new(group), RawRequest::new(group));
    // SAFETY: the loans outlast the requests, and the receive's is exclusive.
    unsafe {
        Action::Receive { from: received.1, tag: received.2 }.post(&mut receive, into, Timing::Blocking)?;
        Action::Send { to: sent.1, tag: sent.2, synchronous: false }.post(&mut send, out, Timing::Blocking)?;
    }
    send.wait()?;
    receive.wait()
}

impl Endpoint {
    /// Sends a buffer, or a layout of one, and returns when the buffer may be used again.
    ///
    /// A short message is buffered, within a bound. A long one waits for its receive, as in MPI. For device memory,
    /// "again" means by work that is queued on the endpoint's stream from now on: the stream is not synchronised.
    ///
    /// ```
    /// use selvedge::{Layout, World};
    ///
    /// let endpoints = World::init()?.host_endpoints(2)?;
    /// let column = Layout::of::<i32>().vector(3, 1, 2)?;
    /// endpoints[0].send((&[1, 2, 3, 4, 5, 6], &column), 1, 7)?;
    ///
    /// let mut values = [0; 4];
    /// let status = endpoints[1].receive(&mut values, 0, 7)?;
    /// assert_eq!((values, status.count::<i32>()), ([1, 3, 5, 0], Some(3)));
    /// # Ok::<(), selvedge::Error>(())
    /// ```
    #[inline]
    pub fn send<'a>(&'a self, data: impl Outgoing<'a>, to: impl Into<Peer>, tag: u32) -> Result<()> {
        let (parts, to) = (data.into_parts(), to.into());
        if send_inline(&mut RawRequest::new(&*self.comm), parts, to, tag) {
            return Ok(());
        }
        run(&self.comm, &Lent::new(&self.comm, parts)?, &mut Action::Send { to, tag, synchronous: false }).map(drop)
    }

    /// [`send`](Self::send), but it returns only once a receive has matched the message.
    ///
    /// It fails if the receiver drops or closes the communicator first.
    #[inline]
    pub fn send_synchronous<'a>(&'a self, data: impl Outgoing<'a>, to: impl Into<Peer>, tag: u32) -> Result<()> {
        let lent = Lent::new(&self.comm, data.into_parts())?;
        run(&self.comm, &lent, &mut Action::Send { to: to.into(), tag, synchronous: true }).map(drop)
    }

    /// Receives the oldest message from `from` with `tag`, into the start of a buffer or of a layout of one.
    ///
    /// The sender's layout and kind of memory may differ. Device data is there for the work that is queued on the
    /// endpoint's stream from now on.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Truncated`](crate::ErrorKind::Truncated) if the message is too long. It is then used up, and nothing is
    /// written.
    #[inline]
    pub fn receive<'a>(
        &'a self,
        data: impl Incoming<'a>,
        from: impl Into<Peer>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        let ((buffer, layout), from, tag) = (data.into_parts(), from.into(), tag.into());
        if buffer.memory() == Memory::Host {
            let loan = buffer.lend_mut(None)?;
            let mut request = RawRequest::new(&*self.comm);
            // SAFETY: the loan is exclusive, and outlasts the request.
            if unsafe { receive_inline(&mut request, (&loan, layout), from, tag) } {
                return request.wait();
            }
        }
        run(&self.comm, &Lent::new_mut(&self.comm, (buffer, layout))?, &mut Action::Receive { from, tag })
    }

    /// Sends and receives at once, so that ranks in a ring cannot wait for each other. Gives the receive's status.
    ///
    /// ```
    /// let endpoint = selvedge::World::init()?.host_endpoint()?;
    /// let (rank, size) = (endpoint.rank(), endpoint.size());
    /// let mut from_left = [0];
    /// endpoint.send_receive(&[rank], (rank + 1) % size, 0, &mut from_left, (rank + size - 1) % size, 0)?;
    /// assert_eq!(from_left, [(rank + size - 1) % size]);
    /// # Ok::<(), selvedge::Error>(())
    /// ```
    #[inline]
    pub fn send_receive<'a>(
        &'a self,
        outgoing: impl Outgoing<'a>,
        to: impl Into<Peer>,
        send_tag: u32,
        incoming: impl Incoming<'a>,
        from: impl Into<Peer>,
        receive_tag: impl Into<Tag>,
    ) -> Result<Status> {
        let sent = Lent::new(&self.comm, outgoing.into_parts())?;
        let received = Lent::new_mut(&self.comm, incoming.into_parts())?;
        send_receive(&self.comm, (&sent, to.into(), send_tag), (&received, from.into(), receive_tag.into()))
    }
}
