//! The hierarchy of a device collective: cliques within nodes, and above them cliques of those that hold the same share.
//!
//! Each level cuts its ranks into groups. The first few of each group, the *holders*, each take one share of the group's
//! result to the next level, where they meet the other groups' holders of that share.

use std::ops::Range;

use crate::comm::Tree;
use crate::copy::reduce::MOST_JOBS;

/// The largest clique.
pub(super) const MOST_MEMBERS: usize = MOST_JOBS;

/// One rank's view of a level.
#[derive(Debug)]
pub(super) struct Level {
    /// The ranks of its clique, in the order of their operands. There are none if it does not get this far.
    pub members: Vec<usize>,
    /// Itself among them.
    pub own: usize,
    /// The size of the level's smallest group.
    pub holders: usize,
    /// That of its largest.
    pub widest: usize,
}

impl Level {
    /// The other members, in order of rank, which is that of their links.
    pub fn peers(&self) -> Vec<usize> {
        let mut peers = Vec::from_iter(self.others().map(|member| self.members[member]));
        peers.sort_unstable();
        peers
    }

    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.own;
        (0..self.members.len()).filter(move |&member| member != own)
    }

    /// The number of another member's link.
    pub fn link(&self, member: usize) -> usize {
        self.others().filter(|&other| self.members[other] < self.members[member]).count()
    }
}

/// The fewest nearly equal groups that are small enough.
fn groups(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let count = range.len().div_ceil(MOST_MEMBERS);
    let bound = move |index: usize| range.start + range.len() * index / count;
    (0..count).map(move |index| bound(index)..bound(index + 1))
}

/// All ranks have equally many levels, with equally many holders. The last has one group.
pub(super) fn levels(tree: &Tree) -> Vec<Level> {
    let (mut ranks, mut own) = (Vec::from_iter((0..tree.size()).map(|at| tree.rank_at(at))), Some(tree.position));
    let mut cut = Vec::from_iter(tree.nodes.windows(2).flat_map(|node| groups(node[0]..node[1])));
    let mut levels = Vec::new();
    loop {
        let [holders, widest] =
            [usize::min, usize::max].map(|pick| cut.iter().map(Range::len).reduce(pick).unwrap_or(1));
        let place = own.and_then(|own| cut.iter().position(|group| group.contains(&own)).zip(Some(own)));
        let (members, index) =
            place.map_or((Vec::new(), 0), |(group, own)| (ranks[cut[group].clone()].to_vec(), own - cut[group].start));
        levels.push(Level { members, own: index, holders, widest });
        if cut.len() == 1 {
            return levels;
        }
        own = place.filter(|_| index < holders).map(|(group, _)| group);
        ranks = cut.iter().map(|group| ranks[group.start + index.min(holders - 1)]).collect();
        cut = groups(0..ranks.len()).collect();
    }
}
