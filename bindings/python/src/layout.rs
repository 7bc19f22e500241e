//! `selvedge.Layout`.

use std::borrow::Cow;

use pyo3::prelude::*;
use selvedge::copy::Selection;
use selvedge::{Op, Order, Result};

use crate::argument::{Arg, Named};
use crate::array::{Access, Array};
use crate::call::Call;
use crate::error::{Outcome, refused};
use crate::mpi4py;
use crate::operator::Merge;
use crate::queue::Queue;

/// A host copy of fewer bytes is over before another thread could have started.
const SHORT_COPY: u64 = 16 << 10;

/// Which bytes of an array, in which order.
#[pyclass(frozen, eq, hash, module = "selvedge")]
#[derive(PartialEq, Eq, Hash)]
pub struct Layout(pub selvedge::Layout);

pub fn inner(layout: &Option<Arg<Py<Layout>>>) -> Option<&selvedge::Layout> {
    layout.as_ref().map(|layout| &layout.0.get().0)
}

/// So many copies of a layout, so many bytes into an array's span.
struct Placed<'a> {
    layout: Cow<'a, selvedge::Layout>,
    count: usize,
    origin: i64,
}

impl Placed<'_> {
    #[inline]
    fn selection(&self) -> Selection<'_> {
        self.layout.selection().count(self.count).origin(self.origin)
    }

    #[inline]
    fn size(&self) -> u64 {
        self.layout.size().saturating_mul(self.count as u64)
    }

    /// Moves the bytes between the array and `packed`.
    fn run(&self, call: &Call, way: Way, array: &Array, packed: &Array) -> Outcome<()> {
        array.check_apart(packed)?;
        let scattered = (!packed.is_plain).then(|| packed.part(0..self.size())).transpose()?;
        let mut selection = call.stream().into_iter().fold(self.selection(), Selection::on);
        if let Way::Unpack(Some(op)) = way {
            selection = selection.combine(op, array.element.number(op)?);
        }
        let (mut array, mut packed) = (array.bytes(), packed.bytes());
        let mut work = || match (way, &scattered) {
            (Way::Pack, None) => selection.pack(&array, &mut packed),
            (Way::Pack, Some(scattered)) => selection.copy(&array, scattered, &mut packed),
            (Way::Unpack(_), None) => selection.unpack(&packed, &mut array),
            (Way::Unpack(_), Some(scattered)) => scattered.copy(&packed, selection.clone(), &mut array),
        };
        if call.stream().is_none() && self.size() < SHORT_COPY { Ok(work()?) } else { call.run(work) }
    }
}

#[derive(Clone, Copy)]
enum Way {
    Pack,
    Unpack(Option<Op>),
}

impl Layout {
    #[inline]
    fn place(&self, array: &Array, count: usize, origin: i64) -> Result<Placed<'_>> {
        if array.is_dense() {
            return Ok(Placed { layout: Cow::Borrowed(&self.0), count, origin });
        }
        Ok(Placed {
            layout: Cow::Owned(array.place(&self.0.contiguous(count)?.shifted(origin)?)?),
            count: 1,
            origin: 0,
        })
    }
}

#[pymethods]
impl Layout {
    #[staticmethod]
    fn bytes(count: Arg<u64>) -> Outcome<Self> {
        Ok(Layout(selvedge::Layout::bytes(1).contiguous(count.0 as usize)?))
    }

    #[staticmethod]
    fn of(dtype: &Bound<'_, PyAny>) -> Outcome<Self> {
        let facts = crate::types(dtype.py())?.call_method1("size_and_alignment", (dtype,));
        let facts = facts.and_then(|facts| facts.extract::<(usize, usize)>());
        let (size, alignment) = facts.map_err(|cause| refused(dtype.py(), "cannot use the dtype", cause))?;
        let word = match alignment {
            2 => selvedge::Layout::of::<u16>(),
            4 => selvedge::Layout::of::<u32>(),
            8 => selvedge::Layout::of::<u64>(),
            16 => selvedge::Layout::of::<u128>(),
            _ => selvedge::Layout::of::<u8>(),
        };
        Ok(Layout(word.contiguous(size / word.size() as usize)?))
    }

    #[staticmethod]
    fn from_mpi(datatype: &Bound<'_, PyAny>) -> Outcome<Self> {
        Ok(Layout(mpi4py::layout(datatype)?))
    }

