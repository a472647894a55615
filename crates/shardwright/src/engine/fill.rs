//! Gives tiles their first values, a few rows at a time, so that no rank builds a whole table.

use std::ops::Range;

use half::f16;

use super::Engine;
use crate::error::Result;
use crate::kernel::{Element, Encoded, VectorPath, initialise, items_per_task};
use crate::layout::{Device, Rect};
use crate::memory::{Buffer, Matrix, MatrixMut};
use crate::ranges::steps;
use crate::store::{Area, Strip};
use crate::table::random::Stream;
use crate::table::{ElementType, Table};
use crate::threads;

const CHUNK_BYTES: usize = 4 << 20;

/// Cuts rows so that each piece is small as `f32`.
pub(super) fn chunks(rows: Range<usize>, columns: usize) -> impl Iterator<Item = Range<usize>> {
    steps(rows, (CHUNK_BYTES / size_of::<f32>() / columns).max(1))
}

impl Engine {
    /// Takes this rank's tiles of a table, and gives them their initial values.
    pub(super) fn fill(&mut self, index: usize, seed: u64) -> Result<()> {
        self.stores.hold(index, &[&self.plan.layouts[index]], self.peers.rank)?;
        let (tables, path) = (self.tables.clone(), self.path);
        let (table, given) = (&tables[index], self.given_weights[index]);
        let stream = Stream::for_initial_weights(&table.stream, seed);
        if table.element_type.is_quantized() {
            let draw_rows = |rect: &Rect, into: &mut [f32]| {
                draw::<f32>(path, table, stream, rect, bytemuck::cast_slice_mut(into));
                Ok(())
            };
            return if given {
                Ok(())
            } else {
                self.encode_tiles(index, table.rows, true, draw_rows)
            };
        }
        for (array, spec) in table.arrays().into_iter().enumerate().skip(usize::from(given)) {
            for (device, area) in self.local_areas(index, array) {
                let row_bytes = spec.tile_row_bytes(&area.strip.columns);
                let step = (CHUNK_BYTES / row_bytes).clamp(1, area.rect.rows.len());
                let mut bytes = Buffer::<u8>::new(step * row_bytes);
                for rect in area.rect.split(step) {
                    match (array, spec.element_type) {
                        (0, ElementType::Float16) => {
                            draw::<f16>(path, table, stream, &rect, &mut bytes)
                        }
                        (0, _) => draw::<f32>(path, table, stream, &rect, &mut bytes),
                        _ => bytemuck::cast_slice_mut(&mut bytes).fill(table.initial_state),
                    }
                    let values = Matrix::new(&bytes, rect.rows.len(), row_bytes);
                    self.stores
                        .get_mut(device)?
                        .write_rows(&Area { rect, ..area.clone() }, values)?;
                }
            }
        }
        Ok(())
    }

    /// Makes the weights of a table's first `rows` from the whole rows that `produce` writes.
    /// Unless they are to be kept, it only finds out whether that works.
    pub(super) fn encode_tiles(
        &mut self,
        index: usize,
        rows: usize,
        keep: bool,
        mut produce: impl FnMut(&Rect, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let Table { name, columns, element_type, .. } = self.tables[index].clone();
        for (device, Area { strip, rect, .. }) in self.local_areas(index, 0) {
            for rows in chunks(rect.rows.start..rect.rows.end.min(rows), columns) {
                let mut values = Buffer::new(rows.len() * columns);
                produce(&Rect { rows: rows.clone(), columns: 0..columns }, &mut values)?;
                let values = Matrix::new(&values, rows.len(), columns);
                let encoded = Encoded::new(element_type, values, (&name, rows.start))?;
                if keep {
                    self.write_encoded((device, &strip), &rows, &encoded, 0)?;
                }
            }
        }
        Ok(())
    }

    /// Writes a strip's part of rows that were encoded from `first_column` on.
    pub(super) fn write_encoded(
        &mut self,
        (device, strip): (Device, &Strip),
        rows: &Range<usize>,
        encoded: &Encoded,
        first_column: usize,
    ) -> Result<()> {
        for (array, spec) in self.tables[strip.table].element_type.arrays().iter().enumerate() {
            let columns = spec.cells(&strip.columns);
            let first = spec.cells(&(first_column..strip.columns.end)).start;
            let byte = |cell| (cell - first) * spec.cell_bytes();
            let values = encoded.array(array).with_columns(byte(columns.start)..byte(columns.end));
            let area =
                Area { strip: strip.clone(), array, rect: Rect { rows: rows.clone(), columns } };
            self.stores.get_mut(device)?.write_rows(&area, values)?;
        }
        Ok(())
    }
}

fn draw<E: Element>(path: VectorPath, table: &Table, stream: Stream, rect: &Rect, into: &mut [u8]) {
    let (rows, bytes) = (rect.rows.len(), into.len());
    let output = MatrixMut::<E>::new(bytemuck::cast_slice_mut(into), rows, rect.columns.len());
    threads::for_each(output.split(items_per_task(rows, bytes)), bytes, |(rows, output)| {
        let origin = (rect.rows.start + rows.start, rect.columns.start);
        initialise(path, stream, table.initial_range, origin, output);
    });
}
