//! Where a transfer's values come from, and go to, on this rank.

use std::ops::Range;

use super::transfer::Transfer;
use crate::error::Result;
use crate::memory::{Matrix, MatrixMut, Span};
use crate::store::Stores;

/// A whole array in the caller's memory, which stands in for the tiles at one end.
pub enum Whole<'a> {
    Neither,
    Source(Matrix<'a, u8>),
    Target(MatrixMut<'a, u8>),
}

pub struct Ends<'a, 'whole> {
    pub stores: &'a mut Stores,
    pub whole: Whole<'whole>,
}

fn byte_columns(transfer: &Transfer) -> Range<usize> {
    let Range { start, end } = transfer.rect.columns;
    start * transfer.value_bytes..end * transfer.value_bytes
}

impl Ends<'_, '_> {
    pub fn read(&self, transfer: &Transfer, mut into: MatrixMut<'_, u8>) -> Result<()> {
        if let Whole::Source(whole) = self.whole {
            into.copy_from(whole.window(transfer.rect.rows.clone(), byte_columns(transfer)));
            return Ok(());
        }
        self.stores.get(transfer.from.device)?.read_rows(&transfer.area(&transfer.from), into)
    }

    pub fn write(&mut self, transfer: &Transfer, from: Matrix<'_, u8>) -> Result<()> {
        if let Whole::Target(whole) = &mut self.whole {
            let rows = transfer.rect.rows.clone();
            whole.reborrow().window(rows, byte_columns(transfer)).copy_from(from);
            return Ok(());
        }
        self.stores.get_mut(transfer.to.device)?.write_rows(&transfer.area(&transfer.to), from)
    }

    /// The source's own memory, if the transport can send straight from it.
    pub fn source_span(&self, transfer: &Transfer) -> Option<Span> {
        if matches!(self.whole, Whole::Source(_)) {
            return None;
        }
        self.stores.get(transfer.from.device).ok()?.span(&transfer.area(&transfer.from))
    }

    /// The target's own memory, if the transport can receive straight into it.
    pub fn target_span(&self, transfer: &Transfer) -> Option<Span> {
        if matches!(self.whole, Whole::Target(_)) {
            return None;
        }
        self.stores.get(transfer.to.device).ok()?.span(&transfer.area(&transfer.to))
    }

    pub fn prepare_source(&self, transfer: &Transfer) {
        if let Ok(store) = self.stores.get(transfer.from.device) {
            store.prepare_to_read(&transfer.area(&transfer.from));
        }
    }

    pub fn prepare_target(&self, transfer: &Transfer) {
        if let (Whole::Neither, Ok(store)) = (&self.whole, self.stores.get(transfer.to.device)) {
            store.prepare_to_write(&transfer.area(&transfer.to));
        }
    }
}
