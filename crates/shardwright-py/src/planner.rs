//! The planner, for a model that does not run. JSON goes in, and JSON comes out.

use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::json;
use shardwright::internal::{self as core, Error, Probe, Question};

use crate::errors::to_python;

pub fn bad_argument(error: serde_json::Error) -> Error {
    Error::Plan(format!("bad argument: {error}."))
}

#[pyfunction]
pub fn plan(py: Python<'_>, question: &str) -> PyResult<String> {
    let answer = || {
        let question: Question = serde_json::from_str(question).map_err(bad_argument)?;
        Ok(json!(question.answer()?).to_string())
    };
    py.detach(answer).map_err(to_python)
}

/// The calibration's file, and the seconds that it gives for each probe.
#[pyfunction]
pub fn calibrate(py: Python<'_>, probes: &str, move_byte: f64) -> PyResult<(String, Vec<f64>)> {
    let fit = || {
        let probes: Vec<Probe> = serde_json::from_str(probes).map_err(bad_argument)?;
        let (costs, seconds) = core::calibrate(&probes, move_byte)?;
        Ok((costs.to_json(), seconds))
    };
    py.detach(fit).map_err(to_python)
}

#[pyfunction]
pub fn calibration_path() -> Option<PathBuf> {
    core::calibration_path()
}
