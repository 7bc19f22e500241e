//! Arrays whose type, shape and strides are known, as Fortran's are.

use std::collections::HashMap;
use std::ffi::c_void;
use std::fmt::Display;
use std::sync::{LazyLock, Mutex, PoisonError};

use selvedge::{Element, ErrorKind, Layout, Op, Result, Scalar};

use crate::buffer::{SV_REFUSED, sv_buffer, sv_memory};
use crate::cells::Axes;
use crate::code::invalid;
use crate::number::{SV_CHARACTER, SV_LOGICAL, SV_OTHER_NUMBER, scalar_from, sv_type};

/// The most axes that a view may have, as in Fortran.
pub const SV_MAX_VIEW_AXES: usize = 15;

/// An array with its type, shape and strides, which calls check. `sv_viewed` makes a buffer of one. Its elements are in
/// column order, and layouts and blocks count in it as if it had no gaps.
#[repr(C)]
pub struct sv_view {
    /// The first element.
    pub data: *mut c_void,
    /// What all the elements hold together.
    pub bytes: usize,
    /// Where it lies.
    pub memory: sv_memory,
    /// The type of its elements, or 0 for records.
    pub scalar: sv_type,
    /// The size of one.
    pub element: usize,
    pub axes: usize,
    /// The elements along each axis, the fastest first.
    pub shape: [usize; SV_MAX_VIEW_AXES],
    /// The bytes from one element to the next, on each axis.
    pub strides: [i64; SV_MAX_VIEW_AXES],
}

/// An element's size, the length and stride of each axis, and a part of such an array.
type Key = (usize, Axes<(usize, i64)>, Option<Layout>);

/// A layout keeps its compiled copies, so a section that comes again must find the same one.
static LOCATED: LazyLock<Mutex<HashMap<Key, Layout>>> = LazyLock::new(Mutex::default);
const MOST_LOCATED: usize = 1024;

impl sv_view {
    /// The length and stride of each axis that has other than one element. Its span must have been found.
    #[inline]
    pub fn long_axes(&self) -> impl DoubleEndedIterator<Item = (usize, i64)> + Clone {
        self.shape.iter().copied().zip(self.strides).take(self.axes).filter(|&(length, _)| length != 1)
    }

    /// Checks it. Gives the buffer from its lowest byte to its highest, and whether that is other than its elements.
    #[inline]
    pub fn span(&self, name: &str) -> Result<(sv_buffer, bool)> {
        let &sv_view { data, bytes, memory, element, axes, .. } = self;
        if memory == SV_REFUSED {
            return Ok((sv_buffer { data, bytes, memory }, false));
        } else if axes > SV_MAX_VIEW_AXES {
            return invalid(format!("the view `{name}` has {axes} axes, but may have {SV_MAX_VIEW_AXES}"));
        }
        let (mut size, mut low, mut high, mut has_gaps) = (element, 0_i64, element as i64, false);
        for (length, stride) in self.long_axes() {
            has_gaps |= stride != size as i64;
            size = size.saturating_mul(length);
            let last = stride.saturating_mul((length as i64).wrapping_sub(1));
            (low, high) = (low.saturating_add(last.min(0)), high.saturating_add(last.max(0)));
        }
        if size != bytes || bytes > isize::MAX as usize {
            return invalid(format!(
                "the view `{name}` has {bytes} bytes, but its shape is {} of {element} bytes",
                self.shown_shape()
            ));
        } else if bytes == 0 {
            return Ok((sv_buffer { data, bytes, memory }, false));
        }
        let (data, bytes) = (data.wrapping_byte_offset(low as isize), high.saturating_sub(low) as usize);
        Ok((sv_buffer { data, bytes, memory }, has_gaps))
    }

    /// The bytes from the start of its span to its first element.
    pub fn first(&self) -> i64 {
        self.long_axes().map(|(length, stride)| -(length as i64 - 1) * stride.min(0)).sum()
    }

    /// Where a part of it, or else all, lies in its span.
    pub fn locate(&self, name: &str, part: Option<&Layout>) -> Result<Layout> {
        let (reach, len) = (part.map_or(0..0, Layout::reach), self.bytes as u64);
        if reach.start < 0 || reach.end as u64 > len {
            return Err(ErrorKind::OutOfBounds { buffer: name.into(), start: reach.start, end: reach.end, len }.into());
        }
        let key = (self.element, self.long_axes().collect(), part.cloned());
        let located = || LOCATED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = located().get(&key) {
            return Ok(known.clone());
        }
        let whole = strided(self.element, &key.1)?.shifted(self.first())?;
        let layout = part.map_or(Ok(whole.clone()), |part| whole.select(part))?;
        let mut located = located();
        if located.len() == MOST_LOCATED {
            located.clear();
        }
        located.insert(key, layout.clone());
        Ok(layout)
    }

