//! The memory of one array of one strip: addresses for every row, and pages for those in use.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

use super::merge;
use crate::memory::{HUGE_PAGE_BYTES, Mapping, MatrixMut, Span};

/// Each costs up to two of the 65,530 mappings that Linux allows a process by default.
const MAX_SPLIT_PAGES: usize = 128;

pub struct Region {
    mapping: Mapping,
    rows: usize,
    row_bytes: usize,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    /// Rows.
    held: Vec<Range<usize>>,
    /// The rows of each live span.
    lent: Vec<Range<usize>>,
    /// Whether a span kept rows that the store had let go.
    release_deferred: bool,
    /// The first byte of each huge page that is only partly in use.
    split_pages: BTreeSet<usize>,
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
        let mut usage = self.usage();
        if usage.lent.is_empty() {
            // A child that inherits a user's view may well read it, as to save it.
            self.mapping.show_to_forks(true);
        }
        usage.lent.push(rows.clone());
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

        // The last row takes the rest of its page along, unless that wastes more than it uses.
        let spare = self.mapping.len() - self.rows * self.row_bytes;
        let padding = if spare < HUGE_PAGE_BYTES / 2 { spare } else { 0 };
        let byte = |row| row * self.row_bytes + if row == self.rows { padding } else { 0 };
        let kept: Vec<_> = kept.iter().map(|rows| byte(rows.start)..byte(rows.end)).collect();
        if self.mapping.has_huge_pages() {
            self.split_edge_pages(&kept, &mut usage.split_pages);
        }
        let gap_starts = std::iter::once(0).chain(kept.iter().map(|bytes| bytes.end));
        let gap_ends = kept.iter().map(|bytes| bytes.start).chain([self.mapping.len()]);
        for (start, end) in gap_starts.zip(gap_ends) {
            // SAFETY: neither the store nor any span uses the gap, and both callers checked that
            // this is not a forked child.
            unsafe { self.mapping.release(start..end) };
        }
    }

    /// Keeps the edges of the bytes in use on small pages. Otherwise each band and each frontier
    /// of each array would hold up to 4 MiB too much, which over many tables breaks any budget.
    fn split_edge_pages(&self, kept: &[Range<usize>], split: &mut BTreeSet<usize>) {
        let edges = kept.iter().flat_map(|bytes| [bytes.start, bytes.end]);
        let ragged = edges.filter(|edge| !edge.is_multiple_of(HUGE_PAGE_BYTES));
        let pages = ragged.map(|edge| edge - edge % HUGE_PAGE_BYTES);
        let wanted: BTreeSet<_> = pages.take(MAX_SPLIT_PAGES).collect();
        for &page in wanted.difference(split) {
            self.mapping.split_huge_page(page);
        }
        for page in split.difference(&wanted) {
            self.mapping.join_huge_page(*page, kept.iter().any(|bytes| bytes.contains(page)));
        }
        *split = wanted;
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
        if usage.lent.is_empty() {
            self.region.mapping.show_to_forks(false);
        }
        if usage.release_deferred {
            self.region.release_unused(&mut usage);
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    const ROW_BYTES: usize = 64 << 10;

    /// The rows that have memory behind them.
    fn resident_rows(region: &Region) -> Vec<Range<usize>> {
        let is_resident = |row: &usize| {
            let (start, mut flags) = (region.mapping.start().wrapping_add(row * ROW_BYTES), 0);
            // SAFETY: it asks about one page of the mapping, and writes one byte.
            assert_eq!(unsafe { libc::mincore(start.cast(), 1, &raw mut flags) }, 0);
            flags & 1 == 1
        };
        merge((0..region.rows).filter(is_resident).map(|row| row..row + 1))
    }

    #[test]
    fn exactly_the_rows_that_are_held_or_lent_take_memory() {
        let region = Region::new(256, ROW_BYTES).unwrap();
        // SAFETY: the test has the only handle.
        let mut rows = unsafe { region.rows_from::<u8>(0) };
        region.hold(&[5..150]);
        (5..150).for_each(|row| rows.row_mut(row).fill(row as u8));
        assert_eq!(resident_rows(&region), [5..150]);

        let view = region.lend(40..45);
        region.hold(&[70..201]);
        (150..201).for_each(|row| rows.row_mut(row).fill(row as u8));
        assert_eq!(resident_rows(&region), [40..45, 70..201]);
        assert!((40..45).chain(70..201).all(|row| *rows.row_mut(row) == [row as u8; ROW_BYTES]));

        drop(view);
        assert_eq!(resident_rows(&region), [70..201]);
    }
}
