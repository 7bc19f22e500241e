//! Every operator on every type, against arithmetic that is written out here.

use half::{bf16, f16};
use num_complex::Complex;
use selvedge::cudarc::driver::DeviceRepr;
use selvedge::{Endpoint, Layout, Number, Op, Operator, World};
use selvedge_test_support::Case;

use crate::job::{Array, Job, on_threads};
use crate::oracle::OPS;
use crate::{device_jobs, on_jobs};

pub fn cases() -> Vec<Case> {
    let every = |job: &Job| job.case("every_type", |_, all| on_threads(all, every_type));
    let mut cases = Vec::from_iter(device_jobs(&["local-five", "two-hosts-gpus"]).iter().map(every));
    // Older GPUs have a build of their own.
    let older = |job: &Job| every(job).env("CUDA_SIM_CAPABILITY", 70).env("CUDA_SIM_SEED", 3);
    cases.extend(device_jobs(&["local-single-queue"]).iter().map(older));
    cases.extend(on_jobs("means", &["local-host", "local-gpus", "local-mixed"], means));
    cases.extend(device_jobs(&["two-hosts-gpus"]).iter().map(|job| job.case("means", |_, all| on_threads(all, means))));
    cases.push(Case::new("the_mean_of_integers_is_refused", || {
        let endpoint = World::init().unwrap().host_endpoint().unwrap();
        let error = endpoint.allreduce_in_place(&mut [3], Operator::mean()).unwrap_err().to_string();
        assert!(error.contains("the mean needs floating-point numbers, but the elements are I32"), "{error}");
    }));
    cases
}

fn bytes<T: Number>(values: &[T]) -> Vec<u8> {
    bytemuck::cast_slice(values).to_vec()
}

/// `total` takes all ranks' operands in order. Lengths give a tail alone, and whole tiles; the offset spoils alignment.
fn check<T: Number>(
    endpoint: &Endpoint,
    (operator, is_long): (Operator<u8>, bool),
    draw: impl Fn(&mut fastrand::Rng) -> T,
    total: impl Fn(Vec<T>) -> T,
) {
    let two_rounds = is_long.then_some((350_000 / size_of::<T>(), 0));
    for (len, offset) in
        [(3, 0), (2100 / size_of::<T>(), 0), (40, 1 + size_of::<T>() / 2 % 2)].into_iter().chain(two_rounds)
    {
        let operand = |rank: usize, at: usize| draw(&mut fastrand::Rng::with_seed((at * 64 + rank) as u64));
        let own = bytes(&Vec::from_iter((0..len).map(|at| operand(endpoint.rank(), at))));
        let layout = Layout::bytes(own.len() as u64).shifted(offset as i64).unwrap();
        let mut array = Array::new(endpoint, [vec![7; offset], own, vec![7]].concat());
        endpoint.allreduce_in_place((&mut array, &layout), &operator).unwrap();
        let expected =
            Vec::from_iter((0..len).map(|at| total((0..endpoint.size()).map(|rank| operand(rank, at)).collect())));
        assert!(array.to_vec() == [vec![7; offset], bytes(&expected), vec![7]].concat(), "{operator:?}, {len} of them");
    }
}

fn fold<T>(operands: impl IntoIterator<Item = T>, merge: impl FnMut(T, T) -> T) -> T {
    operands.into_iter().reduce(merge).unwrap()
}

