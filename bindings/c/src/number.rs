//! Types of numbers, and operators on them.

use std::ffi::c_int;

use selvedge::{Error, Op, Result, Scalar};

use crate::code::invalid;

/// A type of number.
pub type sv_type = c_int;

pub const SV_INT8: sv_type = 1;
pub const SV_INT16: sv_type = 2;
pub const SV_INT32: sv_type = 3;
pub const SV_INT64: sv_type = 4;
pub const SV_UINT8: sv_type = 5;
pub const SV_UINT16: sv_type = 6;
pub const SV_UINT32: sv_type = 7;
pub const SV_UINT64: sv_type = 8;
pub const SV_FLOAT16: sv_type = 9;
pub const SV_BFLOAT16: sv_type = 10;
pub const SV_FLOAT: sv_type = 11;
pub const SV_DOUBLE: sv_type = 12;
pub const SV_FLOAT_COMPLEX: sv_type = 13;
pub const SV_DOUBLE_COMPLEX: sv_type = 14;
/// Fortran's logical values. A field or a reduction takes it for `SV_INT32`, the size of the default kind.
pub const SV_LOGICAL: sv_type = 15;
/// Characters. A field takes it for `SV_UINT8`.
pub const SV_CHARACTER: sv_type = 16;
/// In an `sv_view`, a number that can only be copied, such as one of quadruple precision.
pub const SV_OTHER_NUMBER: sv_type = 17;

/// How a value is merged into another. Its constants differ from those of `sv_type`, so a swap is an error.
pub type sv_op = c_int;

/// No operator: what `sv_op_free` and a failed `sv_op_create` leave.
pub const SV_OP_NULL: sv_op = 0;
pub const SV_SUM: sv_op = 101;
pub const SV_PRODUCT: sv_op = 102;
pub const SV_MIN: sv_op = 103;
pub const SV_MAX: sv_op = 104;
pub const SV_LOGICAL_AND: sv_op = 105;
pub const SV_LOGICAL_OR: sv_op = 106;
pub const SV_LOGICAL_XOR: sv_op = 107;
pub const SV_BIT_AND: sv_op = 108;
pub const SV_BIT_OR: sv_op = 109;
pub const SV_BIT_XOR: sv_op = 110;
/// The sum over the number of ranks, for floating-point and complex numbers. Only `sv_allreduce` takes it.
pub const SV_MEAN: sv_op = 111;

/// The first that `sv_op_create` gives. It is far from the constants, and from any count that is passed by mistake.
pub(crate) const FIRST_CREATED: sv_op = 0x5e00_0000;

#[inline]
pub fn scalar_from(scalar: sv_type) -> Result<Scalar> {
    Ok(match scalar {
        SV_INT8 => Scalar::I8,
        SV_INT16 => Scalar::I16,
        SV_INT32 | SV_LOGICAL => Scalar::I32,
        SV_INT64 => Scalar::I64,
        SV_UINT8 | SV_CHARACTER => Scalar::U8,
        SV_UINT16 => Scalar::U16,
        SV_UINT32 => Scalar::U32,
        SV_UINT64 => Scalar::U64,
        SV_FLOAT16 => Scalar::F16,
        SV_BFLOAT16 => Scalar::Bf16,
        SV_FLOAT => Scalar::F32,
        SV_DOUBLE => Scalar::F64,
        SV_FLOAT_COMPLEX => Scalar::Complex32,
        SV_DOUBLE_COMPLEX => Scalar::Complex64,
        _ => return invalid(format!("{scalar} is not an sv_type")),
    })
}

/// One that can merge a value into another.
#[inline]
pub fn op_from(op: sv_op) -> Result<Op> {
    Ok(match op {
        SV_SUM => Op::Sum,
        SV_PRODUCT => Op::Product,
        SV_MIN => Op::Min,
        SV_MAX => Op::Max,
        SV_LOGICAL_AND => Op::LogicalAnd,
        SV_LOGICAL_OR => Op::LogicalOr,
        SV_LOGICAL_XOR => Op::LogicalXor,
        SV_BIT_AND => Op::BitAnd,
        SV_BIT_OR => Op::BitOr,
        SV_BIT_XOR => Op::BitXor,
        _ => return Err(cannot_merge(op)),
    })
}

#[cold]
fn cannot_merge(op: sv_op) -> Error {
    const ONLY_OVER_RANKS: &str = "only for reductions over ranks, such as sv_allreduce";
    Error::invalid(match op {
        SV_OP_NULL => "the operator is SV_OP_NULL: it has been freed, or was never made".into(),
        SV_MEAN => format!("SV_MEAN is {ONLY_OVER_RANKS}"),
        FIRST_CREATED.. => format!("{op} is not a built-in sv_op, and those of sv_op_create are {ONLY_OVER_RANKS}"),
        _ => format!("{op} is not an sv_op"),
    })
}
