//! Embeds the portable kernels, after checking that they were built from today's source.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// FNV-1a, as in scripts/build-kernels. Carriage returns are left out, since a checkout may add them.
fn source_hash(source: &[u8]) -> u64 {
    let bytes = source.iter().filter(|&&byte| byte != b'\r');
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Reads a PTX file, and fails the build if it was made from another source.
fn fresh_ptx(path: &str, sources: &[&str]) -> Result<String, Box<dyn Error>> {
    [path].iter().chain(sources).for_each(|file| println!("cargo::rerun-if-changed={file}"));
    let text = sources.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?.concat();
    let (hash, source) = (format!("{:016x}", source_hash(&text)), sources.join(" and "));
    let ptx = fs::read_to_string(path).unwrap_or_default();
    if !ptx.lines().next().is_some_and(|line| line.ends_with(&hash)) {
        println!("cargo::error={path} was not built from this {source}: run scripts/build-kernels");
    }
    Ok(ptx)
}

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let builds =
        [("plain", "copy"), ("full", "copy"), ("reduce", "reduce"), ("reduce_sm80", "reduce"), ("signal", "signal")];
    for (name, source) in builds {
        let sources = ["kernels/signal.cuh", "kernels/arithmetic.cuh", &format!("kernels/{source}.cu")];
        fs::write(out.join(format!("{name}.ptx")), fresh_ptx(&format!("kernels/{name}.ptx"), &sources)?)?;
    }
    if env::var_os("CARGO_FEATURE_CLI").is_some() {
        for name in ["halo/stencil", "halo/peers/kernels", "pack/kernels", "peers/kernels", "primitives/kernels"] {
            fresh_ptx(&format!("cli/bench/{name}.ptx"), &[&format!("cli/bench/{name}.cu")])?;
        }
    }
    // A vendored copy may lack the examples.
    for name in ["cg/algebra", "heat3d/stencil", "train/layers"].into_iter().filter(|_| Path::new("examples").exists())
    {
        fresh_ptx(&format!("examples/{name}.ptx"), &[&format!("examples/{name}.cu")])?;
    }
    Ok(())
}
