//! Mapped memory and the Rust kernels: the `cpu` store on huge pages, and most of the `ssd` store.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use half::f16;

use super::region::Region;
use super::{Area, Holding, Lookup, Store, Strip, Update};
use crate::error::{Error, Result};
use crate::kernel::{Apply, Norms, VectorPath, Weights, items_per_task};
use crate::memory::{Folder, Matrix, MatrixMut, Span};
use crate::ranges::steps;
use crate::table::{ElementType, Table};
use crate::threads;

/// Runs the body with `$element` as the type of the weights of a table that trains.
macro_rules! with_element {
    ($table:expr, |$element:ident| $body:expr) => {
        match $table.element_type {
            ElementType::Float32 => {
                type $element = f32;
                $body
            }
            ElementType::Float16 => {
                type $element = f16;
                $body
            }
            ElementType::Int8 | ElementType::Int4 => unreachable!("the engine trains no codes"),
        }
    };
}

pub struct MappedStore {
    tables: Arc<[Table]>,
    /// For each table, by columns, a region for each array.
    strips: Vec<HashMap<Range<usize>, Vec<Arc<Region>>>>,
    path: VectorPath,
    /// Without one, the memory is anonymous.
    folder: Option<Arc<Folder>>,
}

impl MappedStore {
    pub fn new(tables: Arc<[Table]>, path: VectorPath) -> Self {
        Self { strips: vec![HashMap::new(); tables.len()], tables, path, folder: None }
    }

    pub(super) fn in_files(self, folder: Arc<Folder>) -> Self {
        Self { folder: Some(folder), ..self }
    }

    pub(super) fn regions(&self, strip: &Strip) -> &[Arc<Region>] {
        &self.strips[strip.table][&strip.columns]
    }

    /// The area's region, and its bytes within each row.
    fn locate(&self, area: &Area) -> (&Arc<Region>, Range<usize>) {
        let array = self.tables[area.strip.table].arrays()[area.array];
        let first = array.cells(&area.strip.columns).start;
        let byte = |cell| (cell - first) * array.cell_bytes();
        let Range { start, end } = area.rect.columns;
        (&self.regions(&area.strip)[area.array], byte(start)..byte(end))
    }

    /// The regions that a look-up reads: the cells, and the scales if there are any.
    pub(super) fn weight_regions(&self, strip: &Strip) -> &[Arc<Region>] {
        &self.regions(strip)[..=usize::from(self.tables[strip.table].element_type.is_quantized())]
    }

    fn weights(&self, strip: &Strip, base: usize) -> Weights<'_> {
        let regions = self.weight_regions(strip);
        // SAFETY: they are only read.
        let (cells, scales) = unsafe {
            (regions[0].rows_from(base), regions.get(1).map(|scales| scales.rows_from(base)))
        };
        Weights {
            element_type: self.tables[strip.table].element_type,
            first_column: strip.columns.start,
            cells: cells.into_matrix(),
            scales: scales.map_or(&[], |scales| scales.into_matrix().as_slice()),
        }
    }

    /// # Safety
    /// Only with `self` borrowed exclusively may the matrix be written.
    unsafe fn bytes(&self, area: &Area) -> MatrixMut<'_, u8> {
        let (region, bytes) = self.locate(area);
        // SAFETY: the caller's promise.
        unsafe { region.rows_from(0) }.window(area.rect.rows.clone(), bytes)
    }
}

fn lookup_bytes(lookup: &Lookup<'_>) -> usize {
    lookup.bags.ids.len() * lookup.strip.columns.len() * size_of::<f32>()
}

fn update_bytes(update: &Update<'_>) -> usize {
    update.gradient.sums().ids.len() * update.strip.columns.len() * size_of::<f32>()
}

fn ids_per_task(update: &Update<'_>) -> usize {
    items_per_task(update.gradient.ids().len(), update_bytes(update))
}

/// A copy into fresh pages is mostly page faults, which threads can share.
fn copy(into: MatrixMut<'_, u8>, from: Matrix<'_, u8>) {
    let bytes = from.rows() * from.columns();
    threads::for_each(
        into.split(items_per_task(from.rows(), bytes)),
        bytes,
        |(rows, mut piece)| {
            piece.copy_from(from.window(rows, 0..from.columns()));
        },
    );
}

