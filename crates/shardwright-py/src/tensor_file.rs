//! A safetensors file as a Python class.

use std::collections::HashMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use shardwright::internal as core;

use crate::arguments::Interval;
use crate::errors::to_python;
use crate::memory::Array;

#[pyclass(frozen, module = "shardwright._core")]
pub struct TensorFile(core::TensorFile);

#[pymethods]
impl TensorFile {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| core::TensorFile::open(&path)).map(Self).map_err(to_python)
    }

    fn header_bytes(&self) -> usize {
        self.0.header_bytes
    }

    fn metadata(&self) -> HashMap<String, String> {
        self.0.header.metadata().clone().unwrap_or_default()
    }

    fn tensors(&self) -> HashMap<String, (String, Vec<usize>)> {
        let tensors = self.0.header.tensors().into_iter();
        tensors.map(|(name, info)| (name, (info.dtype.to_string(), info.shape.clone()))).collect()
    }

    fn read(
        &self,
        py: Python<'_>,
        name: &str,
        part: Vec<Interval>,
        mut into: Array,
    ) -> PyResult<usize> {
        let part: Vec<_> = part.into_iter().map(|(start, stop)| start..stop).collect();
        let into = into.values_mut();
        py.detach(|| self.0.read(name, &part, into)).map_err(to_python)
    }
}
