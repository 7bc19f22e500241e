//! Selvedge for Python: the module `selvedge._native`. Its documentation for users is in `selvedge/_native.pyi`.
#![cfg(feature = "extension")]

mod argument;
mod array;
mod call;
mod data;
mod dense;
mod dlpack;
mod element;
mod endpoint;
mod error;
mod exchanger;
mod exported;
mod halo;
mod layout;
mod memo;
mod mesh;
mod mpi4py;
mod neighbor;
mod operator;
mod queue;
mod request;
mod scope;
mod topology;
mod world;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        endpoint::Endpoint,
        error::Error,
        halo::Halo,
        layout::Layout,
        mesh::MeshHalo,
        neighbor::Plan,
        operator::Operator,
        request::{Request, Status, wait_all, wait_any},
        scope::{close_all, forget_all, has_started_mpi},
        topology::{Topology, balanced_dims},
        world::World,
    };

    #[pymodule_export]
    const HAS_MPI: bool = cfg!(feature = "mpi");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        selvedge::World::on_long_wait(crate::error::is_interrupted);
        crate::error::add_subclasses(module)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}

/// The part of the package that knows other libraries by name.
fn interop(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    import_once(py, &MODULE, "selvedge._interop")
}

/// The part that knows NumPy's dtypes.
fn types(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    import_once(py, &MODULE, "selvedge._types")
}

fn import_once<'py>(
    py: Python<'py>,
    place: &'static PyOnceLock<Py<PyModule>>,
    name: &str,
) -> PyResult<&'py Bound<'py, PyModule>> {
    Ok(place.get_or_try_init(py, || py.import(name).map(Bound::unbind))?.bind(py))
}
