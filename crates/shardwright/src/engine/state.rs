//! Values in and out of a rank's tiles, one array of one table at a time.

use super::Engine;
use crate::error::{Error, Result, ensure};
use crate::layout::{Device, Layout, Owner, Rect, intersections};
use crate::memory::{Matrix, MatrixMut, Span};
use crate::reshard::{Courier, Ends, STAGING_BYTES, Whole, transfers};
use crate::store::{Area, Strip};
use crate::table::Array;

/// A rectangle of an array's cells, row after row.
pub struct Piece<'a> {
    pub rect: Rect,
    pub bytes: &'a [u8],
}

impl Engine {
    /// How many updates a table has taken.
    pub fn step(&self, table: usize) -> u64 {
        self.steps[table]
    }

    pub fn set_step(&mut self, table: usize, step: u64) {
        self.steps[table] = step;
    }

    /// An array's part in each of this rank's tiles.
    pub fn local_areas(&self, table: usize, array: usize) -> Vec<(Device, Area)> {
        let spec = self.tables[table].arrays()[array];
        let areas = self.plan.layouts[table].tiles_on(self.peers.rank).map(|(band, tile)| {
            let columns = spec.cells(&tile.columns);
            let strip = Strip { table, columns: tile.columns.clone() };
            (tile.device, Area { strip, array, rect: Rect { rows: band.rows.clone(), columns } })
        });
        areas.collect()
    }

    /// The memory of one of [`local_areas`](Self::local_areas), if the CPU can reach it.
    pub fn view(&self, device: Device, area: &Area) -> Option<Span> {
        self.stores.get(device).ok()?.span(area)
    }

    /// Copies into this rank's tiles from pieces, which may repeat a rectangle but not overlap
    /// otherwise. If they lack a value that it needs, nothing is written.
    pub fn load(&mut self, table: usize, array: usize, pieces: &[Piece<'_>]) -> Result<()> {
        let (spec, areas) = (self.tables[table].arrays()[array], self.local_areas(table, array));
        let mut pieces: Vec<_> = pieces.iter().collect();
        pieces.sort_by_key(|piece| (piece.rect.rows.start, piece.rect.columns.start));
        pieces.dedup_by(|a, b| a.rect == b.rect);
        let wanted: Vec<_> = areas.iter().map(|(_, area)| area.rect.clone()).collect();
        let given: Vec<_> = pieces.iter().map(|piece| piece.rect.clone()).collect();
        let overlapping = intersections(&given, &given).iter().any(|(a, b, _)| a != b);
        ensure!(
            !overlapping,
            Call,
            "the shards given for table {:?} overlap.",
            self.tables[table].name
        );
        let shares = intersections(&wanted, &given);

        let mut found = vec![0; wanted.len()];
        shares.iter().for_each(|(area, _, shared)| found[*area] += shared.elements());
        for (rect, found) in wanted.iter().zip(found) {
            ensure!(
                found == rect.elements(),
                Call,
                "rank {} needs {:?} of table {:?} for rows {:?}, and was given only part of that. \
                 The values were sharded under another plan: load whole tensors instead.",
                self.peers.rank,
                spec.name,
                self.tables[table].name,
                rect.rows
            );
        }
        let unit = spec.cell_bytes();
        for (area, piece, shared) in shares {
            let ((device, area), Piece { rect, bytes }) = (&areas[area], pieces[piece]);
            let Rect { rows, columns } = shared.within(rect);
            let source =
                matrix(bytes, rect, unit)?.window(rows, columns.start * unit..columns.end * unit);
            let (area, store) =
                (Area { rect: shared, ..area.clone() }, self.stores.get_mut(*device)?);
            // The piece may be a view of this very tile.
            if store.span(&area).is_none_or(|span| span.start().cast_const() != source.address(0)) {
                store.write_rows(&area, source)?;
            }
        }
        Ok(())
    }

    /// Collective. Copies a whole array into `into`, on rank 0 or on every rank.
    pub fn gather(
        &mut self,
        (table, array): (usize, usize),
        rank0_only: bool,
        into: Result<Option<&mut [u8]>>,
    ) -> Result<()> {
        let (shape, spec) = self.array_shape(table, array);
        let whole = into.and_then(|into| {
            let Some(bytes) = into else { return Ok(Whole::Neither) };
            let row_bytes = matrix(bytes, &shape, spec.cell_bytes())?.columns();
            Ok(Whole::Target(MatrixMut::new(bytes, shape.rows.len(), row_bytes)))
        });
        let owner = if rank0_only { Owner::Rank(0) } else { Owner::Replicated };
        let name =
            format!("gathering a state dict on {}", if rank0_only { "rank 0" } else { "all" });
        let (old, new) = (self.plan.layouts[table].clone(), self.whole_layout(table, owner));
        self.carry(&name, (table, array), (&old, &new), whole)
    }

    /// Collective. Copies rank 0's whole array into every tile.
    pub fn scatter(
        &mut self,
        (table, array): (usize, usize),
        from: Result<Option<&[u8]>>,
    ) -> Result<()> {
        let (shape, spec) = self.array_shape(table, array);
        let whole = from.and_then(|from| match from {
            Some(bytes) => Ok(Whole::Source(matrix(bytes, &shape, spec.cell_bytes())?)),
            None => Ok(Whole::Neither),
        });
        let (old, new) =
            (self.whole_layout(table, Owner::Rank(0)), self.plan.layouts[table].clone());
        self.carry("handing out rank 0's weights", (table, array), (&old, &new), whole)
    }

    fn carry(
        &mut self,
        name: &str,
        (table, array): (usize, usize),
        (old, new): (&Layout, &Layout),
        whole: Result<Whole<'_>>,
    ) -> Result<()> {
        let mut list = transfers(table, &self.tables[table], old, new, self.world.size);
        list.retain(|transfer| transfer.array == array);
        let spec = (self.tables[table].arrays()[array].name, &self.tables[table].name);
        let operation =
            self.operation(format!("{name} ({:?} of table {:?})", spec.0, spec.1), Error::Call);
        let staged = whole.and_then(|whole| {
            let ends = Ends { stores: &mut self.stores, whole };
            Ok((Courier::new(&list, &self.peers, &ends, STAGING_BYTES)?, ends))
        });
        let (courier, mut ends) = self.peers.agree(&operation, staged)?;
        let outcome = courier.run(&mut self.peers, &mut ends, &|_| ());
        self.plan.confirm(&mut self.peers, &operation.name, outcome)
    }

    fn array_shape(&self, table: usize, array: usize) -> (Rect, Array) {
        let (table, spec) = (&self.tables[table], self.tables[table].arrays()[array]);
        (Rect { rows: 0..table.rows, columns: spec.cells(&(0..table.columns)) }, spec)
    }

    fn whole_layout(&self, table: usize, owner: Owner) -> Layout {
        let shape =
            Rect { rows: 0..self.tables[table].rows, columns: 0..self.tables[table].columns };
        Layout::whole(shape, owner, Device::Cpu)
    }
}

/// A caller's bytes as the rows of a rectangle, whose values have `unit` bytes each.
fn matrix<'a>(bytes: &'a [u8], rect: &Rect, unit: usize) -> Result<Matrix<'a, u8>> {
    let (given, needed) = (bytes.len(), rect.elements() * unit);
    ensure!(given == needed, Call, "a tensor has {given} bytes where {needed} were expected.");
    Ok(Matrix::new(bytes, rect.rows.len(), rect.columns.len() * unit))
}
