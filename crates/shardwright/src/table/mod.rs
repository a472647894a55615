//! A table is a list of arrays. Whatever moves or stores a table walks that list, and knows no
//! optimizer.

mod optimizer;
pub mod random;

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use optimizer::{Hyperparameters, Optimizer};

use crate::error::{Result, ensure};
use crate::limits::{MAX_ARRAY_BYTES, MAX_COLUMNS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ElementType {
    Float32,
    Float16,
}

impl ElementType {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Float16 => 2,
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// What an array has one value for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    Element,
    /// Every tile of a band holds the values of its rows.
    Row,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Array {
    /// `weight`, or the name that `torch.optim` gives this state.
    pub name: &'static str,
    pub extent: Extent,
    pub element_type: ElementType,
}

impl Array {
    /// An array is a matrix of cells. These are its columns of cells for some of the table's.
    pub fn cells(&self, columns: &Range<usize>) -> Range<usize> {
        match self.extent {
            Extent::Element => columns.clone(),
            Extent::Row => 0..1,
        }
    }

    /// The bytes of one row, in a tile of the given width.
    pub fn row_bytes(&self, width: usize) -> usize {
        let values = match self.extent {
            Extent::Element => width,
            Extent::Row => 1,
        };
        values * self.element_type.bytes()
    }
}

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
        let weight = ("weight", Extent::Element, self.element_type);
        let state = self.optimizer.state().iter();
        std::iter::once(weight)
            .chain(state.map(|&(name, extent)| (name, extent, ElementType::Float32)))
            .map(|(name, extent, element_type)| Array { name, extent, element_type })
            .collect()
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
        Ok(())
    }
}
