//! An array in whichever kind of memory an endpoint is bound to.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;
use selvedge::cudarc::driver::{CudaStream, result};
use selvedge::{Memory, RawBuffer};

/// Sets start as far apart as the driver aligns allocations.
const ALIGNMENT: usize = 256;
/// An IPC export shares whole blocks of this size.
const IPC_BLOCK: usize = 2 << 20;

/// One allocation, with one or more sets of equal length. It stands for the first.
///
/// Device memory is a plain allocation: the pools that cudarc uses would slow CUDA-aware MPIs down, or break them.
pub struct Array<T> {
    _host: Vec<T>,
    first: Set<T>,
    /// The elements from one set to the next.
    stride: usize,
}

/// Part of an [`Array`], which must outlive it.
pub struct Set<T> {
    stream: Option<Arc<CudaStream>>,
    address: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Array<T> {
    pub fn new(stream: Option<&Arc<CudaStream>>, values: &[T]) -> Result<Self> {
        let array = Self::zeros(stream, values.len(), 1)?;
        array.write(values).map(|()| array)
    }

    pub fn zeros(stream: Option<&Arc<CudaStream>>, len: usize, sets: usize) -> Result<Self> {
        Self::in_blocks(stream, len, sets, 1)
    }

    /// [`zeros`](Self::zeros) that share no block of device memory with another allocation.
    pub fn exportable(stream: Option<&Arc<CudaStream>>, len: usize, sets: usize) -> Result<Self> {
        Self::in_blocks(stream, len, sets, IPC_BLOCK)
    }

    fn in_blocks(stream: Option<&Arc<CudaStream>>, len: usize, sets: usize, block: usize) -> Result<Self> {
        let stride = len.next_multiple_of(ALIGNMENT.div_ceil(size_of::<T>()));
        let all = (sets - 1) * stride + len;
        let (mut host, bytes) = (Vec::new(), (all * size_of::<T>()).max(1));
        let address = match stream {
            Some(stream) => {
                stream.context().bind_to_thread()?;
                // SAFETY: it is written before it is read.
                unsafe { result::malloc_sync(bytes.next_multiple_of(block))? }
            }
            None => {
                // Written one by one, so that no page is left as the system's shared page of zeros.
                host.resize_with(all, || std::hint::black_box(T::zeroed()));
                host.as_mut_ptr() as u64
            }
        };
        let first = Set { stream: stream.cloned(), address, len, element: PhantomData };
        let array = Array { _host: host, first, stride };
        if let Some(stream) = stream {
            // SAFETY: the allocation has so many bytes.
            unsafe { result::memset_d8_async(address, 0, bytes, stream.cu_stream())? };
            stream.synchronize()?;
        }
        Ok(array)
    }

    /// The bytes from the first set to this one.
    #[inline]
    pub fn offset(&self, set: usize) -> u64 {
        (set * self.stride * size_of::<T>()) as u64
    }

    pub fn set(&self, set: usize) -> Set<T> {
        Set { stream: self.stream.clone(), address: self.address + self.offset(set), ..self.first }
    }
}

impl<T> Deref for Array<T> {
    type Target = Set<T>;

    fn deref(&self) -> &Set<T> {
        &self.first
    }
}

impl<T: Pod> Set<T> {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn buffer(&self) -> RawBuffer<T> {
        let memory = if self.stream.is_some() { Memory::Device } else { Memory::Host };
        // SAFETY: this program uses an array from one thread and stream, and drops it only after waiting for that.
        unsafe { RawBuffer::new(self.address, self.len, memory) }
    }

    pub fn write(&self, values: &[T]) -> Result<()> {
        assert_eq!(values.len(), self.len);
        match &self.stream {
            // SAFETY: the lengths are equal, and the copy ends before the borrow does.
            Some(stream) => unsafe {
                result::memcpy_htod_async(self.address, values, stream.cu_stream())
                    .and_then(|()| stream.synchronize())?
            },
            // SAFETY: as above. The address is used, not the vector, since others hold it.
            None => unsafe { (self.address as *mut T).copy_from_nonoverlapping(values.as_ptr(), self.len) },
        }
        Ok(())
    }

    /// The index of the first element that is not as `expected`, once the stream has got here.
    pub fn first_difference(&self, expected: &[T]) -> Result<Option<usize>> {
        assert_eq!(expected.len(), self.len);
        let mut copy = Vec::new();
        let values = match &self.stream {
            Some(stream) => {
                copy.resize(self.len, T::zeroed());
                // SAFETY: the lengths are equal, and the copy ends before it is read.
                unsafe { result::memcpy_dtoh_async(&mut copy, self.address, stream.cu_stream())? };
                stream.synchronize()?;
                &copy
            }
            // SAFETY: the set has so many elements, and nothing writes them meanwhile.
            None => unsafe { std::slice::from_raw_parts(self.address as *const T, self.len) },
        };
        let [values, expected] = [values, expected].map(bytemuck::cast_slice::<T, u8>);
        let byte = (values != expected).then(|| values.iter().zip(expected).position(|(a, b)| a != b));
        Ok(byte.flatten().map(|byte| byte / size_of::<T>()))
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            // SAFETY: the allocation is ours, and the stream is done with it.
            let _ = stream.synchronize().and_then(|()| unsafe { result::free_sync(self.address) });
        }
    }
}
