//! The inner loop of every kernel: a weighted sum of scattered rows, kept in registers.

use std::ops::Range;

use super::element::Cell;
use super::vector::{LANES, Vector};

/// How many rows ahead to prefetch: enough bytes to keep the memory bus busy through one miss.
#[inline(always)]
pub fn rows_ahead<E>(width: usize) -> usize {
    (4096 / (width * size_of::<E>()).max(1)).clamp(2, 32)
}

/// A list of rows, each with a weight.
pub trait Addends: Copy {
    type Cell: Cell;

    /// False if every weight is 1, which then need not be multiplied by.
    const WEIGHTED: bool;

    /// Whether rows have offsets.
    const SHIFTED: bool = false;

    /// The row's address and its weight.
    fn get(self, index: usize) -> (*const Self::Cell, f32);

    /// What the row adds to every column, beside its weighted cells.
    #[inline(always)]
    fn offset(self, _index: usize) -> f32 {
        0.0
    }

    /// Prefetches some columns of a row that comes a while after `index`.
    fn look_ahead(self, index: usize, column: usize, columns: usize);
}

/// Takes a sum while it is still in registers.
pub trait Sink<V>: Copy {
    unsafe fn put(self, sum: V, column: usize, lanes: usize);
}

/// A row that the sum is written to, or added to.
#[derive(Clone, Copy)]
pub struct Row {
    pub into: *mut f32,
    pub accumulate: bool,
}

impl<V: Vector> Sink<V> for Row {
    #[inline(always)]
    unsafe fn put(self, sum: V, column: usize, lanes: usize) {
        // SAFETY: as promised to `sum_rows`.
        unsafe {
            let to = self.into.add(column);
            if self.accumulate { V::load(to, lanes) + sum } else { sum }.store(to, lanes);
        }
    }
}

/// Adds up some of the addends, in order.
///
/// # Safety
/// The CPU must have `V`'s instructions. The sink and every row must be good for `width` values.
#[inline(always)]
pub unsafe fn sum_rows<V: Vector>(
    addends: impl Addends,
    range: Range<usize>,
    width: usize,
    sink: impl Sink<V>,
) {
    let mut column = 0;
    macro_rules! blocks_of {
        ($repeat:tt $vectors:literal, $lanes:expr) => {
            $repeat $lanes > 0 && width - column >= $vectors * $lanes {
                let block = Block { addends, column, lanes: $lanes };
                // SAFETY: the caller's promise, and the block ends within `width`.
                unsafe { block.sum::<V, $vectors>(range.clone(), sink) };
                column += $vectors * $lanes;
            }
        };
    }
    blocks_of!(while 8, LANES);
    blocks_of!(if 4, LANES);
    blocks_of!(if 2, LANES);
    blocks_of!(if 1, LANES);
    blocks_of!(if 1, width % LANES);
    debug_assert_eq!(column, width);
}

/// As many columns as fit in registers.
struct Block<A> {
    addends: A,
    column: usize,
    lanes: usize,
}

impl<A: Addends> Block<A> {
    #[inline(always)]
    unsafe fn sum<V: Vector, const N: usize>(self, range: Range<usize>, sink: impl Sink<V>) {
        let Self { addends, column, lanes } = self;
        // SAFETY: as promised to `sum_rows`.
        unsafe {
            let (mut sums, mut offset) = ([V::splat(0.0); N], 0.0);
            for index in range {
                addends.look_ahead(index, column, N * lanes);
                let (row, weight) = addends.get(index);
                let weight = V::splat(weight);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let cell = (column + vector * LANES) / A::Cell::COLUMNS;
                    let values: V = A::Cell::load(row.add(cell), lanes);
                    *sum = *sum + if A::WEIGHTED { values * weight } else { values };
                }
                if A::SHIFTED {
                    offset += addends.offset(index);
                }
            }
            for (vector, &sum) in sums.iter().enumerate() {
                let sum = if A::SHIFTED { sum + V::splat(offset) } else { sum };
                sink.put(sum, column + vector * LANES, lanes);
            }
        }
    }
}
