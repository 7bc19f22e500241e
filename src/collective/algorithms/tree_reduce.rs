//! Reductions and scans in one pass over a tree. Operands are combined in order of position, so every rank that
//! computes a value gets the same bits, and operators need not commute.

use std::ops::Range;

use crate::collective::operator::OperatorKind;
use crate::collective::schedule::{Area, ScheduleBuilder, Segment};
use crate::comm::{Hop, Leg, Tree};

/// The two operands of a merge with what a hop brought, in order.
fn in_order(hop: &Hop, own: Segment, arrival: Segment) -> (Segment, Segment) {
    if hop.peer_is_first { (arrival, own) } else { (own, arrival) }
}

/// Reduces to the position `root`, or to all. Those that want the total say where.
pub(super) fn reduce(
    builder: &mut ScheduleBuilder,
    tree: &Tree,
    own: Segment,
    root: Option<usize>,
    result: Option<Segment>,
) {
    let carries = |hop: &Hop| hop.leg == Leg::Up || root.is_none_or(|root| tree.contains(&hop.destinations, root));
    let last = tree.hops.iter().rposition(|hop| !hop.sends);
    let mut sum = own;
    for (index, hop) in tree.hops.iter().enumerate() {
        if hop.sends {
            builder.send_hop(hop, if carries(hop) { sum } else { Segment::EMPTY });
            continue;
        }
        if !carries(hop) {
            builder.receive_hop(hop, 0);
            continue;
        }
        let target = match result.filter(|_| Some(index) == last) {
            Some(result) => result,
            None if sum.area == Area::Scratch && !(hop.peer_is_first && hop.leg == Leg::Across) => sum,
            None => builder.scratch(own.bytes),
        };
        // A sum that only this rank computes, and that is not on its way to another, can be made as the bytes come.
        let is_private = hop.leg == Leg::Up || root.is_some();
        if hop.leg == Leg::Down {
            builder.wait_if_past_agreement();
            builder.receive_hop_into(hop, target);
        } else if is_private && !builder.is_in_agreement() && !builder.operator.is_some_and(OperatorKind::is_ordered) {
            builder.copy(sum, target);
            builder.receive_reduce(hop.peer, target);
            builder.wait();
        } else {
            let (first, second) = in_order(hop, sum, builder.receive_hop(hop, own.bytes));
            builder.combine(target, first, second);
        }
        sum = target;
    }
    result.into_iter().for_each(|result| builder.copy(sum, result));
}

/// Gives each rank its `share` of the total. A hop carries the shortest range that holds its destinations' shares.
pub(super) fn reduce_scatter(
    builder: &mut ScheduleBuilder,
    tree: &Tree,
    own: Segment,
    result: Segment,
    share: impl Fn(usize) -> Range<usize>,
) {
    let payload = |hop: &Hop| {
        let positions = tree.stretches(&hop.destinations).into_iter().flatten();
        let shares = positions.map(|position| share(tree.rank_at(position)));
        let hull = shares.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        hull.filter(|_| hop.leg != Leg::Up).unwrap_or(0..own.bytes)
    };
    let (wanted, last) = (share(tree.rank_at(tree.position)), tree.hops.iter().rposition(|hop| !hop.sends));
    let (mut sum, mut held) = (own, 0..own.bytes);
    let part = |sum: Segment, held: &Range<usize>, part: &Range<usize>| {
        sum.part(part.start - held.start..part.end - held.start)
    };
    for (index, hop) in tree.hops.iter().enumerate() {
        let payload = payload(hop);
        if hop.sends {
            builder.send_hop(hop, part(sum, &held, &payload));
            continue;
        }
        let target = if Some(index) == last && payload == wanted { result } else { builder.scratch(payload.len()) };
        if hop.leg == Leg::Down {
            builder.receive_hop_into(hop, target);
        } else {
            let (first, second) = in_order(hop, part(sum, &held, &payload), builder.receive_hop(hop, payload.len()));
            builder.combine(target, first, second);
        }
        (sum, held) = (target, payload);
    }
    builder.copy(part(sum, &held, &wanted), result);
}

/// A new segment for `first op second`, or the only one of them.
fn joined(builder: &mut ScheduleBuilder, first: Option<Segment>, second: Segment) -> Segment {
    let Some(first) = first else { return second };
    let target = builder.scratch(second.bytes);
    builder.combine(target, first, second);
    target
}

/// The tree's positions must be in order of rank. An exclusive scan leaves the first rank's result alone.
pub(super) fn scan(builder: &mut ScheduleBuilder, tree: &Tree, own: Segment, result: Segment, inclusive: bool) {
    let (gathering, spreading) =
        tree.hops.split_at(tree.hops.iter().rposition(|hop| !hop.sends).map_or(0, |at| at + 1));
    // What precedes each child within this subtree, all of the subtree or of the butterfly so far, and what precedes
    // it.
    let (mut before_children, mut total, mut prefix) = (Vec::new(), own, None);
    for (index, hop) in gathering.iter().enumerate() {
        let is_last = index + 1 + usize::from(hop.sends) == gathering.len();
        // In the last exchange, nothing that follows a rank matters to it.
        let is_idle = is_last && hop.leg == Leg::Across && hop.sends == hop.peer_is_first;
        if hop.sends {
            builder.send_hop(hop, if is_idle { Segment::EMPTY } else { total });
            continue;
        }
        let arrival = builder.receive_hop(hop, if is_idle { 0 } else { own.bytes });
        if hop.leg == Leg::Up {
            before_children.push(total);
        }
        if !is_last {
            let (first, second) = in_order(hop, total, arrival);
            total = joined(builder, Some(first), second);
        }
        prefix = match prefix {
            _ if !hop.peer_is_first => prefix,
            Some(prefix) => Some(joined(builder, Some(arrival), prefix)),
            None if is_last => Some(arrival),
            None => {
                let kept = builder.scratch(own.bytes);
                builder.copy(arrival, kept);
                Some(kept)
            }
        };
    }
    match (prefix, inclusive) {
        (Some(prefix), true) => builder.combine(result, prefix, own),
        (Some(prefix), false) => builder.copy(prefix, result),
        (None, true) => builder.copy(own, result),
        (None, false) => {}
    }
    let prefixes = Vec::from_iter(before_children.into_iter().map(|before| joined(builder, prefix, before)));
    spreading.iter().zip(prefixes.into_iter().rev()).for_each(|(hop, prefix)| builder.send_hop(hop, prefix));
}
