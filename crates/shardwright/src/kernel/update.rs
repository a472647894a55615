//! Kernels that walk a [`Gradient`], one distinct row at a time. `range` indexes its ids.

use std::ops::Range;

use super::element::Element;
use super::gradient::Gradient;
use super::path::Kernel;
use super::rule::Rule;
use super::sum::{Row, Sink, rows_ahead, sum_rows};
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
struct RowGradient<'a>(&'a mut [f32]);

// For every unsafe method: the CPU must have `V`'s instructions, `width` must be the gradient's and
// fit the slice once padded, and `weights` must be good for `width` values.
impl RowGradient<'_> {
    fn scratch(width: usize, rows: usize) -> Buffer<f32> {
        Buffer::new(rows * width.next_multiple_of(LANES))
    }

    /// Forms the gradient of the `index`th id, as the optimizer will see it.
    #[inline(always)]
    unsafe fn form<V: Vector, E: Element>(
        &mut self,
        gradient: &Gradient<'_>,
        index: usize,
        rule: &Rule,
        weights: *const E,
        width: usize,
    ) {
        let (sums, row) = (gradient.sums(), self.0.as_mut_ptr());
        let terms = sums.start(index)..sums.start(index + 1);
        // SAFETY: as stated above.
        unsafe {
            let (scale, decay) = (V::splat(rule.gradient_scale), V::splat(rule.weight_decay));
            sum_rows::<V>(gradient.addends(), terms, width, Scaled { into: row, scale });
            if rule.weight_decay != 0.0 {
                for_each_vector!(width, |column, lanes| {
                    let weight: V = E::load(weights.add(column), lanes);
                    (self.at::<V>(column) + weight * decay).store(row.add(column), LANES);
                });
            }
        }
    }

    #[inline(always)]
    unsafe fn squared_norm<V: Vector>(&self, width: usize) -> f32 {
        // SAFETY: as stated above.
        unsafe {
            let mut squares = self.at::<V>(0) * self.at::<V>(0);
            for vector in 1..width.div_ceil(LANES) {
                let values: V = self.at(vector * LANES);
                squares = squares + values * values;
            }
            squares.total()
        }
    }

    #[inline(always)]
    unsafe fn at<V: Vector>(&self, column: usize) -> V {
        // SAFETY: as stated above.
        unsafe { V::load(self.0.as_ptr().add(column), LANES) }
    }
}

/// Writes whole vectors, so the padding gets the zeros that a tail's idle lanes hold.
#[derive(Clone, Copy)]
struct Scaled<V> {
    into: *mut f32,
    scale: V,
}

impl<V: Vector> Sink<V> for Scaled<V> {
    #[inline(always)]
    unsafe fn put(self, sum: V, column: usize, _lanes: usize) {
        // SAFETY: `into` is a `RowGradient`.
        unsafe { (sum * self.scale).store(self.into.add(column), LANES) }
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
            unsafe {
                sum_rows::<V>(
                    self.gradient.addends(),
                    terms,
                    width,
                    Row { into, accumulate: false },
                )
            };
        }
    }
}

