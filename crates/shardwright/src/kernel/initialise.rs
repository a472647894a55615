//! Initial weights.

use super::element::Element;
use super::path::{Kernel, VectorPath};
use super::vector::Vector;
use crate::memory::MatrixMut;
use crate::table::random::Stream;

/// Fills `output`, which starts at the table's row and column `origin`, uniformly within `range`.
pub fn initialise<E: Element>(
    path: VectorPath,
    stream: Stream,
    range: (f32, f32),
    origin: (usize, usize),
    output: MatrixMut<'_, E>,
) {
    path.run(Initialise { stream, range, origin, output });
}

struct Initialise<'a, E> {
    stream: Stream,
    range: (f32, f32),
    origin: (usize, usize),
    output: MatrixMut<'a, E>,
}

impl<E: Element> Kernel for Initialise<'_, E> {
    /// Plain code, which the compiler vectorises for each path.
    #[inline(always)]
    unsafe fn run<V: Vector>(mut self) {
        let (low, high) = self.range;
        for row in 0..self.output.as_matrix().rows() {
            let stream = self.stream.row(self.origin.0 + row);
            for (offset, value) in self.output.row_mut(row).iter_mut().enumerate() {
                let uniform = stream.uniform(self.origin.1 as u32 + offset as u32);
                *value = E::nearest(low + (high - low) * uniform);
            }
        }
    }
}
