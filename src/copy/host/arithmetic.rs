//! Combining adjacent elements, for every scalar and operator.
#![allow(unsafe_code)]

use std::cmp::Ordering;

use half::{bf16, f16};
use num_complex::Complex;

use super::halves::{self, Build};
use crate::copy::{Combine, Located, Op, Pick, Scalar};

/// Moves or combines `bytes` adjacent bytes: `(to, from, bytes)`. The ranges are disjoint, and need no alignment.
pub(super) type Apply = unsafe fn(*mut u8, *const u8, usize);

/// Combines adjacent elements: `to = to op from`. [`Op::check`] must have passed.
///
/// # Safety
/// Both ranges must be valid and disjoint. They need no alignment.
#[inline]
pub(crate) unsafe fn reduce(op: Op, scalar: Scalar, to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { select(Combine::Reduce(op, scalar))(to, from, bytes) }
}

/// # Safety
/// As for [`Apply`].
#[inline(always)]
pub(super) unsafe fn each<T: Copy>(to: *mut u8, from: *const u8, bytes: usize, merge: impl Fn(T, T) -> T) {
    let (to, from) = (to.cast::<T>(), from.cast::<T>());
    for index in 0..bytes / size_of::<T>() {
        // SAFETY: the element lies in both ranges.
        unsafe {
            to.add(index).write_unaligned(merge(to.add(index).read_unaligned(), from.add(index).read_unaligned()))
        }
    }
}

/// The loop for one element type and expression. `wide` adds a build for wide vectors.
macro_rules! apply {
    ($type:ty, $merge:expr) => {
        // SAFETY: the promise made for an `Apply`.
        (|to, from, bytes| unsafe { each::<$type>(to, from, bytes, $merge) }) as Apply
    };
    (wide $type:ty, $merge:expr) => {{
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
        unsafe fn wide(to: *mut u8, from: *const u8, bytes: usize) {
            // SAFETY: the promise made for an `Apply`.
            unsafe { each::<$type>(to, from, bytes, $merge) }
        }
        if has_wide_vectors() { wide as Apply } else { apply!($type, $merge) }
    }};
}

macro_rules! integer {
    ($op:expr, $signed:expr, $int:ty, $unsigned:ty) => {
        match $op {
            None => apply!(wide $int, |_, b| b.wrapping_neg()),
            Some(Op::Sum) => apply!(wide $int, <$int>::wrapping_add),
            Some(Op::Product) => apply!(wide $int, <$int>::wrapping_mul),
            Some(Op::Min) if $signed => apply!(wide $int, Ord::min),
            Some(Op::Max) if $signed => apply!(wide $int, Ord::max),
            Some(Op::Min) => apply!(wide $unsigned, Ord::min),
            Some(Op::Max) => apply!(wide $unsigned, Ord::max),
            Some(Op::LogicalAnd) => apply!(wide $int, |a, b| <$int>::from((a != 0) & (b != 0))),
            Some(Op::LogicalOr) => apply!(wide $int, |a, b| <$int>::from((a != 0) | (b != 0))),
            Some(Op::LogicalXor) => apply!(wide $int, |a, b| <$int>::from((a != 0) ^ (b != 0))),
            Some(Op::BitAnd) => apply!(wide u8, |a, b| a & b),
            Some(Op::BitOr) => apply!(wide u8, |a, b| a | b),
            Some(Op::BitXor) => apply!(wide u8, |a, b| a ^ b),
        }
    };
}

macro_rules! float {
    ($op:expr, $type:ty) => {
        match $op {
            None => apply!(wide $type, |_, b| -b),
            Some(Op::Sum) => apply!(wide $type, |a, b| a + b),
            Some(Op::Product) => apply!(wide $type, |a, b| a * b),
            Some(Op::Min) => apply!(wide $type, |a, b| if (b < a) | b.is_nan() { b } else { a }),
            Some(Op::Max) => apply!(wide $type, |a, b| if (b > a) | b.is_nan() { b } else { a }),
            Some(op) => unreachable!("{op:?} on floats is refused by Op::check"),
        }
    };
}

