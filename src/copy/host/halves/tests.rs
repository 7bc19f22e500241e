//! Every build that this CPU runs, against arithmetic in `f64` and a search for the nearest value.
#![allow(unsafe_code)]

use fastrand::Rng;

use super::{Build, SIGN, select};
use crate::copy::{Op, Scalar};

const OPS: [Op; 4] = [Op::Sum, Op::Product, Op::Min, Op::Max];

struct Format {
    scalar: Scalar,
    /// The value of each magnitude's bits. The last, infinity's, is the power of two that it stands in for.
    magnitudes: Vec<f64>,
    digits: u32,
}

impl Format {
    fn both() -> [Format; 2] {
        [(Scalar::F16, 10, 15), (Scalar::Bf16, 7, 127)].map(|(scalar, digits, bias)| {
            let value = |bits: i32| {
                let (exponent, fraction) = (bits >> digits, bits % (1 << digits));
                let whole = if exponent == 0 { fraction } else { fraction + (1 << digits) };
                f64::from(whole) * 2_f64.powi(exponent.max(1) - bias - digits as i32)
            };
            Format { scalar, magnitudes: (0..=(2 * bias + 1) << digits).map(value).collect(), digits }
        })
    }

    fn infinity(&self) -> u16 {
        self.magnitudes.len() as u16 - 1
    }

    fn value(&self, bits: u16) -> f64 {
        let magnitude = match bits & !SIGN {
            bits if bits == self.infinity() => f64::INFINITY,
            bits => self.magnitudes.get(bits as usize).copied().unwrap_or(f64::NAN),
        };
        if bits & SIGN == 0 { magnitude } else { -magnitude }
    }

    /// None for a NaN.
    fn nearest(&self, value: f64) -> Option<u16> {
        let above = self.magnitudes.partition_point(|&known| known < value.abs()).clamp(1, self.infinity().into());
        let middle = (self.magnitudes[above - 1] + self.magnitudes[above]) / 2.0;
        let goes_down = value.abs().partial_cmp(&middle)?.then(0.cmp(&(above % 2))).is_lt();
        Some((above - usize::from(goes_down)) as u16 | if value.is_sign_negative() { SIGN } else { 0 })
    }

    fn expected(&self, op: Op, a: u16, b: u16) -> Option<u16> {
        let (x, y) = (self.value(a), self.value(b));
        match op {
            Op::Sum => self.nearest(x + y),
            Op::Product => self.nearest(x * y),
            Op::Min => Some(if y < x || y.is_nan() { b } else { a }),
            _ => Some(if y > x || y.is_nan() { b } else { a }),
        }
    }

    /// Runs every build at these distances from an aligned address. The bytes around the result must stay.
    fn check(&self, op: Op, old: &[u16], new: &[u16], offsets: [usize; 2]) {
        let expected = Vec::from_iter(old.iter().zip(new).map(|(&a, &b)| self.expected(op, a, b)));
        let place =
            |values, offset| [&vec![0x3c; offset], bytemuck::cast_slice::<u16, u8>(values), &[0x3c; 64]].concat();
        for build in builds() {
            let (mut to, from, bytes) = (place(old, offsets[0]), place(new, offsets[1]), size_of_val(old));
            let apply = select(op, self.scalar, build);
            // SAFETY: the CPU runs the build, and both vectors have so many bytes beyond their offsets.
            unsafe { apply(to[offsets[0]..].as_mut_ptr(), from[offsets[1]..].as_ptr(), bytes) };
            let (results, what) = (Vec::from_iter(to.drain(offsets[0]..offsets[0] + bytes)), (op, self.scalar, build));
            assert!(to.iter().all(|&byte| byte == 0x3c), "{what:?} wrote outside its {bytes} bytes");
            for (index, (result, expected)) in results.chunks(2).zip(&expected).enumerate() {
                let (result, a, b) = (u16::from_ne_bytes([result[0], result[1]]), old[index], new[index]);
                let is_right = expected.map_or(self.value(result).is_nan(), |expected| result == expected);
                assert!(is_right, "{what:?} of {a:#x} and {b:#x} gave {result:#x}, not {expected:x?}");
            }
        }
    }
}

fn builds() -> impl Iterator<Item = Build> {
    #[cfg(target_arch = "x86_64")]
    let narrower = [Build::Baseline, Build::Avx2];
    #[cfg(not(target_arch = "x86_64"))]
    let narrower = [];
    narrower.into_iter().take_while(|&build| build != Build::widest()).chain([Build::widest()])
}

#[test]
fn every_value_meets_chosen_and_random_partners() {
    let (all, mut rng) = (Vec::from_iter(0..=u16::MAX), Rng::with_seed(16));
    for format in Format::both() {
        let (infinity, normal) = (format.infinity(), 1 << format.digits);
        let mut fixed = vec![0, SIGN, 1, SIGN | (normal - 1), normal, infinity - 1, infinity, SIGN | infinity];
        // Both kinds of NaN. Products with 0.5 and 1.5 are ties, the first among subnormals.
        fixed.extend(
            [infinity + 1, u16::MAX].into_iter().chain([0.5, -1.5].map(|value| format.nearest(value).unwrap())),
        );
        let mut partners = Vec::from_iter(fixed.into_iter().map(|bits| vec![bits; all.len()]));
        let mut derive = |partner: &mut dyn FnMut(u16) -> u16| partners.push(all.iter().map(|&a| partner(a)).collect());
        // Sums that cancel, sums with half of the last digit, which are ties, and sums of like sizes.
        derive(&mut |a| a ^ SIGN);
        derive(&mut |a| (a & infinity).saturating_sub((format.digits as u16 + 1) * normal));
        derive(&mut |a| a ^ rng.u16(..) & (SIGN | (8 * normal - 1)));
        derive(&mut |_| rng.u16(..));
        for (op, partners) in OPS.into_iter().flat_map(|op| partners.iter().map(move |partners| (op, partners))) {
            format.check(op, &all, partners, [0, 0]);
            format.check(op, partners, &all, [1, 3]);
        }
    }
}

#[test]
fn any_length_at_any_address() {
    let mut rng = Rng::with_seed(17);
    for format in Format::both() {
        for (op, len) in OPS.into_iter().flat_map(|op| (0..300).map(move |len| (op, len))) {
            let [old, new] = [(); 2].map(|()| Vec::from_iter((0..len).map(|_| rng.u16(..))));
            format.check(op, &old, &new, [rng.usize(..64), rng.usize(..64)]);
        }
    }
}