impl Store for MappedStore {
    fn hold(&mut self, table: usize, holdings: &[Holding]) -> Result<()> {
        let (strips, table) = (&mut self.strips[table], &self.tables[table]);
        strips.retain(|columns, regions| {
            let kept = holdings.iter().any(|holding| holding.columns == *columns);
            if !kept {
                // A user's view may outlive the strip, and should keep only its own rows.
                regions.iter().for_each(|region| drop(region.hold(&[])));
            }
            kept
        });
        let folder = self.folder.as_deref();
        let explain = |error| {
            Error::Plan(match folder.map(Folder::path) {
                Some(path) => {
                    format!(
                        "table {:?} got no disk space in ssd_dir {path:?}: {error}.",
                        table.name
                    )
                }
                None => format!("table {:?} could not be mapped: {error}.", table.name),
            })
        };
        for Holding { columns, rows } in holdings {
            if !strips.contains_key(columns) {
                let regions: Result<_, _> = (table.arrays().iter())
                    .map(|array| Region::new(table.rows, array.tile_row_bytes(columns), folder))
                    .collect();
                strips.insert(columns.clone(), regions.map_err(explain)?);
            }
            strips[columns].iter().try_for_each(|region| region.hold(rows)).map_err(explain)?;
        }
        Ok(())
    }

    fn lookup(&self, lookups: &mut [Lookup<'_>]) -> Result<()> {
        let tasks = lookups.iter().flat_map(|lookup| {
            let count = lookup.bags.count();
            steps(0..count, items_per_task(count, lookup_bytes(lookup))).map(move |r| (lookup, r))
        });
        threads::for_each(tasks, lookups.iter().map(lookup_bytes).sum(), |(lookup, range)| {
            let Lookup { strip, base, bags, targets, .. } = lookup;
            // SAFETY: each bag has its own output row, and each task its own bags.
            let output = unsafe { lookup.output.alias() };
            self.weights(strip, *base).pool(self.path, (*bags, range), (output, *targets));
        });
        Ok(())
    }

    fn reduce(&self, updates: &mut [Update<'_>]) -> Result<()> {
        let bytes = updates.iter().filter(|u| u.norms.is_some()).map(update_bytes).sum();
        let tasks = updates.iter_mut().flat_map(|update| {
            let step = ids_per_task(update);
            let Update { strip, base, gradient, rule, norms } = update;
            let shared = (&*strip, *base, &*gradient, &*rule);
            let outputs = norms.as_deref_mut().unwrap_or_default().chunks_mut(step);
            steps(0..gradient.ids().len(), step).zip(outputs).map(move |task| (shared, task))
        });
        threads::for_each(tasks, bytes, |((strip, base, gradient, rule), (range, output))| {
            with_element!(self.tables[strip.table], |E| {
                // SAFETY: it is only read.
                let weights = unsafe { self.regions(strip)[0].rows_from::<E>(base) }.into_matrix();
                self.path.run(Norms { gradient, range, rule, weights, output });
            });
        });
        Ok(())
    }

    fn update(&mut self, updates: &[Update<'_>]) -> Result<()> {
        let tasks = updates.iter().flat_map(|update| {
            steps(0..update.gradient.ids().len(), ids_per_task(update)).map(move |r| (update, r))
        });
        threads::for_each(tasks, updates.iter().map(update_bytes).sum(), |(update, range)| {
            let Update { strip, base, gradient, rule, norms } = update;
            let regions = self.regions(strip);
            with_element!(self.tables[strip.table], |E| {
                // SAFETY: `self` is exclusive, no two updates share a row, and within one update
                // each task has its own distinct ids.
                let (weights, state) = unsafe {
                    let state = [1, 2].map(|array| Some(regions.get(array)?.rows_from(*base)));
                    (regions[0].rows_from::<E>(*base), state)
                };
                let (norms, origin) = (norms.as_deref(), (*base, strip.columns.start));
                self.path.run(Apply { gradient, range, rule, weights, state, norms, origin });
            });
        });
        Ok(())
    }

    fn read_rows(&self, area: &Area, into: MatrixMut<'_, u8>) -> Result<()> {
        // SAFETY: it is only read.
        copy(into, unsafe { self.bytes(area) }.into_matrix());
        Ok(())
    }

    fn write_rows(&mut self, area: &Area, from: Matrix<'_, u8>) -> Result<()> {
        // SAFETY: `self` is exclusive.
        copy(unsafe { self.bytes(area) }, from);
        Ok(())
    }

    fn span(&self, area: &Area) -> Option<Span> {
        let (region, bytes) = self.locate(area);
        (bytes.len() == region.row_bytes()).then(|| region.lend(area.rect.rows.clone()))
    }

    fn prepare_to_write(&self, area: &Area) {
        self.locate(area).0.populate(&area.rect.rows);
    }
}
