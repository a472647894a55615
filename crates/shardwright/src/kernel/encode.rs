//! Turns whole rows of `f32` into any element type.
//!
//! A row's offset is its least value, and its scale is its range over the greatest code. Each value
//! gets the nearest code, so it comes back within half a scale.

use std::sync::atomic::{AtomicUsize, Ordering};

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::items_per_task;
use super::vector::LANES;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Matrix, MatrixMut};
use crate::table::ElementType;
use crate::threads;

/// Rows in the arrays of an element type.
pub struct Encoded {
    rows: usize,
    cells: Buffer<u8>,
    scales: Buffer<u8>,
}

impl Encoded {
    /// The values are rows of the table `name`, from `first_row` on.
    pub fn new(
        element_type: ElementType,
        values: Matrix<'_, f32>,
        (name, first_row): (&str, usize),
    ) -> Result<Self> {
        let (rows, row_bytes) =
            (values.rows(), element_type.arrays()[0].row_bytes(values.columns()));
        let mut cells = Buffer::new(rows * row_bytes);
        let mut scales = Buffer::new(rows * size_of::<[f32; 2]>());
        let bytes = rows * values.columns() * size_of::<f32>();
        let (step, first_unfit) = (items_per_task(rows, bytes), AtomicUsize::new(rows));
        let pairs = bytemuck::cast_slice_mut::<u8, [f32; 2]>(&mut scales).chunks_mut(step);
        let tasks = MatrixMut::new(&mut cells, rows, row_bytes).split(step).zip(pairs);
        threads::for_each(tasks, bytes, |((rows, mut cells), pairs)| {
            for (index, row) in rows.enumerate() {
                match encode_row(element_type, values.row(row), cells.row_mut(index)) {
                    Some(pair) => pairs[index] = pair,
                    None => drop(first_unfit.fetch_min(row, Ordering::Relaxed)),
                }
            }
        });
        match first_unfit.into_inner() {
            row if row == rows => Ok(Self { rows, cells, scales }),
            row => {
                let (least, greatest) = bounds(values.row(row));
                let found = match least.is_nan() {
                    true => "a NaN".to_owned(),
                    false => format!("values from {least:e} to {greatest:e}"),
                };
                Err(Error::Call(format!(
                    "row {} of table {name:?} has {found}, which {element_type} cannot hold.",
                    first_row + row
                )))
            }
        }
    }

    /// One of the element type's arrays, as bytes.
    pub fn array(&self, array: usize) -> Matrix<'_, u8> {
        let bytes = self.bytes(array);
        Matrix::new(bytes, self.rows, bytes.len() / self.rows)
    }

    pub fn bytes(&self, array: usize) -> &[u8] {
        if array == 0 { &self.cells } else { &self.scales }
    }
}

/// The least and the greatest value, or NaN for both if there is one.
pub fn bounds(values: &[f32]) -> (f32, f32) {
    // In lanes and by plain comparisons, so that the compiler uses vectors.
    let (mut least, mut greatest) = ([f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]);
    let mut widen = |part: &[f32]| {
        for ((least, greatest), &value) in least.iter_mut().zip(&mut greatest).zip(part) {
            *least = if value < *least { value } else { *least };
            *greatest = if value > *greatest { value } else { *greatest };
        }
    };
    let (whole, tail) = values.as_chunks::<LANES>();
    whole.iter().for_each(|part| widen(part));
    widen(tail);
    if values.iter().fold(false, |found, value| found | value.is_nan()) {
        return (f32::NAN, f32::NAN);
    }
    let pick = |lanes: [f32; LANES], by: fn(f32, f32) -> f32| lanes.into_iter().fold(lanes[0], by);
    // Adding zero makes -0 into 0, so that it does not matter which of the two came first.
    (pick(least, f32::min) + 0.0, pick(greatest, f32::max) + 0.0)
}

/// The row's scale and offset, or `None` if the type cannot hold it.
fn encode_row(element_type: ElementType, values: &[f32], into: &mut [u8]) -> Option<[f32; 2]> {
    /// Added to a small number, it leaves the nearest integer in the lowest bits.
    const TO_INTEGER: f32 = (1 << 23) as f32;
    let (least, greatest) = bounds(values);
    let top = if element_type == ElementType::Int4 { 15.0 } else { 255.0 };
    let scale = (greatest - least) / top;
    let divisor = if scale == 0.0 { 1.0 } else { scale };
    let code = |value: f32| (((value - least) / divisor).min(top) + TO_INTEGER).to_bits() as u8;
    match element_type {
        ElementType::Float32 => into.copy_from_slice(bytemuck::cast_slice(values)),
        ElementType::Float16 if f16::from_f32(greatest.max(-least)).is_finite() => {
            bytemuck::cast_slice_mut::<u8, f16>(into).convert_from_f32_slice(values);
        }
        ElementType::Int8 if (scale * top).is_finite() => {
            into.iter_mut().zip(values).for_each(|(cell, &value)| *cell = code(value));
        }
        ElementType::Int4 if (scale * top).is_finite() => {
            let (pairs, odd) = values.as_chunks();
            for (cell, &[low, high]) in into.iter_mut().zip(pairs) {
                *cell = code(low) | code(high) << 4;
            }
            into[pairs.len()..].iter_mut().zip(odd).for_each(|(cell, &low)| *cell = code(low));
        }
        _ => return None,
    }
    Some([scale, least])
}