impl<E: Element> Kernel for Norms<'_, E> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { gradient, range, rule, weights, output } = self;
        assert_eq!(gradient.columns(), weights.columns());
        let mut scratch = RowGradient::scratch(weights.columns(), 1);
        let mut row_gradient = RowGradient(&mut scratch);
        specialise_width!(weights.columns(), |width| {
            for (index, norm) in range.zip(output) {
                let row = weights.row(gradient.ids()[index] as usize).as_ptr();
                // SAFETY: the caller's promise, and all rows have `width` values.
                unsafe {
                    row_gradient.form::<V, E>(gradient, index, rule, row, width);
                    *norm = row_gradient.squared_norm::<V>(width);
                }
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

    /// A row's gradient is formed one turn before the row takes its step. So the long wait for a
    /// row-wise rate, through a sum, a root and two divisions, overlaps the previous row's step.
    #[inline(always)]
    unsafe fn step_rows<V: Vector>(&mut self, width: usize) {
        let (ids, ahead) = (self.gradient.ids(), rows_ahead::<E>(width));
        for &id in ids[self.range.clone()].iter().take(ahead) {
            self.prefetch_row(id, width);
        }
        let mut scratch = RowGradient::scratch(width, 2);
        let (first, second) = scratch.split_at_mut(width.next_multiple_of(LANES));
        let (mut forming, mut formed) = (RowGradient(first), RowGradient(second));
        let mut waiting = None;
        for index in self.range.start..self.range.end + 1 {
            if let Some(&id) = ids.get(index + ahead) {
                self.prefetch_row(id, width);
            }
            let mut next = None;
            // SAFETY: the caller's promise.
            unsafe {
                if index < self.range.end {
                    next = Some(self.prepare::<V>(index, &mut forming, width));
                }
                if let Some((id, step_size)) = waiting {
                    self.descend::<V>(id, step_size, &formed, width);
                }
            }
            (waiting, forming, formed) = (next, formed, forming);
        }
    }

    /// Forms the gradient of the `index`th id, and returns that id with its row's step size.
    #[inline(always)]
    unsafe fn prepare<V: Vector>(
        &mut self,
        index: usize,
        into: &mut RowGradient<'_>,
        width: usize,
    ) -> (usize, f32) {
        let (rule, id) = (self.rule, self.gradient.ids()[index] as usize);
        let weights = self.weights.as_matrix().row(id).as_ptr();
        // SAFETY: the caller's promise, and the row has `width` values.
        unsafe { into.form::<V, E>(self.gradient, index, rule, weights, width) };
        let (Optimizer::RowWiseAdagrad, Some(sums)) = (rule.optimizer, &mut self.state[0]) else {
            return (id, rule.step_size);
        };
        let norm = match self.norms {
            Some(norms) => norms[index],
            // SAFETY: the caller's promise.
            None => unsafe { into.squared_norm::<V>(width) },
        };
        let sum = &mut sums.row_mut(id)[0];
        *sum += norm / rule.table_columns as f32;
        (id, rule.step_size / (sum.sqrt() + rule.eps))
    }

    #[inline(always)]
    unsafe fn descend<V: Vector>(
        &mut self,
        id: usize,
        step_size: f32,
        gradient: &RowGradient<'_>,
        width: usize,
    ) {
        let (rule, weights) = (self.rule, self.weights.row_mut(id).as_mut_ptr());
        let noise = rule.rounding.row(self.origin.0 + id);
        // SAFETY: the caller's promise. `run` checked that rows of weights and of state have `width`
        // values, and `row_mut` that this row exists.
        unsafe {
            let (step_size, eps) = (V::splat(step_size), V::splat(rule.eps));
            macro_rules! descend {
                (|$g:ident, $column:ident, $lanes:ident| $step:expr) => {
                    for_each_vector!(width, |$column, $lanes| {
                        let ($g, at) = (gradient.at::<V>($column), weights.add($column));
                        let moved = E::load::<V>(at, $lanes) - $step;
                        E::store(moved, at, $lanes, noise, self.origin.1 + $column);
                    })
                };
            }
            match (rule.optimizer, &mut self.state) {
                (Optimizer::Adagrad, [Some(sums), _]) => {
                    let sums = sums.row_mut(id).as_mut_ptr();
                    descend!(|g, column, lanes| {
                        let sum = V::load(sums.add(column), lanes) + g * g;
                        sum.store(sums.add(column), lanes);
                        step_size * g / (sum.sqrt() + eps)
                    })
                }
                (Optimizer::Adam, [Some(means), Some(squares)]) => {
                    let (means, squares) =
                        (means.row_mut(id).as_mut_ptr(), squares.row_mut(id).as_mut_ptr());
                    descend!(|g, column, lanes| {
                        let mean = V::load(means.add(column), lanes);
                        let mean = mean + (g - mean) * V::splat(rule.moment_gains.0);
                        let square = V::load(squares.add(column), lanes) * V::splat(rule.beta2)
                            + V::splat(rule.moment_gains.1) * g * g;
                        mean.store(means.add(column), lanes);
                        square.store(squares.add(column), lanes);
                        step_size * mean / (square.sqrt() / V::splat(rule.bias_correction) + eps)
                    })
                }
                _ => descend!(|g, column, lanes| step_size * g),
            }
        }
    }
}
