//! Which values go from which tile to which, between two layouts of one table.

use std::ops::Range;

use crate::layout::{Band, Device, Layout, Rect, Tile, intersections};
use crate::store::{Area, Strip};
use crate::table::{Extent, Table};

/// A strip on some rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub rank: usize,
    pub device: Device,
    pub columns: Range<usize>,
}

impl Place {
    /// Where `rank` finds a tile.
    fn of(tile: &Tile, rank: usize) -> Self {
        Self { rank: tile.owner.nearest(rank), device: tile.device, columns: tile.columns.clone() }
    }
}

/// A rectangle of one array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub table: usize,
    pub array: usize,
    /// Its columns are the array's cells.
    pub rect: Rect,
    pub value_bytes: usize,
    pub from: Place,
    pub to: Place,
}

impl Transfer {
    pub fn row_bytes(&self) -> usize {
        self.rect.columns.len() * self.value_bytes
    }

    pub fn bytes(&self) -> usize {
        self.rect.rows.len() * self.row_bytes()
    }

    /// Whether the values are already where they are going.
    pub fn stays(&self) -> bool {
        self.from == self.to
    }

    pub fn crosses_ranks(&self) -> bool {
        self.from.rank != self.to.rank
    }

    /// The values, within one of the two places.
    pub fn area(&self, place: &Place) -> Area {
        let strip = Strip { table: self.table, columns: place.columns.clone() };
        Area { strip, array: self.array, rect: self.rect.clone() }
    }
}

/// A source for every value of every copy of `new`'s tiles, on the same rank wherever `old` has it
/// there. Every rank gets the same list, in the same order.
pub fn transfers(
    index: usize,
    table: &Table,
    old: &Layout,
    new: &Layout,
    world_size: usize,
) -> Vec<Transfer> {
    let (old, new): (Vec<_>, Vec<_>) = (old.tiles().collect(), new.tiles().collect());
    let rects = |tiles: &[(&Band, &Tile)]| -> Vec<Rect> {
        let rect = |(band, tile): &(&Band, &Tile)| Rect {
            rows: band.rows.clone(),
            columns: tile.columns.clone(),
        };
        tiles.iter().map(rect).collect()
    };
    let arrays = table.arrays();
    let mut found = Vec::new();
    for (old_index, new_index, shared) in intersections(&rects(&old), &rects(&new)) {
        let ((old_band, old_tile), (_, new_tile)) = (old[old_index], new[new_index]);
        for rank in new_tile.owner.ranks(world_size) {
            let to = Place::of(new_tile, rank);
            for (array, spec) in arrays.iter().enumerate() {
                // Each cell once for each new tile, however many old ones have it.
                let columns = spec.new_cells(&shared.columns, new_tile.columns.start);
                if columns.is_empty() {
                    continue;
                }
                let from = match spec.extent {
                    Extent::Element => Place::of(old_tile, rank),
                    Extent::Row | Extent::RowPair => nearest_copy(old_band, old_tile, &to),
                };
                let rect = Rect { rows: shared.rows.clone(), columns };
                let value_bytes = spec.cell_bytes();
                found.push(Transfer {
                    table: index,
                    array,
                    rect,
                    value_bytes,
                    from,
                    to: to.clone(),
                });
            }
        }
    }
    found
}

/// Every tile of a band has the rows' own values, so take them from the closest.
fn nearest_copy(band: &Band, overlapping: &Tile, to: &Place) -> Place {
    let local = band.tiles.iter().filter(|tile| tile.owner.includes(to.rank));
    (local.map(|tile| Place::of(tile, to.rank)))
        .min_by_key(|place| place != to)
        .unwrap_or_else(|| Place::of(overlapping, to.rank))
}
