//! Schedules: one rank's part in a collective, as sends, receives, copies and reductions that name no address.

use std::ops::Range;

use super::operator::OperatorKind;
use crate::comm::{Hop, Tree};
use crate::layout::Layout;

/// Keeps segments in the scratch area fit for the widest loads.
pub(super) const ALIGNMENT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Area {
    Send,
    Receive,
    Scratch,
    /// What the latest hop of the agreement round brought. It lasts until the next step that is not a [`LocalStep`].
    Arrival,
}

/// Adjacent bytes of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub area: Area,
    pub offset: usize,
    pub bytes: usize,
}

impl Segment {
    pub const EMPTY: Segment = Segment::start_of(Area::Scratch, 0);

    pub const fn start_of(area: Area, bytes: usize) -> Self {
        Segment { area, offset: 0, bytes }
    }

    pub fn part(self, range: Range<usize>) -> Self {
        Segment { area: self.area, offset: self.offset + range.start, bytes: range.len() }
    }

    pub fn is_followed_by(self, next: Segment) -> bool {
        self.area == next.area && self.offset + self.bytes == next.offset
    }
}

#[derive(Debug)]
pub(super) enum LocalStep {
    Copy {
        from: Segment,
        to: Segment,
    },
    /// `into = into op from`. The layout keeps the program that picks located values on the host.
    Reduce {
        from: Segment,
        into: Segment,
        layout: Layout,
    },
}

#[derive(Debug)]
pub(super) enum Action {
    /// Nothing, before the local steps that come first.
    Begin,
    /// A hop of the agreement round, by its number.
    SendHop {
        hop: usize,
        from: Segment,
    },
    ReceiveHop {
        hop: usize,
        spare: Segment,
    },
    /// The end of the agreement round. Only if all ranks agree is there more.
    Verdict,
    Send {
        to: usize,
        from: Segment,
    },
    Receive {
        from: usize,
        into: Segment,
        reduces: bool,
    },
    /// For all the sends and receives so far.
    Wait,
}

#[derive(Debug)]
pub(super) struct Step {
    pub action: Action,
    pub then: Vec<LocalStep>,
}

#[derive(Debug, Default)]
pub(super) struct Schedule {
    pub steps: Vec<Step>,
    pub scratch: usize,
    /// The bytes that go to other ranks.
    pub sent: usize,
    /// Whether it writes the receive buffer.
    pub writes: bool,
}

/// Writes a schedule. The first pass over the tree is the agreement round, and later ones are made of ordinary
/// messages.
pub(super) struct ScheduleBuilder<'a> {
    pub tree: &'a Tree,
    pub operator: Option<OperatorKind>,
    schedule: Schedule,
    /// How many hops of the agreement round have been taken.
    hops_taken: usize,
    spare: Segment,
    /// What is to be reduced, and where, once it has arrived.
    deferred: Vec<(Segment, Segment)>,
}

impl<'a> ScheduleBuilder<'a> {
    pub fn new(tree: &'a Tree, operator: Option<OperatorKind>) -> Self {
        ScheduleBuilder {
            tree,
            operator,
            schedule: Schedule::default(),
            hops_taken: 0,
            spare: Segment::EMPTY,
            deferred: Vec::new(),
        }
    }

    pub fn finish(mut self) -> Schedule {
        self.skip_agreement();
        self.wait();
        self.schedule
    }

    fn push(&mut self, action: Action) {
        self.schedule.steps.push(Step { action, then: Vec::new() });
    }

    fn push_local(&mut self, local: LocalStep, written: Segment) {
        if self.schedule.steps.is_empty() {
            self.push(Action::Begin);
        }
        self.note_written(written);
        self.schedule.steps.last_mut().expect("there is a step").then.push(local);
    }

    fn note_written(&mut self, segment: Segment) {
        debug_assert!(segment.area == Area::Scratch || (segment.area == Area::Receive && self.knows_verdict()));
        self.schedule.writes |= segment.area == Area::Receive;
    }

    pub fn is_in_agreement(&self) -> bool {
        self.hops_taken < self.tree.hops.len()
    }

    /// Whether the receive buffer may be written yet.
    pub fn knows_verdict(&self) -> bool {
        self.tree.hops[self.hops_taken..].iter().all(|hop| hop.sends)
    }

    /// Whether it may be, once the next hop has been received.
    pub fn will_know_verdict(&self) -> bool {
        self.tree.hops.iter().skip(self.hops_taken + 1).all(|hop| hop.sends)
    }

    /// Takes what is left of the agreement round with no data.
    pub fn skip_agreement(&mut self) {
        for hop in &self.tree.hops[self.hops_taken..] {
            if hop.sends { self.send_hop(hop, Segment::EMPTY) } else { _ = self.receive_hop(hop, 0) }
        }
    }

