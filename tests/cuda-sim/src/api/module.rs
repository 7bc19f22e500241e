//! Loading modules and launching their kernels.

use super::Pointer;
use super::device::{MAX_BLOCK, MAX_GRID, SHARED_BYTES};
use crate::code::{Code, Outcome, require};
use crate::driver::memory::Kind;
use crate::driver::spin::blocks_per_multiprocessor;
use crate::driver::work::Work;
use crate::driver::{Driver, Handle, Module};
use crate::ptx::{self, Globals, Header, Kernel, Shape};
use crate::settings::SETTINGS;
use std::collections::HashMap;
use std::ffi::c_char;
use std::sync::Arc;

const JIT_ERROR_LOG: u32 = 5;
const JIT_ERROR_LOG_SIZE: u32 = 6;

struct Loader<'a>(&'a mut Driver, Module);

impl Globals for Loader<'_> {
    fn define(&mut self, name: &str, contents: &[u8]) -> Result<u64, String> {
        let (Self(driver, module), bytes) = (self, contents.len() as u64);
        let address =
            driver.allocate(module.context, bytes, Kind::Variable).map_err(|_| format!("no room for {name}"))?;
        let backing = driver.memory.locate(address, bytes)? as *mut u8;
        // SAFETY: the allocation is new, and of this size.
        unsafe { backing.copy_from_nonoverlapping(contents.as_ptr(), contents.len()) };
        module.globals.insert(name.into(), (address, bytes));
        Ok(address)
    }
}

fn compile(loader: &mut Loader, source: &str) -> Result<Vec<Kernel>, (Code, String)> {
    if source.starts_with("\x7fELF") {
        return Err((Code::NO_BINARY_FOR_GPU, "the simulator runs only PTX".into()));
    }
    let Header { version, target } = Header::of(source).ok_or((Code::INVALID_PTX, "no .version or .target".into()))?;
    if version > SETTINGS.ptx_version() {
        return Err((Code::UNSUPPORTED_PTX_VERSION, format!("unsupported .version {}.{}", version.0, version.1)));
    }
    if target > SETTINGS.capability {
        return Err((Code::INVALID_PTX, format!("sm_{target} is newer than the device's sm_{}", SETTINGS.capability)));
    }
    let kernels = ptx::load(source, loader).map_err(|log| (Code::INVALID_PTX, log))?;
    let limit = if version >= (8, 1) { 32764 } else { 4096 };
    match kernels.iter().find(|kernel| kernel.parameter_bytes > limit || kernel.shared_bytes > SHARED_BYTES) {
        Some(kernel) => Err((Code::INVALID_PTX, format!("{} has too much parameter or shared data", kernel.name))),
        None => Ok(kernels),
    }
}

/// The JIT log goes to `log`.
fn load(driver: &mut Driver, source: &str, log: impl FnOnce(&str)) -> Outcome<Handle> {
    let context = driver.current()?;
    let mut loader =
        Loader(driver, Module { context, source: source.into(), functions: HashMap::new(), globals: HashMap::new() });
    let (compiled, Loader(driver, mut module)) = (compile(&mut loader, source), loader);
    let kernels = compiled.map_err(|(code, message)| {
        module.globals.values().for_each(|&(address, _)| driver.free(address));
        if code != Code::UNSUPPORTED_PTX_VERSION {
            eprintln!("cuda-sim: cannot load a module: {message}");
        }
        log(&message);
        code
    })?;
    for kernel in kernels {
        let handle = driver.new_handle();
        module.functions.insert(kernel.name.clone(), handle);
        driver.functions.insert(handle, (Arc::new(kernel), context));
    }
    let handle = driver.new_handle();
    driver.modules.insert(handle, module);
    driver.counters.modules += 1;
    Ok(handle)
}

fn module(driver: &mut Driver, handle: Handle) -> Outcome<&Module> {
    driver.current()?;
    driver.modules.get(&handle).ok_or(Code::INVALID_HANDLE)
}

fn kernel(driver: &Driver, function: Handle) -> Outcome<&Kernel> {
    Ok(&driver.functions.get(&function).ok_or(Code::INVALID_HANDLE)?.0)
}

fn check_shape(kernel: &Kernel, shape: Shape) -> Outcome {
    let within =
        |sizes: [u32; 3], limits: [u32; 3]| sizes.iter().zip(limits).all(|(size, limit)| (1..=limit).contains(size));
    let valid = within(shape.grid, MAX_GRID)
        && within(shape.block, MAX_BLOCK)
        && shape.threads() <= kernel.max_threads.unwrap_or(1024)
        && kernel.required_block.is_none_or(|block| block == shape.block)
        && kernel.shared_bytes + u64::from(shape.dynamic_shared) <= SHARED_BYTES;
    require(valid, Code::INVALID_VALUE)
}

