//! The `ssd` store: the `cpu` store on mapped files, which is told what to read ahead of each call.

use std::sync::Arc;

use super::mapped::MappedStore;
use super::region::Region;
use super::{Area, Holding, Lookup, Store, Update};
use crate::error::Result;
use crate::kernel::VectorPath;
use crate::memory::{Folder, Matrix, MatrixMut, Span};
use crate::table::Table;

/// A long copy reads this far ahead, and no further, since it may be longer than memory.
const COPY_BYTES: usize = 8 << 20;

pub struct SsdStore(MappedStore);

impl SsdStore {
    pub fn new(tables: Arc<[Table]>, path: VectorPath, folder: Arc<Folder>) -> Self {
        Self(MappedStore::new(tables, path).in_files(folder))
    }

    /// Cuts an area into parts to copy, each with its first row within the whole.
    fn parts(&self, area: &Area) -> Vec<(usize, Area)> {
        let step = (COPY_BYTES / self.region(area).row_bytes()).max(1);
        let parts = area.rect.split(step).map(|rect| Area { rect, ..area.clone() });
        (0..).step_by(step).zip(parts).collect()
    }

    fn region(&self, area: &Area) -> &Region {
        &self.0.regions(&area.strip)[area.array]
    }
}

/// Each item is a region, a base, and ids.
fn fetch<'a>(wanted: impl Iterator<Item = (&'a Arc<Region>, usize, &'a [u32])> + Clone) {
    wanted.clone().for_each(|(region, base, ids)| region.check_pages(base, ids));
    wanted.for_each(|(region, base, ids)| region.request_pages(base, ids));
}

impl Store for SsdStore {
    fn hold(&mut self, table: usize, holdings: &[Holding]) -> Result<()> {
        self.0.hold(table, holdings)
    }

    fn lookup(&self, lookups: &mut [Lookup<'_>]) -> Result<()> {
        fetch(lookups.iter().flat_map(|Lookup { strip, base, bags, .. }| {
            self.0.weight_regions(strip).iter().map(|region| (region, *base, bags.ids))
        }));
        self.0.lookup(lookups)
    }

    /// It reads at most the weights that the forward pass has just read.
    fn reduce(&self, updates: &mut [Update<'_>]) -> Result<()> {
        self.0.reduce(updates)
    }

    fn update(&mut self, updates: &[Update<'_>]) -> Result<()> {
        fetch(updates.iter().flat_map(|Update { strip, base, gradient, .. }| {
            self.0.regions(strip).iter().map(|region| (region, *base, gradient.ids()))
        }));
        self.0.update(updates)
    }

    fn read_rows(&self, area: &Area, mut into: MatrixMut<'_, u8>) -> Result<()> {
        let columns = into.as_matrix().columns();
        self.parts(area).iter().try_for_each(|(first, part)| {
            self.prepare_to_read(part);
            let rows = *first..first + part.rect.rows.len();
            self.0.read_rows(part, into.reborrow().window(rows, 0..columns))
        })
    }

    fn write_rows(&mut self, area: &Area, from: Matrix<'_, u8>) -> Result<()> {
        self.parts(area).iter().try_for_each(|(first, part)| {
            self.prepare_to_write(part);
            let rows = *first..first + part.rect.rows.len();
            self.0.write_rows(part, from.window(rows, 0..from.columns()))
        })
    }

    fn span(&self, area: &Area) -> Option<Span> {
        self.0.span(area)
    }

    fn prepare_to_read(&self, area: &Area) {
        self.region(area).read_ahead(&area.rect.rows);
    }

    /// A page of a file is read before it is written.
    fn prepare_to_write(&self, area: &Area) {
        self.prepare_to_read(area);
        self.0.prepare_to_write(area);
    }
}
