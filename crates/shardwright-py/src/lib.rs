//! The Python binding. It converts arguments, releases the GIL and calls the core crate.
//! `python/shardwright/_core.pyi` describes it from the other side.

mod arguments;
mod checkpoint;
mod control;
mod encode;
mod engine;
mod errors;
mod memory;
mod planner;
mod serve;
mod store;
mod tensor_file;
mod wire;

use pyo3::prelude::*;

#[pymodule]
mod _core {
    use pyo3::prelude::*;
    use shardwright::internal::{PlanFile, VectorPath};

    #[pymodule_export]
    use crate::checkpoint::{CheckedLoad, Checkpoint, Snapshot};
    #[pymodule_export]
    use crate::control::Control;
    #[pymodule_export]
    use crate::encode::encode_rows;
    #[pymodule_export]
    use crate::engine::{Call, Engine, Request};
    use crate::errors::to_python;
    #[pymodule_export]
    use crate::errors::{
        BatchError, CheckpointError, ContactLost, PlanError, ReshardError, ShardwrightError,
    };
    #[pymodule_export]
    use crate::memory::Memory;
    #[pymodule_export]
    use crate::planner::{calibrate, calibration_path, plan};
    #[pymodule_export]
    use crate::serve::Tables;
    #[pymodule_export]
    use crate::tensor_file::TensorFile;

    #[pyfunction]
    fn vector_paths() -> Vec<&'static str> {
        VectorPath::available().into_iter().map(VectorPath::name).collect()
    }

    #[pyfunction]
    fn normalize_plan(json: &str) -> PyResult<String> {
        Ok(PlanFile::from_json(json).map_err(to_python)?.to_json())
    }
}