fn every_type(endpoint: &Endpoint) {
    macro_rules! integers {
        ($($type:ty)*) => {$(
            for op in OPS {
                let draw = |random: &mut fastrand::Rng| random.u64(..) as $type * <$type>::from(random.u8(..4) > 0);
                check(endpoint, (Operator::untyped(op, <$type>::SCALAR), false), draw, |all| fold(all, |a, b| match op {
                    Op::Sum => a.wrapping_add(b),
                    Op::Product => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::LogicalAnd => (a != 0 && b != 0).into(),
                    Op::LogicalOr => (a != 0 || b != 0).into(),
                    Op::LogicalXor => ((a != 0) != (b != 0)).into(),
                    Op::BitAnd => a & b,
                    Op::BitOr => a | b,
                    Op::BitXor => a ^ b,
                }));
            }
        )*};
    }
    integers!(i8 i16 i32 i64 u8 u16 u32 u64);
    // Rounding shows the order of the operands, and that halves are rounded only once on each level.
    let real = |random: &mut fastrand::Rng| (random.f64() - 0.5) * 2f64.powi(random.i32(-3..4));
    let on_first_node = endpoint.allgather_value(endpoint.split_by_node().unwrap().size()).unwrap()[0];
    macro_rules! floats {
        ($($type:ty, $wide:ty, $narrow:expr, $draw:expr, $ops:expr, $extreme:expr;)*) => {$(
            let (narrow, size): (fn($wide) -> $type, _) = ($narrow, endpoint.size() as f32);
            let level = |op, all: &[$type], divisor| narrow(fold(all.iter().map(|&it| <$wide>::from(it)), |a, b| match op {
                Op::Sum => a + b,
                Op::Product => a * b,
                _ => $extreme(op, a, b),
            }).over(divisor));
            let total = |op, all: Vec<$type>, [first, last]: [f32; 2]| match all.split_at(on_first_node) {
                (_, []) => level(op, &all, first * last),
                (one, other) => level(op, &[level(op, one, first), level(op, other, first)], last),
            };
            for &op in $ops {
                let operator = (Operator::untyped(op, <$type>::SCALAR), op == Op::Sum && <$type>::SCALAR == f32::SCALAR);
                check(endpoint, operator, $draw, |all| total(op, all, [1.0; 2]));
            }
            let headroom = if <$type>::SCALAR == f16::SCALAR { endpoint.size().next_power_of_two() as f32 } else { 1.0 };
            let mean = (Operator::untyped_mean(<$type>::SCALAR), <$type>::SCALAR == bf16::SCALAR);
            check(endpoint, mean, $draw, |all| total(Op::Sum, all, [headroom, size / headroom]));
        )*};
    }
    floats! {
        f16, f32, f16::from_f32, |random| f16::from_f64(real(random)), &OPS[..4], extreme;
        bf16, f32, bf16::from_f32, |random| bf16::from_f64(real(random)), &OPS[..4], extreme;
        f32, f32, |it| it, |random| real(random) as f32, &OPS[..4], extreme;
        f64, f64, |it| it, real, &OPS[..4], extreme;
        Complex<f32>, Complex<f32>, |it| it, |it| Complex::new(real(it) as f32, real(it) as f32), &OPS[..2], |_, a, _| a;
        Complex<f64>, Complex<f64>, |it| it, |it| Complex::new(real(it), real(it)), &OPS[..2], |_, a, _| a;
    }
    let mut values = Array::new(endpoint, [if endpoint.rank() == 1 { f32::NAN } else { 1.0 }]);
    endpoint.allreduce_in_place(&mut values, Op::Max).unwrap();
    assert!(values.to_vec()[0].is_nan());
}

fn extreme<T: PartialOrd>(op: Op, a: T, b: T) -> T {
    if (op == Op::Min) == (b < a) { b } else { a }
}

trait Over {
    fn over(self, count: f32) -> Self;
}

macro_rules! over {
    ($($type:ty, $real:ty;)*) => {$(
        impl Over for $type {
            fn over(self, count: f32) -> Self {
                self / count as $real
            }
        }
    )*};
}
over! { f32, f32; f64, f64; Complex<f32>, f32; Complex<f64>, f64; }

/// The values are exact in any order. Their sum is past the range of `f16`.
fn means(endpoint: &Endpoint) {
    let (rank, size) = (endpoint.rank(), endpoint.size());
    let value = |rank: f32, at: usize| 32768.0 + 1024.0 * (2.0 * rank + (at % 5) as f32);
    let mean = |ranks: usize, at| value((ranks - 1) as f32 / 2.0, at);
    for len in [2 * size, 20_000 * size] {
        let own = Vec::from_iter((0..len).map(|at| value(rank as f32, at)));
        let expected = Vec::from_iter((0..len).map(|at| mean(size, at)));
        assert_eq!(averaged(endpoint, &own, |it| it), expected);
        let halves = Vec::from_iter(own.iter().flat_map(|&it| f16::from_f32(it).to_ne_bytes()));
        let mut halves = Array::new(endpoint, halves);
        endpoint.allreduce_in_place(&mut halves, Operator::untyped_mean(f16::SCALAR)).unwrap();
        assert!(
            halves
                .to_vec()
                .as_chunks()
                .0
                .iter()
                .map(|&it| f16::from_ne_bytes(it).to_f32())
                .eq(expected.iter().copied())
        );

        let (send, mut share) = (Array::new(endpoint, own), Array::new(endpoint, vec![0.0; len / size]));
        endpoint.reduce_scatter_block(&send, &mut share, Operator::mean()).unwrap();
        assert_eq!(share.to_vec(), expected[rank * len / size..][..len / size]);
    }
    let (send, mut prefix) = (Array::new(endpoint, [f64::from(value(rank as f32, 0))]), Array::new(endpoint, [0.0]));
    endpoint.scan(&send, &mut prefix, Operator::mean()).unwrap();
    assert_eq!(prefix.to_vec(), [f64::from(mean(rank + 1, 0))]);
    endpoint.exscan(&send, &mut prefix, Operator::mean()).unwrap();
    assert_eq!(prefix.to_vec(), [f64::from(mean(rank.max(1), 0))]);
    endpoint.reduce(&send, &mut prefix, Operator::mean(), 1).unwrap();
    assert_eq!(prefix.to_vec(), [f64::from(mean(if rank == 1 { size } else { rank.max(1) }, 0))]);
    // Past the calls after which a host takes its inline path.
    (0..20).for_each(|_| assert_eq!(averaged(endpoint, &[2.0 * rank as f32], f64::from), [size as f64 - 1.0]));
}

fn averaged<T: Number + DeviceRepr>(endpoint: &Endpoint, own: &[f32], convert: fn(f32) -> T) -> Vec<T> {
    let mut array = Array::new(endpoint, own.iter().copied().map(convert));
    endpoint.allreduce_in_place(&mut array, Operator::mean()).unwrap();
    array.to_vec()
}
