//! Deferred frees for CUDA graphs: what a replay reads outlives its plan for as long as a graph that captured it does,
//! since a replay can be queued on any stream.

use std::sync::Arc;
use std::task::Poll;

use super::replay::Replay;
use super::schedule::Programs;
use crate::comm::Comm;
use crate::cuda::Capture;
use crate::error::Result;
use crate::runtime::stamps::Drain;

pub(crate) type Kept = Box<dyn Send + Sync>;

#[derive(Default)]
pub(super) struct Graphs {
    /// Each graph holds a clone. There is none before the first capture.
    token: Option<Arc<()>>,
    latest: Option<u64>,
    programs: Vec<Arc<Programs>>,
    /// Memory that every round uses.
    memory: Vec<Kept>,
}

impl Graphs {
    fn are_gone(&self) -> bool {
        self.token.as_ref().is_none_or(|token| Arc::strong_count(token) == 1)
    }

    pub fn keep_memory(&mut self, memory: Kept) {
        self.memory.push(memory);
    }

    /// Keeps `programs`, and all the rest, for the graph of `capture`.
    pub fn keep(&mut self, capture: &Capture, programs: &Arc<Programs>) -> Result<()> {
        self.hold(capture)?;
        if !self.programs.iter().any(|kept| Arc::ptr_eq(kept, programs)) {
            self.programs.push(programs.clone());
        }
        Ok(())
    }

    /// Keeps what every round uses, for the graph of `capture`.
    pub fn hold(&mut self, capture: &Capture) -> Result<()> {
        if self.are_gone() {
            self.programs.clear();
        }
        if self.latest != Some(capture.id) {
            capture.hold(self.token.get_or_insert_default().clone())?;
            self.latest = Some(capture.id);
        }
        Ok(())
    }

    /// For a plan that is being dropped.
    pub fn defer_free(self, replays: Vec<Replay>, comm: &Comm) {
        let (mut graphs, runtime, mut drained) = (Some((self, replays)), Arc::downgrade(comm.runtime()), None);
        let context = comm.stream.as_ref().map(|stream| stream.context().clone());
        comm.runtime().defer_free(comm.stream.as_ref(), move |has_failed| {
            graphs.take_if(|(graphs, _)| graphs.are_gone());
            if graphs.is_none() || runtime.upgrade().is_some_and(|runtime| !runtime.is_closing()) {
                return graphs.is_none();
            }
            // The world closes under a graph. Its launches can be on any stream, so only the whole context can say that
            // they have run.
            match (!has_failed)
                .then(|| drained.get_or_insert_with(|| Drain::begin(Vec::from_iter(context.clone()))).outcome())
            {
                Some(Poll::Pending) => return false,
                Some(Poll::Ready(true)) => {
                    graphs.take().into_iter().for_each(|(graphs, replays)| graphs.revoke(replays))
                }
                _ => std::mem::forget(graphs.take()),
            }
            true
        });
    }

    /// A graph that outlives its world keeps enough to stop its stream with an error, should it be launched.
    fn revoke(self, replays: Vec<Replay>) {
        let stamps = Vec::from_iter(replays.into_iter().map(|replay| replay.stamps));
        stamps.iter().for_each(|stamps| _ = stamps.revoke());
        std::mem::forget((stamps, self.programs, self.memory));
    }
}
