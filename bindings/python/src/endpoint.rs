//! `selvedge.Endpoint`.

use std::sync::Arc;

use pyo3::prelude::*;
use selvedge::{Op, Peer, Result, Tag};

use crate::argument::{Arg, Flag, OrAny, PerAxis, Shared, given};
use crate::array::{Access, Array};
use crate::call::Call;
use crate::dense::{self, Pair};
use crate::error::Outcome;
use crate::layout::{Layout, inner};
use crate::operator::Reduction;
use crate::queue::{Queue, Twins};
use crate::request::{Request, Status};
use crate::scope::{Handle, Scope};
use crate::topology::Topology;

/// A rank of a communicator, whose device work is ordered on one CUDA stream.
#[pyclass(frozen, module = "selvedge")]
pub struct Endpoint {
    pub twins: Handle<Twins<selvedge::Endpoint>>,
    pub queue: Arc<Queue>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
}

/// A rank, `"any"`, or `None` for nobody.
type Source = Option<OrAny<usize>>;
type Destination = Arg<Option<usize>>;

fn peer(source: Source) -> Peer {
    source.map_or(Peer::Null, |source| source.0.map_or(Peer::Any, Peer::Rank))
}

fn tags(tag: OrAny<u32>) -> Tag {
    tag.0.map_or(Tag::Any, Tag::Is)
}

#[inline]
fn borrow<'py>(call: &mut Call<'_, 'py>, send: &Bound<'py, PyAny>, recv: &Bound<'py, PyAny>) -> Pair {
    let (send, recv) = (call.array(send, Access::Read)?, call.array(recv, Access::Write)?);
    send.check_alike(&recv).map(|()| (send, recv))
}

/// Lets a collective work in place, as if it had read all that it sends before it wrote anything.
#[inline]
fn separate<'py>(call: &mut Call<'_, 'py>, sent: &Bound<'py, PyAny>, (send, recv): (Array, Array)) -> Pair {
    Ok((if send.overlaps(&recv)? { call.set_aside(sent, &send)? } else { send }, recv))
}

impl Endpoint {
    pub fn new(scope: &Arc<Scope>, queue: Arc<Queue>, endpoint: selvedge::Endpoint) -> Result<Self> {
        let (rank, size) = (endpoint.rank(), endpoint.size());
        let twins = Twins::new(endpoint, selvedge::Endpoint::on_stream);
        twins.on(queue.stream())?;
        Ok(Endpoint { twins: scope.hold(twins), queue, rank, size })
    }

    pub fn run<T: Send>(&self, call: &Call, work: impl FnOnce(&selvedge::Endpoint) -> Result<T> + Send) -> Outcome<T> {
        let twins = self.twins.get()?;
        // Peers may be waiting for this call, and nothing on the device can tell them.
        let endpoint = twins.on(call.stream()).inspect_err(|cause| twins.host.abort(cause))?;
        call.run(|| work(endpoint))
    }

    /// For work without arrays.
    pub fn wait<T: Send>(&self, py: Python, work: impl FnOnce(&selvedge::Endpoint) -> Result<T> + Send) -> Outcome<T> {
        self.run(&Call::new(py, &self.queue), work)
    }

    /// A collective constructor. If this rank's arguments are at fault, it fails on all ranks.
    pub fn construct<A: Send, T: Send>(
        &self,
        py: Python,
        arguments: impl FnOnce() -> Result<A>,
        work: impl FnOnce(&selvedge::Endpoint, A) -> Result<T> + Send,
    ) -> Outcome<T> {
        let arguments = arguments();
        self.wait(py, |endpoint| work(endpoint, arguments.map_err(|fault| endpoint.decline(fault))?))
    }

    fn collective<'py>(
        &self,
        (send, recv): (&Bound<'py, PyAny>, &Bound<'py, PyAny>),
        work: fn(&selvedge::Endpoint, Pair) -> Result<()>,
    ) -> Outcome<()> {
        let mut call = Call::new(send.py(), &self.queue);
        let pair = borrow(&mut call, send, recv).and_then(|pair| separate(&mut call, send, pair));
        self.run(&call, |endpoint| work(endpoint, pair))
    }

    fn topology(&self, topology: selvedge::Topology) -> Topology {
        Topology::new(&self.twins.scope, self.queue.clone(), topology)
    }
}

#[pymethods]
impl Endpoint {
    #[pyo3(signature = (array, dest, tag = Arg(0), *, layout = None))]
    fn send(
        &self,
        array: &Bound<PyAny>,
        dest: Destination,
        tag: Arg<u32>,
        layout: Option<Arg<Py<Layout>>>,
    ) -> Outcome<()> {
        let mut call = Call::new(array.py(), &self.queue);
        let data = call.array(array, Access::Read)?.data(inner(&layout))?;
        self.run(&call, |endpoint| endpoint.send(&data, dest.0, tag.0))
    }

    #[pyo3(signature = (array, source = Some(OrAny(None)), tag = OrAny(None), *, layout = None))]
    fn recv(
        &self,
        array: &Bound<PyAny>,
        source: Source,
        tag: OrAny<u32>,
        layout: Option<Arg<Py<Layout>>>,
    ) -> Outcome<Status> {
        let mut call = Call::new(array.py(), &self.queue);
        let mut data = call.array(array, Access::Write)?.data(inner(&layout))?;
        self.run(&call, |endpoint| endpoint.receive(&mut data, peer(source), tags(tag))).map(Status::from)
    }

