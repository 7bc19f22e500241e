//! Element types, under the names that NumPy has for them.

use std::fmt;
use std::sync::LazyLock;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use selvedge::{Op, Result, Scalar};

use crate::error::invalid;
use crate::memo::{KEPT, Memo};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Element(pub selvedge::Element);

/// NumPy's kind and name of each.
const NUMBERS: [(u8, Scalar, &str); 14] = [
    (b'f', Scalar::F64, "float64"),
    (b'f', Scalar::F32, "float32"),
    (b'f', Scalar::F16, "float16"),
    (b'i', Scalar::I64, "int64"),
    (b'i', Scalar::I32, "int32"),
    (b'i', Scalar::I16, "int16"),
    (b'i', Scalar::I8, "int8"),
    (b'u', Scalar::U8, "uint8"),
    (b'u', Scalar::U16, "uint16"),
    (b'u', Scalar::U32, "uint32"),
    (b'u', Scalar::U64, "uint64"),
    (b'c', Scalar::Complex32, "complex64"),
    (b'c', Scalar::Complex64, "complex128"),
    (b'E', Scalar::Bf16, "bfloat16"),
];

/// Every operator but the sum keeps bytes of 0 and 1 within these two.
static BOOL: LazyLock<Element> = LazyLock::new(|| Element(selvedge::Element::alias("bool", Scalar::U8)));

impl Element {
    pub const BYTE: Element = Element(selvedge::Element::Number(Scalar::U8));

    /// A number or a bool of one of NumPy's kinds, in native byte order.
    #[inline]
    pub fn of_kind(kind: u8, size: usize) -> Option<Self> {
        match NUMBERS.iter().find(|number| number.0 == kind && number.1.size() == size) {
            Some(number) => Some(Element(selvedge::Element::Number(number.1))),
            None => (kind == b'b' && size == 1).then(|| *BOOL),
        }
    }

    pub fn named(name: &str, size: usize) -> Self {
        match NUMBERS.iter().find(|number| number.2 == name && number.1.size() == size) {
            Some(number) => Element(selvedge::Element::Number(number.1)),
            None if (name, size) == ("bool", 1) => *BOOL,
            None => Element(selvedge::Element::named(name, size)),
        }
    }

    #[inline]
    pub fn size(self) -> usize {
        self.0.size()
    }

    /// The type, unless it is that of plain bytes, which layouts may fill with any other.
    #[inline]
    pub fn under_layouts(self) -> Option<Self> {
        (self != Element::BYTE).then_some(self)
    }

    /// What `op` takes it for.
    #[inline]
    pub fn number(self, op: Op) -> Result<Scalar> {
        match self.0 {
            selvedge::Element::Number(scalar) => Ok(scalar),
            other => other.scalar().filter(|_| op != Op::Sum).ok_or_else(|| self.not_a_number()),
        }
    }

    /// What the mean takes it for. The library refuses integers.
    #[inline]
    pub fn for_mean(self) -> Result<Scalar> {
        let selvedge::Element::Number(scalar) = self.0 else {
            let numbers = "bfloat16, float16 to float64, complex64 or complex128";
            return Err(invalid(format!("the mean needs {numbers}, in native byte order, but got {self}")));
        };
        Ok(scalar)
    }

    #[cold]
    fn not_a_number(self) -> selvedge::Error {
        let name = self.to_string();
        let is_swapped = matches!(name.as_bytes(), [b'<' | b'>', b'i' | b'u' | b'f' | b'c', ..]);
        invalid(if self == *BOOL {
            "the call sums, but got bool, which cannot hold a count: use op=\"logical_or\", or integers".into()
        } else if is_swapped {
            format!("the call needs numbers in native byte order, but got {name}")
        } else {
            let numbers = "integers, bfloat16, float16 to float64, complex64 or complex128";
            format!("the call needs numbers ({numbers}), but got {name}")
        })
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0, NUMBERS.iter().find(|number| Some(number.1) == self.0.scalar())) {
            (selvedge::Element::Named(named), _) => f.write_str(named.name()),
            (_, Some(number)) => f.write_str(number.2),
            (other, None) => other.fmt(f),
        }
    }
}

/// What is known of a NumPy dtype.
#[pyclass(frozen)]
#[derive(Clone, Copy)]
pub struct Dtype {
    pub element: Element,
    /// Whether it is a record with bytes that no field covers.
    pub has_gaps: bool,
}

impl Dtype {
    #[inline]
    pub fn of(dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        // A dtype keeps its hash, and drops it when its fields are renamed.
        static KNOWN: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let known = KNOWN.get_or_init(dtype.py(), || PyDict::new(dtype.py()).unbind()).bind(dtype.py());
        match known.get_item(dtype)? {
            Some(facts) => Ok(*facts.cast_exact::<Dtype>()?.get()),
            None => Self::learn(dtype, known),
        }
    }

    #[cold]
    fn learn(dtype: &Bound<'_, PyAny>, known: &Bound<'_, PyDict>) -> PyResult<Self> {
        let described = crate::types(dtype.py())?.call_method1("describe", (dtype,))?;
        let (name, size, has_gaps): (String, usize, bool) = described.extract()?;
        let facts = Dtype { element: Element::named(&name, size), has_gaps };
        if known.len() >= KEPT {
            known.clear();
        }
        known.set_item(dtype, facts).map(|()| facts)
    }
}

/// The type with this code in DLPack.
pub fn of_dlpack(code: u8, bits: u8, lanes: u16) -> Result<Element> {
    static OTHERS: Memo<(u8, u8, u16), Element> = Memo::new();
    /// From code 7 on, as PyTorch and ml_dtypes name them.
    const SMALL_FLOATS: [&str; 11] = [
        "e3m4",
        "e4m3",
        "e4m3b11fnuz",
        "e4m3fn",
        "e4m3fnuz",
        "e5m2",
        "e5m2fnuz",
        "e8m0fnu",
        "e2m3fn",
        "e3m2fn",
        "e2m1fn",
    ];
    let (index, all_bits) = (usize::from(code), usize::from(bits) * usize::from(lanes));
    if all_bits == 0 || !all_bits.is_multiple_of(8) {
        return Err(invalid(format!("the array has elements of {all_bits} bits, which are not whole bytes")));
    }
    let number = b"iufVEcb".get(index).filter(|_| lanes == 1).and_then(|&kind| Element::of_kind(kind, all_bits / 8));
    let other = || {
        let name = match ["int", "uint", "float", "handle", "bfloat", "complex", "bool"].get(index) {
            Some(family) => format!("{family}{bits}"),
            None => format!("float{bits}_{}", SMALL_FLOATS.get(index - 7).map_or(code.to_string(), |&it| it.into())),
        };
        Ok(Element::named(&if lanes == 1 { name } else { format!("{name}_x{lanes}") }, all_bits / 8))
    };
    number.map_or_else(|| OTHERS.get((code, bits, lanes), other), Ok)
}
