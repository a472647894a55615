//! Looks up weights of any element type.

use std::ops::Range;

use half::f16;

use super::element::{Cell, Nibbles};
use super::path::VectorPath;
use super::pool::{Bags, Pool, Source};
use crate::memory::{Matrix, MatrixMut};
use crate::table::ElementType;

/// Some columns of some rows of a table, as they are stored.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub element_type: ElementType,
    /// Counted in the whole table.
    pub first_column: usize,
    /// As bytes.
    pub cells: Matrix<'a, u8>,
    /// For codes, each row's scale and offset.
    pub scales: &'a [[f32; 2]],
}

#[derive(Clone, Copy)]
struct Codes<'a, C>(Matrix<'a, C>, &'a [[f32; 2]]);

impl<C: Cell> Source for Codes<'_, C> {
    type Cell = C;
    const CODES: bool = true;

    #[inline(always)]
    fn matrix(&self) -> Matrix<'_, C> {
        self.0
    }

    #[inline(always)]
    fn scales(&self) -> &[[f32; 2]] {
        self.1
    }
}

impl Weights<'_> {
    /// Runs [`Pool`], which overwrites the output.
    pub fn pool(
        mut self,
        path: VectorPath,
        (bags, range): (Bags<'_>, Range<usize>),
        (mut output, targets): (MatrixMut<'_, f32>, Option<&[u32]>),
    ) {
        if self.element_type == ElementType::Int4 && self.first_column % 2 == 1 {
            for bag in range.clone() {
                let row = targets.map_or(bag, |rows| rows[bag] as usize);
                output.row_mut(row)[0] = self.sum_high_halves(bags, bag);
            }
            let columns = output.as_matrix().columns();
            output = output.with_columns(1..columns);
            self.cells = self.cells.with_columns(1..self.cells.columns());
            if columns == 1 {
                return;
            }
        }
        macro_rules! run {
            ($source:expr) => {
                path.run(Pool { source: $source, bags, range, output, targets, accumulate: false })
            };
        }
        match self.element_type {
            ElementType::Float32 => run!(self.cells.cast::<f32>()),
            ElementType::Float16 => run!(self.cells.cast::<f16>()),
            ElementType::Int8 => run!(Codes(self.cells, self.scales)),
            ElementType::Int4 => run!(Codes(self.cells.cast::<Nibbles>(), self.scales)),
        }
    }

    /// Writes every row to `output`.
    pub fn decode(self, path: VectorPath, output: MatrixMut<'_, f32>) {
        let ids: Vec<_> = (0..self.cells.rows() as u32).collect();
        self.pool(path, (Bags::single(&ids), 0..ids.len()), (output, None));
    }

    /// A first column that starts within a byte, added up in the kernel's own order.
    fn sum_high_halves(&self, bags: Bags<'_>, bag: usize) -> f32 {
        let (mut sum, mut offsets) = (0.0, 0.0);
        for index in bags.start(bag)..bags.start(bag + 1) {
            let (id, weight) = (bags.ids[index] as usize, bags.weights.map_or(1.0, |w| w[index]));
            let [scale, offset] = self.scales[id];
            sum += f32::from(self.cells.row(id)[0] >> 4) * (scale * weight);
            offsets += offset * weight;
        }
        sum + offsets
    }
}