    #[pyo3(signature = (send, dest, recv, source, tag = Arg(0)))]
    fn sendrecv<'py>(
        &self,
        send: &Bound<'py, PyAny>,
        dest: Destination,
        recv: &Bound<'py, PyAny>,
        source: Source,
        tag: Arg<u32>,
    ) -> Outcome<Status> {
        let mut call = Call::new(send.py(), &self.queue);
        let (sent, recv) = (call.array(send, Access::Read)?, call.array(recv, Access::Write)?);
        let send = if sent.is(&recv) { call.set_aside(send, &sent)? } else { sent };
        send.check_apart(&recv)?;
        let (send, mut recv, source) = (send.data(None)?, recv.data(None)?, peer(source));
        self.run(&call, |endpoint| endpoint.send_receive(&send, dest.0, tag.0, &mut recv, source, tag.0))
            .map(Status::from)
    }

    #[pyo3(signature = (array, dest, tag = Arg(0), *, layout = None))]
    fn isend(
        &self,
        array: &Bound<PyAny>,
        dest: Destination,
        tag: Arg<u32>,
        layout: Option<Arg<Py<Layout>>>,
    ) -> Outcome<Request> {
        Request::start(self, array, Access::Read, inner(&layout), |endpoint, data| {
            Ok(endpoint.start_send(data, dest.0, tag.0)?.detach())
        })
    }

    #[pyo3(signature = (array, source = Some(OrAny(None)), tag = OrAny(None), *, layout = None))]
    fn irecv(
        &self,
        array: &Bound<PyAny>,
        source: Source,
        tag: OrAny<u32>,
        layout: Option<Arg<Py<Layout>>>,
    ) -> Outcome<Request> {
        Request::start(self, array, Access::Write, inner(&layout), |endpoint, data| {
            Ok(endpoint.start_receive(data, peer(source), tags(tag))?.detach())
        })
    }

    fn barrier(&self, py: Python<'_>) -> Outcome<()> {
        self.wait(py, selvedge::Endpoint::barrier)
    }

    #[pyo3(signature = (send, recv = None, op = given(Reduction::BuiltIn(Op::Sum))))]
    fn allreduce<'py>(
        &self,
        send: &Bound<'py, PyAny>,
        recv: Option<&Bound<'py, PyAny>>,
        op: Shared<Reduction>,
    ) -> Outcome<()> {
        let mut call = Call::new(send.py(), &self.queue);
        let mut arguments =
            op.0.as_ref().map_err(Clone::clone).and_then(|op| match recv.filter(|recv| !recv.is(send)) {
                None => Ok((None, call.array(send, Access::Write)?, op)),
                Some(recv) => match borrow(&mut call, send, recv)? {
                    (send, recv) if send.is(&recv) => Ok((None, recv, op)),
                    pair => separate(&mut call, send, pair).map(|(send, recv)| (Some(send), recv, op)),
                },
            });
        if let Ok((.., Reduction::Cuda(_))) = arguments
            && let Err(fault) = call.use_gpu(|| self.twins.scope.world()?.device_ordinal())
        {
            arguments = Err(fault);
        }
        self.run(&call, |endpoint| dense::allreduce(endpoint, &arguments))
    }

    #[pyo3(signature = (array, root = given(0)))]
    fn broadcast(&self, array: &Bound<'_, PyAny>, root: Shared<usize>) -> Outcome<()> {
        let (mut call, rank) = (Call::new(array.py(), &self.queue), *root.0.as_ref().unwrap_or(&0));
        let array =
            root.0.and_then(|root| call.array(array, if root == self.rank { Access::Read } else { Access::Write }));
        self.run(&call, |endpoint| dense::broadcast(endpoint, array, rank))
    }

    fn allgather<'py>(&self, send: &Bound<'py, PyAny>, recv: &Bound<'py, PyAny>) -> Outcome<()> {
        self.collective((send, recv), dense::allgather)
    }

    fn alltoall<'py>(&self, send: &Bound<'py, PyAny>, recv: &Bound<'py, PyAny>) -> Outcome<()> {
        self.collective((send, recv), dense::alltoall)
    }

    #[pyo3(signature = (color, key = given(0)))]
    fn split(&self, py: Python<'_>, color: Shared<Option<u64>>, key: Shared<i64>) -> Outcome<Option<Endpoint>> {
        let part =
            self.construct(py, || Ok((color.0?, key.0?)), |endpoint, (color, key)| endpoint.split(color, key))?;
        Ok(part.map(|part| Endpoint::new(&self.twins.scope, self.queue.clone(), part)).transpose()?)
    }

    fn cartesian(
        &self,
        py: Python<'_>,
        dims: Shared<Vec<usize>>,
        periodic: Shared<PerAxis<Flag>>,
    ) -> Outcome<Option<Topology>> {
        let grid = self.construct(
            py,
            || Ok((dims.0?, periodic.0?)),
            |endpoint, (dims, periodic)| endpoint.cartesian(&dims, &periodic.flags(dims.len())),
        )?;
        Ok(grid.map(|grid| self.topology(grid)))
    }

    fn graph(&self, py: Python<'_>, neighbors: Shared<Vec<Vec<usize>>>) -> Outcome<Option<Topology>> {
        let graph = self.construct(py, || neighbors.0, |endpoint, neighbors| endpoint.graph(&neighbors))?;
        Ok(graph.map(|graph| self.topology(graph)))
    }

    fn dist_graph(
        &self,
        py: Python<'_>,
        sources: Shared<Vec<usize>>,
        destinations: Shared<Vec<usize>>,
    ) -> Outcome<Topology> {
        let arguments = || Ok((sources.0?, destinations.0?));
        Ok(self.topology(self.construct(py, arguments, |endpoint, (from, to)| endpoint.dist_graph(&from, &to))?))
    }

    fn __repr__(&self) -> String {
        format!("<selvedge.Endpoint {} of {}>", self.rank, self.size)
    }
}
