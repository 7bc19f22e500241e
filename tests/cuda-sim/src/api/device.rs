//! Initialisation, error texts and the devices' properties.

use super::Pointer;
use crate::code::{Code, Outcome, require};
use crate::driver::wait;
use crate::settings::SETTINGS;
use std::ffi::c_char;

pub const SHARED_BYTES: u64 = 48 << 10;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const MAX_PITCH: u64 = i32::MAX as u64;

pub fn ordinal(device: i32) -> Outcome<usize> {
    usize::try_from(device).ok().filter(|&device| device < SETTINGS.devices.len()).ok_or(Code::INVALID_DEVICE)
}

fn physical(device: i32) -> Outcome<u64> {
    Ok(SETTINGS.devices[ordinal(device)?])
}

fn attribute_of(attribute: usize, physical: u64) -> Outcome<u32> {
    Ok(match attribute {
        1 => 1024, // threads in a block
        2..=4 => MAX_BLOCK[attribute - 2],
        5..=7 => MAX_GRID[attribute - 5],
        8 | 81 | 97 => SHARED_BYTES as u32,
        9 | 12 | 82 => 64 << 10, // constant memory; registers
        10 => 32,                // warp size
        11 => MAX_PITCH as u32,
        13 | 36 => 1_000_000, // clocks, in kHz
        16 => SETTINGS.multiprocessors as u32,
        33 => physical as u32 + 1, // PCI bus
        37 => 4096,                // memory bus width
        38 => 4 << 20,             // L2 cache
        39 => 2048,                // threads on a multiprocessor
        40 => 2,                   // copy engines
        75 => SETTINGS.capability / 10,
        76 => SETTINGS.capability % 10,
        99 => SETTINGS.host_registration.into(),
        106 => 32, // blocks on a multiprocessor
        125 => SETTINGS.ipc.into(),
        // Overlap, mapped host memory, concurrent kernels, unified addresses, priorities, managed memory, VMM, pools.
        15 | 19 | 31 | 41 | 78 | 83 | 89 | 102 | 115 => 1,
        ..150 => 0,
        _ => return Err(Code::INVALID_VALUE),
    })
}

fn error_text(code: u32, which: usize, text: Pointer<*const u8>) -> u32 {
    let texts = Code(code).texts();
    text.set_if_given(texts.map_or(std::ptr::null(), |texts| texts[which].as_ptr()));
    texts.map_or(Code::INVALID_VALUE.0, |_| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorName(code: u32, text: Pointer<*const u8>) -> u32 {
    error_text(code, 0, text)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(code: u32, text: Pointer<*const u8>) -> u32 {
    error_text(code, 1, text)
}

/// NVRTC 13 asks the driver for a private table, and reads its size without checking for an error. This one is empty.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetExportTable(table: Pointer<*const usize>, _id: usize) -> u32 {
    static EMPTY: usize = size_of::<usize>();
    table.set_if_given(&EMPTY);
    Code::NOT_SUPPORTED.0
}

fn uuid_of(device: i32) -> Outcome<[u8; 16]> {
    let mut uuid = *b"simulated-gpu-\0\0";
    uuid[15] = physical(device)? as u8;
    Ok(uuid)
}

calls! {
    fn cuInit(driver, flags: u32) {
        require(!SETTINGS.stub, Code::STUB_LIBRARY)?;
        require(flags == 0, Code::INVALID_VALUE)?;
        require(!SETTINGS.devices.is_empty(), Code::NO_DEVICE)?;
        if !driver.initialized {
            std::sync::LazyLock::force(&crate::driver::arena::ARENA);
            let thread = std::thread::Builder::new().name("cuda-sim".into());
            driver.initialized = thread.spawn(wait::run_in_background).is_ok();
        }
        require(driver.initialized, Code::OUT_OF_MEMORY)
    }

    fn cuDriverGetVersion(_driver, version: Pointer<u32>) {
        require(!SETTINGS.stub, Code::STUB_LIBRARY)?;
        version.set(SETTINGS.driver_version)
    }

    fn cuDeviceGetCount(_driver, count: Pointer<i32>) {
        count.set(SETTINGS.devices.len() as i32)
    }

    fn cuDeviceGet(_driver, device: Pointer<i32>, index: i32) {
        device.set(ordinal(index)? as i32)
    }

    fn cuDeviceGetAttribute(_driver, value: Pointer<u32>, attribute: u32, device: i32) {
        value.set(attribute_of(attribute as usize, physical(device)?)?)
    }

    fn cuDeviceGetName(_driver, name: Pointer<c_char>, capacity: u32, device: i32) {
        ordinal(device)?;
        name.set_text("Simulated GPU", capacity as usize)
    }

    fn cuDeviceGetPCIBusId(_driver, id: Pointer<c_char>, capacity: u32, device: i32) {
        id.set_text(&format!("0000:{:02X}:00.0", physical(device)? + 1), capacity as usize)
    }

    fn cuDeviceGetUuid(_driver, uuid: Pointer<[u8; 16]>, device: i32) {
        uuid.set(uuid_of(device)?)
    }

    fn cuDeviceGetUuid_v2(_driver, uuid: Pointer<[u8; 16]>, device: i32) {
        uuid.set(uuid_of(device)?)
    }

    fn cuDeviceTotalMem_v2(_driver, bytes: Pointer<u64>, device: i32) {
        ordinal(device)?;
        bytes.set(SETTINGS.device_bytes)
    }

    fn cuDeviceGetP2PAttribute(_driver, value: Pointer<i32>, attribute: u32, device: i32, peer: i32) {
        require(ordinal(device)? != ordinal(peer)?, Code::INVALID_DEVICE)?;
        value.set(match attribute {
            1 | 4 | 5 => 0, // performance rank, arrays, partial atomics
            2 => SETTINGS.peer_access.into(),
            3 => (SETTINGS.peer_access && SETTINGS.nvlink).into(), // native atomics
            _ => return Err(Code::INVALID_VALUE),
        })
    }

    fn cuDeviceCanAccessPeer(_driver, can: Pointer<i32>, device: i32, peer: i32) {
        can.set((ordinal(device)? != ordinal(peer)? && SETTINGS.peer_access).into())
    }
}
