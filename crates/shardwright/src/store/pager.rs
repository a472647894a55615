//! Asks the disk for all of a batch's missing pages at once, where faults would wait for each.
//!
//! Asking takes a system call for each page, which costs many times a look-up in one that is there.
//! So a pager remembers which pages are there, and checks its memory on a sample of each batch.

use std::ops::Range;

use crate::memory::{Mapping, page_bytes};
use crate::ranges::merge;

/// About this many faults go by, on average, before the sample shows that pages have left.
const IDS_PER_PROBE: usize = 512;
const MIN_PROBES: usize = 4;

/// Some rows of a mapping.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub ids: &'a [u32],
    pub base: usize,
    pub row_bytes: usize,
}

impl Rows<'_> {
    fn pages(&self, id: u32, shift: u32) -> Range<usize> {
        let start = (self.base + id as usize) * self.row_bytes;
        start >> shift..((start + self.row_bytes - 1) >> shift) + 1
    }
}

#[derive(Default)]
pub struct Pager {
    /// A bit for each page that was read since pages were last seen to leave. `None` until that
    /// first happens: a row is written before it is read, so at first all are there.
    present: Option<Vec<u64>>,
    batches: usize,
}

impl Pager {
    /// Forgets all that it knew if a sample shows it wrong. Pages still on their way would, too.
    pub fn check(&mut self, mapping: &Mapping, rows: Rows<'_>) {
        let shift = page_bytes().ilog2();
        let stride = (rows.ids.len() / MIN_PROBES).clamp(1, IDS_PER_PROBE);
        self.batches += 1;
        let sample = rows.ids.iter().skip(self.batches % stride).step_by(stride);
        let believed = |page: &usize| {
            self.present.as_ref().is_none_or(|bits| bits[page / 64] >> (page % 64) & 1 == 1)
        };
        let mut pages = sample.map(|&id| rows.pages(id, shift).start).filter(believed);
        if pages.any(|page| !mapping.is_resident(page << shift)) {
            self.present = Some(vec![0; (mapping.len() >> shift).div_ceil(64)]);
        }
    }

    /// Starts reading the pages that may be missing. Returns how many those are.
    pub fn request(&mut self, mapping: &Mapping, rows: Rows<'_>) -> usize {
        let Some(bits) = &mut self.present else { return 0 };
        let shift = page_bytes().ilog2();
        let mut missing = Vec::new();
        for page in rows.ids.iter().flat_map(|&id| rows.pages(id, shift)) {
            if bits[page / 64] >> (page % 64) & 1 == 0 {
                bits[page / 64] |= 1 << (page % 64);
                missing.push(page);
            }
        }
        missing.sort_unstable();
        for bytes in merge(missing.iter().map(|page| page << shift..(page + 1) << shift)) {
            mapping.read_ahead(bytes);
        }
        missing.len()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::memory::Folder;

    #[test]
    fn it_asks_for_nothing_while_warm_and_for_exactly_the_missing_pages_once_cold() {
        // Beside the test's own binary, since a temporary folder may be in memory.
        let folder = Folder::open(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let (page, extent) = (page_bytes(), folder.extent(256 * page_bytes()).unwrap());
        extent.reserve(0..256 * page).unwrap();
        let mapping = extent.map().unwrap();
        // SAFETY: all of it is reserved, and the test has the only handle.
        unsafe { mapping.start().write_bytes(7, mapping.len()) };
        let mut pager = Pager::default();
        let mut fetch = |ids| {
            let rows = Rows { ids, base: 4, row_bytes: page * 3 / 4 };
            pager.check(&mapping, rows);
            pager.request(&mapping, rows)
        };
        assert_eq!(fetch(&[96, 1, 200, 1]), 0);

        // SAFETY: the file keeps the bytes.
        unsafe { mapping.release(0..mapping.len()) };
        extent.evict();
        let resident = || Vec::from_iter((0..256).filter(|p| mapping.is_resident(p * page)));
        if !resident().is_empty() {
            return eprintln!("skipped: this file system keeps its pages in memory");
        }
        assert_eq!(fetch(&[96, 1, 200, 1]), 4);
        let started = Instant::now();
        while resident().len() < 4 && started.elapsed() < Duration::from_secs(20) {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(resident(), [3, 4, 75, 153]);
        assert_eq!(fetch(&[200, 96, 1]), 0);
        assert_eq!(fetch(&[200, 300]), 1);
    }
}
