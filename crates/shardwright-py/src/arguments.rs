//! Python's arguments in the core's terms.

use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shardwright::internal::{Error, Hyperparameters, Integers, RawBatch, Result};

use crate::memory::Array;

pub type Interval = (usize, usize);

pub fn interval(range: &Range<usize>) -> Interval {
    (range.start, range.end)
}

/// A collective's argument. A string in its place says why this rank has none, and goes to all.
pub fn given<'py, T>(argument: &Bound<'py, PyAny>, kind: fn(String) -> Error) -> Result<T>
where
    T: FromPyObjectOwned<'py>,
{
    match argument.extract::<String>() {
        Ok(problem) => Err(kind(problem)),
        Err(_) => argument.extract::<T>().map_err(|error| kind(error.into().to_string())),
    }
}

pub fn borrowed<T>(argument: &Result<T>) -> Result<&T> {
    argument.as_ref().map_err(Clone::clone)
}

#[derive(FromPyObject)]
pub struct BatchArgument(
    Vec<String>,
    Array,
    Option<Array>,
    Option<Array>,
    Option<Array>,
    Option<i64>,
);

impl BatchArgument {
    pub fn raw(&self) -> RawBatch<'_> {
        fn integers(array: &Array) -> Integers<'_> {
            match array.item_bytes() {
                4 => Integers::I32(array.values()),
                _ => Integers::I64(array.values()),
            }
        }
        let Self(keys, values, lengths, offsets, weights, stride) = self;
        RawBatch {
            keys,
            values: integers(values),
            lengths: lengths.as_ref().map(integers),
            offsets: offsets.as_ref().map(integers),
            weights: weights.as_ref().map(Array::values),
            stride: *stride,
        }
    }
}

/// Reads the optimizer's param groups here, so that no step loops over tables in Python.
pub fn hyperparameters(groups: &Bound<'_, PyAny>) -> Result<Vec<Hyperparameters>> {
    let unreadable =
        |error| Error::Call(format!("fused_optimizer has a bad param group: {error}."));
    let groups: Vec<Bound<'_, PyDict>> = groups.extract().map_err(unreadable)?;
    groups.iter().map(|group| read_group(group).map_err(unreadable)).collect()
}

fn read_group(group: &Bound<'_, PyDict>) -> PyResult<Hyperparameters> {
    let py = group.py();
    // An optimizer's group has only the settings that it uses.
    let number = |key| group.get_item(key)?.map_or(Ok(0.0), |value| value.extract::<f64>());
    let required = |key| group.as_any().get_item(key);
    let betas: [f64; 2] =
        group.get_item(intern!(py, "betas"))?.map_or(Ok([0.0; 2]), |b| b.extract())?;
    let handle = required(intern!(py, "params"))?.get_item(0)?;
    Ok(Hyperparameters {
        lr: required(intern!(py, "lr"))?.extract()?,
        lr_decay: number(intern!(py, "lr_decay"))?,
        weight_decay: number(intern!(py, "weight_decay"))?,
        eps: number(intern!(py, "eps"))?,
        betas: betas.into(),
        maximize: required(intern!(py, "maximize"))?.is_truthy()?,
        frozen: !handle.getattr(intern!(py, "requires_grad"))?.is_truthy()?,
    })
}
