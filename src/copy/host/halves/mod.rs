//! Reducing `f16` and `bf16` in vectors. `half`'s operators give the same numbers, but they branch on every element.
//!
//! A sum or a product is made in `f32` and rounded to nearest even. `f32` has over twice the digits, so its own rounding
//! never changes the result. Minima and maxima compare the bits as integers.
#![allow(unsafe_code)]

#[cfg(test)]
mod tests;

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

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
    Portable,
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
        Build::Portable
    }
}

/// Builds a loop for each instruction set, and picks one. The loops for x86-64 may differ from the portable one.
macro_rules! built {
    ($build:expr, $all:expr) => {
        built!($build, $all, $all, $all)
    };
    ($build:expr, $portable:expr, $avx2:expr, $avx512:expr) => {{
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
            Build::Portable => $portable as Apply,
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
        (Op::Sum, Scalar::F16) => built!(build, f16_portable::<false>, f16_avx2::<false>, f16_avx512::<false>),
        (Op::Product, Scalar::F16) => built!(build, f16_portable::<true>, f16_avx2::<true>, f16_avx512::<true>),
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

/// The difference between the biases of `f32` and `f16`, in the place of an `f32`'s exponent.
const REBIAS: u32 = (127 - 15) << 23;
/// The least normal `f16`.
const LEAST_NORMAL: f32 = 1.0 / 16384.0;

#[inline(always)]
fn widen(half: u16) -> f32 {
    let (sign, magnitude) = (u32::from(half & SIGN) << 16, u32::from(half & !SIGN));
    let normal = (magnitude << 13) + if magnitude >= F16_INFINITY.into() { 2 * REBIAS } else { REBIAS };
    let subnormal = (f32::from_bits(normal + (1 << 23)) - LEAST_NORMAL).to_bits();
    f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { normal })
}

#[inline(always)]
fn narrow(value: f32) -> u16 {
    let (sign, magnitude) = (value.to_bits() >> 16 & u32::from(SIGN), value.abs());
    let bits = magnitude.to_bits();
    let normal = ((bits + 0xfff + (bits >> 13 & 1)).wrapping_sub(REBIAS) >> 13).min(F16_INFINITY.into());
    // The last digit of 0.5 is worth the least subnormal, so the addition does the rounding.
    let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let quiet = if value.is_nan() { 0x200 } else { 0 };
    (sign | quiet | if magnitude < LEAST_NORMAL { subnormal } else { normal }) as u16
}

unsafe fn f16_portable<const PRODUCT: bool>(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the promise made for an `Apply`.
    unsafe { each(to, from, bytes, |a, b| narrow(operate::<PRODUCT>(widen(a), widen(b)))) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
#[inline]
unsafe fn f16_avx2<const PRODUCT: bool>(to: *mut u8, from: *const u8, bytes: usize) {
    let eight = |a, b| {
        let (a, b) = (_mm256_cvtph_ps(a), _mm256_cvtph_ps(b));
        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(if PRODUCT { _mm256_mul_ps(a, b) } else { _mm256_add_ps(a, b) })
    };
    let one =
        |a: u16, b: u16| _mm_cvtsi128_si32(eight(_mm_cvtsi32_si128(a.into()), _mm_cvtsi32_si128(b.into()))) as u16;
    // SAFETY: the promise made for an `Apply`.
    unsafe { each_then(to, from, bytes, eight, one) }
}

/// For whole vectors only.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw")]
#[inline]
unsafe fn f16_avx512<const PRODUCT: bool>(to: *mut u8, from: *const u8, bytes: usize) {
    let sixteen = |a, b| {
        let (a, b) = (_mm512_cvtph_ps(a), _mm512_cvtph_ps(b));
        _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(if PRODUCT { _mm512_mul_ps(a, b) } else { _mm512_add_ps(a, b) })
    };
    // SAFETY: the promise made for an `Apply`.
    unsafe { each(to, from, bytes, sixteen) }
}
