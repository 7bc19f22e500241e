//! The mean: a sum that is divided by the number of its terms.
#![allow(unsafe_code)]

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::operator::OperatorKind;
use super::signature::{CallSignature, Kind};
use crate::comm::Comm;
use crate::copy::{DataRef, Scalar};

#[derive(Clone, Copy)]
pub(super) struct Mean {
    scalar: Scalar,
    terms: f32,
    /// A power of two that terms are divided by before a partial sum is rounded, if it could otherwise overflow.
    headroom: f32,
}

impl Mean {
    /// This rank's, if the call has that operator.
    pub fn of(signature: &CallSignature, comm: &Comm) -> Option<Self> {
        let scalar = signature.element.scalar().filter(|_| signature.operator == Some(OperatorKind::Mean))?;
        let terms = match signature.kind {
            Kind::Scan => comm.rank + 1,
            Kind::Exscan => comm.rank,
            _ => comm.size(),
        };
        let headroom = if scalar == Scalar::F16 { comm.size().next_power_of_two() } else { 1 };
        Some(Mean { scalar, terms: terms as f32, headroom: headroom as f32 })
    }

    /// For a step that takes the terms themselves, gives the total, does both, or neither.
    pub fn divisor(self, is_first: bool, is_last: bool) -> f32 {
        match (is_first, is_last) {
            (true, true) => self.terms,
            (true, false) => self.headroom,
            (false, true) => self.terms / self.headroom,
            (false, false) => 1.0,
        }
    }

    /// # Safety
    /// The data must be adjacent, on the host, writable and free of other use.
    pub unsafe fn divide_on_host(self, data: DataRef, divisor: f32) {
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts_mut(data.address as *mut u8, data.bytes) };
        match self.scalar {
            Scalar::F16 => divide_halves::<f16>(bytes, divisor),
            Scalar::Bf16 => divide_halves::<bf16>(bytes, divisor),
            Scalar::F64 | Scalar::Complex64 => {
                let divide =
                    |number: &mut [u8; 8]| *number = (f64::from_ne_bytes(*number) / f64::from(divisor)).to_ne_bytes();
                bytes.as_chunks_mut().0.iter_mut().for_each(divide);
            }
            _ => bytes
                .as_chunks_mut()
                .0
                .iter_mut()
                .for_each(|it| *it = (f32::from_ne_bytes(*it) / divisor).to_ne_bytes()),
        }
    }
}

fn divide_halves<T: bytemuck::Pod>(bytes: &mut [u8], divisor: f32)
where
    [T]: HalfFloatSliceExt,
{
    const RUN: usize = 256;
    let (mut halves, mut singles) = ([T::zeroed(); RUN], [0.0; RUN]);
    for run in bytes.chunks_mut(RUN * size_of::<T>()) {
        let (halves, singles) = (&mut halves[..run.len() / size_of::<T>()], &mut singles[..run.len() / size_of::<T>()]);
        bytemuck::cast_slice_mut(halves).copy_from_slice(run);
        halves.convert_to_f32_slice(singles);
        singles.iter_mut().for_each(|single| *single /= divisor);
        halves.convert_from_f32_slice(singles);
        run.copy_from_slice(bytemuck::cast_slice(halves));
    }
}
