//! `selvedge.Halo`.

use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};
use selvedge::copy::{Destination, Source};
use selvedge::cudarc::driver::CudaStream;
use selvedge::halo::View;
use selvedge::{
    Error, Explanation, Field, Grid, Layout, MultiHalo, Op, Order, Persistent, Result, Scalar, Side, Tile, Wall,
};
use smallvec::SmallVec;

use crate::argument::{Arg, Flag, Named, Names, PerAxis, PerSide, Shared, given};
use crate::array::{Access, Array};
use crate::data::Bytes;
use crate::element::Element;
use crate::endpoint::Endpoint;
use crate::error::{Outcome, invalid, refused};
use crate::exchanger::{Elements, Exchange, Exchanger, Recipe, in_flight};
use crate::operator::Merge;

type Few<T> = SmallVec<[T; 2]>;

/// The halo exchange of arrays on a structured grid.
#[pyclass(frozen, module = "selvedge")]
pub struct Halo {
    pub exchanger: Exchanger,
    tile: Tile,
    shape: Vec<usize>,
    #[pyo3(get)]
    dims: Option<Vec<usize>>,
}

/// A wall, before the type of the elements is known.
#[derive(Clone)]
enum Beyond {
    Untouched,
    Mirror,
    Negate,
    Number(Arc<Py<PyAny>>),
}

impl Names for Beyond {
    const NAMES: &[(&str, Self)] =
        &[("untouched", Beyond::Untouched), ("mirror", Beyond::Mirror), ("negate", Beyond::Negate)];
}

impl FromPyObject<'_, '_> for Beyond {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_none() {
            Ok(Beyond::Untouched)
        } else if object.hasattr("__float__")? || object.hasattr("__complex__")? {
            Ok(Beyond::Number(Arc::new(object.to_owned().unbind())))
        } else {
            Ok(object.extract::<Named<Beyond>>()?.0)
        }
    }
}

impl Beyond {
    fn wall(&self, element: Element) -> Result<Wall> {
        let encode = |py: Python<'_>, value: &Py<PyAny>| {
            let encoded = match element.0.scalar() {
                // NumPy has no such type of its own.
                Some(Scalar::Bf16) => value.extract(py).map(|value| half::bf16::from_f64(value).to_ne_bytes().to_vec()),
                _ => crate::types(py).and_then(|it| it.call_method1("encode", (value, element.to_string()))?.extract()),
            };
            encoded.map_err(|cause| refused(py, &format!("a wall's value does not suit {element}"), cause))
        };
        Ok(match self {
            Beyond::Untouched => Wall::Untouched,
            Beyond::Mirror => Wall::Mirror,
            Beyond::Negate if element.number(Op::Sum).is_err() => {
                return Err(invalid(format!("a negating wall needs numbers in native byte order, but got {element}")));
            }
            Beyond::Negate => Wall::Negate,
            Beyond::Number(value) => Wall::Constant { scalar: None, bytes: Python::attach(|py| encode(py, value))? },
        })
    }
}

struct Structured {
    endpoint: selvedge::Endpoint,
    grid: Grid,
    order: Order,
    staggered: Vec<bool>,
    walls: Vec<[Beyond; 2]>,
    /// The tile's, and then the number of components if they have an axis.
    shape: Vec<usize>,
    components: Option<usize>,
}

impl Structured {
    fn field(&self, element: Element, op: Option<Op>) -> Result<Field> {
        // Only numbers have a sign to flip.
        let scalar = op.map(|op| element.number(op)).transpose()?.or_else(|| element.number(Op::Sum).ok());
        let mut field = scalar.map_or(Field::of_bytes(element.size()), Field::of_scalar);
        for (axis, walls) in self.walls.iter().enumerate() {
            for (side, wall) in [Side::Low, Side::High].into_iter().zip(walls) {
                if !matches!(wall, Beyond::Untouched) {
                    field = field.wall(axis, side, wall.wall(element)?);
                }
            }
        }
        Ok(field.components(self.components.unwrap_or(1)).staggered(self.staggered.clone()))
    }
}

impl Recipe for Structured {
    fn endpoint(&self) -> &selvedge::Endpoint {
        &self.endpoint
    }

    fn admit(&self, arrays: &[Array]) -> Result<Elements> {
        let admit = |array: &Array| {
            let (Array { shape, element, .. }, wanted) = (array, &self.shape);
            if shape[..] != wanted[..] {
                return Err(invalid(format!(
                    "the array has shape {shape:?}, but the tile with its ghosts has {wanted:?}"
                )));
            }
            Ok((*element, self.components.unwrap_or(1)))
        };
        arrays.iter().map(admit).collect()
    }

