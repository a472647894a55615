//! Sharded embedding tables that move between layouts, ranks and devices while a job runs.
//!
//! This crate is the engine of the Python package `shardwright`, which trains such tables. From Rust
//! alone it serves them: [`Tables`] maps a checkpoint or an export, and answers pooled and sequence
//! look-ups from any number of threads.

// Most ranges here are data, such as a tile's rows, and a list often has one.
#![allow(clippy::single_range_in_vec_init)]

#[cfg(not(all(unix, target_pointer_width = "64")))]
compile_error!("Shardwright needs a 64-bit Unix: it reserves addresses for whole tables");
#[cfg(target_endian = "big")]
compile_error!("Shardwright needs a little-endian CPU: its files hold tiles as memory does");

mod checkpoint;
mod digest;
mod engine;
mod error;
mod kernel;
mod layout;
mod limits;
mod memory;
mod peers;
mod planner;
mod ranges;
mod reshard;
mod route;
mod serve;
mod store;
mod table;
mod tensor_file;
#[cfg(test)]
mod testing;
mod threads;

pub use serve::{Bags, Error, Pooling, Table, Tables};
pub use table::ElementType;

/// What the Python binding and the benchmarks need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::checkpoint::{Checkpoint, Object, TensorSpec, Usage};
    pub use crate::engine::*;
    pub use crate::error::{Error, Result};
    pub use crate::kernel::{Bags, Encoded, Gradient, Part, Rule, VectorPath};
    pub use crate::layout::{Device, Layout, Owner, PlanFile, Recipe, Rect, World};
    pub use crate::memory::{Buffer, Matrix, MatrixMut, Span};
    pub use crate::peers::{Prompter, Ticket, Wire};
    pub use crate::planner::{Probe, Question, calibrate, calibration_path};
    pub use crate::route::{Batch, Call, Collection, Integers, OnBadId, RawBatch, Routes};
    pub use crate::store::{Area, Holding, Lookup, MappedStore, Store, Strip, Update};
    pub use crate::table::{Array, ElementType, Extent, Hyperparameters, Optimizer, Table};
    pub use crate::tensor_file::TensorFile;
    pub use crate::threads::set_threads;
}
