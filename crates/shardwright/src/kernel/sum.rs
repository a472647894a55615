//! The inner loop of every kernel: a weighted sum of scattered rows, kept in registers.

use std::ops::Range;

use super::element::Element;
use super::vector::{LANES, Vector, prefetch};

/// How many rows ahead to prefetch: enough bytes to keep the memory bus busy through one miss.
#[inline(always)]
pub fn rows_ahead<E>(width: usize) -> usize {
    (6144 / (width * size_of::<E>()).max(1)).clamp(2, 32)
}

/// A list of rows, each with a weight.
pub trait Addends: Copy {
    type Element: Element;

    /// The row's address and its weight.
    fn get(self, index: usize) -> (*const Self::Element, f32);

    /// A row some way after `index`, to prefetch. It need not be valid.
    fn upcoming(self, index: usize) -> *const Self::Element;
}

/// Writes the sum of some addends to `into`, or adds it to what is there.
///
/// # Safety
/// The CPU must have `V`'s instructions. `into` and every row must be good for `width` values.
#[inline(always)]
pub unsafe fn sum_rows<V: Vector>(
    addends: impl Addends,
    range: Range<usize>,
    width: usize,
    into: *mut f32,
    accumulate: bool,
) {
    let mut column = 0;
    macro_rules! blocks_of {
        ($repeat:tt $vectors:literal, $lanes:expr) => {
            $repeat $lanes > 0 && width - column >= $vectors * $lanes {
                let block = Block { addends, column, lanes: $lanes };
                // SAFETY: the caller's promise, and the block ends within `width`.
                unsafe { block.sum::<V, $vectors>(range.clone(), into, accumulate) };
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
    unsafe fn sum<V: Vector, const N: usize>(self, range: Range<usize>, into: *mut f32, add: bool) {
        let Self { addends, column, lanes } = self;
        // SAFETY: as promised to `sum_rows`.
        unsafe {
            let mut sums = [V::splat(0.0); N];
            for index in range {
                prefetch(addends.upcoming(index).wrapping_add(column), N * lanes);
                let (row, weight) = addends.get(index);
                let weight = V::splat(weight);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let values: V = A::Element::load(row.add(column + vector * LANES), lanes);
                    *sum = *sum + values * weight;
                }
            }
            for (vector, &sum) in sums.iter().enumerate() {
                let to = into.add(column + vector * LANES);
                let value = if add { V::load(to, lanes) + sum } else { sum };
                value.store(to, lanes);
            }
        }
    }
}
