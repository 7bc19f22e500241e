//! Selvedge's C library. Its documentation comments become those of `include/selvedge.h`: after any change here, run
//! `scripts/build-header`.
//!
//! "The header's rules" are those at the top of that file: a pointer is null or valid for as many items as its call
//! is told, a buffer holds its bytes, and a handle is live.
#![allow(non_camel_case_types, reason = "types have their C names")]

mod aliasing;
mod arguments;
mod buffer;
mod cells;
mod code;
mod collective;
mod descriptor;
mod fields;
mod grid;
mod halo;
mod layout;
mod mesh;
mod message;
mod mpi;
mod neighbor;
mod number;
mod operator;
mod persistent;
mod rank;
mod request;
mod topology;
mod view;
mod world;
