//! Memory crosses between Python and Rust through the buffer protocol, without a copy.

use std::ffi::c_int;

use bytemuck::Pod;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use shardwright::internal::{Buffer, Span};

/// Rust's memory, kept alive by whatever Python builds on it.
#[pyclass(frozen, module = "shardwright._core")]
pub struct Memory(pub Span);

impl<T: Pod + Send + Sync> From<Buffer<T>> for Memory {
    fn from(buffer: Buffer<T>) -> Self {
        Self(buffer.into_span())
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (start, bytes) = (this.get().0.start().cast(), this.get().0.bytes() as isize);
        // SAFETY: Python gave us `view`, which will hold a reference to `this`, and so to the span.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, bytes, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// A contiguous array of Python's, which the Python layer leaves alone while Rust has it.
pub struct Array(PyUntypedBuffer);

impl FromPyObject<'_, '_> for Array {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(&object)?;
        let aligned = buffer.buf_ptr().addr().is_multiple_of(buffer.item_size());
        if buffer.len_bytes() > 0 && !(aligned && buffer.is_c_contiguous()) {
            return Err(PyValueError::new_err("the array is not contiguous and aligned"));
        }
        Ok(Self(buffer))
    }
}

impl Array {
    pub fn item_bytes(&self) -> usize {
        self.0.item_size()
    }

    pub fn values<T: Pod>(&self) -> &[T] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the buffer is contiguous, and its exporter keeps it while `self` lives.
            bytes => bytemuck::cast_slice(unsafe {
                std::slice::from_raw_parts(self.0.buf_ptr().cast::<u8>(), bytes)
            }),
        }
    }

    /// Empty if the array is read-only.
    pub fn values_mut<T: Pod>(&mut self) -> &mut [T] {
        if self.0.readonly() || self.0.len_bytes() == 0 {
            return &mut [];
        }
        // SAFETY: as in `values`, and the buffer is writable.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.0.buf_ptr().cast::<u8>(), self.0.len_bytes())
        })
    }
}
