//! Arguments other than arrays. A bad one raises `selvedge.Error`.

use std::convert::Infallible;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use selvedge::{Op, Order};

use crate::error::{Outcome, Raised, invalid, refused};

/// An argument of type `T`.
pub struct Arg<T>(pub T);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Arg<T> {
    type Error = Raised;

    #[inline]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> Outcome<Self> {
        object.extract().map(Arg).map_err(|cause: T::Error| unusable(&object, cause.into()).into())
    }
}

/// An argument of a collective call, or its fault, which the other ranks must hear of before it is raised.
pub struct Shared<T>(pub selvedge::Result<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Shared<T> {
    type Error = Infallible;

    #[inline]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> Result<Self, Infallible> {
        Ok(Shared(object.extract().map_err(|cause: T::Error| unusable(&object, cause.into()))))
    }
}

/// A default.
pub fn given<T>(value: T) -> Shared<T> {
    Shared(Ok(value))
}

#[cold]
fn unusable(object: &Bound<'_, PyAny>, cause: PyErr) -> selvedge::Error {
    let text = format!("{object:?}");
    refused(object.py(), &format!("cannot use the argument {text:.80}"), cause)
}

/// Whether the object is a list of values. A string is one value, and so is an array without axes.
fn is_list(object: &Bound<'_, PyAny>) -> bool {
    !object.is_instance_of::<PyString>() && object.len().is_ok()
}

/// One value for all axes, or one for each.
pub enum PerAxis<T> {
    Each(Vec<T>),
    All(T),
}

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for PerAxis<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if is_list(&object) {
            object.extract().map(Self::Each)
        } else {
            object.extract().map(Self::All).map_err(Into::into)
        }
    }
}

impl<T: Clone> PerAxis<T> {
    pub fn spread(self, axes: usize) -> Vec<T> {
        match self {
            PerAxis::Each(values) => values,
            PerAxis::All(value) => vec![value; axes],
        }
    }
}

/// The values for the low and the high end of an axis, or one for both.
#[derive(Clone)]
pub struct PerSide<T>(pub [T; 2]);

impl<'py, T: FromPyObjectOwned<'py> + Clone> FromPyObject<'_, 'py> for PerSide<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let values = object.extract::<PerAxis<T>>()?.spread(2).try_into();
        values
            .map(PerSide)
            .map_err(|all: Vec<T>| PyValueError::new_err(format!("an axis has 2 ends, not {}", all.len())))
    }
}

/// A `bool`, or an integer as MPI programs have for one.
#[derive(Clone, Copy)]
pub struct Flag(pub bool);

impl FromPyObject<'_, '_> for Flag {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        object.extract().or_else(|unlike| object.extract().map(|number: u8| number != 0).or(Err(unlike))).map(Flag)
    }
}

impl PerAxis<Flag> {
    pub fn flags(self, axes: usize) -> Vec<bool> {
        self.spread(axes).into_iter().map(|flag| flag.0).collect()
    }
}

/// A value that Python names by a string.
pub struct Named<T>(pub T);

pub trait Names: Clone + 'static {
    const NAMES: &[(&str, Self)];

    #[inline]
    fn find(object: &Bound<'_, PyAny>) -> Option<Self> {
        let given = object.cast::<PyString>().ok()?.to_str().ok()?.trim();
        Self::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(given)).map(|(_, value)| value.clone())
    }

    fn names() -> impl Iterator<Item = &'static str> {
        Self::NAMES.iter().map(|(name, _)| *name)
    }
}

impl Names for Order {
    const NAMES: &[(&str, Self)] = &[("C", Order::C), ("F", Order::Fortran)];
}

impl Names for Op {
    const NAMES: &[(&str, Self)] = &[
        ("sum", Op::Sum),
        ("product", Op::Product),
        ("min", Op::Min),
        ("max", Op::Max),
        ("logical_and", Op::LogicalAnd),
        ("logical_or", Op::LogicalOr),
        ("logical_xor", Op::LogicalXor),
        ("bit_and", Op::BitAnd),
        ("bit_or", Op::BitOr),
        ("bit_xor", Op::BitXor),
    ];
}

impl<T: Names> FromPyObject<'_, '_> for Named<T> {
    type Error = Raised;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Outcome<Self> {
        Ok(Named(T::find(&object).ok_or_else(|| invalid(none_of(&object, T::names())))?))
    }
}

#[cold]
pub fn none_of(object: &Bound<'_, PyAny>, names: impl Iterator<Item = &'static str>) -> String {
    format!("{object:?} is none of {}", Vec::from_iter(names.map(|name| format!("'{name}'"))).join(", "))
}

/// A number, or `"any"`.
pub struct OrAny<T>(pub Option<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for OrAny<T> {
    type Error = Raised;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> Outcome<Self> {
        if object.cast::<PyString>().is_ok_and(|text| *text == "any") {
            return Ok(OrAny(None));
        }
        object.extract().map(|Arg(number)| OrAny(Some(number)))
    }
}
