//! Compiling CUDA source with NVRTC, where it is installed.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::sync::OnceLock;

use cudarc::nvrtc::{result, sys};

use super::driver_version;
use crate::error::{Error, ErrorKind, Result};

fn failure(cause: String) -> Error {
    ErrorKind::System { action: "compile kernels".into(), cause }.into()
}

/// NVRTC's version, such as 12010 for 12.1, or why it cannot be used.
pub fn nvrtc_version() -> Result<u32> {
    static VERSION: OnceLock<Result<u32>> = OnceLock::new();
    VERSION.get_or_init(usable_version).clone()
}

fn usable_version() -> Result<u32> {
    let (driver, mut major, mut minor) = (driver_version()?, 0, 0);
    // SAFETY: opening NVRTC runs only its own initialisers, and the numbers outlive the call.
    if unsafe { !sys::is_culib_present() || sys::nvrtcVersion(&mut major, &mut minor).result().is_err() } {
        return Err(failure("NVRTC (libnvrtc.so) was not found".into()));
    }
    let version = (major * 1000 + minor * 10) as u32;
    if version > driver {
        let driver = format!("{}.{}", driver / 1000, driver % 1000 / 10);
        return Err(failure(format!("NVRTC {major}.{minor} is newer than the driver, which supports CUDA {driver}")));
    }
    Ok(version)
}

/// Compiles to PTX for a compute capability such as 75. An error carries the compiler's log.
pub(crate) fn compile(source: &str, capability: u32) -> Result<String> {
    nvrtc_version()?;
    let source = CString::new(source).map_err(|error| failure(error.to_string()))?;
    let program = result::create_program(&source, Some(c"selvedge.cu")).map_err(|error| failure(error.to_string()))?;
    // A fused multiply-add would be the assembler's choice, and so could differ between two ranks' GPUs.
    let options = [format!("--gpu-architecture=compute_{capability}"), "--std=c++17".into(), "--fmad=false".into()];
    let text = |text: Vec<c_char>| {
        CStr::from_bytes_until_nul(bytemuck::cast_slice(&text)).unwrap_or_default().to_string_lossy().into_owned()
    };
    // SAFETY: the program and its source are alive until the last call.
    unsafe {
        let ptx = result::compile_program(program, &options).and_then(|()| result::get_ptx(program)).map(text);
        let log = || result::get_program_log(program).map(text).unwrap_or_default();
        let ptx = ptx.map_err(|error| failure(format!("NVRTC says ({:?})\n{}", error.0, log())));
        let _ = result::destroy_program(program);
        ptx
    }
}
