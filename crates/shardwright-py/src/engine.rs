//! The core's engine as a Python class.

use std::cell::Cell;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyType;
use serde_json::json;
use shardwright::internal::{
    self as core, Device, Error, LoadRequest, Mode, Observer, Pace, Piece, Progress, Recorded,
    Rect, Result, Store, Table,
};

use crate::arguments::{BatchArgument, Interval, borrowed, given, hyperparameters, interval};
use crate::checkpoint::{CheckedLoad, Checkpoint, SaveArgument, Snapshot};
use crate::errors::{ShardwrightError, to_python};
use crate::memory::{Array, Memory};
use crate::planner::bad_argument;
use crate::store::PythonStore;
use crate::wire::{Interruption, PythonWire};

/// A forward call, kept for its backward pass.
#[pyclass(frozen, module = "shardwright._core")]
pub struct Call(pub core::Call);

#[pymethods]
impl Call {
    fn lengths(&self) -> Memory {
        self.0.lengths().into()
    }

    fn weight_gradients(&self, py: Python<'_>, gradient: Array) -> Memory {
        py.detach(|| self.0.weight_gradients(gradient.values()).into())
    }
}

#[derive(FromPyObject)]
pub struct RecordedArgument(Vec<(Py<Call>, Vec<Option<Array>>)>);

impl RecordedArgument {
    pub fn calls(&self) -> Vec<Recorded<'_>> {
        let calls = self.0.iter().map(|(call, gradients)| Recorded {
            call: &call.get().0,
            gradients: gradients.iter().map(|g| g.as_ref().map(Array::values)).collect(),
        });
        calls.collect()
    }
}

/// A prefetched batch. It serves one forward call.
#[pyclass(frozen, module = "shardwright._core")]
pub struct Request(Mutex<Option<core::Request>>);

#[pyclass(frozen, module = "shardwright._core")]
pub struct Engine {
    engine: Mutex<core::Engine>,
    pub interruption: Interruption,
    process: u32,
}

thread_local!(static BUSY: Cell<bool> = const { Cell::new(false) });

/// Marks this thread as inside an engine. Python runs signal handlers within our callbacks, and
/// one that came back in would wait for its own lock.
struct Busy;

impl Busy {
    fn enter() -> Option<Self> {
        if BUSY.replace(true) { None } else { Some(Self) }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        BUSY.set(false);
    }
}

