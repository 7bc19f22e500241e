//! Batches of layout-to-layout copies: the only thing that touches users' data.
//!
//! [`Layout::pack`](crate::Layout::pack), [`unpack`](crate::Layout::unpack), [`copy`](crate::Layout::copy) and
//! [`accumulate`](crate::Layout::accumulate) move one layout, a [`Selection`] adds options, and a [`Batch`] moves
//! several arrays at once.

mod arrays;
mod batch;
mod builder;
mod cache;
mod data;
mod device;
mod dispatch;
mod element;
mod host;
mod job;
mod located;
mod pack;
mod program;
mod scalar;
mod selection;
mod staging;
mod transfer;

pub use arrays::{Destination, Source};
pub use batch::Batch;
pub use builder::{BatchBuilder, MAX_BATCH_BUFFERS};
pub(crate) use data::{Data, DataRef};
pub(crate) use device::{CudaOperator, reduce};
pub(crate) use dispatch::{bound_stream, copy_in_capture, copy_range, usable_stream};
pub use element::{Element, NamedType};
pub(crate) use host::{Pace, prefetch};
pub use located::Located;
pub(crate) use located::Pick;
pub use program::Kernel;
pub(crate) use program::Program;
pub use scalar::{Number, Op, Scalar};
pub use selection::Selection;
pub use transfer::MAX_PARTS;
pub(crate) use transfer::{Combine, Reuse, Side, Transfer};
