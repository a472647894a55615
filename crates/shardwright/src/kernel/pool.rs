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
struct Rows<'a, E> {
    source: Matrix<'a, E>,
    bags: Bags<'a>,
    ahead: usize,
}

impl<E: Element> Addends for Rows<'_, E> {
    type Element = E;

    #[inline(always)]
    fn get(self, index: usize) -> (*const E, f32) {
        let weight = self.bags.weights.map_or(1.0, |weights| weights[index]);
        (self.source.row(self.bags.ids[index] as usize).as_ptr(), weight)
    }

    #[inline(always)]
    fn look_ahead(self, index: usize, column: usize, columns: usize) {
        if let Some(&id) = self.bags.ids.get(index + self.ahead) {
            prefetch(self.source.address(id as usize).wrapping_add(column), columns);
        }
    }
}

impl<E: Element> Kernel for Pool<'_, E> {
    #[inline(always)]
    unsafe fn run<V: Vector>(mut self) {
        assert_eq!(self.source.columns(), self.output.as_matrix().columns());
        // SAFETY: the caller's promise, and `width` is that of both matrices.
        specialise_width!(self.source.columns(), |width| unsafe { self.sum_bags::<V>(width) })
    }
}

impl<E: Element> Pool<'_, E> {
    #[inline(always)]
    unsafe fn sum_bags<V: Vector>(&mut self, width: usize) {
        let Self { source, bags, targets, accumulate, .. } = *self;
        let rows = Rows { source, bags, ahead: rows_ahead::<E>(width) };
        let mut start = bags.start(self.range.start);
        for &id in bags.ids[start..].iter().take(rows.ahead) {
            prefetch(source.address(id as usize), width);
        }
        for bag in self.range.clone() {
            let target = |bag| targets.and_then(|rows| rows.get(bag)).map_or(bag, |&r| r as usize);
            // Output rows are spaced apart, which the CPU's own prefetcher follows poorly.
            prefetch(self.output.as_matrix().address(target(bag + 4)), width);
            let end = bags.start(bag + 1);
            let into = self.output.row_mut(target(bag)).as_mut_ptr();
            // SAFETY: `row` and `row_mut` checked every index, and rows have `width` values.
            unsafe { sum_rows::<V>(rows, start..end, width, Row { into, accumulate }) };
            start = end;
        }
    }
}
