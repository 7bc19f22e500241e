//! Which collectives are timed, on sums and blocks of `f32`, and on sums of halves.

use half::{bf16, f16};
use selvedge::Memory;

use crate::bench::Options;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    Scan,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Alltoallv,
}

const KINDS: [(Kind, &str); 10] = [
    (Kind::Broadcast, "broadcast"),
    (Kind::Reduce, "reduce"),
    (Kind::Allreduce, "allreduce"),
    (Kind::ReduceScatter, "reduce-scatter"),
    (Kind::Scan, "scan"),
    (Kind::Gather, "gather"),
    (Kind::Scatter, "scatter"),
    (Kind::Allgather, "allgather"),
    (Kind::Alltoall, "alltoall"),
    (Kind::Alltoallv, "alltoallv"),
];
const ON_DEVICE: [Kind; 6] =
    [Kind::Allreduce, Kind::ReduceScatter, Kind::Allgather, Kind::Broadcast, Kind::Reduce, Kind::Alltoall];
const SMALL: usize = 64 << 10;
/// `bf16` has every whole number up to this.
const EXACT_IN_HALVES: usize = 256;

#[derive(Clone, Copy)]
pub enum Element {
    F32,
    F16,
    Bf16,
}

impl Element {
    /// What each rank holds at each index of a set: small whole numbers, whose sums are exact in any order.
    pub fn values(self, size: usize, set: usize) -> impl Fn(usize, usize) -> f32 {
        let period = if let Element::F32 = self { 4093 } else { (EXACT_IN_HALVES / size - 1) | 1 };
        move |rank, index| (1 + (rank * 1009 + set * 17 + index) % period) as f32
    }

    /// So many words of 4 bytes, filled with elements.
    pub fn words(self, len: usize, value: impl Fn(usize) -> f32) -> Vec<u32> {
        let pair = |word: usize| [2 * word, 2 * word + 1].map(&value);
        let word = |word| match self {
            Element::F32 => value(word).to_bits(),
            Element::F16 => bytemuck::cast(pair(word).map(f16::from_f32)),
            Element::Bf16 => bytemuck::cast(pair(word).map(bf16::from_f32)),
        };
        (0..len).map(word).collect()
    }
}

pub struct Case {
    pub name: String,
    pub group: &'static str,
    pub kind: Kind,
    /// Only an allreduce takes halves.
    pub element: Element,
    /// The words of 4 bytes in one rank's block.
    pub count: usize,
    /// Whether each call has the next rank as its root. With one root, a call can start before the last has ended.
    pub rotates: bool,
    /// On how many streams equal parts of the buffer are reduced at once.
    pub streams: usize,
}

fn size_name(bytes: usize) -> String {
    let unit = [(1 << 20, "M"), (1 << 10, "K")].into_iter().find(|(unit, _)| bytes.is_multiple_of(*unit));
    unit.map_or(bytes.to_string(), |(unit, letter)| format!("{}{letter}", bytes / unit))
}

impl Case {
    fn new((kind, name): (Kind, &str), bytes: usize) -> Self {
        let (name, group) =
            (format!("{name}-{}", size_name(bytes)), if bytes <= SMALL { "up to 64 KiB" } else { "larger" });
        Case { name, group, kind, element: Element::F32, count: bytes / size_of::<f32>(), rotates: true, streams: 1 }
    }

    pub fn bytes(&self) -> usize {
        self.count * size_of::<f32>()
    }

    /// The bytes before a rank's block.
    pub fn block(&self, rank: usize) -> u64 {
        (rank * self.bytes()) as u64
    }

    /// The lengths of the send and the receive buffer.
    pub fn lengths(&self, size: usize) -> [usize; 2] {
        match self.kind {
            Kind::ReduceScatter | Kind::Scatter => [size, 1],
            Kind::Gather | Kind::Allgather => [1, size],
            Kind::Alltoall | Kind::Alltoallv => [size, size],
            _ => [1, 1],
        }
        .map(|blocks| blocks * self.count)
    }

