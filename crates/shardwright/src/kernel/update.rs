//! Kernels that walk a [`Gradient`], one distinct row at a time. `range` indexes its ids.

use std::ops::Range;

use super::element::Element;
use super::gradient::Gradient;
use super::path::Kernel;
use super::rule::Rule;
use super::sum::{rows_ahead, sum_rows};
use super::vector::{LANES, Vector, for_each_vector, prefetch, specialise_width};
use crate::memory::{Buffer, Matrix, MatrixMut};
use crate::table::Optimizer;

/// Writes each row's summed gradient.
pub struct Totals<'a> {
    pub gradient: &'a Gradient<'a>,
    pub range: Range<usize>,
    /// A row for each of `range`.
    pub output: MatrixMut<'a, f32>,
}

/// Writes the squared norm of each row's gradient, as the optimizer will see it.
pub struct Norms<'a, E> {
    pub gradient: &'a Gradient<'a>,
    pub range: Range<usize>,
    pub rule: &'a Rule,
    pub weights: Matrix<'a, E>,
    /// One for each of `range`.
    pub output: &'a mut [f32],
}

/// Sums each row's gradient and takes the optimizer's step, touching the row once.
pub struct Apply<'a, E> {
    pub gradient: &'a Gradient<'a>,
    pub range: Range<usize>,
    pub rule: &'a Rule,
    pub weights: MatrixMut<'a, E>,
    /// The optimizer's arrays, in the table's order.
    pub state: [Option<MatrixMut<'a, f32>>; 2],
    /// For each id, the whole row's squared norm. Not needed where the tile has whole rows.
    pub norms: Option<&'a [f32]>,
    /// The row and column, in the table, at which `weights` starts.
    pub origin: (usize, usize),
}

/// One row's gradient, padded with zeros to whole vectors.
struct RowGradient(Buffer<f32>);

// For every method: the CPU must have `V`'s instructions, `width` must be the one given to `new`
// and the gradient's, and `weights` must be good for `width` values.
impl RowGradient {
    fn new(width: usize) -> Self {
        Self(Buffer::collect(width.next_multiple_of(LANES), std::iter::repeat(0.0)))
    }

    /// Forms the gradient of the `index`th id, and returns its squared norm, lane by lane.
    #[inline(always)]
    unsafe fn form<V: Vector, E: Element>(
        &mut self,
        gradient: &Gradient<'_>,
        index: usize,
        rule: &Rule,
        weights: *const E,
        width: usize,
    ) -> V {
        let (sums, row) = (gradient.sums(), self.0.as_mut_ptr());
        let terms = sums.start(index)..sums.start(index + 1);
        // SAFETY: as stated above.
        unsafe {
            sum_rows::<V>(gradient.addends(), terms, width, row, false);
            let mut squares = V::splat(0.0);
            for_each_vector!(width, |column, lanes| {
                let mut value = V::load(row.add(column), lanes) * V::splat(rule.gradient_scale);
                if rule.weight_decay != 0.0 {
                    let weight: V = E::load(weights.add(column), lanes);
                    value = value + weight * V::splat(rule.weight_decay);
                }
                value.store(row.add(column), LANES);
                squares = squares + value * value;
            });
            squares
        }
    }

    #[inline(always)]
    unsafe fn at<V: Vector>(&self, column: usize) -> V {
        // SAFETY: as stated above, and the row is padded.
        unsafe { V::load(self.0.as_ptr().add(column), LANES) }
    }
}

impl Kernel for Totals<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(mut self) {
        let (sums, width) = (self.gradient.sums(), self.gradient.columns());
        assert_eq!(width, self.output.as_matrix().columns());
        for (row, index) in self.range.enumerate() {
            let terms = sums.start(index)..sums.start(index + 1);
            let into = self.output.row_mut(row).as_mut_ptr();
            // SAFETY: the caller's promise, and all rows have `width` values.
            unsafe { sum_rows::<V>(self.gradient.addends(), terms, width, into, false) };
        }
    }
}

impl<E: Element> Kernel for Norms<'_, E> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { gradient, range, rule, weights, output } = self;
        assert_eq!(gradient.columns(), weights.columns());
        let mut row_gradient = RowGradient::new(weights.columns());
        specialise_width!(weights.columns(), |width| {
            for (index, norm) in range.zip(output) {
                let row = weights.row(gradient.ids()[index] as usize).as_ptr();
                // SAFETY: the caller's promise, and all rows have `width` values.
                let squares: V = unsafe { row_gradient.form(gradient, index, rule, row, width) };
                *norm = squares.total();
            }
        })
    }
}

