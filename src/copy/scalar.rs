//! The element types and operators that a copy can combine with.

use std::any::TypeId;

use bytemuck::Pod;
use half::{bf16, f16};
use num_complex::Complex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// An element type that both executors can do arithmetic on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "named after the Rust types")]
pub enum Scalar {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
    /// A pair of `f32`.
    Complex32,
    /// A pair of `f64`.
    Complex64,
}

impl Scalar {
    /// Its size in bytes.
    pub const fn size(self) -> usize {
        match self {
            Scalar::I8 | Scalar::U8 => 1,
            Scalar::I16 | Scalar::U16 | Scalar::F16 | Scalar::Bf16 => 2,
            Scalar::I32 | Scalar::U32 | Scalar::F32 => 4,
            Scalar::I64 | Scalar::U64 | Scalar::F64 | Scalar::Complex32 => 8,
            Scalar::Complex64 => 16,
        }
    }

    pub(crate) const fn is_integer(self) -> bool {
        !matches!(self, Scalar::F16 | Scalar::Bf16 | Scalar::F32 | Scalar::F64 | Scalar::Complex32 | Scalar::Complex64)
    }
}

/// A Rust type that copies can combine: the integers up to 64 bits, `half`'s `f16` and `bf16`, `f32`, `f64`, and
/// `num_complex`'s `Complex` of the last two.
pub trait Number: Pod + sealed::Sealed {
    /// Its name at run time.
    const SCALAR: Scalar;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! numbers {
    ($($type:ty => $scalar:ident),* $(,)?) => {
        $(
            impl sealed::Sealed for $type {}
            impl Number for $type {
                const SCALAR: Scalar = Scalar::$scalar;
            }
        )*

        impl Scalar {
            /// That of `T`, if it is a [`Number`].
            #[inline]
            pub(crate) fn of<T: 'static>() -> Option<Self> {
                None$(.or((TypeId::of::<T>() == TypeId::of::<$type>()).then_some(Scalar::$scalar)))*
            }
        }
    };
}
numbers! {
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, isize => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64, usize => U64,
    f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64, Complex<f32> => Complex32, Complex<f64> => Complex64,
}
const _: () = assert!(usize::BITS == 64, "Selvedge needs a 64-bit target");

/// How a source element is merged into its destination: `destination = destination op source`.
///
/// Integers wrap. Floats round after every operation and are never fused, so host and device agree to the bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    /// Adds.
    Sum,
    /// Multiplies.
    Product,
    /// Takes the source if it is less than the destination, or if it is NaN.
    Min,
    /// Takes the source if it is greater than the destination, or if it is NaN.
    Max,
    /// 1 if both integers are non-zero, else 0.
    LogicalAnd,
    /// 1 if either integer is non-zero, else 0.
    LogicalOr,
    /// 1 if just one of the integers is non-zero, else 0.
    LogicalXor,
    /// The bits set in both integers.
    BitAnd,
    /// The bits set in either integer.
    BitOr,
    /// The bits set in just one of the integers.
    BitXor,
}

impl Op {
    /// Checks that it has a meaning for `scalar`.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a logical or bitwise operator on floats, or for an ordering of complex numbers.
    #[inline]
    pub fn check(self, scalar: Scalar) -> Result<()> {
        let complex = matches!(scalar, Scalar::Complex32 | Scalar::Complex64);
        let needs = match self {
            Op::Sum | Op::Product => return Ok(()),
            Op::Min | Op::Max if !complex => return Ok(()),
            Op::Min | Op::Max => "real numbers",
            _ if scalar.is_integer() => return Ok(()),
            _ => "integers",
        };
        Err(Error::invalid(format!("the operator {self:?} needs {needs}, but the elements are {scalar:?}")))
    }
}