type ModeArgument = (usize, bool, bool, bool, bool);
type Output = (Memory, (usize, usize));
type ProgressResult = (usize, usize, usize, Vec<usize>);
type View = (&'static str, Interval, Interval, Interval, Option<Memory>);

fn mode((collection, training, records_gradients, syncs, learns_weights): ModeArgument) -> Mode {
    Mode { collection, training, records_gradients, syncs, learns_weights }
}

fn progress(Progress { slices, slices_done, bytes_moved, tables }: Progress) -> ProgressResult {
    (slices_done, slices, bytes_moved, tables)
}

impl Engine {
    /// Runs without the GIL. The lock is taken only then, since callbacks take the GIL back.
    pub fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut core::Engine) -> Result<T> + Send,
    ) -> PyResult<T> {
        if self.process != std::process::id() {
            return Err(ShardwrightError::new_err(
                "a sharded model cannot be used in a forked child, such as a data loader's \
                 worker. Use it in the process that built it.",
            ));
        }
        let Some(_busy) = Busy::enter() else {
            return Err(ShardwrightError::new_err(
                "a sharded model was called from within one of its own calls, as by a signal \
                 handler. Set a flag there, and act on it between steps.",
            ));
        };
        let outcome =
            py.detach(|| work(&mut self.engine.lock().unwrap_or_else(PoisonError::into_inner)));
        self.interruption.take().map_or(outcome.map_err(to_python), Err)
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        place: (usize, usize),
        wire: Py<PyAny>,
        setup: &Bound<'_, PyAny>,
        cuda_store: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let setup = given::<Vec<u8>>(setup, Error::Plan).and_then(|json| {
            serde_json::from_slice(&json).map_err(|e| Error::Plan(format!("bad argument: {e}.")))
        });
        let interruption = Interruption::default();
        let wire = Box::new(PythonWire { object: wire, interruption: interruption.clone() });
        let stores = |tables: &Arc<[Table]>| {
            Vec::from_iter(cuda_store.as_ref().map(|object| {
                let object = Python::attach(|py| object.clone_ref(py));
                let (tables, interruption) = (tables.clone(), interruption.clone());
                let store: Box<dyn Store> = Box::new(PythonStore { object, tables, interruption });
                (Device::Cuda, store)
            }))
        };
        let engine = py.detach(|| core::Engine::new(place, wire, setup, &stores));
        let engine = interruption.take().map_or(engine.map_err(to_python), Err)?;
        Ok(Self { engine: Mutex::new(engine), interruption, process: std::process::id() })
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(ShardwrightError::new_err(
            "a sharded model cannot be copied or pickled. Use state_dict() or full_state_dict().",
        ))
    }

    #[staticmethod]
    fn set_threads(count: usize) {
        core::set_threads(count);
    }

    fn set_observer(&self, py: Python<'_>, callback: Option<Py<PyAny>>) -> PyResult<()> {
        let interruption = self.interruption.clone();
        let observer = callback.map(|callback| -> Observer {
            // A profiler's trouble must not stop a step.
            Box::new(move |phase| {
                drop(interruption.guard(|py| callback.call1(py, (phase,)).map(drop)))
            })
        });
        self.with(py, |engine| {
            engine.set_observer(observer);
            Ok(())
        })
    }

    #[pyo3(signature = (name, number, kind=None))]
    fn agree(
        &self,
        py: Python<'_>,
        name: &str,
        number: &Bound<'_, PyAny>,
        kind: Option<Bound<'_, PyType>>,
    ) -> PyResult<Vec<u64>> {
        let number = given(number, Error::Call);
        match (self.with(py, |engine| Ok(engine.agree(name, number)))?, kind) {
            (Err(Error::Call(message)), Some(kind)) => Err(PyErr::from_type(kind, message)),
            (outcome, _) => outcome.map_err(to_python),
        }
    }

    fn describe(&self, py: Python<'_>) -> PyResult<String> {
        self.with(py, |engine| {
            let arrays: Vec<_> = engine.tables().iter().map(Table::arrays).collect();
            let (given, path) = (engine.given_weights(), engine.vector_path().name());
            Ok(json!({"arrays": arrays, "given_weights": given, "vector_path": path}).to_string())
        })
    }

    fn plan(&self, py: Python<'_>) -> PyResult<String> {
        self.with(py, |engine| Ok(engine.plan_file().to_json()))
    }

    fn stats(&self, py: Python<'_>, reset: bool) -> PyResult<String> {
        self.with(py, |engine| {
            let stats = engine.stats();
            if reset {
                engine.reset_stats();
            }
            Ok(json!(stats).to_string())
        })
    }

    fn forward(
        &self,
        py: Python<'_>,
        how: ModeArgument,
        batch: &Bound<'_, PyAny>,
        prefetched: Option<&Request>,
    ) -> PyResult<(Call, Vec<Output>)> {
        let batch = given::<BatchArgument>(batch, Error::Batch);
        let prefetched = prefetched.and_then(|request| request.0.lock().ok()?.take());
        self.with(py, |engine| {
            let raw = borrowed(&batch).map(BatchArgument::raw);
            let (call, buffers) = engine.forward(mode(how), raw, prefetched)?;
            let shapes = (0..).map(|output| call.shape(output));
            let outputs = buffers.into_iter().map(Memory::from).zip(shapes).collect();
            Ok((Call(call), outputs))
        })
    }

    fn prefetch(
        &self,
        py: Python<'_>,
        how: ModeArgument,
        batch: &Bound<'_, PyAny>,
    ) -> PyResult<Option<Request>> {
        let batch = given::<BatchArgument>(batch, Error::Batch);
        self.with(py, |engine| {
            let raw = borrowed(&batch).map(BatchArgument::raw);
            Ok(engine.prefetch(mode(how), raw)?.map(|request| Request(Mutex::new(Some(request)))))
        })
    }

    fn backward(
        &self,
        py: Python<'_>,
        recorded: &Bound<'_, PyAny>,
        groups: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let recorded = given::<RecordedArgument>(recorded, Error::Call);
        let settings = hyperparameters(groups);
        self.with(py, |engine| {
            engine.backward(borrowed(&recorded).and_then(|r| Ok((r.calls(), settings?))))
        })
    }

    fn begin_move(&self, py: Python<'_>, request: &Bound<'_, PyAny>) -> PyResult<ProgressResult> {
        let request = given::<Vec<u8>>(request, Error::Plan)
            .and_then(|json| serde_json::from_slice::<(_, Pace)>(&json).map_err(bad_argument));
        self.with(py, |engine| engine.begin_move(request).map(progress))
    }

    fn advance_move(&self, py: Python<'_>, show: Py<PyAny>) -> PyResult<ProgressResult> {
        // A progress bar's trouble must not stop a move.
        let show =
            |fraction| drop(self.interruption.guard(|py| show.call1(py, (fraction,)).map(drop)));
        self.with(py, |engine| engine.advance_move(&show).map(progress))
    }

    fn replan(&self, py: Python<'_>, request: &Bound<'_, PyAny>) -> PyResult<String> {
        let request = given::<Vec<u8>>(request, Error::Plan)
            .and_then(|json| serde_json::from_slice(&json).map_err(bad_argument));
        self.with(py, |engine| Ok(json!(engine.replan(request)?).to_string()))
    }

    fn is_moving(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, |engine| Ok(engine.is_moving()))
    }

    fn end_move(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |engine| {
            engine.end_move();
            Ok(())
        })
    }

    fn save(&self, py: Python<'_>, contents: &Bound<'_, PyAny>) -> PyResult<()> {
        let contents = given::<SaveArgument>(contents, Error::Checkpoint);
        self.with(py, |engine| engine.save(borrowed(&contents).and_then(SaveArgument::request)))
    }

    fn snapshot(
        &self,
        py: Python<'_>,
        contents: &Bound<'_, PyAny>,
        wire: Py<PyAny>,
    ) -> PyResult<Snapshot> {
        let contents = given::<SaveArgument>(contents, Error::Checkpoint);
        let interruption = Interruption::default();
        let wire = Box::new(PythonWire { object: wire, interruption: interruption.clone() });
        let snapshot = self.with(py, |engine| {
            engine.snapshot(borrowed(&contents).and_then(SaveArgument::request), wire)
        })?;
        Ok(Snapshot(Mutex::new(Some(snapshot)), interruption))
    }

    fn check_load(&self, py: Python<'_>, request: &Bound<'_, PyAny>) -> PyResult<CheckedLoad> {
        let request = given::<(Py<Checkpoint>, Vec<String>, bool)>(request, Error::Checkpoint);
        self.with(py, |engine| {
            let matching =
                engine.check_load(borrowed(&request).map(|(checkpoint, keys, strict)| {
                    LoadRequest {
                        checkpoint: &checkpoint.get().0,
                        keys: keys.clone(),
                        strict: *strict,
                    }
                }))?;
            Ok(CheckedLoad(request?.0, matching))
        })
    }

    fn restore(&self, py: Python<'_>, load: &Bound<'_, PyAny>) -> PyResult<()> {
        let load = given::<Py<CheckedLoad>>(load, Error::Checkpoint);
        self.with(py, |engine| {
            engine.restore(borrowed(&load).map(|load| (&load.get().0.get().0, &load.get().1)))
        })
    }

    fn convert_from(&self, py: Python<'_>, source: &Self) -> PyResult<()> {
        let converted = self.with(py, |engine| {
            engine.convert_from(&source.engine.lock().unwrap_or_else(PoisonError::into_inner))
        });
        source.interruption.take().map_or(converted, Err)
    }

    fn step(&self, py: Python<'_>, table: usize) -> PyResult<u64> {
        self.with(py, |engine| Ok(engine.step(table)))
    }

    fn set_step(&self, py: Python<'_>, table: usize, step: u64) -> PyResult<()> {
        self.with(py, |engine| {
            engine.set_step(table, step);
            Ok(())
        })
    }

    fn views(&self, py: Python<'_>, table: usize, array: usize) -> PyResult<Vec<View>> {
        self.with(py, |engine| {
            let views = engine.local_areas(table, array).into_iter().map(|(device, area)| {
                let memory = engine.view(device, &area).map(Memory);
                let (rows, cells) = (interval(&area.rect.rows), interval(&area.rect.columns));
                (device.name(), rows, interval(&area.strip.columns), cells, memory)
            });
            Ok(views.collect())
        })
    }

    fn load(
        &self,
        py: Python<'_>,
        table: usize,
        array: usize,
        pieces: Vec<(Interval, Interval, Array)>,
    ) -> PyResult<()> {
        let pieces: Vec<_> = (pieces.iter())
            .map(|(rows, columns, values)| Piece {
                rect: Rect { rows: rows.0..rows.1, columns: columns.0..columns.1 },
                bytes: values.values(),
            })
            .collect();
        self.with(py, |engine| engine.load(table, array, &pieces))
    }

    fn gather(
        &self,
        py: Python<'_>,
        array: (usize, usize),
        rank0_only: bool,
        into: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let mut into = given::<Option<Array>>(into, Error::Call);
        self.with(py, |engine| {
            let into = into.as_mut().map(|into| into.as_mut().map(Array::values_mut));
            engine.gather(array, rank0_only, into.map_err(|error| error.clone()))
        })
    }

    fn scatter(
        &self,
        py: Python<'_>,
        array: (usize, usize),
        whole: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let whole = given::<Option<Array>>(whole, Error::Plan);
        self.with(py, |engine| {
            let whole = whole.as_ref().map(|whole| whole.as_ref().map(Array::values));
            engine.scatter(array, whole.map_err(Clone::clone))
        })
    }
}
