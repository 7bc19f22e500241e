//! `cvt`, and the two 16-bit float formats. Floats pass through `f64`, which holds all the others exactly.

use super::Parsed;
use super::body::Builder;
use super::syntax::Statement;
use super::value::{Alu, Type, alu, with_type};

pub const FLUSH: Alu = alu!(|a: f32| if a.is_subnormal() { 0f32.copysign(a) } else { a });

impl<'a> Builder<'a> {
    pub fn convert(&mut self, statement: &mut Statement<'a>) -> Parsed<()> {
        if let Some(pack) = statement.take(pack_halves) {
            statement.flag("rn");
            let from = statement.take_type()?;
            let (output, inputs) = (self.output(statement.operand(0)?)?, self.inputs(statement, 1, from)?);
            self.pipeline(output, &[pack], &inputs);
            return Ok(());
        }
        let (to, from) = (statement.take_type()?, statement.take_type()?);
        let flush = statement.flag("ftz");
        let mut steps = Vec::from_iter((flush && from == Type::F32).then_some(FLUSH));
        if from.is_float() {
            steps.extend(to_double(from));
            steps.extend(statement.take(round_to_integer));
            if statement.flag("sat") && to.is_float() {
                steps.push(alu!(|a: f64| if a > 0.0 { a.min(1.0) } else { 0.0 }));
            }
            steps.extend(from_double(to));
        } else {
            steps.extend(with_type!(from, integer T => Some(alu!(|a: T| a))));
            steps.extend(from_integer(to, from, statement.flag("sat")));
        }
        statement.flag("rn");
        steps.extend((flush && to == Type::F32).then_some(FLUSH));
        let (output, input) = (self.output(statement.operand(0)?)?, self.input(statement.operand(1)?, from)?);
        self.pipeline(output, &steps, &[input]);
        Ok(())
    }
}

/// Two singles to a pair of halves, of which the first is the upper.
fn pack_halves(pair: &str) -> Option<Alu> {
    fn pack<const FRACTION: i32>(upper: f32, lower: f32) -> u32 {
        u32::from(narrow_half::<FRACTION>(upper.into())) << 16 | u32::from(narrow_half::<FRACTION>(lower.into()))
    }
    match pair {
        "f16x2" => Some(alu!(|a: f32, b: f32| pack::<10>(a, b))),
        "bf16x2" => Some(alu!(|a: f32, b: f32| pack::<7>(a, b))),
        _ => None,
    }
}

fn round_to_integer(mode: &str) -> Option<Alu> {
    Some(match mode {
        "rni" => alu!(|a: f64| a.round_ties_even()),
        "rzi" => alu!(|a: f64| a.trunc()),
        "rmi" => alu!(|a: f64| a.floor()),
        "rpi" => alu!(|a: f64| a.ceil()),
        _ => return None,
    })
}

/// The steps from an integer that has been extended to 64 bits.
fn from_integer(to: Type, from: Type, saturate: bool) -> Vec<Alu> {
    macro_rules! steps {
        ($From:ty) => {
            match to {
                Type::F32 => vec![alu!(|a: $From| a as f32)],
                _ if to.is_float() => [alu!(|a: $From| a as f64)].into_iter().chain(from_double(to)).collect(),
                _ if saturate => Vec::from_iter(with_type!(to, integer T => {
                    Some(alu!(|a: $From| i128::from(a).clamp(T::MIN.into(), T::MAX.into()) as T))
                })),
                _ if to.bytes() == 8 => Vec::new(),
                _ => Vec::from_iter(with_type!(to, integer T => Some(alu!(|a: T| a)))),
            }
        };
    }
    if from.is_signed() { steps!(i64) } else { steps!(u64) }
}

pub fn to_double(from: Type) -> Option<Alu> {
    match from {
        Type::F16 => Some(alu!(|a: u16| widen_half::<10>(a))),
        Type::Bf16 => Some(alu!(|a: u16| widen_half::<7>(a))),
        Type::F32 => Some(alu!(|a: f32| f64::from(a))),
        _ => None,
    }
}

pub fn from_double(to: Type) -> Option<Alu> {
    match to {
        Type::F16 => Some(alu!(|a: f64| narrow_half::<10>(a))),
        Type::Bf16 => Some(alu!(|a: f64| narrow_half::<7>(a))),
        Type::F32 => Some(alu!(|a: f64| a as f32)),
        _ => with_type!(to, integer T => Some(alu!(|a: f64| a as T))),
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The exponent bias and the bits of infinity, in a 16-bit format with this many fraction bits.
const fn half_format(fraction_bits: i32) -> (i32, u16) {
    ((1 << (14 - fraction_bits)) - 1, 0x7fff >> fraction_bits << fraction_bits)
}

pub fn widen_half<const FRACTION: i32>(bits: u16) -> f64 {
    let ((bias, infinity), magnitude) = (half_format(FRACTION), bits & 0x7fff);
    let exponent = i32::from(magnitude >> FRACTION).max(1);
    let significand = i32::from(magnitude) - ((exponent - 1) << FRACTION);
    let value = match magnitude.cmp(&infinity) {
        std::cmp::Ordering::Less => f64::from(significand) * power_of_two(exponent - bias - FRACTION),
        std::cmp::Ordering::Equal => f64::INFINITY,
        std::cmp::Ordering::Greater => f64::NAN,
    };
    if bits == magnitude { value } else { -value }
}

/// Rounds to nearest, ties to even.
pub fn narrow_half<const FRACTION: i32>(value: f64) -> u16 {
    if value.is_nan() {
        return 0x7fff;
    }
    let (bias, infinity) = half_format(FRACTION);
    let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - bias, bias);
    let significand = (value.abs() * power_of_two(FRACTION - exponent)).round_ties_even();
    // A significand that rounds up to the next power of two carries into the exponent.
    let magnitude = (f64::from((exponent + bias - 1) << FRACTION) + significand).min(infinity.into());
    magnitude as u16 | u16::from(value.is_sign_negative()) << 15
}
