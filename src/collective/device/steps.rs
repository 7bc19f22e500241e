//! Steps: the launches of one rank's part in a device collective, with no address in them.

use std::ops::Range;

use super::levels::Level;
use crate::copy::reduce::Job;
use crate::exchange::Rounds;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Send(usize),
    Receive(usize),
    Scratch(usize),
    /// The start of a link's slot: for a source in the round that the step ends, else in the one that it starts.
    Slot(usize),
}

impl Place {
    /// `bases` are those of the three areas.
    pub fn address(self, bases: [u64; 3], slots: &[u64]) -> u64 {
        match self {
            Place::Send(offset) => bases[0] + offset as u64,
            Place::Receive(offset) => bases[1] + offset as u64,
            Place::Scratch(offset) => bases[2] + offset as u64,
            Place::Slot(link) => slots[link],
        }
    }
}

/// Which part of a reduction a step does. One that does none copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Reduces {
    /// It takes the program's own data.
    pub is_first: bool,
    /// It gives the total.
    pub is_last: bool,
}

#[derive(Debug, Default)]
pub(super) struct Step {
    pub rounds: Rounds,
    pub reduces: Option<Reduces>,
    pub sources: Vec<Place>,
    pub destinations: Vec<Place>,
    pub jobs: Vec<Job>,
}

/// A range of a buffer, and the places whose combination is its first byte and those after it.
pub(super) struct Piece {
    pub range: Range<usize>,
    pub sources: Vec<Place>,
}

impl Piece {
    pub fn new(range: Range<usize>, source: Place) -> Self {
        Piece { range, sources: vec![source] }
    }
}

/// Writes steps. There is always an open one, which takes jobs until it starts a round.
#[derive(Default)]
pub(super) struct StepBuilder {
    steps: Vec<Step>,
    pub open: Step,
    /// What the open step's jobs have put in each slot.
    filled: Vec<usize>,
}

/// Finds `places` among a step's, or adds them.
fn enter(known: &mut Vec<Place>, places: &[Place]) -> (u8, u8) {
    let first = known.windows(places.len()).position(|run| run == places).unwrap_or_else(|| {
        let shared = (0..places.len()).rev().find(|&len| known.ends_with(&places[..len])).unwrap_or(0);
        known.extend(&places[shared..]);
        known.len() - places.len()
    });
    (first as u8, places.len() as u8)
}

impl StepBuilder {
    /// Stores a `part` of a piece to `destinations`, which stand for byte `origin` of the buffer.
    pub fn job(&mut self, piece: &Piece, part: Range<usize>, destinations: &[Place], origin: usize) {
        let part = part.start.max(piece.range.start)..part.end.min(piece.range.end);
        if part.is_empty() || destinations.is_empty() {
            return;
        }
        let (first_source, sources) = enter(&mut self.open.sources, &piece.sources);
        let (first_destination, count) = enter(&mut self.open.destinations, destinations);
        let [source_offset, destination_offset, bytes] =
            [part.start - piece.range.start, part.start - origin, part.len()].map(|number| number as u32);
        let job = Job {
            source_offset,
            destination_offset,
            bytes,
            first_source,
            sources,
            first_destination,
            destinations: count,
        };
        self.open.jobs.push(job);
        for place in destinations {
            if let Place::Slot(link) = *place {
                self.filled.resize(self.filled.len().max(link + 1), 0);
                self.filled[link] = self.filled[link].max(part.end - origin);
            }
        }
    }

    /// Stores a whole piece.
    pub fn store(&mut self, piece: &Piece, destinations: &[Place]) {
        self.job(piece, piece.range.clone(), destinations, piece.range.start);
    }

    /// Has the open step start a round of a level, and opens the step that ends it.
    pub fn post(&mut self, index: usize, level: &Level) {
        self.filled.resize(level.members.len() - 1, 0);
        self.open.rounds.posts = Some((index, std::mem::take(&mut self.filled)));
        self.close();
        self.open.rounds.waits = Some(index);
    }

    pub fn close(&mut self) {
        let step = std::mem::take(&mut self.open);
        if step.rounds.waits.is_some() || step.rounds.posts.is_some() || !step.jobs.is_empty() {
            self.steps.push(step);
        }
    }

    pub fn finish(mut self) -> Vec<Step> {
        self.close();
        self.steps
    }
}
