//! One array of a saved table, in the mapped files.

use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;

use crate::checkpoint::{Checkpoint, Piece, fault, refusal};
use crate::error::Result;
use crate::kernel::prefetch;
use crate::memory::Matrix;

/// How many ids ahead a gather asks for rows.
const ROWS_AHEAD: usize = 16;

pub fn map_files(checkpoint: &Checkpoint) -> Result<Vec<Arc<Mmap>>> {
    let map = |index| {
        let file = checkpoint.file(index)?;
        // SAFETY: no save or export changes a file in place, and `Tables::open` says not to.
        let map = unsafe { Mmap::map(&file.file) }.map_err(refusal(&file.path, "mapped"))?;
        if map.len() as u64 != file.bytes {
            return Err(fault(&file.path, "changed its size while it was opened"));
        }
        Ok(Arc::new(map))
    };
    (0..checkpoint.manifest.files.len()).map(map).collect()
}

struct MappedTile {
    file: Arc<Mmap>,
    bytes: Range<usize>,
    row_bytes: usize,
}

struct MappedBand {
    rows: Range<usize>,
    /// From the left.
    tiles: Vec<MappedTile>,
}

pub struct MappedArray {
    bands: Vec<MappedBand>,
    pub row_bytes: usize,
}

impl MappedArray {
    pub fn new(checkpoint: &Checkpoint, pieces: &[Piece], files: &[Arc<Mmap>]) -> Result<Self> {
        let tile = |Piece { file: index, tensor, cells }: &Piece| {
            let file = checkpoint.file(*index)?;
            let start = file.data_start + file.tensor_like(tensor)?.offset;
            if !start.is_multiple_of(tensor.dtype.bitsize() / 8) {
                return Err(fault(&file.path, format_args!("has {:?} unaligned", tensor.name)));
            }
            let (bytes, row_bytes) =
                (start..start + tensor.bytes(), tensor.bytes() / cells.rows.len());
            Ok(MappedTile { file: files[*index].clone(), bytes, row_bytes })
        };
        let bands = pieces.chunk_by(|a, b| a.cells.rows == b.cells.rows).map(|pieces| {
            let tiles = pieces.iter().map(tile).collect::<Result<_>>()?;
            Ok(MappedBand { rows: pieces[0].cells.rows.clone(), tiles })
        });
        let bands: Vec<_> = bands.collect::<Result<_>>()?;
        Ok(Self { row_bytes: bands[0].tiles.iter().map(|tile| tile.row_bytes).sum(), bands })
    }

    /// All rows, if they were saved as one tile.
    pub fn whole(&self) -> Option<Matrix<'_, u8>> {
        let [MappedBand { rows, tiles }] = &self.bands[..] else { return None };
        let [MappedTile { file, bytes, row_bytes }] = &tiles[..] else { return None };
        Some(Matrix::new(&file[bytes.clone()], rows.len(), *row_bytes))
    }

    /// Copies the given rows, end to end.
    pub fn gather(&self, ids: &[i64], mut into: &mut [u8]) {
        for (index, &id) in ids.iter().enumerate() {
            if let Some(&later) = ids.get(index + ROWS_AHEAD) {
                self.parts(later as usize).for_each(|part| prefetch(part.as_ptr(), part.len()));
            }
            for part in self.parts(id as usize) {
                into.split_off_mut(..part.len()).expect("it has room").copy_from_slice(part);
            }
        }
    }

    fn parts(&self, row: usize) -> impl Iterator<Item = &[u8]> {
        let band = &self.bands[self.bands.partition_point(|band| band.rows.end <= row)];
        band.tiles.iter().map(move |MappedTile { file, bytes, row_bytes }| {
            &file[bytes.start + (row - band.rows.start) * row_bytes..][..*row_bytes]
        })
    }
}
