//! Raw memory, and the few types through which the rest of the crate touches it.

mod allowance;
mod buffer;
mod mapping;
mod matrix;
mod span;

pub use allowance::allowances;
pub use buffer::{Buffer, release_idle_buffers};
pub use mapping::{HUGE_PAGE_BYTES, Mapping};
pub use matrix::{Matrix, MatrixMut};
pub use span::Span;
