//! Makes a call of the oracle's on an endpoint.

use std::ops::Range;

use selvedge::{Endpoint, Layout, Operator, Pending};

use crate::job::Array;
use crate::oracle::{Call, Kind, Rule};

/// What lies between the elements of a strided buffer.
const GAP: i64 = -99;

/// What one rank can choose for itself, for the send and the receive buffer.
#[derive(Clone, Copy, Debug)]
pub struct Style {
    pub strides: [usize; 2],
    pub on_host: [bool; 2],
    pub blocks: bool,
}

impl Style {
    pub const STARTED: Style = Style { strides: [1; 2], on_host: [false; 2], blocks: false };

    pub const BLOCKING: Style = Style { blocks: true, ..Style::STARTED };

    pub fn draw(random: &mut fastrand::Rng) -> Self {
        let (strides, on_host) = ([(); 2].map(|()| 1 + random.usize(..4) / 3), [(); 2].map(|()| random.u8(..6) == 0));
        Style { strides, on_host, blocks: random.bool() }
    }
}

/// A call that has been made, and checks its result once it has ended.
pub struct Made {
    call: Call,
    style: Style,
    rank: usize,
    finish: Box<dyn FnOnce() -> Array<i64>>,
}

impl Made {
    pub fn check(self) {
        let (all, stride) = ((self.finish)().to_vec(), self.style.strides[1]);
        assert!(all.iter().enumerate().all(|(at, &value)| at % stride == 0 || value == GAP), "{:?}", self.call);
        self.call.check(self.rank, &Vec::from_iter(all.into_iter().step_by(stride)), &self.style);
    }
}

fn later<T: 'static>(
    pending: Pending<T>,
    pick: impl FnOnce(T) -> Array<i64> + 'static,
) -> Box<dyn FnOnce() -> Array<i64>> {
    Box::new(move || pick(pending.finish().unwrap()))
}

fn strided(elements: &Range<usize>, stride: usize) -> Layout {
    let layout = Layout::of::<i64>().vector(elements.len(), 1, stride as i64).unwrap();
    layout.shifted((8 * stride * elements.start) as i64).unwrap()
}

pub fn make(endpoint: &Endpoint, call: Call, style: Style) -> Made {
    let (rank, root) = (endpoint.rank(), call.root);
    let buffer = |side: usize, values: Vec<i64>| {
        let (stride, layout) = (style.strides[side], strided(&(0..values.len()), style.strides[side]));
        // A device allocation cannot be empty.
        let home = if style.on_host[side] || values.is_empty() { &endpoint.on_host() } else { endpoint };
        (Array::new(home, values.into_iter().flat_map(|value| [value, GAP].into_iter().take(stride))), layout)
    };
    let ((send, from), (mut receive, to)) = (buffer(0, call.sent(rank)), buffer(1, call.initial(rank)));
    let (sends, receives) = (call.send_blocks(rank), call.receive_blocks(rank));
    let operator = match call.rule {
        Rule::BuiltIn(op) => op.into(),
        rule @ Rule::Commutative => Operator::commutative(move |a, b| rule.apply(a, b)),
        rule @ Rule::Ordered => Operator::ordered(move |a, b| rule.apply(a, b)),
    };
    macro_rules! either {
        ($blocking:expr, $started:expr, $pick:expr) => {
            if style.blocks {
                $blocking.unwrap();
                Box::new(move || receive) as Box<dyn FnOnce() -> _>
            } else {
                later($started.unwrap(), $pick)
            }
        };
    }
    macro_rules! two {
        ($blocking:ident, $start:ident $(, $argument:expr)*) => {
            either!(
                endpoint.$blocking((&send, &from), (&mut receive, &to) $(, $argument)*),
                endpoint.$start((send, from), (receive, to) $(, $argument)*),
                |(_, receive)| receive
            )
        };
    }
    macro_rules! one {
        ($blocking:ident, $start:ident, $last:expr) => {
            either!(endpoint.$blocking((&mut receive, &to), $last), endpoint.$start((receive, to), $last), |own| own)
        };
    }
    let counts = Vec::from_iter(sends.iter().map(Range::len));
    let finish = match call.kind {
        Kind::Barrier => either!(endpoint.barrier(), endpoint.start_barrier(), move |()| receive),
        Kind::Broadcast => one!(broadcast, start_broadcast, root),
        Kind::Reduce => two!(reduce, start_reduce, operator, root),
        Kind::Allreduce => two!(allreduce, start_allreduce, operator),
        Kind::AllreduceInPlace => one!(allreduce_in_place, start_allreduce_in_place, operator),
        Kind::ReduceScatterBlock => two!(reduce_scatter_block, start_reduce_scatter_block, operator),
        Kind::ReduceScatter => two!(reduce_scatter, start_reduce_scatter, &counts, operator),
        Kind::Scan => two!(scan, start_scan, operator),
        Kind::Exscan => two!(exscan, start_exscan, operator),
        Kind::Gather => two!(gather, start_gather, root),
        Kind::Gatherv => two!(gatherv, start_gatherv, &receives, root),
        Kind::Scatter => two!(scatter, start_scatter, root),
        Kind::Scatterv => two!(scatterv, start_scatterv, &sends, root),
        Kind::Allgather => two!(allgather, start_allgather),
        Kind::Allgatherv => two!(allgatherv, start_allgatherv, &receives),
        Kind::Alltoall => two!(alltoall, start_alltoall),
        Kind::Alltoallv => two!(alltoallv, start_alltoallv, &sends, &receives),
        Kind::Alltoallw => {
            let [from, to] = [(sends, 0), (receives, 1)]
                .map(|(blocks, side)| Vec::from_iter(blocks.iter().map(|block| strided(block, style.strides[side]))));
            either!(
                endpoint.alltoallw(&send, &mut receive, &from, &to),
                endpoint.start_alltoallw(send, receive, &from, &to),
                |(_, receive)| receive
            )
        }
    };
    Made { call, style, rank, finish }
}

/// One thread makes the call on all these endpoints.
pub fn make_on_all(endpoints: &[Endpoint], call: Call) {
    Vec::from_iter(endpoints.iter().map(|endpoint| make(endpoint, call, Style::STARTED)))
        .into_iter()
        .for_each(Made::check);
}
