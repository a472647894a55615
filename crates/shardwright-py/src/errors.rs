//! The core's errors as Python exceptions.

use pyo3::exceptions::PyException;
use pyo3::{PyErr, create_exception};
use shardwright::internal::Error;

create_exception!(shardwright, ShardwrightError, PyException, "The base of Shardwright's errors.");
create_exception!(shardwright, PlanError, ShardwrightError, "Unusable tables or layouts.");
create_exception!(shardwright, BatchError, ShardwrightError, "A bad batch or a mismatched call.");
create_exception!(shardwright, ReshardError, ShardwrightError, "A move that did not complete.");
create_exception!(shardwright, CheckpointError, ShardwrightError, "A failed save or load.");
create_exception!(shardwright._core, ContactLost, ShardwrightError, "A rank is dead or stuck.");

pub fn to_python(error: Error) -> PyErr {
    match error {
        Error::Plan(message) => PlanError::new_err(message),
        Error::Batch(message) | Error::Mismatch(message) => BatchError::new_err(message),
        Error::Reshard(message) => ReshardError::new_err(message),
        Error::Checkpoint(message) => CheckpointError::new_err(message),
        Error::Call(message) => ShardwrightError::new_err(message),
        Error::Lost(message) => ContactLost::new_err(message),
    }
}
