//! The node-aware tree of a communicator, for recursive doubling: up, across a butterfly, and down.
//!
//! Ranks are given positions in order of node, and those are cut into a power of two of groups. Each group gathers up a
//! binary tree, nodes first. The groups' leaders exchange across a butterfly, and the result goes down the trees again.
//! Every merge joins two adjacent ranges of positions.

use std::ops::Range;

/// The most leaders when there is one node. More would save few steps and cost many messages.
const MOST_GROUPS_IN_NODE: usize = 16;

type Subtree = Range<usize>;

/// A set of positions.
#[derive(Clone, Debug)]
pub(crate) enum Positions {
    Within(Range<usize>),
    Outside(Range<usize>),
    /// The groups whose numbers leave `remainder` when divided by `divisor`.
    Groups {
        divisor: usize,
        remainder: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Leg {
    Up,
    Across,
    Down,
}

/// One message of a round, as one of its two ends sees it.
#[derive(Clone, Debug)]
pub(crate) struct Hop {
    /// Which of this rank's [`peers`](Tree::peers) is at the other end.
    pub edge: usize,
    pub peer: usize,
    pub sends: bool,
    pub leg: Leg,
    /// Whether the peer has an earlier position than this rank.
    pub peer_is_first: bool,
    /// Whatever goes from any of these to any of those takes this hop.
    pub sources: Positions,
    pub destinations: Positions,
}

impl Hop {
    /// A rank's part of a wrapping sum over all ranks, once this hop has brought `theirs`.
    #[inline]
    pub fn add_up(&self, own: u64, theirs: u64) -> u64 {
        if self.leg == Leg::Down { theirs } else { own.wrapping_add(theirs) }
    }
}

/// One rank's view of the tree.
#[derive(Debug)]
pub(crate) struct Tree {
    /// The rank at each position, unless they are in order of rank.
    ranks: Option<Vec<u32>>,
    /// The first position of each node, and then the size.
    pub nodes: Vec<usize>,
    /// The same for the groups.
    groups: Vec<usize>,
    pub position: usize,
    pub peers: Vec<usize>,
    pub hops: Vec<Hop>,
}

impl Tree {
    pub fn new(size: usize, rank: usize, node_of: impl Fn(usize) -> usize) -> Self {
        let mut line: Vec<(usize, u32)> = (0..size).map(|rank| (node_of(rank), rank as u32)).collect();
        if !line.is_sorted() {
            line.sort_unstable();
        }
        let nodes = Vec::from_iter((0..=size).filter(|&at| at % size == 0 || line[at - 1].0 != line[at].0));
        let ranks: Vec<u32> = line.into_iter().map(|(_, rank)| rank).collect();
        let ranks = (!ranks.is_sorted()).then_some(ranks);
        let units = if nodes.len() > 2 { nodes.len() - 1 } else { size };
        let count = 1 << if nodes.len() > 2 { units } else { size.min(MOST_GROUPS_IN_NODE) }.ilog2();
        let start = |unit| if nodes.len() > 2 { nodes[unit] } else { unit };
        let groups = (0..=count).map(|group| start(group * units / count)).collect();
        let mut tree = Tree { ranks, nodes, groups, position: 0, peers: Vec::new(), hops: Vec::new() };
        tree.position = tree.position_of(rank);
        tree.lay_hops();
        tree
    }

    fn lay_hops(&mut self) {
        let (parent, children) = self.family();
        for child in &children {
            self.join(Leg::Up, false, child.start, child.clone());
        }
        if let Some((parent, own)) = parent {
            self.join(Leg::Up, true, parent, own.clone());
            self.join(Leg::Down, false, parent, own);
        } else {
            (0..self.group_count().ilog2()).for_each(|level| self.cross(1 << level));
        }
        for child in children.into_iter().rev() {
            self.join(Leg::Down, true, child.start, child);
        }
    }

    /// This rank's parent with its own subtree, and its children's subtrees from the nearest on.
    fn family(&self) -> (Option<(usize, Subtree)>, Vec<Subtree>) {
        let (group, mut parent, mut children) = (self.group_of(self.position), None, Vec::new());
        let (mut start, mut end) = (self.groups[group], self.groups[group + 1]);
        while end - start > 1 {
            let next_node = self.nodes[self.node_of(start) + 1];
            let middle = if next_node < end { next_node } else { (start + end).div_ceil(2) };
            if self.position == start {
                children.insert(0, middle..end);
            } else if self.position == middle {
                parent = Some((start, middle..end));
            }
            if self.position < middle { end = middle } else { start = middle }
        }
        (parent, children)
    }

    /// Adds a hop between a subtree and its parent.
    fn join(&mut self, leg: Leg, sends: bool, peer: usize, subtree: Range<usize>) {
        let (within, outside) = (Positions::Within(subtree.clone()), Positions::Outside(subtree));
        let (sources, destinations) = if leg == Leg::Up { (within, outside) } else { (outside, within) };
        self.add(leg, sends, peer, sources, destinations);
    }

    /// Adds the exchange with the leader whose group's number differs in `bit`.
    fn cross(&mut self, bit: usize) {
        let own = self.group_of(self.position);
        for (sends, from) in [(true, own), (false, own ^ bit)] {
            let first = from - from % bit;
            let sources = Positions::Within(self.groups[first]..self.groups[first + bit]);
            let destinations = Positions::Groups { divisor: 2 * bit, remainder: (from ^ bit) % (2 * bit) };
            self.add(Leg::Across, sends, self.groups[own ^ bit], sources, destinations);
        }
    }

    fn add(&mut self, leg: Leg, sends: bool, position: usize, sources: Positions, destinations: Positions) {
        let (peer, peer_is_first) = (self.rank_at(position), position < self.position);
        let edge = self.peers.iter().position(|&known| known == peer).unwrap_or_else(|| {
            self.peers.push(peer);
            self.peers.len() - 1
        });
        self.hops.push(Hop { edge, peer, sends, leg, peer_is_first, sources, destinations });
    }

    pub fn size(&self) -> usize {
        self.nodes[self.nodes.len() - 1]
    }

    pub fn spans_nodes(&self) -> bool {
        self.nodes.len() > 2
    }

    pub fn group_count(&self) -> usize {
        self.groups.len() - 1
    }

    pub fn is_in_rank_order(&self) -> bool {
        self.ranks.is_none()
    }

    pub fn rank_at(&self, position: usize) -> usize {
        self.ranks.as_ref().map_or(position, |ranks| ranks[position] as usize)
    }

    pub fn position_of(&self, rank: usize) -> usize {
        self.ranks.as_ref().and_then(|ranks| ranks.iter().position(|&other| other as usize == rank)).unwrap_or(rank)
    }

    pub fn node_of(&self, position: usize) -> usize {
        self.nodes.partition_point(|&start| start <= position) - 1
    }

    fn group_of(&self, position: usize) -> usize {
        self.groups.partition_point(|&start| start <= position) - 1
    }

    /// The positions of a set, in order, as ranges.
    pub fn stretches(&self, positions: &Positions) -> Vec<Range<usize>> {
        match *positions {
            Positions::Within(ref range) => vec![range.clone(); 1],
            Positions::Outside(ref range) => vec![0..range.start, range.end..self.size()],
            Positions::Groups { divisor, remainder } => {
                self.groups.windows(2).skip(remainder).step_by(divisor).map(|ends| ends[0]..ends[1]).collect()
            }
        }
    }

    pub fn contains(&self, positions: &Positions, position: usize) -> bool {
        self.stretches(positions).iter().any(|stretch| stretch.contains(&position))
    }
}