    #[staticmethod]
    fn structure(parts: Arg<Vec<(usize, i64, Py<Layout>)>>) -> Outcome<Self> {
        let parts = parts.0.iter().map(|(count, displacement, part)| (*count, *displacement, &part.get().0));
        Ok(Layout(selvedge::Layout::structure(parts)?))
    }

    fn contiguous(&self, count: Arg<usize>) -> Outcome<Self> {
        Ok(Layout(self.0.contiguous(count.0)?))
    }

    fn vector(&self, count: Arg<usize>, block: Arg<usize>, stride: Arg<i64>) -> Outcome<Self> {
        Ok(Layout(self.0.vector(count.0, block.0, stride.0)?))
    }

    fn hvector(&self, count: Arg<usize>, block: Arg<usize>, stride: Arg<i64>) -> Outcome<Self> {
        Ok(Layout(self.0.hvector(count.0, block.0, stride.0)?))
    }

    fn indexed(&self, lengths: Arg<Vec<usize>>, displacements: Arg<Vec<i64>>) -> Outcome<Self> {
        Ok(Layout(self.0.indexed(&lengths.0, &displacements.0)?))
    }

    fn hindexed(&self, lengths: Arg<Vec<usize>>, displacements: Arg<Vec<i64>>) -> Outcome<Self> {
        Ok(Layout(self.0.hindexed(&lengths.0, &displacements.0)?))
    }

    fn indexed_block(&self, block: Arg<usize>, displacements: Arg<Vec<i64>>) -> Outcome<Self> {
        Ok(Layout(self.0.indexed_block(block.0, &displacements.0)?))
    }

    #[pyo3(signature = (sizes, subsizes, starts, order = Named(Order::C)))]
    fn subarray(
        &self,
        sizes: Arg<Vec<usize>>,
        subsizes: Arg<Vec<usize>>,
        starts: Arg<Vec<usize>>,
        order: Named<Order>,
    ) -> Outcome<Self> {
        Ok(Layout(self.0.subarray(&sizes.0, &subsizes.0, &starts.0, order.0)?))
    }

    fn view(&self, shape: Arg<Vec<usize>>, strides: Arg<Vec<i64>>) -> Outcome<Self> {
        Ok(Layout(self.0.view(&shape.0, &strides.0)?))
    }

    fn resized(&self, lower_bound: Arg<i64>, extent: Arg<i64>) -> Outcome<Self> {
        Ok(Layout(self.0.resized(lower_bound.0, extent.0)?))
    }

    fn shifted(&self, nbytes: Arg<i64>) -> Outcome<Self> {
        Ok(Layout(self.0.shifted(nbytes.0)?))
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.size()
    }

    #[getter]
    fn lower_bound(&self) -> i64 {
        self.0.lower_bound()
    }

    #[getter]
    fn extent(&self) -> i64 {
        self.0.extent()
    }

    #[getter]
    fn true_lower_bound(&self) -> i64 {
        self.0.true_lower_bound()
    }

    #[getter]
    fn true_extent(&self) -> i64 {
        self.0.true_extent()
    }

    #[pyo3(signature = (array, count = Arg(1), origin = Arg(0), *, out = None, stream = None))]
    fn pack<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        count: Arg<usize>,
        origin: Arg<i64>,
        out: Option<Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Outcome<Bound<'py, PyAny>> {
        let (py, queue) = (array.py(), Queue::for_call(stream)?);
        let mut call = Call::new(py, &queue);
        let source = call.array(array, Access::Read)?;
        let placed = self.place(&source, count.0, origin.0)?;
        let out = out.map_or_else(|| call.allocate(array, source.memory, placed.size()), Ok)?;
        let packed = call.array(&out, Access::Write)?;
        placed.run(&call, Way::Pack, &source, &packed).map(|()| out)
    }

    #[pyo3(signature = (packed, array, count = Arg(1), origin = Arg(0), *, op = None, stream = None))]
    fn unpack<'py>(
        &self,
        packed: &Bound<'py, PyAny>,
        array: &Bound<'py, PyAny>,
        count: Arg<usize>,
        origin: Arg<i64>,
        op: Option<Merge>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Outcome<()> {
        let queue = Queue::for_call(stream)?;
        let mut call = Call::new(array.py(), &queue);
        let (array, packed) = (call.array(array, Access::Write)?, call.array(packed, Access::Read)?);
        self.place(&array, count.0, origin.0)?.run(&call, Way::Unpack(op.map(|op| op.0)), &array, &packed)
    }

    fn __repr__(&self) -> String {
        format!("<selvedge.Layout {}>", self.0)
    }
}
