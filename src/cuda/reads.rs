//! The launches that may still read something whose owner has dropped it.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::{Event, Stream};
use crate::error::Result;

/// `CU_STREAM_PER_THREAD`, which is another stream in each thread.
const PER_THREAD_STREAM: usize = 2;

type StreamName = (usize, Option<ThreadId>);

#[derive(Debug, Default)]
pub(super) struct Reads {
    /// Recorded after each stream's latest read.
    events: Vec<(StreamName, Event)>,
    /// Each graph that has captured a read holds a clone.
    pub graphs: Arc<()>,
    /// Whether a read has no event. Only a release, which waits for the device, is then safe.
    pub has_unseen: bool,
}

impl Reads {
    pub fn is_in_a_graph(&self) -> bool {
        Arc::strong_count(&self.graphs) > 1
    }

    pub fn are_over(&self) -> bool {
        !self.is_in_a_graph() && self.events.iter().all(|(_, event)| event.is_complete() == Ok(true))
    }

    /// Makes the event that the first stream will need, so that no launch has to.
    pub fn prepare(&mut self, stream: &Stream) -> Result<()> {
        if self.events.is_empty() {
            self.events.push(((0, None), Event::new(stream.context())?));
        }
        Ok(())
    }

    /// Records a read, unless a graph is capturing it.
    pub fn record(&mut self, stream: &Stream) -> Result<bool> {
        if stream.is_capturing()? {
            return Ok(false);
        }
        let handle = stream.raw().addr();
        let name = (handle, (handle == PER_THREAD_STREAM).then(|| thread::current().id()));
        let own = self.events.iter().position(|(reader, _)| *reader == name);
        let index = own.or_else(|| self.events.iter().position(|(_, event)| event.is_complete() == Ok(true)));
        if index.is_none() {
            self.events.push((name, Event::new(stream.context())?));
        }
        let index = index.unwrap_or(self.events.len() - 1);
        self.events[index].0 = name;
        self.events[index].1.record(stream).map(|()| true)
    }
}