    fn plan(
        &self,
        stream: Option<&Arc<CudaStream>>,
        elements: &[(Element, usize)],
        op: Option<Op>,
    ) -> Result<Box<dyn Exchange>> {
        let bound = stream.map(|stream| self.endpoint.on_stream(stream)).transpose();
        let fields = elements.iter().map(|&(element, _)| self.field(element, op)).collect::<Result<Vec<_>>>();
        let (bound, fields) = bound.and_then(|it| Ok((it, fields?))).map_err(|fault| self.endpoint.decline(fault))?;
        let forward = MultiHalo::new(bound.as_ref().unwrap_or(&self.endpoint), &self.grid, &fields)?;
        let halo = op.map(|op| forward.reverse(op)).transpose()?.unwrap_or(forward);
        let form = Form { axes: self.staggered.len(), is_c_order: self.order == Order::C };
        Ok(Box::new(Planned { halo, fields: (0..fields.len()).collect(), form }))
    }
}

struct Planned {
    halo: MultiHalo,
    /// The numbers of all of them.
    fields: Vec<usize>,
    form: Form,
}

/// How the halo expects its arrays to lie.
#[derive(Clone, Copy)]
struct Form {
    axes: usize,
    is_c_order: bool,
}

impl Form {
    #[inline]
    fn fits(self, arrays: &[Array]) -> bool {
        self.is_c_order && arrays.iter().all(|array| array.is_plain)
    }

    fn with_views<T>(self, arrays: &[Array], work: impl FnOnce(&[View]) -> T) -> T {
        // A cell that cannot be described is left with no bytes, which the halo refuses on all ranks.
        let cell = |array: &Array| {
            let (size, shape, strides) = (array.element.size(), &array.shape[self.axes..], &array.strides[self.axes..]);
            let is_apart = strides.iter().any(|&stride| stride != size as i64);
            is_apart.then(|| Layout::bytes(size as u64).view(shape, strides).unwrap_or_else(|_| Layout::bytes(0)))
        };
        let cells = Few::from_iter(arrays.iter().map(cell));
        let views = arrays.iter().zip(&cells);
        work(&Few::from_iter(
            views.map(|(array, cell)| View { strides: &array.strides[..self.axes], cell: cell.as_ref() }),
        ))
    }
}

#[inline]
fn write(arrays: &[Array], work: impl FnOnce(&mut [&mut dyn Destination]) -> Result<()>) -> Result<()> {
    let mut bytes = Few::from_iter(arrays.iter().map(Array::bytes));
    work(&mut Few::from_iter(bytes.iter_mut().map(|bytes| bytes as &mut dyn Destination)))
}

impl Exchange for Planned {
    fn run(&mut self, arrays: &[Array]) -> Result<()> {
        write(arrays, |fields| match self.form.fits(arrays) {
            true => self.halo.exchange(fields),
            false => self.form.with_views(arrays, |views| self.halo.viewed(&self.fields, views).exchange(fields)),
        })
    }

    fn begin(&mut self, arrays: &[Array]) -> Result<()> {
        let bytes = Few::from_iter(arrays.iter().map(Array::bytes));
        let fields = Few::from_iter(bytes.iter().map(|bytes| bytes as &dyn Source));
        match self.form.fits(arrays) {
            true => self.halo.start(&fields).map(drop),
            false => {
                self.form.with_views(arrays, |views| self.halo.viewed(&self.fields, views)).start(&fields).map(drop)
            }
        }
    }

    fn finish(&mut self, arrays: &[Array]) -> Result<()> {
        let round = in_flight(&mut self.halo)?;
        let is_plain = round.subset().is_none() && self.form.fits(arrays);
        let round = if is_plain { round } else { self.form.with_views(arrays, |views| round.viewed(views)) };
        write(arrays, |fields| round.finish(fields))
    }

    fn persistent(&mut self) -> &mut (dyn Persistent + 'static) {
        &mut self.halo
    }

    fn report(&mut self, fault: Error) -> Result<()> {
        self.halo.only(&[0]).exchange(&mut [&mut Bytes::from(fault)])
    }

    fn explanation(&self) -> Result<Explanation> {
        self.halo.explain()
    }
}

fn slices<'py>(py: Python<'py>, region: &[Range<usize>]) -> PyResult<Bound<'py, PyTuple>> {
    let slices = region.iter().map(|range| py.get_type::<PySlice>().call1((range.start, range.end)));
    PyTuple::new(py, slices.collect::<PyResult<Vec<_>>>()?)
}

/// A `slice` or a `range`, by its ends.
#[derive(FromPyObject)]
struct Cells {
    start: Option<usize>,
    stop: Option<usize>,
    step: Option<usize>,
}

impl Cells {
    /// On an axis of `len` cells.
    fn range(self, len: usize) -> Result<Range<usize>> {
        match self.step.unwrap_or(1) {
            1 => Ok(self.start.unwrap_or(0)..self.stop.unwrap_or(len)),
            step => Err(invalid(format!("owned cells have a step of {step}"))),
        }
    }
}

