//! The cost model: what a step costs each rank under any layout, in time and in memory.

mod costs;
mod demand;
mod load;
mod priced;
mod rows;

pub use costs::{Costs, Kernels};
pub use demand::{Demand, Flow};
pub use load::{Bill, Bytes, Charge, Ledger, Load};
pub use priced::{Priced, Rates, Width};
pub use rows::{Heat, Rows, Stretch};
