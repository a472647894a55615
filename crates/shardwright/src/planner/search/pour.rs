//! Pours a table's loose rows into the ranks that have room, in as few bands as it can.

use std::ops::Range;

use super::bins::Bins;
use super::sketch::Start;
use crate::layout::{Band, Device, Layout, Owner, Tile};
use crate::planner::model::{Load, Priced, Rows};
use crate::planner::problem::Entry;

impl Bins<'_> {
    /// A layout whose new bands have `tiles` tiles each. Without `cuts_rows`, there is one.
    pub fn pour(
        &mut self,
        entry: &Entry<'_>,
        start: &Start,
        tiles: usize,
        cuts_rows: bool,
    ) -> Option<Layout> {
        let (mut bands, mut undo) = (start.kept.clone(), Vec::new());
        for (rank, load) in entry.priced.bill(&bands).own {
            undo.push((rank, self.ledger.own[rank]));
            self.ledger.own[rank] += load;
        }
        let mut pour = Pour { entry, tiles, cuts_rows, bands: &mut bands, undo: &mut undo };
        let poured = start.loose.iter().all(|(first, rows)| {
            let problem = self.problem;
            let known = problem.devices.iter().position(|device| device == first).unwrap_or(0);
            let mut done = 0;
            problem.devices[known..].iter().any(|&device| {
                done = pour.fill(self, rows, done, device);
                done == rows.count()
            })
        });
        undo.into_iter().rev().for_each(|(rank, load)| self.ledger.own[rank] = load);
        poured.then(|| joined(bands))
    }
}

struct Pour<'a> {
    entry: &'a Entry<'a>,
    tiles: usize,
    cuts_rows: bool,
    bands: &'a mut Vec<Band>,
    /// Ranks, with their loads before.
    undo: &'a mut Vec<(usize, Load)>,
}

impl Pour<'_> {
    /// Places rows from the position `done` on one device, and returns the position reached.
    fn fill(&mut self, bins: &mut Bins<'_>, rows: &Rows, mut done: usize, device: Device) -> usize {
        let priced = &self.entry.priced;
        let widest = match self.tiles {
            1 => priced.whole,
            tiles => Priced::width(priced.table, priced.table.columns.div_ceil(tiles), tiles),
        };
        let load = |positions| priced.tile(rows.heat(positions), widest, device).own;
        for _ in 0..=bins.problem.open.len() {
            let (all, first) = (load(done..rows.count()), rows.slice(done..done + 1).next());
            let holders = first.map_or(&[][..], |first| self.holders(first.rows.start));
            let ranks = bins.choose(all, self.tiles, holders);
            let fits = |load: Load| ranks.iter().all(|&rank| bins.takes(rank, load));
            let mut taken = rows.count() - done;
            if !fits(all) {
                if !self.cuts_rows || !fits(load(done..done + 1)) {
                    break;
                }
                taken = largest(taken, |count| fits(load(done..done + count)));
            }
            let tile_load = load(done..done + taken);
            for &rank in &ranks {
                self.undo.push((rank, bins.ledger.own[rank]));
                bins.ledger.own[rank] += tile_load;
            }
            let columns = even_parts(priced.table.columns, self.tiles);
            let tile = |(columns, &rank)| Tile { columns, owner: Owner::Rank(rank), device };
            let tiles: Vec<_> = columns.zip(&ranks).map(tile).collect();
            let stretches = rows.slice(done..done + taken);
            self.bands.extend(stretches.map(|s| Band { rows: s.rows, tiles: tiles.clone() }));
            done += taken;
            if done == rows.count() {
                break;
            }
        }
        done
    }

    /// The tiles that have a row now. It need not move if it goes to them.
    fn holders(&self, row: usize) -> &[Tile] {
        let Some(current) = &self.entry.current else { return &[] };
        let bands = current.layout.bands();
        &bands[bands.partition_point(|band| band.rows.end <= row)].tiles
    }
}

/// Nearly the largest count from 1 to below `too_many` that `holds`.
pub fn largest(mut too_many: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut enough = 1;
    while too_many - enough > (enough / 1024).max(1) {
        let middle = enough.midpoint(too_many);
        *(if holds(middle) { &mut enough } else { &mut too_many }) = middle;
    }
    enough
}

fn even_parts(length: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    let edge = move |index: usize| length / count * index + index.min(length % count);
    (0..count).map(move |index| edge(index)..edge(index + 1))
}

/// The bands cover a table, in any order.
fn joined(mut bands: Vec<Band>) -> Layout {
    bands.sort_by_key(|band| band.rows.start);
    bands.dedup_by(|band, before| {
        let same = band.tiles == before.tiles;
        before.rows.end = if same { band.rows.end } else { before.rows.end };
        same
    });
    Layout::trusted(bands)
}
