//! An engine's calls for control over training: deferred updates, cues, and rows by id.

use pyo3::prelude::*;
use shardwright::internal::{Error, Factor, Prompter};

use crate::arguments::{borrowed, given, hyperparameters};
use crate::engine::{Engine, RecordedArgument};
use crate::memory::{Array, Memory};

#[pyclass(frozen, module = "shardwright._core")]
pub struct Control(Py<Engine>);

#[pymethods]
impl Control {
    #[new]
    fn new(engine: Py<Engine>) -> Self {
        Self(engine)
    }

    fn hold_gradients(
        &self,
        py: Python<'_>,
        recorded: &Bound<'_, PyAny>,
        groups: &Bound<'_, PyAny>,
        factors: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<Option<f64>>> {
        let recorded = given::<RecordedArgument>(recorded, Error::Call);
        let (settings, factors) =
            (hyperparameters(groups), given::<Vec<Factor>>(factors, Error::Call));
        self.0.get().with(py, |engine| {
            engine.hold_gradients(
                borrowed(&recorded).and_then(|r| Ok((r.calls(), settings?, factors?))),
            )
        })
    }

    fn apply_held(
        &self,
        py: Python<'_>,
        groups: &Bound<'_, PyAny>,
        factors: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let step = hyperparameters(groups).and_then(|s| Ok((s, given(factors, Error::Call)?)));
        self.0.get().with(py, |engine| engine.apply_held(step))
    }

    fn set_prompter(&self, py: Python<'_>, callback: Option<Py<PyAny>>) -> PyResult<()> {
        let interruption = self.0.get().interruption.clone();
        let prompter = callback.map(|callback| -> Prompter {
            // With an empty cue, the idle ranks report that they are in another call.
            Box::new(move || {
                interruption.guard(|py| callback.call0(py)?.extract(py)).unwrap_or_default()
            })
        });
        self.0.get().with(py, |engine| {
            engine.set_prompter(prompter);
            Ok(())
        })
    }

    fn await_cue(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        self.0.get().with(py, |engine| engine.await_cue())
    }

    fn read_rows(&self, py: Python<'_>, wanted: &Bound<'_, PyAny>) -> PyResult<(Memory, usize)> {
        let wanted = given::<(usize, Array)>(wanted, Error::Batch);
        self.0.get().with(py, |engine| {
            let wanted = borrowed(&wanted).map(|(table, ids)| (*table, ids.values()));
            engine.read_rows(wanted).map(|(rows, columns)| (rows.into(), columns))
        })
    }

    fn write_rows(&self, py: Python<'_>, rows: &Bound<'_, PyAny>) -> PyResult<()> {
        let rows = given::<(usize, Array, Array)>(rows, Error::Batch);
        self.0.get().with(py, |engine| {
            engine.write_rows(
                borrowed(&rows).map(|(table, ids, values)| (*table, ids.values(), values.values())),
            )
        })
    }
}
