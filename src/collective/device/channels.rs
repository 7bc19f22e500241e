//! A communicator's channels: the slots that its device collectives run on, one set for each combination of the ranks'
//! streams. Calls on one channel take turns, and calls on different ones do not wait for each other.
//!
//! All ranks must agree on what is kept, so calls look their channels up in the order in which they were made, whatever
//! the order in which their agreement rounds end.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use parking_lot::Mutex;

use super::levels::{Level, levels};
use super::steps::Step;
use crate::comm::{Comm, Tree};
use crate::exchange::Cliques;

/// Short and long calls in both forms, on each stream of a pool as large as PyTorch's.
const KEPT_CHANNELS: usize = 128;
const KEPT_STEPS: usize = 32;

pub(super) struct Channel {
    pub cliques: Cliques,
    /// What a slot of the first level holds.
    pub capacity: usize,
    /// What it would hold if there had been room.
    pub wanted: usize,
    pub steps: KnownSteps,
}

/// The steps of a channel's latest kinds of call.
#[derive(Default)]
pub(super) struct KnownSteps(VecDeque<((u64, bool), Vec<Step>)>);

impl KnownSteps {
    pub fn get(&mut self, key: (u64, bool), write: impl FnOnce() -> Vec<Step>) -> &[Step] {
        let found = self.0.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
            self.0.truncate(KEPT_STEPS - 1);
            self.0.push_front((key, write()));
            0
        });
        &self.0[found].1
    }
}

/// A channel, unless a call has it or it has not been made, and the calls that are to have it.
#[derive(Default)]
struct Queue {
    channel: Option<Box<Channel>>,
    calls: VecDeque<u64>,
}

#[derive(Default)]
struct State {
    /// The calls that have not looked their channel up.
    undecided: VecDeque<u64>,
    /// The latest used comes first.
    queues: Vec<(u64, Arc<Mutex<Queue>>)>,
}

#[derive(Default)]
pub(in crate::collective) struct Channels {
    state: Mutex<State>,
    /// By node, and regardless of nodes.
    levels: [OnceLock<Vec<Level>>; 2],
}

impl Channels {
    pub(super) fn levels(&self, comm: &Comm, ignores_nodes: bool) -> &[Level] {
        let make =
            || if ignores_nodes { levels(&Tree::new(comm.size(), comm.rank, |_| 0)) } else { levels(comm.tree()) };
        self.levels[usize::from(ignores_nodes)].get_or_init(make)
    }

    /// For the communicator's latest call.
    pub(super) fn line_up(self: &Arc<Self>, call: u64) -> Turn {
        self.state.lock().undecided.push_back(call);
        Turn { channels: self.clone(), call, queue: None, channel: None }
    }
}

/// A call's place in line. Dropping it lets later calls go ahead.
pub(super) struct Turn {
    pub channels: Arc<Channels>,
    call: u64,
    queue: Option<Arc<Mutex<Queue>>>,
    /// Once the turn has come, and if it has been made.
    pub channel: Option<Box<Channel>>,
}

impl Turn {
    /// Waits until the earlier calls on the channel with this `id` have been enqueued.
    pub async fn take(&mut self, id: u64) {
        let queue = poll_fn(|_| self.look_up(id).map_or(Poll::Pending, Poll::Ready)).await;
        let queue = self.queue.insert(queue);
        let poll = |_: &mut std::task::Context| match &mut *queue.lock() {
            Queue { channel, calls } if calls.front() == Some(&self.call) => Poll::Ready(channel.take()),
            _ => Poll::Pending,
        };
        self.channel = poll_fn(poll).await;
    }

    fn look_up(&self, id: u64) -> Option<Arc<Mutex<Queue>>> {
        let mut state = self.channels.state.lock();
        let State { undecided, queues } = &mut *state;
        undecided.front().filter(|&&first| first == self.call)?;
        undecided.pop_front();
        match queues.iter().position(|(known, _)| *known == id) {
            Some(found) => queues[..=found].rotate_right(1),
            None => queues.insert(0, (id, Arc::default())),
        }
        let (queue, evicted) = (queues[0].1.clone(), (queues.len() > KEPT_CHANNELS).then(|| queues.pop()));
        queue.lock().calls.push_back(self.call);
        drop((state, evicted));
        Some(queue)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some(queue) = &self.queue else {
            return self.channels.state.lock().undecided.retain(|&call| call != self.call);
        };
        let mut queue = queue.lock();
        queue.calls.retain(|&call| call != self.call);
        queue.channel = queue.channel.take().or(self.channel.take());
    }
}
