//! An array is a matrix of cells. A cell is the least that is ever copied: one value, or one byte.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// How a table's weights are stored. Look-ups give `f32` whichever it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ElementType {
    /// 32-bit floats.
    Float32,
    /// 16-bit floats.
    Float16,
    /// 8-bit codes, with a scale and an offset for each row.
    Int8,
    /// 4-bit codes, two to a byte, with a scale and an offset for each row.
    Int4,
}

impl ElementType {
    pub(crate) fn is_quantized(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }

    /// The arrays that the weights take.
    pub(crate) fn arrays(self) -> Vec<Array> {
        let weight = Array { name: "weight", extent: Extent::Element, element_type: self };
        let scale = Array { name: "scale", extent: Extent::RowPair, element_type: Self::Float32 };
        if self.is_quantized() { vec![weight, scale] } else { vec![weight] }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// What an array has a value for. Every tile of a band holds the values that are by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    Element,
    Row,
    /// Two values side by side, so that one cache miss brings both.
    RowPair,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Array {
    /// `weight`, `scale`, or the name that `torch.optim` gives this state.
    pub name: &'static str,
    pub extent: Extent,
    pub element_type: ElementType,
}

impl Array {
    pub fn cell_bytes(&self) -> usize {
        match self.element_type {
            ElementType::Float32 => 4,
            ElementType::Float16 => 2,
            ElementType::Int8 | ElementType::Int4 => 1,
        }
    }

    /// The cells of a row that a tile with these columns holds. Tiles that meet within a byte both
    /// hold all of it, so that nothing ever copies half of one.
    pub fn cells(&self, columns: &Range<usize>) -> Range<usize> {
        match (self.extent, self.element_type) {
            (Extent::Element, ElementType::Int4) => columns.start / 2..columns.end.div_ceil(2),
            (Extent::Element, _) => columns.clone(),
            (Extent::Row, _) => 0..1,
            (Extent::RowPair, _) => 0..2,
        }
    }

    /// Of the [`cells`](Self::cells) of `columns`, those that no column from `first` up to them
    /// needs too. Over columns that follow each other, this gives each cell once.
    pub fn new_cells(&self, columns: &Range<usize>, first: usize) -> Range<usize> {
        let cells = self.cells(columns);
        if columns.start == first {
            return cells;
        }
        self.cells(&(first..columns.start)).end..cells.end
    }

    /// The bytes of one row, in a tile with these columns.
    pub fn tile_row_bytes(&self, columns: &Range<usize>) -> usize {
        self.cells(columns).len() * self.cell_bytes()
    }

    /// The bytes of one row, in a tile of the given width that starts with a cell.
    pub fn row_bytes(&self, width: usize) -> usize {
        self.tile_row_bytes(&(0..width))
    }
}