    pub fn shown_shape(&self) -> String {
        shown(&self.shape[..self.axes])
    }

    fn number(&self) -> Option<Scalar> {
        (self.scalar > 0 && self.scalar < SV_LOGICAL).then(|| scalar_from(self.scalar).ok()).flatten()
    }

    /// The integers of a logical's size.
    fn flags(&self) -> Option<Scalar> {
        let integers = [Scalar::I8, Scalar::I16, Scalar::I32, Scalar::I64];
        integers.into_iter().find(|integer| self.scalar == SV_LOGICAL && integer.size() == self.element)
    }

    /// What ranks compare.
    #[inline]
    pub fn element(&self) -> Element {
        match (self.number(), self.flags(), self.scalar) {
            (Some(number), ..) => Element::Number(number),
            (_, Some(flags), _) => Element::alias(&self.type_name(), flags),
            (.., SV_CHARACTER) => Element::named("character", 1),
            _ => Element::Bytes(self.element),
        }
    }

    pub fn type_name(&self) -> String {
        match (self.number(), self.scalar, self.element) {
            (Some(number), ..) => name_of(number),
            (_, SV_LOGICAL, size) => format!("logical({size})"),
            (_, SV_CHARACTER, size) => format!("character(len={size})"),
            (_, SV_OTHER_NUMBER, size) => format!("numbers of {size} bytes"),
            (.., size) => format!("records of {size} bytes"),
        }
    }

    /// What a reduction takes it for, unless told.
    pub fn numbers(&self) -> Result<Scalar> {
        self.number().or(self.flags()).map_or_else(|| invalid(format!("{} cannot be reduced", self.type_name())), Ok)
    }

    /// Checks that the array, which is `what`, may be taken for `scalar` to be copied, or merged with `op`.
    #[inline]
    pub fn check_type(&self, what: &dyn Display, scalar: Scalar, op: Option<Op>) -> Result<()> {
        if self.number() == Some(scalar) { Ok(()) } else { self.check_other_type(what, scalar, op) }
    }

    fn check_other_type(&self, what: &dyn Display, scalar: Scalar, op: Option<Op>) -> Result<()> {
        use Scalar::{Complex32, Complex64, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
        // Fortran has no unsigned integers, so signed ones stand for them.
        let signed = [(U8, I8), (U16, I16), (U32, I32), (U64, I64)].into_iter().find(|pair| pair.0 == scalar);
        let signed = signed.map_or(scalar, |pair| pair.1);
        let (fits, merges) = match (self.number(), self.scalar) {
            (Some(own @ (Complex32 | Complex64)), _) => {
                ([(Complex32, F32), (Complex64, F64)].contains(&(own, scalar)), op == Some(Op::Sum))
            }
            (Some(own), _) => (own == signed, true),
            (_, SV_LOGICAL) => {
                (self.flags() == Some(signed), matches!(op, Some(Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor)))
            }
            (_, SV_CHARACTER | SV_OTHER_NUMBER) => (signed == I8, false),
            _ => (self.element.is_multiple_of(scalar.size()), true),
        };
        match op.filter(|_| !merges) {
            _ if !fits => {
                invalid(format!("{what} holds {}, but the stated type is {}", self.type_name(), name_of(scalar)))
            }
            Some(op) => invalid(format!(
                "{what} holds {}, which cannot be merged by {op:?} as {}",
                self.type_name(),
                name_of(scalar)
            )),
            None => Ok(()),
        }
    }
}

/// A number's names in Fortran and in the header.
pub fn name_of(scalar: Scalar) -> String {
    let (bytes, bits) = (scalar.size(), 8 * scalar.size());
    match scalar {
        Scalar::I8 | Scalar::I16 | Scalar::I32 | Scalar::I64 => format!("integer({bytes}) (SV_INT{bits})"),
        Scalar::U8 | Scalar::U16 | Scalar::U32 | Scalar::U64 => format!("SV_UINT{bits}"),
        Scalar::F16 => "SV_FLOAT16".into(),
        Scalar::Bf16 => "SV_BFLOAT16".into(),
        Scalar::F32 => "real(4) (SV_FLOAT)".into(),
        Scalar::F64 => "real(8) (SV_DOUBLE)".into(),
        Scalar::Complex32 => "complex(4) (SV_FLOAT_COMPLEX)".into(),
        Scalar::Complex64 => "complex(8) (SV_DOUBLE_COMPLEX)".into(),
    }
}

/// Elements along axes of these lengths and strides, the fastest first.
pub fn strided(element: usize, axes: &[(usize, i64)]) -> Result<Layout> {
    let (shape, strides): (Axes<_>, Axes<_>) = axes.iter().rev().copied().unzip();
    Layout::bytes(element as u64).view(&shape, &strides)
}

pub fn shown(shape: &[usize]) -> String {
    format!("({})", Vec::from_iter(shape.iter().map(usize::to_string)).join(", "))
}
