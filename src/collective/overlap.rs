//! Stream order for a started call, whose device work runs on a stream of the library's, beside the program's kernels.

use std::sync::Arc;

use crate::cuda::{Capture, Context, Event, Stream};
use crate::error::Result;

#[derive(Default)]
pub(super) struct Overlap {
    /// Recorded at the start, and again after the call's work. It is kept for the next call.
    event: Option<(Context, Event)>,
    is_marked: bool,
    /// The capture that the start was in.
    capture: Option<u64>,
    side_stream: Option<Arc<Stream>>,
}

impl Overlap {
    /// Marks this point of the program's stream as the earliest at which the call may touch its memory.
    pub fn mark(&mut self, user: &Stream, capture: Option<u64>) -> Result<()> {
        let context = user.context();
        self.event.take_if(|(known, _)| known != context);
        let (_, event) = match &mut self.event {
            Some(known) => known,
            none => none.insert((context.clone(), Event::new(context)?)),
        };
        context.acquire(|| event.record(user)).map(|()| (self.is_marked, self.capture) = (true, capture))
    }

    #[inline]
    pub fn is_marked(&self) -> bool {
        self.is_marked
    }

    /// Where the call's work runs, once that is known.
    #[inline]
    pub fn side_stream(&self) -> Option<&Arc<Stream>> {
        self.side_stream.as_ref()
    }

    fn with_event(&self, call: impl FnOnce(&Event, &Stream) -> Result<()>) -> Result<()> {
        let Some((side_stream, (context, event))) = self.side_stream.as_ref().zip(self.event.as_ref()) else {
            return Ok(());
        };
        context.acquire(|| call(event, side_stream))
    }

    /// Orders `side_stream` after the mark.
    pub fn fork(&mut self, side_stream: Arc<Stream>) -> Result<()> {
        self.side_stream = Some(side_stream);
        self.with_event(|event, side_stream| side_stream.wait(event))
    }

    /// Comes after the call's last work, and before any other call's.
    #[inline]
    pub fn end_work(&self) -> Result<()> {
        self.with_event(|event, side_stream| event.record(side_stream))
    }

    /// Orders the later work of the program's stream after the call's, and ends the call.
    pub fn join(&mut self, user: &Stream) -> Result<()> {
        let joined = self.with_event(|event, side_stream| match self.capture {
            None => side_stream.join_at(event, user),
            Some(id) if Capture::of(user).is_ok_and(|now| now.id == id) => user.wait(event),
            // That capture has failed for want of this join.
            Some(_) => Ok(()),
        });
        (self.is_marked, self.side_stream) = (false, None);
        joined
    }
}
