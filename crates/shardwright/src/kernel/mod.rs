//! The arithmetic. Each kernel is written once, over [`vector::Vector`], and compiled for every
//! vector path. All paths give the same bits: none fuses a multiply with an add, and all add a
//! row's lanes in one order.

mod element;
mod encode;
mod gradient;
mod initialise;
mod path;
mod pool;
mod rule;
mod sort;
mod sum;
#[cfg(test)]
mod tests;
mod update;
mod vector;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use element::Element;
pub use encode::{Encoded, bounds};
pub use gradient::{Gradient, Part};
pub use initialise::initialise;
pub use path::VectorPath;
pub use pool::{Bags, Pool};
pub use rule::Rule;
pub use sort::Groups;
pub use update::{Apply, Norms, Totals};
pub use vector::prefetch;
pub use weights::Weights;

/// How much memory one task should touch: enough to hide a task's start, and little enough that
/// threads finish together.
const TASK_BYTES: usize = 1 << 20;

/// Into how many of its `items` to cut a job that touches `bytes` of memory, for each task.
pub fn items_per_task(items: usize, bytes: usize) -> usize {
    items.div_ceil(bytes.div_ceil(TASK_BYTES).max(1)).max(1)
}
