//! `selvedge.MeshHalo`.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::prelude::*;
use selvedge::cudarc::driver::CudaStream;
use selvedge::{Error, ErrorKind, Explanation, Layout, Mesh, Op, Persistent, Result, Scalar};

use crate::argument::{Arg, Shared, given};
use crate::array::{Access, Array};
use crate::data::Bytes;
use crate::element::Element;
use crate::endpoint::Endpoint;
use crate::error::{Outcome, cause_of, invalid};
use crate::exchanger::{Elements, Exchange, Exchanger, Recipe, in_flight};
use crate::operator::Merge;

type Lists = BTreeMap<usize, Vec<usize>>;

/// The halo exchange of arrays on an unstructured mesh.
#[pyclass(frozen, module = "selvedge")]
pub struct MeshHalo {
    pub exchanger: Exchanger,
    #[pyo3(get)]
    sends: Lists,
    #[pyo3(get)]
    receives: Lists,
}

impl MeshHalo {
    /// The mesh comes with the number of nodes that an array must have, if it says.
    fn of(py: Python<'_>, parent: &Endpoint, mesh: impl FnOnce() -> Result<(Mesh, Option<usize>)>) -> Outcome<Self> {
        // A halo of single bytes checks the mesh, and finds the owners.
        let (endpoint, sends, receives, nodes) = parent.construct(py, mesh, |endpoint, (mesh, nodes)| {
            let (sends, receives) = match selvedge::MeshHalo::<u8>::new(endpoint, &mesh) {
                // It has passed every check, and device arrays may have a route where the host has none.
                Err(error) if matches!(cause_of(&error), ErrorKind::NoRoute { .. }) => mesh.resolve(endpoint)?,
                trial => trial.map(|trial| (trial.sends().clone(), trial.receives().clone()))?,
            };
            Ok((endpoint.duplicate()?, sends, receives, nodes))
        })?;
        let least = sends.values().chain(receives.values()).flatten().max().map_or(0, |last| last + 1);
        let mesh = Mesh::from_lists(sends.clone(), receives.clone());
        let recipe = Box::new(Unstructured { endpoint, mesh, nodes, least });
        Ok(MeshHalo { exchanger: Exchanger::new(&parent.twins.scope, parent.queue.clone(), recipe), sends, receives })
    }
}

#[pymethods]
impl MeshHalo {
    #[new]
    fn new(
        py: Python<'_>,
        endpoint: Arg<Py<Endpoint>>,
        owned: Shared<Vec<u64>>,
        ghosts: Shared<Vec<u64>>,
    ) -> Outcome<Self> {
        Self::of(py, endpoint.0.get(), || {
            let (owned, ghosts) = (owned.0?, ghosts.0?);
            let nodes = owned.len() + ghosts.len();
            Ok((Mesh::from_ids(owned, ghosts), Some(nodes)))
        })
    }

    #[staticmethod]
    fn from_lists(
        py: Python<'_>,
        endpoint: Arg<Py<Endpoint>>,
        sends: Shared<Lists>,
        receives: Shared<Lists>,
    ) -> Outcome<Self> {
        Self::of(py, endpoint.0.get(), || Ok((Mesh::from_lists(sends.0?, receives.0?), None)))
    }

    fn exchange(&self, array: Bound<'_, PyAny>) -> Outcome<()> {
        self.exchanger.run(array.py(), [(array, Access::Write)])
    }

    #[pyo3(signature = (array, op = given(Merge(Op::Sum))))]
    fn reverse(&self, array: Bound<'_, PyAny>, op: Shared<Merge>) -> Outcome<()> {
        self.exchanger.reverse(array.py(), [array], op.0.map(|op| op.0))
    }

    fn start(&self, array: Bound<'_, PyAny>) -> Outcome<()> {
        self.exchanger.start(array.py(), [array])
    }

