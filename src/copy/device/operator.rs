//! Reduction operators that the program gives as CUDA source, compiled into the reduction kernel.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::disk::read_or_compile;
use super::kernel::HEADERS;
use crate::cuda::nvrtc_version;
use crate::error::{Error, ErrorKind, Result};

const KERNEL: &str = include_str!("../../../kernels/reduce.cu");
const ENTRY: &str = include_str!("../../../kernels/operator.cuh");
/// A thread holds whole elements, and a slot sixteen at least.
const MOST_ELEMENT_BYTES: usize = 1024;

#[derive(Debug)]
pub(crate) struct CudaOperator {
    /// Of the source and the size, and the same in every process.
    pub digest: u64,
    pub(super) ptx: String,
}

impl CudaOperator {
    /// `source` defines `combine`, for elements of `size` bytes.
    pub fn compile(source: &str, size: usize) -> Result<Self> {
        Error::check_limit("the bytes in an element of a CUDA operator", size, MOST_ELEMENT_BYTES)?;
        let mut hasher = DefaultHasher::new();
        (source, size).hash(&mut hasher);
        // The oldest that this NVRTC knows, so that one build serves every GPU.
        let target = if nvrtc_version()? < 13000 { 70 } else { 75 };
        let whole = format!(
            "#define USER_OPERATOR\nnamespace selvedge {{\n{HEADERS}{KERNEL}}}\n\
             #undef USER_OPERATOR\n#undef INLINE\n#undef EACH\n#undef MERGE\n\
             #line 1 \"operator.cu\"\n{source}\n\n\
             #define SELVEDGE_ELEMENT_BYTES {size}\n\
             #define SELVEDGE_WRONG_SIZE \"combine must return the buffers' element, which has {size} bytes\"\n\
             #line 1 \"selvedge.cu\"\n{ENTRY}"
        );
        let ptx = read_or_compile(&whole, target).map_err(|error| match error.kind() {
            ErrorKind::System { cause, .. } => Error::invalid(format!(
                "the CUDA source of an operator, which must define `__device__ T combine(T a, T b)`, does not compile: {}",
                cause.trim_end()
            )),
            _ => error,
        })?;
        Ok(CudaOperator { digest: hasher.finish(), ptx })
    }
}
