//! Fills an engine from another that has the same plan, but other element types.
//!
//! No rows cross the wire. The tiles of a band only tell each other what they need to encode their
//! columns as the whole row would be: a row's bounds, and the values that may share a byte.

use std::ops::Range;

use super::Engine;
use super::fill::chunks;
use crate::error::{Error, Result, ensure};
use crate::kernel::{Bags, Encoded, bounds};
use crate::layout::{Band, Tile};
use crate::memory::{Buffer, Matrix, MatrixMut};
use crate::peers::{Message, Size};
use crate::store::{Area, Lookup, Strip};

/// Of one row of a tile: its least, greatest, first and last value.
type Outline = [f32; 4];

impl Engine {
    /// Collective.
    pub fn convert_from(&mut self, source: &Engine) -> Result<()> {
        let operation = self.operation("quantizing", Error::Call);
        let same_plan = || {
            let same = self.plan.layouts == source.plan.layouts;
            ensure!(same, Call, "the model was resharded while it was being quantized.");
            Ok(())
        };
        self.peers.agree(&operation, same_plan())?;
        self.steps.clone_from(&source.steps);
        self.drained.clone_from(&source.drained);
        // A rank that fails still answers the others, and only then says so.
        let mut outcome = Ok(());
        for (table, layout) in source.plan.layouts.iter().enumerate() {
            if self.tables[table].element_type == source.tables[table].element_type {
                outcome = outcome.and_then(|()| self.copy_weights(source, table));
                continue;
            }
            for band in layout.bands() {
                if band.tiles.iter().any(|tile| tile.owner.includes(self.rank())) {
                    for rows in chunks(band.rows.clone(), self.tables[table].columns) {
                        self.convert_rows(source, (table, band), &rows, &mut outcome)?;
                    }
                }
            }
        }
        self.peers.agree(&operation, outcome)
    }

    fn copy_weights(&mut self, source: &Engine, table: usize) -> Result<()> {
        for (array, spec) in self.tables[table].element_type.arrays().iter().enumerate() {
            for (device, whole) in self.local_areas(table, array) {
                let row_bytes = spec.tile_row_bytes(&whole.strip.columns);
                for rows in chunks(whole.rect.rows.clone(), whole.strip.columns.len()) {
                    let mut area: Area = whole.clone();
                    let mut bytes = Buffer::new(rows.len() * row_bytes);
                    let mut values = MatrixMut::new(&mut bytes, rows.len(), row_bytes);
                    area.rect.rows = rows;
                    source.stores.get(device)?.read_rows(&area, values.reborrow())?;
                    self.stores.get_mut(device)?.write_rows(&area, values.as_matrix())?;
                }
            }
        }
        Ok(())
    }

    /// Fails only if the transport does. Anything else goes to `outcome`.
    fn convert_rows(
        &mut self,
        source: &Engine,
        (table, band): (usize, &Band),
        rows: &Range<usize>,
        outcome: &mut Result<()>,
    ) -> Result<()> {
        let (rank, ids) = (self.rank(), Vec::from_iter(0..rows.len() as u32));
        let is_own = |tile: &&Tile| tile.owner.includes(rank);
        let mut parts: Vec<_> =
            band.tiles.iter().filter(is_own).map(|t| Part::new(t, rows)).collect();
        for part in &mut parts {
            let (device, strip) = (part.tile.device, part.strip(table));
            let (bags, output) = (Bags::single(&ids), part.own_columns());
            let lookup = Lookup { strip, base: rows.start, bags, output, targets: None };
            *outcome =
                outcome.clone().and_then(|()| source.stores.get(device)?.lookup(&mut [lookup]));
        }

        let own: Vec<_> = parts.iter_mut().flat_map(Part::outlines).collect();
        let (outbox, sizes): (Vec<_>, Vec<_>) = (0..self.world.size)
            .map(|peer| {
                let tiles =
                    band.tiles.iter().filter(|tile| tile.owner.nearest(rank) == peer).count();
                let sent = if tiles > 0 { &own[..] } else { &[] };
                let words = tiles * rows.len() * size_of::<Outline>() / size_of::<u32>();
                (Message::from_bytes(bytemuck::cast_slice(sent)), Size::exact(words))
            })
            .unzip();
        let inbox = self.peers.exchange(outbox, &sizes)?;
        let mut unread: Vec<&[Outline]> = inbox.iter().map(|m| bytemuck::cast_slice(m)).collect();
        let outlines: Vec<_> = (band.tiles.iter())
            .map(|tile| {
                unread[tile.owner.nearest(rank)].split_off(..rows.len()).unwrap_or_default()
            })
            .collect();

        let (name, element_type) = (&source.tables[table].name, self.tables[table].element_type);
        let places = band.tiles.iter().enumerate().filter(|(_, tile)| is_own(tile));
        for ((place, tile), part) in places.zip(&mut parts) {
            *outcome = outcome.clone().and_then(|()| {
                let encoded = Encoded::new(
                    element_type,
                    part.complete(&outlines, place),
                    (name, rows.start),
                )?;
                self.write_encoded(
                    (tile.device, &part.strip(table)),
                    rows,
                    &encoded,
                    part.first_column,
                )
            });
        }
        Ok(())
    }
}

/// Some rows of a tile, with room to stand for whole rows: from an even column to an even one, and
/// then two more values for the bounds.
struct Part<'a> {
    tile: &'a Tile,
    first_column: usize,
    width: usize,
    values: Buffer<f32>,
}

impl<'a> Part<'a> {
    fn new(tile: &'a Tile, rows: &Range<usize>) -> Self {
        let first_column = tile.columns.start & !1;
        let width = tile.columns.end.next_multiple_of(2) - first_column + 2;
        Self { tile, first_column, width, values: Buffer::new(rows.len() * width) }
    }

    fn strip(&self, table: usize) -> Strip {
        Strip { table, columns: self.tile.columns.clone() }
    }

    fn own_range(&self) -> Range<usize> {
        self.tile.columns.start - self.first_column..self.tile.columns.end - self.first_column
    }

    fn own_columns(&mut self) -> MatrixMut<'_, f32> {
        let (rows, own) = (self.values.len() / self.width, self.own_range());
        MatrixMut::new(&mut self.values, rows, self.width).with_columns(own)
    }

    fn outlines(&mut self) -> impl Iterator<Item = Outline> {
        let rows = self.own_columns().into_matrix();
        (0..rows.rows()).map(move |row| {
            let (values, (least, greatest)) = (rows.row(row), bounds(rows.row(row)));
            [least, greatest, values[0], values[values.len() - 1]]
        })
    }

    /// `outlines` are those of each tile of the band, among which this one has the given place.
    fn complete(&mut self, outlines: &[&[Outline]], place: usize) -> Matrix<'_, f32> {
        let (own, width) = (self.own_range(), self.width);
        let mut edges = Vec::new();
        for (row, values) in self.values.chunks_exact_mut(width).enumerate() {
            edges.clear();
            edges.extend(outlines.iter().flat_map(|tile| &tile[row][..2]));
            let (least, greatest) = bounds(&edges);
            if own.start == 1 {
                values[0] = outlines[place - 1][row][3];
            }
            // Past the table's last column, the least value gives the code 0.
            values[own.end] = outlines.get(place + 1).map_or(least, |next| next[row][2]);
            values[width - 2..].copy_from_slice(&[least, greatest]);
        }
        Matrix::new(&self.values, self.values.len() / width, width)
    }
}