    fn finish(&self, array: Bound<'_, PyAny>) -> Outcome<()> {
        self.exchanger.finish(array.py(), [array])
    }

    fn test(&self, py: Python<'_>) -> Outcome<bool> {
        self.exchanger.test(py)
    }

    fn explain(&self) -> Outcome<String> {
        self.exchanger.explain()
    }
}

struct Unstructured {
    endpoint: selvedge::Endpoint,
    mesh: Mesh,
    nodes: Option<usize>,
    /// The fewest nodes that hold every index of the lists.
    least: usize,
}

impl Recipe for Unstructured {
    fn endpoint(&self) -> &selvedge::Endpoint {
        &self.endpoint
    }

    fn admit(&self, arrays: &[Array]) -> Result<Elements> {
        let Array { shape, element, .. } = &arrays[0];
        if shape.first().is_none_or(|&len| len < self.least || self.nodes.is_some_and(|nodes| len != nodes)) {
            let nodes = self.nodes.unwrap_or(self.least);
            return Err(invalid(format!("the array has shape {shape:?}, but its first axis must hold {nodes} nodes")));
        }
        Ok(Elements::from_slice(&[(*element, shape[1..].iter().product())]))
    }

    fn plan(
        &self,
        stream: Option<&Arc<CudaStream>>,
        elements: &[(Element, usize)],
        op: Option<Op>,
    ) -> Result<Box<dyn Exchange>> {
        let (bound, (element, values)) =
            (stream.map(|stream| self.endpoint.on_stream(stream)).transpose(), elements[0]);
        let bound = bound.map_err(|fault| self.endpoint.decline(fault))?;
        let reduction = op.map(|op| element.number(op).map(|scalar| (op, scalar))).transpose()?;
        let mesh = self.mesh.clone().values(values.saturating_mul(element.size()));
        Ok(Box::new(Planned {
            halo: selvedge::MeshHalo::new(bound.as_ref().unwrap_or(&self.endpoint), &mesh)?,
            reduction,
        }))
    }
}

struct Planned {
    halo: selvedge::MeshHalo<u8>,
    reduction: Option<(Op, Scalar)>,
}

/// Where an array's nodes lie, unless they are adjacent.
#[inline]
fn spacing(array: &Array) -> Result<Option<(Layout, i64)>> {
    let node = || Layout::bytes(array.element.size() as u64).view(&array.shape[1..], &array.strides[1..]);
    (!array.is_plain).then(|| Ok((node()?.shifted(array.first)?, array.strides[0]))).transpose()
}

impl Planned {
    fn aim(&mut self, array: &Array) -> Bytes {
        spacing(array).map(|spacing| self.halo.set_spacing(spacing)).map_or_else(Bytes::from, |()| array.bytes())
    }

    fn exchange(&mut self, mut bytes: Bytes) -> Result<()> {
        match self.reduction {
            Some((op, scalar)) => self.halo.reverse_as(op, scalar, &mut bytes),
            None => self.halo.exchange(&mut bytes),
        }
    }
}

impl Exchange for Planned {
    fn run(&mut self, arrays: &[Array]) -> Result<()> {
        let bytes = self.aim(&arrays[0]);
        self.exchange(bytes)
    }

    fn begin(&mut self, arrays: &[Array]) -> Result<()> {
        let bytes = self.aim(&arrays[0]);
        self.halo.start(&bytes).map(drop)
    }

    fn finish(&mut self, arrays: &[Array]) -> Result<()> {
        self.halo.set_spacing(spacing(&arrays[0])?);
        in_flight(&mut self.halo)?.finish(&mut arrays[0].bytes())
    }

    fn persistent(&mut self) -> &mut (dyn Persistent + 'static) {
        &mut self.halo
    }

    fn report(&mut self, fault: Error) -> Result<()> {
        self.exchange(fault.into())
    }

    fn explanation(&self) -> Result<Explanation> {
        self.halo.explain()
    }
}
