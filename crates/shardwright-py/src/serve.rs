//! Mapped tables as a Python class.

use std::path::PathBuf;

use pyo3::prelude::*;
use shardwright::{Bags, Error, Pooling, Table};

use crate::errors::{BatchError, CheckpointError};
use crate::memory::Array;

#[pyclass(frozen, module = "shardwright._core")]
pub struct Tables(shardwright::Tables);

/// Name, rows, columns, element type, features, and whether it pools by mean, if it pools.
type Description = (String, usize, usize, String, Vec<String>, Option<bool>);

fn to_python(error: Error) -> PyErr {
    match error {
        Error::Batch(message) => BatchError::new_err(message),
        other => CheckpointError::new_err(other.to_string()),
    }
}

impl Tables {
    fn table(&self, index: usize) -> &Table {
        self.0.iter().nth(index).expect("Python has its indices from describe")
    }
}

#[pymethods]
impl Tables {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| shardwright::Tables::open(path)).map(Self).map_err(to_python)
    }

    fn verify(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.verify()).map_err(to_python)
    }

    fn describe(&self) -> Vec<Description> {
        let describe = |table: &Table| {
            let (name, element_type) = (table.name().to_owned(), table.element_type().to_string());
            let mean = table.pooling().map(|pooling| pooling == Pooling::Mean);
            (name, table.rows(), table.columns(), element_type, table.features().to_vec(), mean)
        };
        self.0.iter().map(describe).collect()
    }

    fn sequence(&self, py: Python<'_>, table: usize, ids: Array, mut into: Array) -> PyResult<()> {
        py.detach(|| self.table(table).sequence(ids.values(), into.values_mut())).map_err(to_python)
    }

    fn pooled(
        &self,
        py: Python<'_>,
        table: usize,
        bags: (Array, Array, Option<Array>),
        mean: bool,
        mut into: Array,
    ) -> PyResult<()> {
        let (ids, lengths, weights) = bags;
        let bags = Bags::new(ids.values(), lengths.values());
        let bags = weights.as_ref().map_or(bags, |weights| bags.with_weights(weights.values()));
        let pooling = if mean { Pooling::Mean } else { Pooling::Sum };
        py.detach(|| self.table(table).pooled(bags, pooling, into.values_mut())).map_err(to_python)
    }
}
