//! Runs all ranks' steps on symbolic bytes, for placements and sizes that would be slow on a simulated GPU.

use std::collections::{HashMap, VecDeque};

use super::algorithms::{Problem, SHORT, capacities};
use super::levels::{Level, MOST_MEMBERS, levels};
use super::steps::{Place, Step};
use crate::collective::operator::OperatorKind;
use crate::collective::signature::{CallSignature, Kind};
use crate::comm::Tree;
use crate::copy::Element;
use crate::copy::reduce::{MOST_JOBS, MOST_PLACES};

/// Every element is this large, so that a few of them fill a slot.
const ELEMENT: usize = 1024;

/// Whose elements have been combined, in order, and which.
type Value = Option<(Vec<usize>, usize)>;

struct Rank {
    levels: Vec<Level>,
    steps: VecDeque<Step>,
    /// Send, receive and scratch.
    areas: [Vec<Value>; 3],
}

/// The messages that are on their way, by level, sender and receiver.
type Links = HashMap<[usize; 3], VecDeque<Vec<Value>>>;

impl Rank {
    fn try_step(&mut self, rank: usize, links: &mut Links, capacities: &[usize]) -> Option<()> {
        let Step { rounds, .. } = self.steps.front()?;
        let from = Vec::from_iter(
            rounds.waits.iter().flat_map(|&at| self.levels[at].peers().into_iter().map(move |peer| [at, peer, rank])),
        );
        from.iter().all(|link| links.get(link).is_some_and(|queue| !queue.is_empty())).then_some(())?;
        let incoming = Vec::from_iter(from.iter().map(|link| links.get_mut(link).unwrap().pop_front().unwrap()));
        let Step { rounds, reduces, sources, destinations, jobs } = self.steps.pop_front()?;
        assert!(jobs.len() <= MOST_JOBS && sources.len().max(destinations.len()) <= MOST_PLACES);
        let mut outgoing = Vec::from_iter(rounds.posts.iter().flat_map(|(level, bytes)| {
            assert!(bytes.iter().all(|&bytes| bytes <= capacities[*level]));
            bytes.iter().map(|bytes| vec![None; bytes / ELEMENT])
        }));
        // Jobs run in any order, so none may read what another writes.
        let before = self.areas.clone();
        for job in jobs {
            assert!(reduces.is_some() || job.sources == 1);
            for at in (0..job.bytes as usize).step_by(ELEMENT) {
                let operands = sources[job.first_source.into()..][..job.sources.into()].iter().map(|place| {
                    let (area, index) = locate(*place, job.source_offset as usize + at);
                    area.map_or_else(|link| &incoming[link], |area| &before[area])[index].clone().unwrap()
                });
                let total = operands.reduce(|(ranks, index), (more, other)| {
                    assert_eq!(index, other);
                    ([ranks, more].concat(), index)
                });
                for place in &destinations[job.first_destination.into()..][..job.destinations.into()] {
                    match locate(*place, job.destination_offset as usize + at) {
                        (Ok(area), index) => self.areas[area][index] = total.clone(),
                        (Err(link), index) => outgoing[link][index] = total.clone(),
                    }
                }
            }
        }
        for (level, _) in rounds.posts.iter() {
            for (peer, message) in self.levels[*level].peers().into_iter().zip(outgoing.drain(..)) {
                let queue = links.entry([*level, rank, peer]).or_default();
                queue.push_back(message);
                assert!(queue.len() <= 2, "a slot is written before it has been read");
            }
        }
        Some(())
    }
}

/// The area or else the link, and the element.
fn locate(place: Place, offset: usize) -> (Result<usize, usize>, usize) {
    let (area, start) = match place {
        Place::Send(start) => (Ok(0), start),
        Place::Receive(start) => (Ok(1), start),
        Place::Scratch(start) => (Ok(2), start),
        Place::Slot(link) => (Err(link), 0),
    };
    (area, (start + offset) / ELEMENT)
}

