//! Sums bags of rows. With one id to a bag it gathers, so it also packs and assembles messages.

use std::ops::Range;

use super::element::Element;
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

pub struct Pool<'a, E> {
    pub source: Matrix<'a, E>,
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
struct Rows<'a, E, const WEIGHTED: bool> {
    source: Matrix<'a, E>,
    ids: &'a [u32],
    weights: &'a [f32],
    ahead: usize,
}

impl<E: Element, const WEIGHTED: bool> Addends for Rows<'_, E, WEIGHTED> {
    type Element = E;
    const WEIGHTED: bool = WEIGHTED;

    #[inline(always)]
    fn get(self, index: usize) -> (*const E, f32) {
        let weight = if WEIGHTED { self.weights[index] } else { 1.0 };
        (self.source.row(self.ids[index] as usize).as_ptr(), weight)
    }

    #[inline(always)]
    fn look_ahead(self, index: usize, column: usize, columns: usize) {
        if let Some(&id) = self.ids.get(index + self.ahead) {
            prefetch(self.source.address(id as usize).wrapping_add(column), columns);
        }
    }
}

impl<E: Element> Kernel for Pool<'_, E> {
    #[inline(always)]
    unsafe fn run<V: Vector>(mut self) {
        let columns = self.source.columns();
        assert_eq!(columns, self.output.as_matrix().columns());
        // SAFETY: the caller's promise, and the width is that of both matrices.
        unsafe {
            match self.bags.weights {
                Some(weights) => self.sum_bags::<V, true>(weights, columns),
                None => specialise_width!(columns, |width| self.sum_bags::<V, false>(&[], width)),
            }
        }
    }
}

impl<E: Element> Pool<'_, E> {
    #[inline(always)]
    unsafe fn sum_bags<V: Vector, const WEIGHTED: bool>(&mut self, weights: &[f32], width: usize) {
        let Self { source, bags, targets, accumulate, .. } = *self;
        let rows =
            Rows::<E, WEIGHTED> { source, ids: bags.ids, weights, ahead: rows_ahead::<E>(width) };
        let mut start = bags.start(self.range.start);
        for &id in bags.ids[start..].iter().take(rows.ahead) {
            prefetch(source.address(id as usize), width);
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