fn gather_parameters(kernel: &Kernel, arguments: &Pointer<*const u8>) -> Outcome<Vec<u8>> {
    let mut parameters = vec![0; kernel.parameter_bytes as usize];
    for (index, &(offset, bytes)) in kernel.parameters.iter().enumerate() {
        let argument = arguments.at(index).get()?;
        require(!argument.is_null(), Code::INVALID_VALUE)?;
        // SAFETY: the caller vouches for a value of each parameter's size.
        parameters[offset..][..bytes].copy_from_slice(unsafe { std::slice::from_raw_parts(argument, bytes) });
    }
    Ok(parameters)
}

fn log_submission(driver: &mut Driver, function: Handle, blocks: u32, parameters: &[u8]) {
    if let Some(log) = &mut driver.submission_log {
        let owner = driver.modules.values().find(|module| module.functions.values().any(|&own| own == function));
        log.extend(owner.map(|module| (module.source.clone(), blocks, parameters.to_vec())));
    }
}

calls! {
    fn cuModuleLoad(driver, module: Pointer<Handle>, path: Pointer<c_char>) {
        let source = std::fs::read(path.text()?).map_err(|_| Code::FILE_NOT_FOUND)?;
        module.set(load(driver, &String::from_utf8_lossy(&source), |_| {})?)
    }

    fn cuModuleLoadData(driver, module: Pointer<Handle>, image: Pointer<c_char>) {
        module.set(load(driver, &image.text()?, |_| {})?)
    }

    fn cuModuleLoadDataEx(
        driver, module: Pointer<Handle>, image: Pointer<c_char>,
        count: u32, options: Pointer<u32>, values: Pointer<usize>,
    ) {
        let value = |option| {
            let index = (0..count as usize).find(|&index| options.at(index).get() == Ok(option))?;
            values.at(index).get().ok()
        };
        let log = |text: &str| {
            if let Some((buffer, capacity)) = value(JIT_ERROR_LOG).zip(value(JIT_ERROR_LOG_SIZE)) {
                _ = Pointer(buffer as *mut c_char).set_text(text, capacity as u32 as usize);
            }
        };
        module.set(load(driver, &image.text()?, log)?)
    }

    fn cuModuleUnload(driver, handle: Handle) {
        let context = module(driver, handle)?.context;
        driver.counters.implicit_synchronizations += 1;
        driver.drain(context)?;
        let module = driver.modules.remove(&handle).ok_or(Code::INVALID_HANDLE)?;
        module.functions.values().for_each(|function| _ = driver.functions.remove(function));
        module.globals.values().for_each(|&(address, _)| driver.free(address));
        Ok(())
    }

    fn cuModuleGetFunction(driver, function: Pointer<Handle>, handle: Handle, name: Pointer<c_char>) {
        function.set(*module(driver, handle)?.functions.get(&name.text()?).ok_or(Code::NOT_FOUND)?)
    }

    fn cuModuleGetGlobal_v2(driver, address: Pointer<u64>, bytes: Pointer<u64>, handle: Handle, name: Pointer<c_char>) {
        let global = *module(driver, handle)?.globals.get(&name.text()?).ok_or(Code::NOT_FOUND)?;
        address.set_if_given(global.0);
        bytes.set_if_given(global.1);
        Ok(())
    }

    fn cuFuncGetAttribute(driver, value: Pointer<u32>, attribute: u32, function: Handle) {
        let kernel = kernel(driver, function)?;
        value.set(match attribute {
            0 => kernel.max_threads.unwrap_or(1024) as u32,
            1 => kernel.shared_bytes as u32,
            3 => kernel.local_bytes as u32,
            _ => return Err(Code::NOT_SUPPORTED),
        })
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        driver, blocks: Pointer<u32>, function: Handle, threads: u32, _shared: u64,
    ) {
        kernel(driver, function)?;
        require(threads > 0, Code::INVALID_VALUE)?;
        blocks.set(blocks_per_multiprocessor(threads.into()) as u32)
    }

    fn cuLaunchKernel(
        driver, function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared: u32, stream: Handle, arguments: Pointer<*const u8>, extra: usize,
    ) {
        let (context, stream) = (driver.current()?, driver.stream(stream)?);
        let shape = Shape { grid: [grid_x, grid_y, grid_z], block: [block_x, block_y, block_z], dynamic_shared };
        let kernel = kernel(driver, function)?;
        let owners = [driver.functions[&function].1, driver.streams[&stream].context];
        require(owners == [context; 2], Code::INVALID_HANDLE)?;
        require(extra == 0, Code::NOT_SUPPORTED)?;
        check_shape(kernel, shape)?;
        let parameters = gather_parameters(kernel, &arguments)?;
        log_submission(driver, function, grid_x, &parameters);
        driver.submit(stream, Work::Kernel { function, shape, parameters })?;
        driver.counters.launches += 1;
        if SETTINGS.launch_blocking && driver.capture_of(stream)?.is_none() {
            driver.wait_for_stream(stream)?;
        }
        Ok(())
    }
}