fn better<V: Copy + PartialOrd, I: Copy + Ord>(wanted: Ordering, a: Located<V, I>, b: Located<V, I>) -> Located<V, I> {
    let (x, y) = (a.value, b.value);
    let is_number = |value: V| value.partial_cmp(&value).is_some();
    let first_wins = match x.partial_cmp(&y) {
        Some(order) if order.is_ne() => order == wanted,
        None if is_number(x) || is_number(y) => is_number(y),
        _ => ({ a.index }) <= ({ b.index }),
    };
    if first_wins { a } else { b }
}

#[inline(never)]
fn select_pick(pick: Pick) -> Apply {
    fn of_pair<V: Copy + PartialOrd, I: Copy + Ord>(pick: Pick) -> Apply {
        match pick.greatest {
            true => apply!(Located<V, I>, |a, b| better(Ordering::Greater, a, b)),
            false => apply!(Located<V, I>, |a, b| better(Ordering::Less, a, b)),
        }
    }
    fn of_value<V: Copy + PartialOrd>(pick: Pick) -> Apply {
        match pick.index {
            Scalar::I8 => of_pair::<V, i8>(pick),
            Scalar::I16 => of_pair::<V, i16>(pick),
            Scalar::I32 => of_pair::<V, i32>(pick),
            Scalar::I64 => of_pair::<V, i64>(pick),
            Scalar::U8 => of_pair::<V, u8>(pick),
            Scalar::U16 => of_pair::<V, u16>(pick),
            Scalar::U32 => of_pair::<V, u32>(pick),
            Scalar::U64 => of_pair::<V, u64>(pick),
            other => unreachable!("{other:?} is not Ord"),
        }
    }
    match pick.value {
        Scalar::I8 => of_value::<i8>(pick),
        Scalar::I16 => of_value::<i16>(pick),
        Scalar::I32 => of_value::<i32>(pick),
        Scalar::I64 => of_value::<i64>(pick),
        Scalar::U8 => of_value::<u8>(pick),
        Scalar::U16 => of_value::<u16>(pick),
        Scalar::U32 => of_value::<u32>(pick),
        Scalar::U64 => of_value::<u64>(pick),
        Scalar::F16 => of_value::<f16>(pick),
        Scalar::Bf16 => of_value::<bf16>(pick),
        Scalar::F32 => of_value::<f32>(pick),
        Scalar::F64 => of_value::<f64>(pick),
        other => unreachable!("{other:?} is not PartialOrd"),
    }
}

pub(super) fn select(combine: Combine) -> Apply {
    let (op, scalar) = match combine {
        // SAFETY: the promise made for an `Apply`.
        Combine::Replace => return |to, from, bytes| unsafe { to.copy_from_nonoverlapping(from, bytes) },
        Combine::Negate(scalar) => (None, scalar),
        Combine::Reduce(op, scalar) => (Some(op), scalar),
        Combine::Pick(pick) => return select_pick(pick),
    };
    match scalar {
        Scalar::I8 | Scalar::U8 => integer!(op, scalar == Scalar::I8, i8, u8),
        Scalar::I16 | Scalar::U16 => integer!(op, scalar == Scalar::I16, i16, u16),
        Scalar::I32 | Scalar::U32 => integer!(op, scalar == Scalar::I32, i32, u32),
        Scalar::I64 | Scalar::U64 => integer!(op, scalar == Scalar::I64, i64, u64),
        Scalar::F16 | Scalar::Bf16 => match op {
            None => apply!(wide u16, |_, b| b ^ halves::SIGN),
            Some(op) => halves::select(op, scalar, Build::widest()),
        },
        Scalar::Complex32 if op == Some(Op::Product) => apply!(wide Complex<f32>, |a, b| a * b),
        Scalar::Complex64 if op == Some(Op::Product) => apply!(wide Complex<f64>, |a, b| a * b),
        Scalar::F32 | Scalar::Complex32 => float!(op, f32),
        Scalar::F64 | Scalar::Complex64 => float!(op, f64),
    }
}

/// Whether functions built for AVX2 can run. Other architectures have one vector width.
pub(super) fn has_wide_vectors() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether functions built for AVX-512 can run, and should: processors from before VBMI2 lower their clock for them.
#[cfg(target_arch = "x86_64")]
pub(super) fn has_widest_vectors() -> bool {
    std::arch::is_x86_feature_detected!("avx512vbmi2")
}
