//! A reshard is a sweep. A [`Schedule`] gives the layout after each slice, [`transfers`] lists what
//! lies between two layouts, and a [`Courier`] carries it.

mod courier;
mod ends;
mod schedule;
#[cfg(test)]
mod tests;
mod transfer;

pub use courier::{Courier, STAGING_BYTES};
pub use ends::{Ends, Whole};
pub use schedule::{Schedule, Slicing};
pub use transfer::transfers;
