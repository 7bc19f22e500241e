//! NVIDIA's assembler accepts the kernels, and keeps all their variables in registers.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use selvedge::copy::Kernel;
use selvedge_test_support::{gpu, run_with_timeout};

use crate::caching::{entries, use_folder};
use crate::rig::{SUM_F32, build};
use crate::shapes;

const IN_REGISTERS: &str = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";

pub fn every_kernel_assembles_without_spills() {
    let folder = use_folder("kernels");
    let sum = vec![shapes::halo(16, 3, 4)[12].reversed().merging(SUM_F32)];
    for moves in [shapes::halo(64, 1, 8), shapes::transpose(8, 64), sum] {
        assert_eq!(build(&moves, &gpu::stream()).unwrap().kernel(), Kernel::Specialised);
    }
    for entry in entries(&folder) {
        assert!(!fs::read_to_string(entry).unwrap().contains(", constants"), "the shapes fold into the code");
    }
    fs::write(folder.join("plain.ptx"), include_str!("../../kernels/plain.ptx")).unwrap();
    fs::write(folder.join("full.ptx"), include_str!("../../kernels/full.ptx")).unwrap();

    assert_eq!(entries(&folder).len(), 5);
    for entry in entries(&folder) {
        // Specialised PTX names the device's target, up to 7.5, but uses nothing that 7.0 lacks.
        let ptx = fs::read_to_string(&entry).unwrap().replace(".target sm_75", ".target sm_70");
        // As the library changes it for a table in device memory.
        let apart = ptx.replace("param_0[4096]", "param_0[256]").replace("0; // table in", "1; // table in");
        for (target, ptx) in [("sm_70", &ptx), ("sm_80", &ptx), ("sm_90", &ptx), ("sm_70", &apart), ("sm_90", &apart)] {
            let (_, report) = assemble(ptx, target);
            println!("{} {target}: {}", entry.display(), report.lines().last().unwrap_or_default());
            assert!(report.contains(IN_REGISTERS), "{} for {target}: {report}", entry.display());
        }
    }
    let (_, report) = assemble(include_str!("../../kernels/reduce.ptx"), "sm_70");
    assert!(report.contains(IN_REGISTERS), "{report}");
}

/// The path of the binary, and the assembler's report.
pub fn assemble(ptx: &str, target: &str) -> (PathBuf, String) {
    let (source, binary) = (env::temp_dir().join("kernel.ptx"), env::temp_dir().join("kernel.cubin"));
    fs::write(&source, ptx).unwrap();
    let mut ptxas = Command::new(env::var_os("TEST_PTXAS").unwrap());
    ptxas.args(["--verbose", "--gpu-name", target, "--output-file"]).arg(&binary).arg(source);
    let output = run_with_timeout(ptxas);
    let report = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "for {target}: {report}");
    (binary, report)
}
