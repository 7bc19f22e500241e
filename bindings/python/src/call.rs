//! One call's arrays: how they are borrowed, and how their producers' streams are ordered around the call.

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyType};
use selvedge::cudarc::driver::CudaStream;
use selvedge::{Layout, Memory, Result, cuda};
use smallvec::SmallVec;

use crate::array::{Access, Array};
use crate::dlpack;
use crate::element::{Dtype, Element};
use crate::error::{Outcome, Raised, invalid, refused};
use crate::exported::Exported;
use crate::queue::{self, Producer, Queue};

/// The ways to read an array, as `_interop.prepare` numbers them.
const NUMPY: u8 = 0;
const ANY: u8 = 1;
const INTERFACE: u8 = 3;

pub struct Call<'a, 'py> {
    py: Python<'py>,
    queue: &'a Queue,
    exports: SmallVec<[Exported<'py>; 2]>,
    /// Objects besides the arguments that keep memory.
    owners: SmallVec<[Bound<'py, PyAny>; 4]>,
    /// Those that wait for the call.
    producers: Vec<Producer>,
    uses_gpu: bool,
}

impl<'a, 'py> Call<'a, 'py> {
    #[inline]
    pub fn new(py: Python<'py>, queue: &'a Queue) -> Self {
        let (exports, owners, producers) = Default::default();
        Call { py, queue, exports, owners, producers, uses_gpu: false }
    }

    /// Borrows an array until this is dropped.
    pub fn array(&mut self, object: &Bound<'py, PyAny>, access: Access) -> Result<Array> {
        let borrowed = if is_numpy(object) {
            Exported::of_numpy(object, access).map(|export| self.keep(export))
        } else if object.is_exact_instance_of::<PyBytes>()
            || object.is_exact_instance_of::<PyByteArray>()
            || object.is_exact_instance_of::<PyMemoryView>()
        {
            Exported::of(object, access).map(|export| self.keep(export))
        } else {
            self.foreign(object, access)
        };
        let array = borrowed.map_err(|cause| unusable(object, cause))?;
        match access {
            _ if array.memory == Memory::Host && self.queue.is_capturing() => Err(invalid(
                "a call on a host array cannot be captured in a CUDA graph, since it would run now and in no replay: \
                 pass device arrays, or make the call outside the capture",
            )),
            Access::Write if array.is_read_only => {
                Err(invalid("the array is read-only, but the call must write to it"))
            }
            Access::Write if array.repeats() => {
                Err(invalid("the array is broadcast along an axis, so its elements would be written twice"))
            }
            _ => Ok(array),
        }
    }

    #[inline]
    fn keep(&mut self, (export, array): (Exported<'py>, Array)) -> Array {
        self.exports.push(export);
        array
    }

    #[inline(never)]
    fn foreign(&mut self, object: &Bound<'py, PyAny>, access: Access) -> PyResult<Array> {
        let py = self.py;
        let prepared = crate::interop(py)?.call_method1(intern!(py, "prepare"), (object, access == Access::Write))?;
        let (way, object, is_immutable): (u8, Bound<'py, PyAny>, bool) = prepared.extract()?;
        self.owners.push(object.clone());
        let refusal = match way {
            NUMPY => return Exported::of_numpy(&object, access).map(|export| self.keep(export)),
            INTERFACE => return self.through_interface(&object),
            // Device arrays may have the buffer protocol's slot only to refuse it.
            ANY if Exported::is_offered(&object) => match Exported::of(&object, access) {
                Ok(export) => return Ok(self.keep(export)),
                Err(refusal) => Some(refusal),
            },
            _ => None,
        };
        if !object.hasattr(intern!(py, "__dlpack__"))? {
            let neither = "it has neither the buffer protocol, nor DLPack, nor __cuda_array_interface__";
            return Err(refusal.unwrap_or_else(|| PyTypeError::new_err(neither)));
        }
        let stream = match dlpack::gpu(&object)? {
            Some(gpu) => Some(self.follow(&object, Some(gpu))?.map_or(dlpack::UNORDERED, |(own, _)| own as isize)),
            None => None,
        };
        let (capsule, mut array) = dlpack::export(&object, stream)?;
        self.owners.push(capsule);
        array.is_read_only |= is_immutable;
        Ok(array)
    }

    fn through_interface(&mut self, object: &Bound<'py, PyAny>) -> PyResult<Array> {
        let facts = crate::interop(self.py)?.call_method1(intern!(self.py, "interface"), (object,))?;
        let (address, is_read_only, shape, strides, dtype): (u64, bool, Vec<usize>, Option<Vec<i64>>, Bound<'_, _>) =
            facts.extract()?;
        if strides.as_ref().is_some_and(|strides| strides.len() != shape.len()) {
            return Err(PyValueError::new_err(format!("it has shape {shape:?}, but strides {strides:?}")));
        }
        let element = Dtype::of(&dtype)?.element;
        let array = Array::new(address, Memory::Device, element, shape.into(), strides.map(Into::into), is_read_only);
        let gpu = match self.queue.stream() {
            _ if array.size() > 0 => cuda::gpu_of(address),
            Some(stream) => Ok(stream.context().ordinal()),
            None => cuda::current_gpu().map(Option::unwrap_or_default),
        };
        let ordered = self.follow(object, Some(gpu.map_err(Raised::from)?))?;
        if let Some(((_, producer), stream)) = ordered.zip(self.stream()) {
            queue::take_over(stream, producer).map_err(Raised::from)?;
        }
        Ok(array)
    }

    /// Has a device array's producer wait for this call, and gives the handle of the call's stream with that producer,
    /// unless a graph keeps them apart. The GPU can be left out for an array that has been seen before.
    pub fn follow(&mut self, object: &Bound<'py, PyAny>, gpu: Option<usize>) -> Outcome<Option<(usize, Producer)>> {
        let named = crate::interop(self.py)?.call_method1(intern!(self.py, "streams_of"), (object,))?;
        let producers: Vec<Producer> = named.extract()?;
        let settled = gpu.map(|gpu| self.queue.settle(gpu, producers[0])).transpose()?;
        let Some(stream) = settled.or(self.queue.stream()) else { return Ok(None) };
        let is_ordered = queue::is_ordered(stream, producers[0])?;
        self.uses_gpu = true;
        // This array may draw the stream into a capture, which an earlier array's producer cannot wait for.
        if self.producers.iter().any(|earlier| !producers.contains(earlier))
            && queue::is_captured(stream, producers[0])?
        {
            self.producers.retain(|&earlier| queue::is_captured(stream, earlier).unwrap_or(false));
        }
        for &producer in producers.iter().filter(|_| is_ordered) {
            if !self.producers.contains(&producer) {
                self.producers.push(producer);
            }
        }
        Ok(is_ordered.then(|| (queue::handle(stream), producers[0])))
    }

    /// Gives the call a stream though its arrays are on the host. One that is not settled yet is the default stream of
    /// the current GPU, or else of the `usual` one.
    pub fn use_gpu(&mut self, usual: impl FnOnce() -> Result<usize>) -> Result<()> {
        if self.queue.stream().is_none() {
            self.queue.settle(cuda::current_gpu()?.map_or_else(usual, Ok)?, Producer::Unnamed)?;
        }
        self.uses_gpu = true;
        Ok(())
    }

    /// What keeps the memory of the call's only array after the call. Any thread may drop it.
    pub fn owner(&mut self, object: &Bound<'py, PyAny>) -> Py<PyAny> {
        let owner = self.owners.pop().unwrap_or_else(|| object.clone());
        // Only an export keeps a bytearray from growing. NumPy counts references instead.
        let view = (!self.exports.is_empty() && !is_numpy(&owner)).then(|| PyMemoryView::from(&owner).ok());
        view.flatten().map_or(owner, Bound::into_any).unbind()
    }

    /// A new array of bytes, if possible in the same place as `like`.
    pub fn allocate(&self, like: &Bound<'py, PyAny>, memory: Memory, size: u64) -> Result<Bound<'py, PyAny>> {
        static NUMPY: PyOnceLock<(Py<PyAny>, Py<PyAny>)> = PyOnceLock::new();
        let py = self.py;
        let allocate = || {
            if memory == Memory::Device {
                return crate::interop(py)?.call_method1(intern!(py, "empty_bytes"), (like, size));
            }
            let (empty, uint8) = NUMPY.get_or_try_init(py, || {
                let numpy = py.import("numpy")?;
                PyResult::Ok((numpy.getattr("empty")?.unbind(), numpy.call_method1("dtype", ("u1",))?.unbind()))
            })?;
            empty.bind(py).call1((size, uint8))
        };
        allocate().map_err(|cause| refused(py, &format!("cannot allocate {size} bytes"), cause))
    }

    /// A copy of `array`, which came from `object`, in C order, for a call that cannot send the original.
    #[inline(never)]
    pub fn set_aside(&mut self, object: &Bound<'py, PyAny>, array: &Array) -> Result<Array> {
        let size = array.size() as u64;
        let copy = match self.stream().filter(|_| array.memory == Memory::Device && self.queue.is_capturing()) {
            // The array's library would use its memory again while the graph still writes there.
            Some(stream) => {
                let address = cuda::graph_memory(stream, array.size())?;
                Array::new(address, Memory::Device, Element::BYTE, [array.size()][..].into(), None, false)
            }
            None => self.array(&self.allocate(object, array.memory, size)?, Access::Write)?,
        };
        let elements: Layout = array.part(0..size)?;
        let selection = self.stream().into_iter().fold(elements.selection(), selvedge::copy::Selection::on);
        self.py.detach(|| selection.pack(&array.bytes(), &mut copy.bytes()))?;
        Ok(copy.holding(array))
    }

    /// The stream, if an array or the operator is on the device.
    #[inline]
    pub fn stream(&self) -> Option<&'a Arc<CudaStream>> {
        self.queue.stream().filter(|_| self.uses_gpu)
    }

    /// Does work that may wait, while other threads run.
    #[inline]
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Outcome<T> {
        let (stream, producers, queue) = (self.stream(), &self.producers, self.queue);
        Ok(self.py.detach(|| {
            let result = work();
            let hand_over = |stream| producers.iter().try_for_each(|&producer| queue.hand_over(stream, producer));
            let ordered = stream.map_or(Ok(()), hand_over);
            result.and_then(|value| ordered.map(|()| value))
        })?)
    }
}

/// Whether it is of NumPy's own class, and of no subclass.
#[inline]
fn is_numpy(object: &Bound<'_, PyAny>) -> bool {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    NDARRAY.import(object.py(), "numpy", "ndarray").is_ok_and(|class| object.get_type_ptr() == class.as_type_ptr())
}

#[cold]
fn unusable(object: &Bound<'_, PyAny>, cause: PyErr) -> selvedge::Error {
    refused(object.py(), &format!("cannot use an object of {} as an array", object.get_type()), cause)
}
