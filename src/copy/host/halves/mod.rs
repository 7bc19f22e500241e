//! Reducing `f16` and `bf16` in vectors. `half`'s operators give the same numbers, but they branch on every element.
//!
//! A sum or a product is made in `f32` and rounded to nearest even. `f32` has over twice the digits, so its own rounding
//! never changes the result. Minima and maxima compare the bits as integers.
#![allow(unsafe_code)]

mod binary16;
#[cfg(test)]
mod tests;

use super::arithmetic::{Apply, each};
#[cfg(target_arch = "x86_64")]
use super::arithmetic::{has_wide_vectors, has_widest_vectors};
use crate::copy::{Op, Scalar};

pub(super) const SIGN: u16 = 0x8000;
const F16_INFINITY: u16 = 0x7c00;
const BF16_INFINITY: u16 = 0x7f80;
/// The bytes in a turn of an unrolled AVX-512 loop. The compiler's code for the remainder is slower than AVX2.
#[cfg(target_arch = "x86_64")]
const AVX512_TURN: usize = 256;

/// The instructions that a loop is built for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Build {
    /// What every processor of the architecture has.
    Baseline,
    /// With F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Build {
    /// This CPU runs it, and those before it.
    #[inline]
    pub fn widest() -> Self {
        #[cfg(target_arch = "x86_64")]
        if has_wide_vectors() && is_x86_feature_detected!("f16c") {
            return if has_widest_vectors() { Build::Avx512 } else { Build::Avx2 };
        }
        Build::Baseline
    }
}

/// Builds a loop for each instruction set, and picks one. The loops for x86-64 may differ from the baseline.
macro_rules! built {
    ($build:expr, $all:expr) => {
        built!($build, $all, $all, $all)
    };
    ($build:expr, $baseline:expr, $avx2:expr, $avx512:expr) => {{
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,f16c")]
        #[inline(never)]
        unsafe fn avx2(to: *mut u8, from: *const u8, bytes: usize) {
            // SAFETY: the promise made for an `Apply`.
            unsafe { $avx2(to, from, bytes) }
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512bw")]
        unsafe fn avx512(to: *mut u8, from: *const u8, bytes: usize) {
            let done = bytes - bytes % AVX512_TURN;
            // SAFETY: the promise made for an `Apply`, and both parts lie in the ranges.
            unsafe {
                $avx512(to, from, done);
                avx2(to.add(done), from.add(done), bytes - done);
            }
        }
        match $build {
            Build::Baseline => $baseline as Apply,
            #[cfg(target_arch = "x86_64")]
            Build::Avx2 => avx2 as Apply,
            #[cfg(target_arch = "x86_64")]
            Build::Avx512 => avx512 as Apply,
        }
    }};
}

/// For `f16` or `bf16`. The CPU must run the build.
pub(super) fn select(op: Op, scalar: Scalar, build: Build) -> Apply {
    match (op, scalar) {
        (Op::Sum, Scalar::F16) => {
            built!(build, binary16::baseline::<false>, binary16::avx2::<false>, binary16::avx512::<false>)
        }
        (Op::Product, Scalar::F16) => {
            built!(build, binary16::baseline::<true>, binary16::avx2::<true>, binary16::avx512::<true>)
        }
        (Op::Min, Scalar::F16) => built!(build, extremes::<F16_INFINITY, false>),
        (Op::Max, Scalar::F16) => built!(build, extremes::<F16_INFINITY, true>),
        (Op::Sum, Scalar::Bf16) => built!(build, bf16_pairs::<false>),
        (Op::Product, Scalar::Bf16) => built!(build, bf16_pairs::<true>),
        (Op::Min, Scalar::Bf16) => built!(build, extremes::<BF16_INFINITY, false>),
        (Op::Max, Scalar::Bf16) => built!(build, extremes::<BF16_INFINITY, true>),
        _ => unreachable!("{op:?} on {scalar:?} is refused by Op::check"),
    }
}

#[inline(always)]
unsafe fn extremes<const INFINITY: u16, const GREATEST: bool>(to: *mut u8, from: *const u8, bytes: usize) {
    let is_nan = |bits: u16| (bits & !SIGN) as i16 > INFINITY as i16;
    // From sign and magnitude to two's complement, in which both zeros are equal.
    let rank = |bits: u16| (if bits & SIGN == 0 { bits } else { SIGN.wrapping_sub(bits) }) as i16;
    let merge = |a, b| {
        let is_beyond = if GREATEST { rank(b) > rank(a) } else { rank(b) < rank(a) };
        if (is_beyond & !is_nan(a)) | is_nan(b) { b } else { a }
    };
    // SAFETY: the promise made for an `Apply`.
    unsafe { each(to, from, bytes, merge) }
}

#[inline(always)]
fn operate<const PRODUCT: bool>(a: f32, b: f32) -> f32 {
    if PRODUCT { a * b } else { a + b }
}

/// Merges as many whole `T` as there are, and then single elements.
///
/// # Safety
/// As for [`Apply`].
#[inline(always)]
unsafe fn each_then<T: Copy>(
    to: *mut u8,
    from: *const u8,
    bytes: usize,
    many: impl Fn(T, T) -> T,
    one: impl Fn(u16, u16) -> u16,
) {
    let done = bytes - bytes % size_of::<T>();
    // SAFETY: both parts lie in the ranges.
    unsafe {
        each(to, from, done, many);
        each(to.add(done), from.add(done), bytes - done, one);
    }
}

/// For two `bf16` in the upper halves of words whose lower halves are zero. The result's lower half is rubbish.
#[inline(always)]
fn bf16_upper<const PRODUCT: bool>(a: u32, b: u32) -> u32 {
    // A NaN has an operand's payload or none, so its lower half is zero and nothing carries out of it.
    let bits = operate::<PRODUCT>(f32::from_bits(a), f32::from_bits(b)).to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
}

/// Two elements a word, since then none has to change lanes.
#[inline(always)]
unsafe fn bf16_pairs<const PRODUCT: bool>(to: *mut u8, from: *const u8, bytes: usize) {
    const UPPER: u32 = 0xffff_0000;
    let lower = |a: u32, b: u32| bf16_upper::<PRODUCT>(a << 16, b << 16) >> 16;
    let pair = |a: u32, b: u32| bf16_upper::<PRODUCT>(a & UPPER, b & UPPER) & UPPER | lower(a, b);
    // SAFETY: the promise made for an `Apply`.
    unsafe { each_then(to, from, bytes, pair, |a, b| lower(a.into(), b.into()) as u16) }
}