impl<E: Element> Kernel for Apply<'_, E> {
    #[inline(always)]
    unsafe fn run<V: Vector>(mut self) {
        let columns = self.gradient.columns();
        assert_eq!(columns, self.weights.as_matrix().columns());
        let state_columns = match self.rule.optimizer {
            Optimizer::Sgd => [None, None],
            Optimizer::Adagrad => [Some(columns), None],
            Optimizer::RowWiseAdagrad => [Some(1), None],
            Optimizer::Adam => [Some(columns); 2],
        };
        let given = self.state.each_ref().map(|array| Some(array.as_ref()?.as_matrix().columns()));
        assert_eq!(given, state_columns);
        // SAFETY: the caller's promise, and the shapes were just checked.
        specialise_width!(columns, |width| unsafe { self.step_rows::<V>(width) })
    }
}

impl<E: Element> Apply<'_, E> {
    #[inline(always)]
    fn prefetch_row(&self, id: u32, width: usize) {
        prefetch(self.weights.as_matrix().address(id as usize), width);
        for array in self.state.iter().flatten() {
            let row = array.as_matrix().address(id as usize);
            match self.rule.optimizer {
                Optimizer::RowWiseAdagrad => prefetch(row, 1),
                _ => prefetch(row, width),
            }
        }
    }

    #[inline(always)]
    unsafe fn step_rows<V: Vector>(&mut self, width: usize) {
        let (gradient, rule, ids) = (self.gradient, *self.rule, self.gradient.ids());
        let ahead = rows_ahead::<E>(width);
        for &id in ids[self.range.clone()].iter().take(ahead) {
            self.prefetch_row(id, width);
        }
        let mut row_gradient = RowGradient::new(width);
        for index in self.range.clone() {
            if let Some(&id) = ids.get(index + ahead) {
                self.prefetch_row(id, width);
            }
            let id = ids[index] as usize;
            let weights = self.weights.row_mut(id).as_mut_ptr();
            let [first, second] = &mut self.state;
            let row_of = |array: &mut Option<MatrixMut<'_, f32>>| {
                array.as_mut().map_or(std::ptr::null_mut(), |a| a.row_mut(id).as_mut_ptr())
            };
            let (first, second) = (row_of(first), row_of(second));
            let noise = rule.rounding.row(self.origin.0 + id);

            // SAFETY: `run` checked that this optimizer's arrays exist, with rows of the right
            // width, and `row_mut` that they have this row.
            unsafe {
                let squares: V = row_gradient.form(gradient, index, &rule, weights, width);
                let (step_size, eps) = (V::splat(rule.step_size), V::splat(rule.eps));
                macro_rules! descend {
                    (|$g:ident, $column:ident, $lanes:ident| $step:expr) => {
                        for_each_vector!(width, |$column, $lanes| {
                            let ($g, at) = (row_gradient.at::<V>($column), weights.add($column));
                            let moved = E::load::<V>(at, $lanes) - $step;
                            E::store(moved, at, $lanes, noise, self.origin.1 + $column);
                        })
                    };
                }
                match rule.optimizer {
                    Optimizer::Sgd => descend!(|g, column, lanes| step_size * g),
                    Optimizer::RowWiseAdagrad => {
                        let norm = match self.norms {
                            Some(norms) => norms[index],
                            None => squares.total(),
                        };
                        *first += norm / rule.table_columns as f32;
                        let rate = V::splat(rule.step_size / ((*first).sqrt() + rule.eps));
                        descend!(|g, column, lanes| rate * g)
                    }
                    Optimizer::Adagrad => descend!(|g, column, lanes| {
                        let sum = V::load(first.add(column), lanes) + g * g;
                        sum.store(first.add(column), lanes);
                        step_size * g / (sum.sqrt() + eps)
                    }),
                    Optimizer::Adam => descend!(|g, column, lanes| {
                        let mean = V::load(first.add(column), lanes);
                        let mean = mean + (g - mean) * V::splat(rule.moment_gains.0);
                        let square = V::load(second.add(column), lanes) * V::splat(rule.beta2)
                            + V::splat(rule.moment_gains.1) * g * g;
                        mean.store(first.add(column), lanes);
                        square.store(second.add(column), lanes);
                        step_size * mean / (square.sqrt() / V::splat(rule.bias_correction) + eps)
                    }),
                }
            }
        }
    }
}
