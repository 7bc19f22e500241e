//! Algorithm selection for dense collectives. The choice rests only on what all ranks have in common.

mod circulant;
mod routing;
#[cfg(test)]
mod tests;
mod tree_reduce;

use std::ops::Range;

use self::routing::BlockRouting;
use super::operator::OperatorKind;
use super::schedule::{Area, Schedule, ScheduleBuilder, Segment};
use super::signature::{CallSignature, Kind};
use crate::comm::{LONGEST_TREE_MESSAGE, Tree};

/// Whether the blocks go straight from rank to rank, in place of a schedule.
#[inline]
pub(super) fn is_pairwise(signature: &CallSignature, tree: &Tree) -> bool {
    let size = tree.size();
    match signature.kind {
        Kind::Gatherv | Kind::Scatterv | Kind::Alltoallv | Kind::Alltoallw => true,
        Kind::Gather | Kind::Scatter => signature.bytes.saturating_mul(size - 1) > LONGEST_TREE_MESSAGE,
        // A leader passes on half of all that its group sends.
        Kind::Alltoall => signature.bytes.saturating_mul(size * size) > 2 * LONGEST_TREE_MESSAGE * tree.group_count(),
        _ => false,
    }
}

/// The schedule for a call. That of a pairwise one is empty.
pub(super) fn schedule(signature: &CallSignature, blocks: &[Range<usize>], in_place: bool, tree: &Tree) -> Schedule {
    let mut builder = ScheduleBuilder::new(tree, signature.operator);
    match signature.kind {
        _ if is_pairwise(signature, tree) => return Schedule::default(),
        Kind::Barrier => {}
        _ if signature.operator.is_some() => reduction(&mut builder, signature, blocks, in_place),
        _ => movement(&mut builder, signature, blocks),
    }
    builder.finish()
}

/// The bytes of one rank's block.
fn block(blocks: &[Range<usize>], equal: usize, rank: usize) -> Range<usize> {
    blocks.get(rank).cloned().unwrap_or(rank * equal..(rank + 1) * equal)
}

fn reduction(builder: &mut ScheduleBuilder, signature: &CallSignature, blocks: &[Range<usize>], in_place: bool) {
    let (tree, CallSignature { kind, bytes, .. }) = (builder.tree, *signature);
    let (rank, size) = (tree.rank_at(tree.position), tree.size());
    let own = Segment::start_of(if in_place { Area::Receive } else { Area::Send }, bytes);
    let result = Segment::start_of(Area::Receive, bytes);
    let is_ordered =
        signature.operator.is_some_and(OperatorKind::is_ordered) || matches!(kind, Kind::Scan | Kind::Exscan);
    let by_rank = (is_ordered && !tree.is_in_rank_order()).then(|| Tree::new(size, rank, |_| 0));
    let is_large = bytes > LONGEST_TREE_MESSAGE;
    if is_large || by_rank.is_some() {
        builder.skip_agreement();
    }
    let (ordered_tree, splits) = (by_rank.as_ref().unwrap_or(tree), is_large && !is_ordered && size > 1);
    let share = |rank| block(blocks, bytes / size, rank);
    let own_share = Segment::start_of(Area::Receive, share(rank).len());
    match kind {
        Kind::Scan | Kind::Exscan => tree_reduce::scan(builder, ordered_tree, own, result, kind == Kind::Scan),
        Kind::Allreduce if splits => circulant::allreduce(builder, own, result, signature.element.size()),
        Kind::ReduceScatter if splits && !tree.spans_nodes() => {
            circulant::reduce_scatter(builder, own, own_share, share);
        }
        Kind::ReduceScatter if splits => {
            let total = builder.scratch(bytes);
            circulant::allreduce(builder, own, total, signature.element.size());
            builder.copy(total.part(share(rank)), own_share);
        }
        Kind::ReduceScatter => tree_reduce::reduce_scatter(builder, ordered_tree, own, own_share, share),
        _ => {
            let result = signature.root.is_none_or(|root| root == rank).then_some(result);
            tree_reduce::reduce(
                builder,
                ordered_tree,
                own,
                signature.root.map(|root| ordered_tree.position_of(root)),
                result,
            );
        }
    }
}

fn movement(builder: &mut ScheduleBuilder, signature: &CallSignature, blocks: &[Range<usize>]) {
    let (tree, CallSignature { kind, bytes, .. }) = (builder.tree, *signature);
    let root = signature.root.map(|root| tree.position_of(root));
    let (source, destination) = if kind == Kind::Gather { (None, root) } else { (root, None) };
    let slot = |rank| if source.is_some() { 0..bytes } else { block(blocks, bytes, rank) };
    let is_large = match kind {
        Kind::Broadcast => bytes > LONGEST_TREE_MESSAGE,
        Kind::Allgather => bytes * (tree.size() - 1) > LONGEST_TREE_MESSAGE,
        Kind::Allgatherv => {
            let sizes = blocks.iter().map(Range::len);
            sizes.clone().sum::<usize>() - sizes.min().unwrap_or(0) > LONGEST_TREE_MESSAGE
        }
        _ => false,
    };
    if is_large {
        builder.skip_agreement();
    }
    if is_large && kind == Kind::Allgather && !tree.spans_nodes() {
        return circulant::allgather(builder, bytes);
    }
    let is_personal = matches!(kind, Kind::Scatter | Kind::Alltoall);
    routing::route(
        builder,
        BlockRouting { source, destination, is_personal, keeps_own: kind != Kind::Broadcast, slot: &slot },
    );
}
