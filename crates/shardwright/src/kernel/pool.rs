//! Sums bags of rows. With one id to a bag it gathers, so it also packs and assembles messages.

use std::ops::Range;

use super::element::{Cell, Element};
use super::path::Kernel;
use super::sum::{Addends, Row, rows_ahead, sum_rows};
use super::vector::{Vector, prefetch, specialise_width};
use crate::memory::{Matrix, MatrixMut};

/// Ids, in bags.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bags<'a> {
    pub ids: &'a [u32],
    /// Where in `ids` each bag ends. Without them, each id is a bag.
    pub ends: Option<&'a [u32]>,
    /// One for each id.
    pub weights: Option<&'a [f32]>,
}

impl<'a> Bags<'a> {
    /// A bag for each id.
    pub fn single(ids: &'a [u32]) -> Self {
        Self { ids, ends: None, weights: None }
    }

    pub fn count(&self) -> usize {
        self.ends.map_or(self.ids.len(), <[u32]>::len)
    }

    /// Where in `ids` a bag starts. `count()` gives the end of the last.
    #[inline(always)]
    pub fn start(&self, bag: usize) -> usize {
        match self.ends {
            Some(ends) if bag > 0 => ends[bag - 1] as usize,
            _ => bag,
        }
    }
}

/// The rows to sum.
pub trait Source: Copy {
    type Cell: Cell;

    /// Whether the cells are codes, which stand for `code * scale + offset`.
    const CODES: bool = false;

    fn matrix(&self) -> Matrix<'_, Self::Cell>;

    /// Each row's scale and offset.
    #[inline(always)]
    fn scales(&self) -> &[[f32; 2]] {
        &[]
    }
}

impl<E: Element> Source for Matrix<'_, E> {
    type Cell = E;

    #[inline(always)]
    fn matrix(&self) -> Matrix<'_, E> {
        *self
    }
}

pub struct Pool<'a, S> {
    pub source: S,
    pub bags: Bags<'a>,
    /// The bags to sum in this task.
    pub range: Range<usize>,
    pub output: MatrixMut<'a, f32>,
    /// Each bag's row in `output`. Without them, bag `i` goes to row `i`.
    pub targets: Option<&'a [u32]>,
    /// Whether to add to the output, rather than overwrite it.
    pub accumulate: bool,
}

#[derive(Clone, Copy)]
struct Rows<'a, S, const WEIGHTED: bool> {
    source: S,
    ids: &'a [u32],
    weights: &'a [f32],
    ahead: usize,
}

impl<S: Source, const WEIGHTED: bool> Rows<'_, S, WEIGHTED> {
    #[inline(always)]
    fn weighted(self, index: usize, value: f32) -> f32 {
        if WEIGHTED { value * self.weights[index] } else { value }
    }

    #[inline(always)]
    fn fetch(self, id: u32, column: usize, columns: usize) {
        let (cells, per_cell) = (self.source.matrix(), S::Cell::COLUMNS);
        let start = cells.address(id as usize).wrapping_add(column / per_cell);
        prefetch(start, columns.div_ceil(per_cell));
        if S::CODES {
            prefetch(self.source.scales().as_ptr().wrapping_add(id as usize), 1);
        }
    }
}

impl<S: Source, const WEIGHTED: bool> Addends for Rows<'_, S, WEIGHTED> {
    type Cell = S::Cell;
    const WEIGHTED: bool = WEIGHTED || S::CODES;
    const SHIFTED: bool = S::CODES;

    #[inline(always)]
    fn get(self, index: usize) -> (*const S::Cell, f32) {
        let id = self.ids[index] as usize;
        let scale = if S::CODES { self.source.scales()[id][0] } else { 1.0 };
        (self.source.matrix().row(id).as_ptr(), self.weighted(index, scale))
    }

    #[inline(always)]
    fn offset(self, index: usize) -> f32 {
        self.weighted(index, self.source.scales()[self.ids[index] as usize][1])
    }

    #[inline(always)]
    fn look_ahead(self, index: usize, column: usize, columns: usize) {
        if let Some(&id) = self.ids.get(index + self.ahead) {
            self.fetch(id, column, columns);
        }
    }
}

impl<S: Source> Kernel for Pool<'_, S> {
    #[inline(always)]
    unsafe fn run<V: Vector>(mut self) {
        let columns = self.output.as_matrix().columns();
        assert_eq!(columns.div_ceil(S::Cell::COLUMNS), self.source.matrix().columns());
        // SAFETY: the caller's promise, and the width is that of both matrices.
        unsafe {
            match self.bags.weights {
                Some(weights) => self.sum_bags::<V, true>(weights, columns),
                None => specialise_width!(columns, |width| self.sum_bags::<V, false>(&[], width)),
            }
        }
    }
}

impl<S: Source> Pool<'_, S> {
    #[inline(always)]
    unsafe fn sum_bags<V: Vector, const WEIGHTED: bool>(&mut self, weights: &[f32], width: usize) {
        let Self { source, bags, targets, accumulate, .. } = *self;
        let ahead = rows_ahead::<S::Cell>(width / S::Cell::COLUMNS);
        let rows = Rows::<S, WEIGHTED> { source, ids: bags.ids, weights, ahead };
        let mut start = bags.start(self.range.start);
        for &id in bags.ids[start..].iter().take(ahead) {
            rows.fetch(id, 0, width);
        }
        for bag in self.range.clone() {
            let end = bags.start(bag + 1);
            let target = targets.map_or(bag, |rows| rows[bag] as usize);
            let into = self.output.row_mut(target).as_mut_ptr();
            // SAFETY: `row` and `row_mut` checked every index, and rows have `width` values.
            unsafe { sum_rows::<V>(rows, start..end, width, Row { into, accumulate }) };
            start = end;
        }
    }
}
