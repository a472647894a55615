//! A saved table's weights as whole rows, whatever tiles they were saved in.

use std::ops::Range;

use super::manifest::Piece;
use super::{Checkpoint, SavedTable};
use crate::error::Result;
use crate::kernel::{VectorPath, Weights};
use crate::layout::Rect;
use crate::memory::{Buffer, Matrix, MatrixMut};
use crate::table::Array;

pub struct WholeRows<'a> {
    checkpoint: &'a Checkpoint,
    saved: &'a SavedTable,
    arrays: Vec<(Array, Vec<Piece>)>,
    scratch: Vec<u8>,
}

impl Checkpoint {
    pub(crate) fn whole_rows(&self, table: usize) -> WholeRows<'_> {
        let saved = &self.manifest.tables[table];
        let arrays = saved.element_type.arrays().into_iter().enumerate();
        let arrays = arrays.map(|(array, spec)| (spec, self.pieces(table, array))).collect();
        WholeRows { checkpoint: self, saved, arrays, scratch: Vec::new() }
    }
}

impl WholeRows<'_> {
    /// The bytes of some rows of one of the element type's arrays.
    pub fn read(&mut self, array: usize, rows: &Range<usize>) -> Result<Buffer<u8>> {
        let ((spec, pieces), columns) = (&self.arrays[array], self.saved.columns);
        let wanted = [Rect { rows: rows.clone(), columns: spec.cells(&(0..columns)) }];
        let mut bytes = Buffer::new(rows.len() * spec.row_bytes(columns));
        let mut into = MatrixMut::new(&mut bytes, rows.len(), spec.row_bytes(columns));
        for block in self.checkpoint.blocks(pieces, &wanted)? {
            block.read(&mut self.scratch, |_, part, values| {
                let (part, per_row) = (part.within(&wanted[0]), wanted[0].columns.len());
                into.reborrow().cells(&part, per_row).copy_from(values);
                Ok(())
            })?;
        }
        Ok(bytes)
    }

    pub fn decode(
        &mut self,
        path: VectorPath,
        rows: &Range<usize>,
        into: &mut [f32],
    ) -> Result<()> {
        let SavedTable { element_type, columns, .. } = *self.saved;
        let cells = self.read(0, rows)?;
        let scales = element_type.is_quantized().then(|| self.read(1, rows)).transpose()?;
        let weights = Weights {
            element_type,
            first_column: 0,
            cells: Matrix::new(&cells, rows.len(), cells.len() / rows.len()),
            scales: scales.as_deref().map_or(&[], bytemuck::cast_slice),
        };
        weights.decode(path, MatrixMut::new(into, rows.len(), columns));
        Ok(())
    }
}
