//! `selvedge.Operator`, and what `op=` takes.

use pyo3::prelude::*;
use selvedge::{Op, Result};

use crate::argument::{Arg, Names, none_of};
use crate::array::Array;
use crate::element::Element;
use crate::error::{Outcome, Raised, invalid, refused};

/// A reduction operator of the program's, as CUDA source.
#[pyclass(frozen, module = "selvedge")]
pub struct Operator {
    compiled: selvedge::Operator<u8>,
    /// The whole dtype. It goes by its name even if it is a number, or ranks would compare only its size.
    operand: Element,
    /// What arrays must hold.
    element: Element,
    /// The last axes of an array, which together are one operand.
    shape: Vec<usize>,
}

#[pymethods]
impl Operator {
    #[new]
    fn new(source: Arg<String>, dtype: &Bound<'_, PyAny>) -> Outcome<Self> {
        let py = dtype.py();
        let facts = crate::types(py)?.call_method1("describe_operand", (dtype,)).and_then(|facts| facts.extract());
        let ((name, size), (base, base_size), shape): ((String, usize), (String, usize), Vec<usize>) =
            facts.map_err(|cause| refused(py, "cannot use the dtype", cause))?;
        let compiled = py.detach(|| selvedge::Operator::untyped_cuda(size, &source.0))?;
        let operand = Element(selvedge::Element::named(&name, size));
        Ok(Operator { compiled, operand, element: Element::named(&base, base_size), shape })
    }

    fn __repr__(&self) -> String {
        format!("<selvedge.Operator on {}>", self.operand)
    }
}

impl Operator {
    fn check(&self, Array { element, shape, .. }: &Array) -> Result<()> {
        if *element == self.element && shape.ends_with(&self.shape) {
            return Ok(());
        }
        let shape = if self.shape.is_empty() { String::new() } else { format!(" in shape {shape:?}") };
        Err(invalid(format!("the operator takes {}, but the array holds {element}{shape}", self.operand)))
    }
}

/// The operator of a reduction over ranks.
pub enum Reduction {
    BuiltIn(Op),
    Mean,
    Cuda(Py<Operator>),
}

#[derive(Clone)]
struct Mean;

impl Names for Mean {
    const NAMES: &[(&str, Self)] = &[("mean", Mean), ("avg", Mean)];
}

impl Reduction {
    #[inline]
    fn of(object: &Bound<'_, PyAny>) -> Option<Self> {
        let mean = || Mean::find(object).map(|Mean| Reduction::Mean);
        let own = || object.cast::<Operator>().ok().map(|own| Reduction::Cuda(own.clone().unbind()));
        Op::find(object).map(Reduction::BuiltIn).or_else(mean).or_else(own)
    }

    /// The library's operator for arrays that hold one type, and the type that ranks are to compare.
    #[inline]
    pub fn on(&self, send: Option<&Array>, recv: &Array) -> Result<(selvedge::Operator<u8>, Element)> {
        Ok(match self {
            &Reduction::BuiltIn(op) => (selvedge::Operator::untyped(op, recv.element.number(op)?), recv.element),
            Reduction::Mean => (selvedge::Operator::untyped_mean(recv.element.for_mean()?), recv.element),
            Reduction::Cuda(own) => {
                let own = own.get();
                send.into_iter().chain([recv]).try_for_each(|array| own.check(array))?;
                (own.compiled.clone(), own.operand)
            }
        })
    }
}

impl FromPyObject<'_, '_> for Reduction {
    type Error = Raised;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> Outcome<Self> {
        let unknown = || format!("{}, nor a selvedge.Operator", none_of(&object, Op::names().chain(Mean::names())));
        Ok(Reduction::of(&object).ok_or_else(|| invalid(unknown()))?)
    }
}

/// The operator of a call that merges one value into another.
pub struct Merge(pub Op);

impl FromPyObject<'_, '_> for Merge {
    type Error = Raised;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Outcome<Self> {
        let refusal = match Reduction::of(&object) {
            Some(Reduction::BuiltIn(op)) => return Ok(Merge(op)),
            Some(_) => format!("{:?} is only for reductions over ranks, such as allreduce", &*object),
            None => none_of(&object, Op::names()),
        };
        Err(invalid(refusal).into())
    }
}
