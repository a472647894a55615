//! Quantizes tables that no engine holds.

use pyo3::prelude::*;
use shardwright::internal::{ElementType, Encoded, Error, Matrix};

use crate::errors::to_python;
use crate::memory::Array;

pub fn element_type(name: &str) -> PyResult<ElementType> {
    serde_json::from_value(name.into()).map_err(|error| to_python(Error::Call(error.to_string())))
}

/// Fills `into` with each array of the element type, for `rows` rows of a table from `place` on.
#[pyfunction]
pub fn encode_rows(
    py: Python<'_>,
    name: &str,
    values: Array,
    rows: usize,
    place: (String, usize),
    mut into: Vec<Array>,
) -> PyResult<()> {
    let (element_type, values) = (element_type(name)?, values.values::<f32>());
    let values = Matrix::new(values, rows, values.len() / rows);
    let encoded = py.detach(|| Encoded::new(element_type, values, (&place.0, place.1)));
    let encoded = encoded.map_err(to_python)?;
    for (array, into) in into.iter_mut().enumerate() {
        into.values_mut().copy_from_slice(encoded.bytes(array));
    }
    Ok(())
}
