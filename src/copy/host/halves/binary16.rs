//! Sums and products of `f16`: with the processor's conversions where it has them, and else with no branches.
//!
//! Each loop is an [`Apply`](super::Apply).
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
#[cfg(target_arch = "aarch64")]
use std::arch::{aarch64::*, asm};

#[cfg(not(target_arch = "aarch64"))]
use super::each;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
use super::each_then;
use super::{F16_INFINITY, SIGN, operate};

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

pub unsafe fn baseline<const PRODUCT: bool>(to: *mut u8, from: *const u8, bytes: usize) {
    let one = |a, b| narrow(operate::<PRODUCT>(widen(a), widen(b)));
    // SAFETY: the promise made for an `Apply`.
    unsafe {
        #[cfg(target_arch = "aarch64")]
        each_then(to, from, bytes, neon::<PRODUCT>, one);
        #[cfg(not(target_arch = "aarch64"))]
        each(to, from, bytes, one);
    }
}

/// The intrinsics for these conversions are newer than the oldest Rust that builds this crate.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn neon<const PRODUCT: bool>(a: uint16x8_t, b: uint16x8_t) -> uint16x8_t {
    // SAFETY: every such processor has these instructions, which touch only the registers that are named.
    unsafe {
        let widen = |halves: uint16x8_t| {
            let (low, high): (float32x4_t, float32x4_t);
            asm!("fcvtl {0:v}.4s, {2:v}.4h", "fcvtl2 {1:v}.4s, {2:v}.8h", out(vreg) low, out(vreg) high, in(vreg) halves,
                options(pure, nomem, nostack));
            [low, high]
        };
        let (a, b) = (widen(a), widen(b));
        let halves;
        let [low, high] =
            [0, 1].map(|part| if PRODUCT { vmulq_f32(a[part], b[part]) } else { vaddq_f32(a[part], b[part]) });
        asm!("fcvtn {0:v}.4h, {1:v}.4s", "fcvtn2 {0:v}.8h, {2:v}.4s", out(vreg) halves, in(vreg) low, in(vreg) high,
            options(pure, nomem, nostack));
        halves
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
#[inline]
pub unsafe fn avx2<const PRODUCT: bool>(to: *mut u8, from: *const u8, bytes: usize) {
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
pub unsafe fn avx512<const PRODUCT: bool>(to: *mut u8, from: *const u8, bytes: usize) {
    let sixteen = |a, b| {
        let (a, b) = (_mm512_cvtph_ps(a), _mm512_cvtph_ps(b));
        _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(if PRODUCT { _mm512_mul_ps(a, b) } else { _mm512_add_ps(a, b) })
    };
    // SAFETY: the promise made for an `Apply`.
    unsafe { each(to, from, bytes, sixteen) }
}