#[pymethods]
impl Halo {
    #[new]
    #[pyo3(signature = (
        endpoint, shape, ghosts, periodic, dims = given(None), *, walls = given(None), star = given(Flag(false)),
        order = given(Named(Order::C)), components = given(None), staggered = given(PerAxis::All(Flag(false))),
        owned = given(None),
    ))]
    #[allow(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn new(
        py: Python<'_>,
        endpoint: Arg<Py<Endpoint>>,
        shape: Shared<Vec<usize>>,
        ghosts: Shared<PerAxis<PerSide<usize>>>,
        periodic: Shared<PerAxis<Flag>>,
        dims: Shared<Option<Vec<usize>>>,
        walls: Shared<Option<PerAxis<PerSide<Beyond>>>>,
        star: Shared<Flag>,
        order: Shared<Named<Order>>,
        components: Shared<Option<usize>>,
        staggered: Shared<PerAxis<Flag>>,
        owned: Shared<Option<Vec<Cells>>>,
    ) -> Outcome<Self> {
        let parent = endpoint.0.get();
        let arguments = || {
            let (shape, order) = (shape.0?, order.0?.0);
            let axes = shape.len();
            let (periodic, staggered) = (periodic.0?.flags(axes), staggered.0?.flags(axes));
            let walls = walls_of(walls.0?, &periodic)?;
            let ghosts = Vec::from_iter(ghosts.0?.spread(axes).into_iter().map(|widths| widths.0));
            let mut grid = Grid::new(&shape[..]).ghosts_per_side(ghosts).periodic(periodic).order(order);
            grid = if star.0?.0 { grid.star() } else { grid }.dims(dims.0?.unwrap_or(vec![0; axes]));
            if let Some(owned) = owned.0? {
                let range = |(axis, cells): (usize, Cells)| cells.range(shape.get(axis).copied().unwrap_or(0));
                grid = grid.owned(owned.into_iter().enumerate().map(range).collect::<Result<Vec<_>>>()?);
            }
            Ok((grid, order, staggered, walls, components.0?))
        };
        let (recipe, tile, dims) = parent.construct(py, arguments, |endpoint, arguments| {
            let (grid, order, staggered, walls, components) = arguments;
            // A field of single bytes checks the grid, and finds this rank's tile.
            let field = Field::of_scalar(Scalar::I8).staggered(staggered.clone());
            let (mut tiles, dims) = MultiHalo::decompose(endpoint, &grid, &[field])?;
            let (endpoint, tile) = (endpoint.duplicate()?, tiles.remove(0));
            let shape = Vec::from_iter(tile.shape().iter().copied().chain(components));
            let recipe = Structured { endpoint, grid, order, staggered, walls, shape, components };
            Ok((Box::new(recipe), tile, dims))
        })?;
        let shape = recipe.shape.clone();
        Ok(Halo { exchanger: Exchanger::new(&parent.twins.scope, parent.queue.clone(), recipe), tile, shape, dims })
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter]
    fn owned<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        slices(py, self.tile.owned())
    }

    #[getter]
    fn interior<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        slices(py, self.tile.interior())
    }

    #[getter]
    fn core<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        slices(py, self.tile.core())
    }

    #[getter]
    fn rim<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        self.tile.rim().iter().map(|region| slices(py, region)).collect()
    }

    #[pyo3(signature = (*arrays))]
    fn exchange(&self, arrays: &Bound<'_, PyTuple>) -> Outcome<()> {
        self.exchanger.run(arrays.py(), arrays.iter().map(|array| (array, Access::Write)))
    }

    #[pyo3(signature = (*arrays, op = given(Merge(Op::Sum))))]
    fn reverse(&self, arrays: &Bound<'_, PyTuple>, op: Shared<Merge>) -> Outcome<()> {
        self.exchanger.reverse(arrays.py(), arrays, op.0.map(|op| op.0))
    }

    #[pyo3(signature = (*arrays))]
    fn start(&self, arrays: &Bound<'_, PyTuple>) -> Outcome<()> {
        self.exchanger.start(arrays.py(), arrays)
    }

    #[pyo3(signature = (*arrays))]
    fn finish(&self, arrays: &Bound<'_, PyTuple>) -> Outcome<()> {
        self.exchanger.finish(arrays.py(), arrays)
    }

    fn test(&self, py: Python<'_>) -> Outcome<bool> {
        self.exchanger.test(py)
    }

    fn explain(&self) -> Outcome<String> {
        self.exchanger.explain()
    }
}

/// One wall for all axes is for those that have any.
fn walls_of(walls: Option<PerAxis<PerSide<Beyond>>>, periodic: &[bool]) -> Result<Vec<[Beyond; 2]>> {
    match walls {
        None => Ok(Vec::new()),
        Some(PerAxis::All(_)) if !periodic.contains(&false) => Err(invalid("walls need an axis that is not periodic")),
        Some(PerAxis::All(wall)) => Ok(periodic
            .iter()
            .map(|&wraps| if wraps { [const { Beyond::Untouched }; 2] } else { wall.0.clone() })
            .collect()),
        Some(PerAxis::Each(walls)) if walls.len() == periodic.len() => {
            Ok(walls.into_iter().map(|walls| walls.0).collect())
        }
        Some(PerAxis::Each(walls)) => {
            Err(invalid(format!("a grid of {} axes was given walls for {}", periodic.len(), walls.len())))
        }
    }
}
