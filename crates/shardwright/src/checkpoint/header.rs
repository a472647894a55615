//! What the writer and the reader of a safetensors file share: its tensors, and their blocks.

use std::ops::Range;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::layout::Rect;
use crate::table::{Array, ElementType, Extent};

/// The header's length comes first, in this many bytes.
pub const LENGTH_BYTES: usize = size_of::<u64>();

/// A partial read takes whole blocks, so they are small. Opening a file reads a checksum for each,
/// so they are few.
pub const BLOCK_BYTES: Range<usize> = 64 << 10..4 << 20;

/// The keys of the header's `__metadata__`.
pub mod key {
    pub const CHECKSUM: &str = "checksum";
    pub const BLOCK_BYTES: &str = "block_bytes";
    pub const BLOCK_CHECKSUMS: &str = "block_checksums";
    pub const MANIFEST: &str = "manifest";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorSpec {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl TensorSpec {
    /// The tensor that holds some cells of an array.
    pub fn of_cells(name: String, array: &Array, cells: &Rect) -> Self {
        let dtype = match array.element_type {
            ElementType::Float32 => Dtype::F32,
            ElementType::Float16 => Dtype::F16,
            ElementType::Int8 | ElementType::Int4 => Dtype::U8,
        };
        let shape = match array.extent {
            Extent::Element | Extent::RowPair => vec![cells.rows.len(), cells.columns.len()],
            Extent::Row => vec![cells.rows.len()],
        };
        Self { name, dtype, shape }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    /// A row runs along the last of two or more dimensions. Otherwise it is one value.
    pub fn row_bytes(&self) -> usize {
        let values = if let [_, .., last] = self.shape[..] { last } else { 1 };
        (values.saturating_mul(self.dtype.bitsize()) / 8).max(1)
    }

    /// The size of all of its blocks but the last: as many rows as fit, or one.
    pub fn block_bytes(&self, at_most: usize) -> usize {
        (at_most / self.row_bytes()).max(1) * self.row_bytes()
    }
}

/// A tensor's place in its file.
#[derive(Clone, Debug)]
pub struct Placed {
    pub spec: TensorSpec,
    /// From the end of the header.
    pub offset: usize,
    pub block_bytes: usize,
    /// Its blocks among those of the file.
    pub blocks: Range<usize>,
}

impl Placed {
    /// The bytes of one of its blocks, from the end of the header.
    pub fn block(&self, block: usize) -> Range<usize> {
        let byte = |block| self.offset + self.spec.bytes().min(block * self.block_bytes);
        byte(block)..byte(block + 1)
    }
}

/// Lays tensors end to end.
pub fn place(specs: impl Iterator<Item = TensorSpec>, block_bytes: usize) -> Vec<Placed> {
    let placed = specs.scan((0, 0), |next, spec| {
        let ((offset, first), block_bytes) = (*next, spec.block_bytes(block_bytes));
        *next = (offset + spec.bytes(), first + spec.bytes().div_ceil(block_bytes));
        Some(Placed { spec, offset, block_bytes, blocks: first..next.1 })
    });
    placed.collect()
}
