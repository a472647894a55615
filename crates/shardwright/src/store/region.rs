//! The memory of one array of one strip: addresses for every row, and pages for those in use.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

use super::merge;
use crate::memory::{Mapping, MatrixMut, Span};

pub struct Region {
    mapping: Mapping,
    rows: usize,
    row_bytes: usize,
    usage: Mutex<Usage>,
}

/// Ranges of rows.
#[derive(Default)]
struct Usage {
    held: Vec<Range<usize>>,
    /// One for each live span.
    lent: Vec<Range<usize>>,
    /// Whether a span kept rows that the store had let go.
    release_deferred: bool,
}

impl Region {
    pub fn new(rows: usize, row_bytes: usize) -> io::Result<Arc<Self>> {
        let mapping = Mapping::new(rows * row_bytes)?.hidden_from_forks();
        Ok(Arc::new(Self { mapping, rows, row_bytes, usage: Mutex::default() }))
    }

    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// Gives back the pages of all other rows, as soon as no span covers them.
    pub fn hold(&self, rows: &[Range<usize>]) {
        // A forked child has neither these pages nor, perhaps, a lock that will ever open.
        if self.mapping.is_mapped() {
            let mut usage = self.usage();
            if usage.held != rows {
                usage.held = rows.to_vec();
                self.release_unused(&mut usage);
            }
        }
    }

    pub fn populate(&self, rows: &Range<usize>) {
        self.mapping.populate(rows.start * self.row_bytes..rows.end * self.row_bytes);
    }

    pub fn lend(self: &Arc<Self>, rows: Range<usize>) -> Span {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        self.usage().lent.push(rows.clone());
        let start = self.mapping.start().wrapping_add(rows.start * self.row_bytes);
        Span::new(start, rows.len() * self.row_bytes, Arc::new(Loan { region: self.clone(), rows }))
    }

    /// All rows from `base` on.
    ///
    /// # Safety
    /// Nothing else may touch a value while the matrix is used to write it.
    pub unsafe fn rows_from<T: Pod>(&self, base: usize) -> MatrixMut<'_, T> {
        assert!(base <= self.rows && self.row_bytes.is_multiple_of(size_of::<T>()));
        let start = self.mapping.start().wrapping_add(base * self.row_bytes).cast();
        // SAFETY: the mapping covers every row, held or not. The rest is the caller's promise.
        unsafe { MatrixMut::from_raw(start, self.rows - base, self.row_bytes / size_of::<T>()) }
    }

    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn release_unused(&self, usage: &mut Usage) {
        let mut kept = [usage.held.as_slice(), usage.lent.as_slice()].concat();
        kept.sort_by_key(|rows| rows.start);
        let kept = merge(kept);
        usage.release_deferred = kept != usage.held;

        let gap_starts = std::iter::once(0).chain(kept.iter().map(|r| r.end * self.row_bytes));
        let gap_ends = kept.iter().map(|r| r.start * self.row_bytes).chain([self.mapping.len()]);
        for (start, end) in gap_starts.zip(gap_ends) {
            // SAFETY: neither the store nor any span uses the gap, and both callers checked that
            // this is not a forked child.
            unsafe { self.mapping.release(start..end) };
        }
    }
}

struct Loan {
    region: Arc<Region>,
    rows: Range<usize>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.region.mapping.is_mapped() {
            return;
        }
        let mut usage = self.region.usage();
        if let Some(index) = usage.lent.iter().position(|rows| *rows == self.rows) {
            usage.lent.swap_remove(index);
        }
        if usage.release_deferred {
            self.region.release_unused(&mut usage);
        }
    }
}
