//! Tables, their traffic and the machines become a plan. `docs/planning.md` explains how.
//!
//! `model` prices any layout, `search` looks for the cheapest plan that fits, and `bound` says what
//! no plan can beat.

mod bound;
mod calibration;
mod kinds;
mod model;
mod problem;
mod reasons;
mod report;
mod request;
mod search;
mod shortage;
#[cfg(test)]
mod tests;

use std::time::Instant;

pub use calibration::{Probe, calibrate, calibration_path};
pub use model::{Bytes, Costs, Demand, Flow};
pub use report::Report;
pub use request::{Question, Request, Wishes};

use crate::error::Result;
use crate::layout::Layout;
use problem::Problem;

/// A layout for every table.
pub fn plan(request: &Request<'_>) -> Result<Vec<Layout>> {
    let found = search::solve(&mut Problem::new(request)?)?;
    Ok(found.tables.iter().map(|placed| placed.layout.clone()).collect())
}

/// The same plan, with its estimate, a lower bound, and the reason for each layout.
pub fn explain(request: &Request<'_>) -> Result<Report> {
    let started = Instant::now();
    let mut problem = Problem::new(request)?;
    let found = search::solve(&mut problem)?;
    Ok(Report::new(&problem, &found, started))
}
