//! The layouts that a sweep passes through. It is a pure function of the two plans.
//!
//! A table's rows are cut at every band edge of both layouts. In each stretch that changes, a
//! frontier has the new tiles above it and the old ones below, which is a valid layout too. A slice
//! advances all frontiers by the same fraction, so each rank's memory goes in a straight line.

use std::ops::Range;

use super::transfer::{Transfer, transfers};
use crate::error::{Result, ensure};
use crate::layout::{Band, Device, Layout, Rect, intersections};
use crate::table::Table;

/// Into how many slices to cut a move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Slicing {
    /// At most this many, since a slice moves whole rows.
    Count(usize),
    /// As few as keep the bytes that any one rank takes in during a slice within this.
    BytesPerRank(usize),
    /// As few as keep the bytes that all ranks together take in during a slice within this.
    BytesInAll(usize),
}

/// One table's move.
struct Sweep {
    table: usize,
    old: Layout,
    new: Layout,
    /// Rows, with the index of their band in `old` and in `new`.
    stretches: Vec<(Range<usize>, usize, usize)>,
}

impl Sweep {
    fn new(table: usize, old: &Layout, new: &Layout) -> Self {
        let rects = |layout: &Layout| -> Vec<Rect> {
            let rect = |band: &Band| Rect { rows: band.rows.clone(), columns: 0..1 };
            layout.bands().iter().map(rect).collect()
        };
        let mut stretches: Vec<_> = (intersections(&rects(old), &rects(new)).into_iter())
            .map(|(old_band, new_band, shared)| (shared.rows, old_band, new_band))
            .collect();
        stretches.sort_by_key(|(rows, ..)| rows.start);
        Self { table, old: old.clone(), new: new.clone(), stretches }
    }

    fn layout_after(&self, done: usize, slices: usize) -> Layout {
        if done == slices {
            return self.new.clone();
        }
        let mut bands: Vec<Band> = Vec::new();
        for (rows, old_band, new_band) in &self.stretches {
            let moved = rows.len() as u128 * done as u128 / slices as u128;
            let frontier = rows.start + moved as usize;
            let above = (rows.start..frontier, &self.new.bands()[*new_band].tiles);
            let below = (frontier..rows.end, &self.old.bands()[*old_band].tiles);
            for (rows, tiles) in [above, below].into_iter().filter(|(rows, _)| !rows.is_empty()) {
                match bands.last_mut() {
                    Some(last) if last.tiles == *tiles => last.rows.end = rows.end,
                    _ => bands.push(Band { rows, tiles: tiles.clone() }),
                }
            }
        }
        Layout::trusted(bands)
    }
}

pub struct Schedule {
    sweeps: Vec<Sweep>,
    slices: usize,
    /// The whole move, without what stays in place.
    transfers: Vec<Transfer>,
    world_size: usize,
}

impl Schedule {
    /// `old` and `new` have a layout for each table.
    pub fn new(
        tables: &[Table],
        old: &[Layout],
        new: &[Layout],
        world_size: usize,
        slicing: Slicing,
    ) -> Result<Self> {
        let changed = || (0..tables.len()).filter(|&table| old[table] != new[table]);
        let sweeps = changed().map(|table| Sweep::new(table, &old[table], &new[table])).collect();
        let transfers = changed()
            .flat_map(|t| transfers(t, &tables[t], &old[t], &new[t], world_size))
            .filter(|transfer| !transfer.stays())
            .collect();
        let mut schedule = Self { sweeps, slices: 1, transfers, world_size };
        schedule.slices = schedule.count_slices(slicing)?;
        Ok(schedule)
    }

    pub fn slices(&self) -> usize {
        self.slices
    }

    /// The tables whose layout changes.
    pub fn tables(&self) -> impl Iterator<Item = usize> {
        self.sweeps.iter().map(|sweep| sweep.table)
    }

    /// Each of those tables with its layout once `done` slices are done, from 1 to all.
    pub fn layouts_after(&self, done: usize) -> Vec<(usize, Layout)> {
        self.sweeps.iter().map(|s| (s.table, s.layout_after(done, self.slices))).collect()
    }

    /// For each rank, the most that it takes in during any one of so many slices, on one device
    /// or on all.
    pub fn intake(&self, slices: usize, device: Option<Device>) -> Vec<usize> {
        let mut bytes = vec![0; self.world_size];
        for transfer in self.transfers.iter().filter(|t| device.is_none_or(|d| d == t.to.device)) {
            // A transfer of the whole move spans exactly one stretch.
            let rows = transfer.rect.rows.len().div_ceil(slices);
            bytes[transfer.to.rank] += rows * transfer.row_bytes();
        }
        bytes
    }

    fn count_slices(&self, slicing: Slicing) -> Result<usize> {
        let most = self.transfers.iter().map(|t| t.rect.rows.len()).max().unwrap_or(1);
        let (limit, combine): (_, fn(usize, usize) -> usize) = match slicing {
            Slicing::Count(count) => return Ok(count.clamp(1, most)),
            Slicing::BytesPerRank(limit) => (limit, usize::max),
            Slicing::BytesInAll(limit) => (limit, usize::saturating_add),
        };
        let bytes = |slices| self.intake(slices, None).into_iter().fold(0, combine);
        ensure!(
            bytes(most) <= limit,
            Reshard,
            "the budget is too small: it leaves {limit} bytes for a slice, and the smallest slice, \
             one row of every band that moves, takes {}.",
            bytes(most)
        );
        let (mut too_few, mut enough) = (0, most);
        while too_few + 1 < enough {
            let middle = too_few.midpoint(enough);
            *(if bytes(middle) <= limit { &mut enough } else { &mut too_few }) = middle;
        }
        Ok(enough)
    }
}
