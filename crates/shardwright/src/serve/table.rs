//! One saved table, and its look-ups.

use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;

use super::Error;
use super::array::MappedArray;
use crate::checkpoint::{Checkpoint, SavedTable};
use crate::kernel::{self, VectorPath, Weights};
use crate::limits::{MAX_BATCH_IDS, ROUTE_ROWS};
use crate::memory::{Matrix, MatrixMut};
use crate::route;
use crate::table::ElementType;

/// Rows from several tiles are gathered about this much at a time, so that they stay in the cache.
const GATHER_BYTES: usize = 128 << 10;

/// How the rows of a bag become one. An empty bag gives zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pooling {
    /// Their sum.
    Sum,
    /// Their sum, divided by their number.
    Mean,
}

/// Ids, cut into bags.
#[derive(Clone, Copy, Debug)]
pub struct Bags<'a> {
    ids: &'a [i64],
    lengths: &'a [u32],
    weights: Option<&'a [f32]>,
}

impl<'a> Bags<'a> {
    /// Each bag takes as many of the next `ids` as its length says.
    pub fn new(ids: &'a [i64], lengths: &'a [u32]) -> Self {
        Self { ids, lengths, weights: None }
    }

    /// Multiplies each id's row by its weight.
    #[must_use]
    pub fn with_weights(self, weights: &'a [f32]) -> Self {
        Self { weights: Some(weights), ..self }
    }
}

/// One table of [`Tables`](super::Tables). A look-up runs on the calling thread and takes no lock.
/// Its answer has the same bits whatever layout wrote the table.
pub struct Table {
    saved: SavedTable,
    /// The cells, and the scales if there are any.
    arrays: Vec<MappedArray>,
    path: VectorPath,
}

impl Table {
    pub(super) fn new(
        checkpoint: &Checkpoint,
        index: usize,
        files: &[Arc<Mmap>],
        path: VectorPath,
    ) -> crate::error::Result<Self> {
        let saved = checkpoint.manifest.tables[index].clone();
        let arrays = (0..saved.element_type.arrays().len())
            .map(|array| MappedArray::new(checkpoint, &checkpoint.pieces(index, array), files));
        Ok(Self { arrays: arrays.collect::<Result<_, _>>()?, saved, path })
    }

    /// Its name, as in a plan.
    pub fn name(&self) -> &str {
        &self.saved.name
    }

    /// Ids are below this.
    pub fn rows(&self) -> usize {
        self.saved.rows
    }

    /// The values in each row of an answer.
    pub fn columns(&self) -> usize {
        self.saved.columns
    }

    /// How its weights are stored.
    pub fn element_type(&self) -> ElementType {
        self.saved.element_type
    }

    /// The keys of the model's batches that fed it.
    pub fn features(&self) -> &[String] {
        &self.saved.usage.features
    }

    /// How the model pooled it, or `None` for a sequence table.
    pub fn pooling(&self) -> Option<Pooling> {
        match self.saved.usage.pooling {
            route::Pooling::Sum => Some(Pooling::Sum),
            route::Pooling::Mean => Some(Pooling::Mean),
            route::Pooling::Sequence => None,
        }
    }

    /// Writes a row for each id to `output`, in their order. It must have just that many values.
    pub fn sequence(&self, ids: &[i64], output: &mut [f32]) -> Result<(), Error> {
        self.look_up(ids, None, None, output)
    }

    /// Writes a row for each bag to `output`, which must have just that many values.
    pub fn pooled(
        &self,
        bags: Bags<'_>,
        pooling: Pooling,
        output: &mut [f32],
    ) -> Result<(), Error> {
        let Bags { ids, lengths, weights } = bags;
        let (count, mut total) = (ids.len(), 0_usize);
        let add = |&length: &u32| {
            total = total.saturating_add(length as usize);
            total as u32
        };
        let ends: Vec<_> = lengths.iter().map(add).collect();
        if total != count {
            return Err(self.refuse(format!("lengths that add up to {total}, but {count} ids")));
        }
        if let Some(given) = weights.map(<[f32]>::len).filter(|&given| given != count) {
            return Err(self.refuse(format!("{given} weights for {count} ids")));
        }
        self.look_up(ids, Some(&ends), weights, output)?;
        if pooling == Pooling::Mean {
            for (row, &length) in output.chunks_exact_mut(self.columns()).zip(lengths) {
                row.iter_mut().for_each(|value| *value /= length.max(1) as f32);
            }
        }
        Ok(())
    }

