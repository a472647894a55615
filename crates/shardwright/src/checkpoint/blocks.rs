//! The blocks of an array that have some wanted cells. Only those are read, each of them once.

use std::collections::BTreeMap;

use super::header::Placed;
use super::reader::{CheckedFile, SIP_BYTES};
use super::{Checkpoint, Piece};
use crate::error::Result;
use crate::layout::{Rect, intersections};
use crate::memory::Matrix;

pub struct Block<'a> {
    file: &'a CheckedFile,
    tensor: &'a Placed,
    index: usize,
    cells: Rect,
    /// Each with the index of the wanted rectangle that it is part of.
    parts: Vec<(usize, Rect)>,
}

impl Checkpoint {
    pub(crate) fn blocks(&self, pieces: &[Piece], wanted: &[Rect]) -> Result<Vec<Block<'_>>> {
        let saved: Vec<_> = pieces.iter().map(|piece| piece.cells.clone()).collect();
        let mut blocks = BTreeMap::new();
        for (piece, target, shared) in intersections(&saved, wanted) {
            let (Piece { tensor, cells, .. }, file) =
                (&pieces[piece], self.file(pieces[piece].file)?);
            let tensor = file.tensor_like(tensor)?;
            let (rows, step) =
                (shared.within(cells).rows, tensor.block_bytes / tensor.spec.row_bytes());
            for index in rows.start / step..rows.end.div_ceil(step) {
                let top = cells.rows.start + index * step;
                let cells = Rect { rows: top..cells.rows.end.min(top + step), ..cells.clone() };
                let part = shared.intersection(&cells).expect("the block has one of its rows");
                let new = || Block { file, tensor, index, cells, parts: Vec::new() };
                blocks.entry((piece, index)).or_insert_with(new).parts.push((target, part));
            }
        }
        Ok(blocks.into_values().collect())
    }
}

impl Block<'_> {
    pub fn check(&self, scratch: &mut Vec<u8>) -> Result<()> {
        scratch.resize(SIP_BYTES, 0);
        self.file.read_block(self.tensor, self.index, scratch)
    }

    /// Its one part, if that is all of it.
    pub fn only_part(&self) -> Option<&(usize, Rect)> {
        self.parts.first().filter(|(_, part)| self.parts.len() == 1 && *part == self.cells)
    }

    /// After an error, `into` may hold the damaged bytes.
    pub fn read_into(&self, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.tensor.block(self.index).len());
        self.file.read_block(self.tensor, self.index, into)
    }

    /// Gives `take` each of its parts.
    pub fn read(
        &self,
        scratch: &mut Vec<u8>,
        mut take: impl FnMut(usize, Rect, Matrix<'_, u8>) -> Result<()>,
    ) -> Result<()> {
        let (bytes, cells) = (self.file.block(self.tensor, self.index, scratch)?, &self.cells);
        let values = Matrix::new(bytes, cells.rows.len(), self.tensor.spec.row_bytes());
        self.parts.iter().try_for_each(|(target, part)| {
            take(*target, part.clone(), values.cells(&part.within(cells), cells.columns.len()))
        })
    }
}