fn check(nodes: &[usize], kind: Kind, count: usize, random: &mut fastrand::Rng) {
    let (size, root, capacity) = (nodes.len(), random.usize(..nodes.len()), SHORT * random.usize(1..4));
    let reduces = matches!(kind, Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter);
    let in_place = kind == Kind::Broadcast || (kind == Kind::Allreduce && random.bool());
    let mut cuts = Vec::from_iter((1..size).map(|_| random.usize(..=count)).chain([0, count]));
    cuts.sort_unstable();
    let blocks = Vec::from_iter(cuts.windows(2).map(|ends| ends[0] * ELEMENT..ends[1] * ELEMENT));
    let signature = CallSignature {
        kind,
        element: Element::Bytes(ELEMENT),
        operator: Some(OperatorKind::Commutative),
        root: matches!(kind, Kind::Reduce | Kind::Broadcast).then_some(root),
        bytes: count * ELEMENT,
    };
    let tree = |rank| Tree::new(size, rank, |rank| if reduces { nodes[rank] } else { 0 });
    let order = Vec::from_iter((0..size).map(|position| tree(0).rank_at(position)));
    let expected = |rank: usize| -> Vec<Value> {
        let of = |ranks: &[usize], range: std::ops::Range<usize>| {
            Vec::from_iter(range.map(|index| Some((ranks.to_vec(), index))))
        };
        match kind {
            Kind::Reduce if rank != root => Vec::new(),
            Kind::Allreduce | Kind::Reduce => of(&order, 0..count),
            Kind::ReduceScatter => of(&order, cuts[rank]..cuts[rank + 1]),
            Kind::Broadcast => of(&[root], 0..if rank == root { 0 } else { count }),
            Kind::Allgather => (0..size).flat_map(|from| of(&[from], 0..count)).collect(),
            _ => (0..size).flat_map(|from| of(&[from], rank * count..(rank + 1) * count)).collect(),
        }
    };
    let mut ranks = Vec::from_iter((0..size).map(|rank| {
        let levels = levels(&tree(rank));
        let problem = Problem { signature: &signature, blocks: &blocks, in_place, rank, size, levels: &levels };
        let own = Vec::from_iter(
            (0..if kind == Kind::Alltoall { size * count } else { count }).map(|index| Some((vec![rank], index))),
        );
        let receive = if in_place && reduces { own.clone() } else { vec![None; expected(rank).len()] };
        let chunk = if problem.needs_scratch() { count.min(capacity * levels[0].widest / ELEMENT) } else { 0 };
        Rank { steps: problem.steps(capacity).into(), areas: [own, receive, vec![None; chunk]], levels }
    }));
    let (mut links, capacities) = (Links::new(), capacities(&ranks[0].levels, capacity));
    // Each rank runs as far ahead as it can.
    let mut advance = |(index, rank): (usize, &mut Rank)| {
        std::iter::from_fn(|| rank.try_step(index, &mut links, &capacities)).count()
    };
    while ranks.iter_mut().enumerate().map(&mut advance).sum::<usize>() > 0 {}
    assert!(links.values().all(VecDeque::is_empty));
    for (index, rank) in ranks.iter().enumerate() {
        assert!(
            rank.steps.is_empty() && rank.areas[1] == expected(index),
            "rank {index}: {kind:?} of {count} on {nodes:?}"
        );
    }
}

#[test]
fn steps_give_each_rank_its_result_in_order() {
    let mut random = fastrand::Rng::with_seed(14);
    let by_node = |sizes: &[usize]| Vec::from_iter(sizes.iter().enumerate().flat_map(|(node, &size)| vec![node; size]));
    let mut placements = Vec::from_iter([1, 2, 3, 5, 8, 16, 17, 35].map(|size| vec![0; size]));
    placements
        .extend([&[1, 1][..], &[4, 4], &[3, 1], &[8, 8, 2], &[1; 19], &[2; 18], &[16, 16], &[20, 3]].map(by_node));
    placements.push(vec![0, 1, 2, 0, 1, 2, 1]);
    for nodes in placements {
        let kinds =
            [Kind::Allreduce, Kind::Reduce, Kind::ReduceScatter, Kind::Broadcast, Kind::Allgather, Kind::Alltoall];
        for (index, kind) in kinds.into_iter().enumerate().take(if nodes.len() > MOST_MEMBERS { 3 } else { 6 }) {
            let longest = if index > 3 {
                100
            } else if nodes.len() > 8 {
                600
            } else {
                1700
            };
            [1, 33, random.usize(34..100), longest]
                .into_iter()
                .for_each(|count| check(&nodes, kind, count, &mut random));
        }
    }
}

#[test]
fn links_grow_with_the_logarithm_of_the_size() {
    let levels = levels(&Tree::new(100_000, 0, |rank| rank / 8));
    assert_eq!((levels.len(), levels.iter().map(|level| level.peers().len()).sum::<usize>() <= 7 + 4 * 15), (5, true));
}
