//! The core's transport, on a Python object with `post` and `wait`.

use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use shardwright::internal::{Span, Ticket, Wire};

use crate::memory::Memory;

/// Keeps a `KeyboardInterrupt` or `SystemExit` from a callback, to be raised once Rust returns.
#[derive(Clone, Default)]
pub struct Interruption(Arc<Mutex<Option<PyErr>>>);

impl Interruption {
    /// Runs Python code for the core, which knows an error only as its text.
    pub fn guard<T>(&self, call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
        Python::attach(|py| {
            call(py).map_err(|error| {
                let text = error.to_string().trim_end_matches(['.', ' ', ':']).to_owned();
                if let (false, Ok(mut slot)) =
                    (error.is_instance_of::<PyException>(py), self.0.lock())
                {
                    *slot = Some(error);
                }
                text
            })
        })
    }

    pub fn take(&self) -> Option<PyErr> {
        self.0.lock().ok()?.take()
    }
}

pub struct PythonWire {
    pub object: Py<PyAny>,
    pub interruption: Interruption,
}

impl Wire for PythonWire {
    fn post(
        &mut self,
        sends: Vec<(usize, Span)>,
        receives: Vec<(usize, Span)>,
    ) -> Result<Ticket, String> {
        let lend = |spans: Vec<_>| -> Vec<_> {
            spans.into_iter().map(|(peer, span): (usize, _)| (peer, Memory(span))).collect()
        };
        self.interruption.guard(|py| {
            let arguments = (lend(sends), lend(receives));
            self.object.call_method1(py, intern!(py, "post"), arguments)?.extract(py).map(Ticket)
        })
    }

    fn wait(&mut self, Ticket(number): Ticket) -> Result<(), String> {
        self.interruption
            .guard(|py| self.object.call_method1(py, intern!(py, "wait"), (number,)).map(drop))
    }
}
