//! Raw memory, and the few types through which the rest of the crate touches it.

mod allowance;
mod buffer;
mod disk;
mod mapping;
mod matrix;
mod span;

pub use allowance::{Allowance, allowances};
pub use buffer::{Buffer, release_idle_buffers};
pub use disk::{Extent as FileExtent, Folder};
pub use mapping::{HUGE_PAGE_BYTES, Mapping, page_bytes};
pub use matrix::{Matrix, MatrixMut};
pub use span::Span;
