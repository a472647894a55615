//! Checkpoints as Python classes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use pyo3::prelude::*;
use serde_json::json;
use shardwright::internal::{self as core, Error, Object, Result, SaveRequest, TensorSpec, Usage};

use crate::errors::to_python;
use crate::memory::Array;
use crate::wire::Interruption;

#[pyclass(frozen, module = "shardwright._core")]
pub struct Checkpoint(pub core::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| core::Checkpoint::open(&path)).map(Self).map_err(to_python)
    }

    #[getter]
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn describe(&self) -> String {
        self.0.describe().to_string()
    }

    fn verify(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.verify()).map_err(to_python)
    }

    #[pyo3(signature = (out, element_type=None))]
    fn export(
        &self,
        py: Python<'_>,
        out: PathBuf,
        element_type: Option<&str>,
    ) -> PyResult<PathBuf> {
        let element_type = element_type.map(crate::encode::element_type).transpose()?;
        py.detach(|| self.0.export(&out, element_type)).map_err(to_python)
    }

    fn object(&self, py: Python<'_>, name: &str) -> PyResult<Option<(String, String)>> {
        let object = py.detach(|| self.0.object(name)).map_err(to_python)?;
        Ok(object.map(|(value, tensors)| (value.to_owned(), json!(tensors).to_string())))
    }

    fn read_tensor(&self, py: Python<'_>, name: &str, mut into: Array) -> PyResult<()> {
        py.detach(|| self.0.read_tensor(name, into.values_mut())).map_err(to_python)
    }
}

/// A path; as JSON, the tables' usages, the objects and their tensors; and those tensors' bytes.
#[derive(FromPyObject)]
pub struct SaveArgument(PathBuf, String, Vec<Array>);

impl SaveArgument {
    pub fn request(&self) -> Result<SaveRequest<'_>> {
        type Contents = (Vec<Usage>, BTreeMap<String, Object>, Vec<TensorSpec>);
        let (usages, objects, specs) = serde_json::from_str::<Contents>(&self.1)
            .map_err(|error| Error::Checkpoint(format!("bad argument: {error}.")))?;
        let tensors = specs.into_iter().zip(self.2.iter().map(Array::values)).collect();
        Ok(SaveRequest { path: self.0.clone(), usages, objects, tensors })
    }
}

/// A checkpoint that has passed its checks against one model.
#[pyclass(frozen, module = "shardwright._core")]
pub struct CheckedLoad(pub Py<Checkpoint>, pub core::Matching);

#[pymethods]
impl CheckedLoad {
    fn describe(&self) -> String {
        json!(self.1).to_string()
    }
}

#[pyclass(frozen, module = "shardwright._core")]
pub struct Snapshot(pub Mutex<Option<core::Snapshot>>, pub Interruption);

#[pymethods]
impl Snapshot {
    fn write(&self, py: Python<'_>) -> PyResult<()> {
        let snapshot = self.0.lock().ok().and_then(|mut slot| slot.take());
        let outcome = py.detach(|| snapshot.map_or(Ok(()), core::Snapshot::write));
        self.1.take().map_or(outcome.map_err(to_python), Err)
    }
}
