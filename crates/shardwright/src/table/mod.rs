//! A table is a list of arrays. Whatever moves or stores a table walks that list, and knows no
//! optimizer.

mod array;
mod optimizer;
pub mod random;

use serde::{Deserialize, Serialize};

pub use array::{Array, ElementType, Extent};
pub use optimizer::{Hyperparameters, Optimizer};

use crate::error::{Result, ensure};
use crate::limits::{MAX_ARRAY_BYTES, MAX_COLUMNS};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// The table's key in a plan.
    pub name: String,
    /// Names the table's random numbers. Unlike `name`, it never holds a module's path.
    pub stream: String,
    pub rows: usize,
    pub columns: usize,
    pub element_type: ElementType,
    pub optimizer: Optimizer,
    /// Initial weights are uniform between these.
    pub initial_range: (f32, f32),
    /// What every value of the optimizer's state starts as.
    pub initial_state: f32,
}

impl Table {
    /// The weights, then the optimizer's state.
    pub fn arrays(&self) -> Vec<Array> {
        let element_type = ElementType::Float32;
        let state = self.optimizer.state().iter();
        let state = state.map(|&(name, extent)| Array { name, extent, element_type });
        self.element_type.arrays().into_iter().chain(state).collect()
    }

    /// The bytes of one row with its state, in a tile of the given width.
    pub fn row_bytes(&self, width: usize) -> usize {
        self.arrays().iter().map(|array| array.row_bytes(width)).sum()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { name, rows, columns, .. } = self;
        ensure!(
            *rows > 0 && (1..=MAX_COLUMNS).contains(columns),
            Plan,
            "table {name:?} is {rows} x {columns}, but needs a row or more, and 1 to \
             {MAX_COLUMNS} columns."
        );
        ensure!(
            rows.checked_mul(columns * 4).is_some_and(|bytes| bytes <= MAX_ARRAY_BYTES),
            Plan,
            "table {name:?} is {rows} x {columns}, past the limit of {} elements. Split it.",
            MAX_ARRAY_BYTES / 4
        );
        ensure!(
            !self.element_type.is_quantized() || self.optimizer.state().is_empty(),
            Plan,
            "table {name:?} is quantized, so it can have no optimizer state."
        );
        Ok(())
    }
}
