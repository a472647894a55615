//! The memory of one array of one strip: addresses for every row, and pages for those in use.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

use super::pager::{Pager, Rows};
use crate::memory::{FileExtent, Folder, HUGE_PAGE_BYTES, Mapping, MatrixMut, Span, page_bytes};
use crate::ranges::{merge, without};

/// Each costs up to two of the 65,530 mappings that Linux allows a process by default.
const MAX_SPLIT_PAGES: usize = 128;

pub struct Region {
    mapping: Mapping,
    /// What is mapped, unless the memory is anonymous.
    file: Option<FileExtent>,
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
    /// The bytes of the file that have disk space.
    reserved: Vec<Range<usize>>,
    pager: Pager,
}

impl Region {
    pub fn new(rows: usize, row_bytes: usize, folder: Option<&Folder>) -> io::Result<Arc<Self>> {
        let file = folder.map(|folder| folder.extent(rows * row_bytes)).transpose()?;
        let mapping = file.as_ref().map_or_else(|| Mapping::new(rows * row_bytes), FileExtent::map);
        let mapping = mapping?.hidden_from_forks();
        Ok(Arc::new(Self { mapping, file, rows, row_bytes, usage: Mutex::default() }))
    }

    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// Takes disk space for new rows, if it has a file, and changes nothing if that fails. Gives
    /// back the pages of all other rows, as soon as no span covers them.
    pub fn hold(&self, rows: &[Range<usize>]) -> io::Result<()> {
        // A forked child has neither these pages nor, perhaps, a lock that will ever open.
        if !self.mapping.is_mapped() {
            return Ok(());
        }
        let mut usage = self.usage();
        if usage.held == rows {
            return Ok(());
        }
        if let Some(file) = &self.file {
            let new = without(&self.whole_pages(rows), &usage.reserved);
            (new.iter().try_for_each(|bytes| file.reserve(bytes.clone())))
                .inspect_err(|_| new.iter().for_each(|bytes| file.release(bytes.clone())))?;
        }
        usage.held = rows.to_vec();
        self.release_unused(&mut usage);
        Ok(())
    }

    /// See [`Pager::check`].
    pub fn check_pages(&self, base: usize, ids: &[u32]) {
        self.usage().pager.check(&self.mapping, Rows { ids, base, row_bytes: self.row_bytes });
    }

    /// See [`Pager::request`].
    pub fn request_pages(&self, base: usize, ids: &[u32]) {
        self.usage().pager.request(&self.mapping, Rows { ids, base, row_bytes: self.row_bytes });
    }

    pub fn read_ahead(&self, rows: &Range<usize>) {
        self.mapping.read_ahead(rows.start * self.row_bytes..rows.end * self.row_bytes);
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

    /// The bytes of every page that has part of one of the rows.
    fn whole_pages(&self, rows: &[Range<usize>]) -> Vec<Range<usize>> {
        let (page, byte) = (page_bytes(), |row| row * self.row_bytes);
        let rows = rows.iter().filter(|rows| !rows.is_empty());
        merge(rows.map(|r| byte(r.start) / page * page..byte(r.end).next_multiple_of(page)))
    }

    fn release_unused(&self, usage: &mut Usage) {
        let mut kept = [usage.held.as_slice(), usage.lent.as_slice()].concat();
        kept.sort_by_key(|rows| rows.start);
        let kept = merge(kept);
        usage.release_deferred = kept != usage.held;
        if let Some(file) = &self.file {
            let before = std::mem::replace(&mut usage.reserved, self.whole_pages(&kept));
            return without(&before, &usage.reserved).into_iter().for_each(|gap| file.release(gap));
        }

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
        let is_resident = |row: &usize| region.mapping.is_resident(row * ROW_BYTES);
        merge((0..region.rows).filter(is_resident).map(|row| row..row + 1))
    }

    /// Moves the rows held past a view. `assert_taken` is given those that should then take space.
    fn hold_and_lend(region: &Arc<Region>, assert_taken: impl Fn(&[Range<usize>])) {
        // SAFETY: the test has the only handle.
        let mut rows = unsafe { region.rows_from::<u8>(0) };
        region.hold(&[5..150]).unwrap();
        (5..150).for_each(|row| rows.row_mut(row).fill(row as u8));
        assert_taken(&[5..150]);

        let view = region.lend(40..45);
        region.hold(&[70..201]).unwrap();
        (150..201).for_each(|row| rows.row_mut(row).fill(row as u8));
        assert_taken(&[40..45, 70..201]);
        assert!((40..45).chain(70..201).all(|row| *rows.row_mut(row) == [row as u8; ROW_BYTES]));

        drop(view);
        assert_taken(&[70..201]);
    }

    #[test]
    fn exactly_the_rows_that_are_held_or_lent_take_memory() {
        let region = Region::new(256, ROW_BYTES, None).unwrap();
        hold_and_lend(&region, |rows| assert_eq!(resident_rows(&region), rows));
    }

    #[test]
    fn exactly_the_rows_that_are_held_or_lent_take_disk_space_before_they_are_written() {
        let folder = Folder::open(&std::env::temp_dir()).unwrap();
        let region = Region::new(256, ROW_BYTES, Some(&folder)).unwrap();
        let taken = || region.file.as_ref().unwrap().bytes_on_disk() / ROW_BYTES;
        hold_and_lend(&region, |rows| {
            assert_eq!(taken(), rows.iter().map(Range::len).sum::<usize>())
        });
        region.hold(&[0..256]).unwrap();
        assert_eq!(taken(), 256);
    }
}