    /// What a call leaves at `index` of a receive buffer that held the rank's own values.
    pub fn expected(&self, value: impl Fn(usize, usize) -> f32, [rank, root, size]: [usize; 3], index: usize) -> f32 {
        let (block, within) = (index / self.count, index % self.count);
        let sum = |ranks: usize, index| (0..ranks).map(|rank| value(rank, index)).sum();
        match self.kind {
            Kind::Reduce | Kind::Gather if rank != root => value(rank, index),
            Kind::Barrier | Kind::Broadcast => value(root, index),
            Kind::Reduce | Kind::Allreduce => sum(size, index),
            Kind::ReduceScatter => sum(size, rank * self.count + index),
            Kind::Scan => sum(rank + 1, index),
            Kind::Gather | Kind::Allgather => value(block, within),
            Kind::Scatter => value(root, rank * self.count + index),
            Kind::Alltoall | Kind::Alltoallv => value(block, rank * self.count + within),
        }
    }
}

pub fn all(options: &Options, memory: Memory, size: usize) -> Vec<Case> {
    let cases = if memory == Memory::Host { on_host(options, size) } else { on_device(options) };
    cases.into_iter().filter(|case| options.wants(&case.name, memory)).collect()
}

fn on_host(options: &Options, size: usize) -> Vec<Case> {
    let sizes: &[usize] =
        if options.quick { &[8, 128 << 10] } else { &[8, 128, 1 << 10, 8 << 10, SMALL, 1 << 20, 16 << 20] };
    let mut cases = vec![Case { name: "barrier".into(), ..Case::new((Kind::Barrier, ""), 0) }];
    cases.extend(KINDS.into_iter().flat_map(|kind| sizes.iter().map(move |&bytes| Case::new(kind, bytes))));
    for kind in [(Kind::Broadcast, "broadcast-one-root"), (Kind::Reduce, "reduce-one-root")] {
        let small = sizes.iter().filter(|&&bytes| bytes <= SMALL);
        cases.extend(small.map(|&bytes| Case { rotates: false, ..Case::new(kind, bytes) }));
    }
    cases.extend(random(options, &KINDS, 4));
    for (element, group) in
        [(Element::Bf16, "bf16"), (Element::F16, "f16")].into_iter().filter(|_| size <= EXACT_IN_HALVES)
    {
        let name = format!("allreduce-{group}");
        cases.extend(sizes.iter().map(|&bytes| Case { element, group, ..Case::new((Kind::Allreduce, &name), bytes) }));
    }
    cases
}

fn random(options: &Options, kinds: &[(Kind, &str)], cases: usize) -> Vec<Case> {
    let mut random = fastrand::Rng::with_seed(options.seed);
    let case = |_| {
        let (kind, count) = (kinds[random.usize(..kinds.len())], 2f64.powf(14.0 * random.f64()) as usize);
        let case = Case::new(kind, count * size_of::<f32>());
        Case { name: format!("random-{}", case.name), ..case }
    };
    (0..cases).map(case).collect()
}

/// Those with a target come first, since a run may be cut short.
fn on_device(options: &Options) -> Vec<Case> {
    let kinds = Vec::from_iter(ON_DEVICE.iter().filter_map(|&kind| KINDS.into_iter().find(|known| known.0 == kind)));
    let sizes = |kind| -> &[usize] {
        match kind {
            Kind::Allreduce => &[8, 128, 1 << 10, 8 << 10, SMALL, 256 << 10, 1 << 20, 16 << 20, 100 << 20],
            _ => &[8, 8 << 10, SMALL, 1 << 20, 16 << 20],
        }
    };
    let mut cases =
        Vec::from_iter(kinds.iter().flat_map(|&kind| sizes(kind.0).iter().map(move |&bytes| Case::new(kind, bytes))));
    cases.retain(|case| options.admits(&case.name, case.bytes() < SMALL));
    cases.extend(random(options, &kinds, 3));
    let sizes: &[usize] = if options.quick { &[256 << 10] } else { &[1 << 20, 16 << 20, 256 << 20] };
    let case = |bytes, streams| {
        let case = Case::new((Kind::Allreduce, "allreduce"), bytes);
        Case { name: format!("{}-s{streams}", case.name), group: "on streams", streams, ..case }
    };
    cases.extend(sizes.iter().flat_map(|&bytes| [1, 2, 8].map(|streams| case(bytes, streams))));
    cases
}
