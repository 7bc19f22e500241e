//! The solver's arithmetic on a CUDA stream, and an iteration as a graph. `scripts/build-kernels` makes `algebra.ptx`.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Context, Result};
use selvedge::Endpoint;
use selvedge::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use selvedge::cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaSlice, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg,
};
use selvedge::cudarc::nvrtc::Ptx;

use super::solver::{Part, Processor, Rows, Update, iterate};

const THREADS: u32 = 128;
/// The most blocks of a dot product.
const PARTIAL_SUMS: u32 = 1024;

pub fn streams(context: &Arc<CudaContext>, count: u16) -> Result<Vec<Arc<CudaStream>>> {
    // SAFETY: each array stays on one stream, but for graphs, whose stream a download waits for. cudarc's own events
    // cannot be captured.
    unsafe { context.disable_event_tracking() };
    (0..count).map(|_| Ok(context.new_stream()?)).collect()
}

pub struct Gpu {
    stream: Arc<CudaStream>,
    multiply: CudaFunction,
    dot: CudaFunction,
    update: CudaFunction,
    partial_sums: CudaSlice<f64>,
}

/// `which`, `starts` and `columns`, and the values.
pub struct Matrix([CudaSlice<u32>; 3], CudaSlice<f64>);

fn blocks(count: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (count.max(1), 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 }
}

impl Gpu {
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let stream = endpoint.stream().context("the endpoint has no stream")?.clone();
        let module = stream.context().load_module(Ptx::from_src(include_str!("algebra.ptx")))?;
        let [multiply, dot, update] = ["multiply", "dot", "update"].map(|name| module.load_function(name));
        let partial_sums = stream.alloc_zeros(PARTIAL_SUMS as usize)?;
        Ok(Gpu { stream, multiply: multiply?, dot: dot?, update: update?, partial_sums })
    }

    /// A rank may have no unknowns, but CUDA has no empty allocations.
    fn to_device<T: DeviceRepr + Default>(&self, mut values: Vec<T>) -> Result<CudaSlice<T>> {
        values.push(T::default());
        let address = self.stream.clone_htod(&values)?.leak();
        // SAFETY: the allocation is this stream's, has no other owner, and holds one element more.
        Ok(unsafe { self.stream.upgrade_device_ptr(address, values.len() - 1) })
    }
}

impl Processor for Gpu {
    type Array = CudaSlice<f64>;
    type Matrix = Matrix;

    fn upload(&self, values: Vec<f64>) -> Result<Self::Array> {
        self.to_device(values)
    }

    fn upload_matrix(&self, Rows { which, starts, columns, values }: Rows) -> Result<Matrix> {
        Ok(Matrix([self.to_device(which)?, self.to_device(starts)?, self.to_device(columns)?], self.to_device(values)?))
    }

    /// A graph runs on the first stream, so this waits for them all.
    fn download(&self, array: &Self::Array) -> Result<Vec<f64>> {
        self.stream.context().synchronize()?;
        let values = if array.is_empty() { Vec::new() } else { self.stream.clone_dtoh(array)? };
        Ok(self.stream.synchronize().map(|()| values)?)
    }

    fn copy(&self, from: &Self::Array, to: &mut Self::Array) -> Result<()> {
        Ok(self.stream.memcpy_dtod(from, to)?)
    }

    fn multiply(
        &self,
        Matrix([which, starts, columns], values): &Matrix,
        x: &Self::Array,
        y: &mut Self::Array,
    ) -> Result<()> {
        let (rows, mut launch) = (which.len() as u32, self.stream.launch_builder(&self.multiply));
        launch.arg(&rows).arg(which).arg(starts).arg(columns).arg(values).arg(x).arg(y);
        // SAFETY: the arguments are the kernel's, and the matrix was assembled for these vectors.
        unsafe { launch.launch(blocks(rows.div_ceil(THREADS)))? };
        Ok(())
    }

    fn dot(&mut self, [a, b]: [&Self::Array; 2], sum: &mut Self::Array) -> Result<()> {
        let len = a.len().min(b.len()) as u32;
        let (count, launch) = (len.div_ceil(THREADS).clamp(1, PARTIAL_SUMS), || self.stream.launch_builder(&self.dot));
        // SAFETY: the arguments are the kernel's, and there is room for each block's sum.
        unsafe {
            launch().arg(&len).arg(a).arg(b).arg(&mut self.partial_sums).launch(blocks(count))?;
            launch().arg(&count).arg(&self.partial_sums).arg(&0_u64).arg(sum).launch(blocks(1))?;
        }
        Ok(())
    }

    fn update(
        &self,
        how: Update,
        y: &mut Self::Array,
        x: &Self::Array,
        [top, bottom]: [&Self::Array; 2],
    ) -> Result<()> {
        let (len, how, mut launch) =
            (x.len().min(y.len()) as u32, how as u32, self.stream.launch_builder(&self.update));
        // SAFETY: the arguments are the kernel's.
        unsafe { launch.arg(&len).arg(&how).arg(y).arg(x).arg(top).arg(bottom).launch(blocks(len.div_ceil(THREADS)))? };
        Ok(())
    }
}

/// One graph that spans the parts' streams, since endpoints that share a GPU must be captured together.
pub fn capture_iteration(parts: &mut [Part<Gpu>]) -> Result<CudaGraph> {
    // A graph keeps the kernels that it captures, and asking for them waits for the specialised ones.
    parts.iter().try_for_each(|part| part.halo.explain().map(drop))?;
    let mut others = Vec::from_iter(parts.iter().map(|part| part.processor.stream.clone()));
    let first = others.remove(0);
    first.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    others.iter().try_for_each(|other| other.join(&first))?;
    let recorded = iterate(parts);
    others.iter().try_for_each(|other| first.join(other))?;
    let graph = first.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    recorded.context("cannot capture an iteration; --no-graph runs it call by call")?;
    graph?.context("the capture is empty")
}