    fn take_hop(&mut self, action: Action) {
        self.push(action);
        self.hops_taken += 1;
    }

    /// Comes before anything that follows the agreement round.
    fn end_agreement(&mut self) {
        let last = self.schedule.steps.last().map(|step| &step.action);
        if let Some(Action::SendHop { .. } | Action::ReceiveHop { .. }) = last {
            self.push(Action::Verdict);
        }
    }

    pub fn scratch(&mut self, bytes: usize) -> Segment {
        let offset = self.schedule.scratch;
        self.schedule.scratch = offset.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        Segment { area: Area::Scratch, offset, bytes }
    }

    fn spare(&mut self, bytes: usize) -> Segment {
        if self.spare.bytes < bytes {
            self.spare = self.scratch(bytes);
        }
        self.spare.part(0..bytes)
    }

    /// Takes a hop that sends. The segment must not change until the next hop has been received.
    pub fn send_hop(&mut self, hop: &Hop, from: Segment) {
        if !self.is_in_agreement() {
            return self.send(hop.peer, from);
        }
        self.schedule.sent += from.bytes;
        self.take_hop(Action::SendHop { hop: self.hops_taken, from });
    }

    /// Takes a hop that receives. The result lasts until the next hop.
    pub fn receive_hop(&mut self, hop: &Hop, bytes: usize) -> Segment {
        let spare = self.spare(bytes);
        if !self.is_in_agreement() {
            self.receive_hop_into(hop, spare);
            return spare;
        }
        self.take_hop(Action::ReceiveHop { hop: self.hops_taken, spare });
        Segment::start_of(Area::Arrival, bytes)
    }

    pub fn receive_hop_into(&mut self, hop: &Hop, into: Segment) {
        if self.is_in_agreement() {
            let arrival = self.receive_hop(hop, into.bytes);
            return self.copy(arrival, into);
        }
        self.receive(hop.peer, into);
        self.wait();
    }

    pub fn send(&mut self, to: usize, from: Segment) {
        if from.bytes > 0 {
            self.end_agreement();
            self.schedule.sent += from.bytes;
            self.push(Action::Send { to, from });
        }
    }

    pub fn receive(&mut self, from: usize, into: Segment) {
        self.post_receive(from, into, false);
    }

    /// By the end of the next wait, `into = into op message`.
    pub fn receive_reduce(&mut self, from: usize, into: Segment) {
        if let Some(OperatorKind::BuiltIn(_) | OperatorKind::Mean) = self.operator {
            return self.post_receive(from, into, true);
        }
        let arrival = self.scratch(into.bytes);
        self.receive(from, arrival);
        self.deferred.push((arrival, into));
    }

    fn post_receive(&mut self, from: usize, into: Segment, reduces: bool) {
        if into.bytes > 0 {
            self.end_agreement();
            self.note_written(into);
            self.push(Action::Receive { from, into, reduces });
        }
    }

    pub fn wait(&mut self) {
        self.end_agreement();
        if let Some(Action::Send { .. } | Action::Receive { .. }) = self.schedule.steps.last().map(|step| &step.action)
        {
            self.push(Action::Wait);
        }
        std::mem::take(&mut self.deferred).into_iter().for_each(|(from, into)| self.reduce(from, into));
    }

    /// Lets the next hop write a segment that the one before it sent. The agreement round sees to that by itself.
    pub fn wait_if_past_agreement(&mut self) {
        if !self.is_in_agreement() {
            self.wait();
        }
    }

    /// Joins the copy before it if both ends go on from that one's.
    pub fn copy(&mut self, from: Segment, to: Segment) {
        if from == to || from.bytes == 0 {
            return;
        }
        match self.schedule.steps.last_mut().and_then(|step| step.then.last_mut()) {
            Some(LocalStep::Copy { from: source, to: target })
                if source.area != target.area && source.is_followed_by(from) && target.is_followed_by(to) =>
            {
                (source.bytes, target.bytes) = (source.bytes + from.bytes, target.bytes + to.bytes);
            }
            _ => self.push_local(LocalStep::Copy { from, to }, to),
        }
    }

    fn reduce(&mut self, from: Segment, into: Segment) {
        if from.bytes > 0 {
            self.push_local(LocalStep::Reduce { from, into, layout: Layout::bytes(from.bytes as u64) }, into);
        }
    }

    /// `into = first op second`. It may be one of them.
    pub fn combine(&mut self, into: Segment, first: Segment, second: Segment) {
        let work = if into == second { self.scratch(into.bytes) } else { into };
        self.copy(first, work);
        self.reduce(second, work);
        self.copy(work, into);
    }
}
