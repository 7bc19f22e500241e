//! Reduction operators that the program gives as CUDA source, compiled into the reduction kernel.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::disk::read_or_compile;
use super::kernel::HEADERS;
use crate::cuda::{compile, nvrtc_version};
use crate::error::{Error, ErrorKind, Result};

const KERNEL: &str = include_str!("../../../kernels/reduce.cu");
const ENTRY: &str = include_str!("../../../kernels/operator.cuh");
/// What people expect without a header.
const PRELUDE: &str = "\
    typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;\n\
    typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;\n\
    typedef unsigned long uint64_t;\n\
    #define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fffffff)\n";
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
        let own = format!("{PRELUDE}#line 1 \"operator.cu\"\n{source}\n\n");
        let whole = format!(
            "#define USER_OPERATOR\nnamespace selvedge {{\n{HEADERS}{KERNEL}}}\n\
             #undef USER_OPERATOR\n#undef INLINE\n#undef EACH\n#undef MERGE\n\
             {own}#define SELVEDGE_ELEMENT_BYTES {size}\n#line 1 \"selvedge.cu\"\n{ENTRY}"
        );
        let ptx = read_or_compile(&whole, target).map_err(|error| explain(&error, &own, size, target))?;
        // NVRTC takes a function that falls off its end without a word.
        if !source.contains("return") {
            return Err(Error::invalid("the CUDA source of an operator has no return statement"));
        }
        // The driver would notice only at the first call.
        let mut declared = ptx.lines().filter(|line| line.starts_with(".extern .func"));
        if let Some(name) = declared.find_map(|line| line.split(' ').find(|word| word.starts_with("_Z"))) {
            return Err(Error::invalid(format!("the CUDA source of an operator calls {name}, but does not define it")));
        }
        Ok(CudaOperator { digest: hasher.finish(), ptx })
    }
}

/// The compiler's words on the program's `own` text. If that is sound, they are about the kernel around it.
fn explain(error: &Error, own: &str, size: usize, target: u32) -> Error {
    let log = |error: &Error| {
        if let ErrorKind::System { cause, .. } = error.kind() { cause.clone() } else { error.to_string() }
    };
    Error::invalid(match compile(own, target) {
        Err(error) => format!(
            "the CUDA source of an operator, which can include no header, does not compile: {}",
            log(&error).trim_end()
        ),
        Ok(_) => format!(
            "the CUDA source of an operator must define `__device__ E combine(E a, E b)` once, not as a template, and \
             combine must return the buffers' element, which has {size} bytes, by value: {}",
            log(error).lines().find(|line| line.contains("error:")).unwrap_or_default()
        ),
    })
}