    fn look_up(
        &self,
        ids: &[i64],
        ends: Option<&[u32]>,
        weights: Option<&[f32]>,
        output: &mut [f32],
    ) -> Result<(), Error> {
        let (count, columns) = (ends.map_or(ids.len(), <[u32]>::len), self.columns());
        if ids.len().max(count) > MAX_BATCH_IDS {
            return Err(self.refuse(format!("more than {MAX_BATCH_IDS} ids or bags")));
        }
        if output.len() != count * columns {
            let room = output.len();
            return Err(
                self.refuse(format!("room for {room} values, but needs {count} x {columns}"))
            );
        }
        // One of these is negative for any bad id. Unlike comparing, it vectorises on any CPU.
        let last_row = self.rows() as i64 - 1;
        let signs = |id: i64| id | last_row.wrapping_sub(id);
        if ids.iter().fold(0, |all, &id| all | signs(id)) < 0 {
            let id = ids.iter().find(|&&id| signs(id) < 0).expect("one was seen");
            return Err(self.refuse(format!("id {id}, but the rows are 0..{last_row}")));
        }

        let output = MatrixMut::new(output, count, columns);
        let whole: Option<Vec<_>> = self.arrays.iter().map(MappedArray::whole).collect();
        let Some(arrays) = whole.filter(|_| self.rows() <= ROUTE_ROWS) else {
            return self.gather_and_pool(ids, kernel::Bags { ids: &[], ends, weights }, output);
        };
        let ids: Vec<_> = ids.iter().map(|&id| id as u32).collect();
        self.pool(&arrays, kernel::Bags { ids: &ids, ends, weights }, output);
        Ok(())
    }

    /// Copies the rows of a few bags side by side, and pools the copy. So each bag is added up in
    /// the order of its ids, wherever their rows lie. The ids in `bags` are not used.
    fn gather_and_pool(
        &self,
        ids: &[i64],
        bags: kernel::Bags<'_>,
        mut output: MatrixMut<'_, f32>,
    ) -> Result<(), Error> {
        let (count, most_ids) =
            (output.as_matrix().rows(), GATHER_BYTES / self.arrays[0].row_bytes);
        // Of `f32`, which aligns them for every array.
        let mut copies = vec![Vec::<f32>::new(); self.arrays.len()];
        let (mut first, mut places, mut ends) = (0, Vec::new(), Vec::new());
        while first < count {
            let fits = |&end: &usize| bags.start(end) - bags.start(first) <= most_ids;
            let end = (first + 1..=count).take_while(fits).last().unwrap_or(first + 1);
            let span: Range<usize> = bags.start(first)..bags.start(end);
            let mut arrays = Vec::new();
            for (array, copy) in self.arrays.iter().zip(&mut copies) {
                let words =
                    (span.len() * array.row_bytes).div_ceil(size_of::<f32>()).max(copy.len());
                let too_long = |_| self.refuse("a bag whose rows do not fit in memory".into());
                copy.try_reserve(words - copy.len()).map_err(too_long)?;
                copy.resize(words, 0.0);
                let bytes = bytemuck::cast_slice_mut(copy);
                array.gather(&ids[span.clone()], bytes);
                arrays.push(Matrix::new(bytes, span.len(), array.row_bytes));
            }
            places.extend(places.len() as u32..span.len() as u32);
            ends.clear();
            ends.extend((first..end).map(|bag| (bags.start(bag + 1) - span.start) as u32));
            let (ids, weights) = (&places[..span.len()], bags.weights.map(|all| &all[span]));
            let window = output.reborrow().window(first..end, 0..self.columns());
            self.pool(&arrays, kernel::Bags { ids, ends: Some(&ends), weights }, window);
            first = end;
        }
        Ok(())
    }

    fn pool(&self, arrays: &[Matrix<'_, u8>], bags: kernel::Bags<'_>, output: MatrixMut<'_, f32>) {
        let weights = Weights {
            element_type: self.element_type(),
            first_column: 0,
            cells: arrays[0],
            scales: arrays.get(1).map_or(&[], |scales| scales.cast().as_slice()),
        };
        weights.pool(self.path, (bags, 0..bags.count()), (output, None));
    }

    fn refuse(&self, found: String) -> Error {
        Error::Batch(format!("a look-up in table {:?} has {found}.", self.name()))
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let SavedTable { name, rows, columns, element_type, .. } = &self.saved;
        write!(formatter, "{name:?}: {rows} x {columns}, {element_type}")
    }
}
