//! Takes rows off the ranks of a plan that are too busy, too full or drained, to be packed again.

use std::ops::Range;

use super::pour::largest;
use super::sketch::Start;
use crate::layout::{Band, Owner};
use crate::planner::model::{Load, Rows};
use crate::planner::problem::{Problem, Solution};

/// What a rank that is too busy gives up.
#[derive(Clone, Copy, PartialEq)]
pub enum Shedding {
    /// Just enough of its busiest rows.
    Rows,
    /// All that it has of a table.
    Tiles,
    /// A table's whole layout is made anew.
    Tables,
    /// On every rank, the rows on slower devices, which then try the fastest first.
    ColdRows,
}

pub fn loosen(problem: &Problem<'_>, from: &Solution, target: f64, how: Shedding) -> Vec<Start> {
    let mut loose = vec![Vec::new(); from.tables.len()];
    let mut held = vec![Vec::new(); problem.world.size];
    for (table, placed) in from.tables.iter().enumerate() {
        if problem.entries[table].pinned.is_some() {
            continue;
        }
        let bands = placed.layout.bands().iter();
        let drained = bands.filter(|band| band.tiles.iter().any(|t| !problem.is_open(t.owner)));
        loose[table].extend(drained.map(|band| band.rows.clone()));
        if how == Shedding::ColdRows && problem.entries[table].kinds.is_none() {
            let cold = placed.layout.tiles().filter(|(_, tile)| tile.device != problem.home());
            loose[table].extend(cold.map(|(band, _)| band.rows.clone()));
        }
        if problem.entries[table].kinds.is_some() && !problem.admits(table, &placed.layout) {
            loose[table].push(0..problem.entries[table].priced.table.rows);
        }
        placed.bill.own.iter().for_each(|&(rank, load)| held[rank].push((table, load)));
    }
    // What the cold rows leave behind is room enough.
    for &rank in problem.open.iter().filter(|_| how != Shedding::ColdRows) {
        let mut shedder = Shedder { problem, from, rank, how, loose: &mut loose };
        shedder.shed(std::mem::take(&mut held[rank]), target);
    }
    let starts = loose.into_iter().enumerate();
    starts.map(|(table, ranges)| start(problem, from, table, ranges, how)).collect()
}

struct Shedder<'a> {
    problem: &'a Problem<'a>,
    from: &'a Solution,
    rank: usize,
    how: Shedding,
    /// For each table, rows that may overlap.
    loose: &'a mut [Vec<Range<usize>>],
}

impl Shedder<'_> {
    fn shed(&mut self, mut held: Vec<(usize, Load)>, target: f64) {
        let (ledger, capacity) = (&self.from.ledger, &self.problem.capacity[self.rank]);
        let (mut excess, mut used) = (ledger.own[self.rank].ns - target, ledger.of(self.rank));
        if excess <= 0.0 && used.has_bytes_within(capacity) {
            return;
        }
        held.sort_by(|a, b| a.1.total_bytes().total_cmp(&b.1.total_bytes()));
        while !used.has_bytes_within(capacity) {
            let Some((table, load)) = held.pop() else { return };
            self.give_up(table, None);
            (excess, used) = (excess - load.ns, used - load);
        }
        // What saves most time for each byte that moves goes first.
        let density = |load: &Load| load.ns / load.total_bytes();
        held.sort_by(|a, b| density(&b.1).total_cmp(&density(&a.1)));
        let mut too_large = Vec::new();
        for (table, load) in held {
            if excess <= 0.0 {
                return;
            } else if load.ns <= excess {
                self.give_up(table, None);
                excess -= load.ns;
            } else if self.how == Shedding::Rows {
                return self.give_up(table, Some(load.ns - excess));
            } else {
                too_large.push((table, load.ns));
            }
        }
        if let Some((table, _)) = too_large.into_iter().min_by(|a, b| a.1.total_cmp(&b.1))
            && excess > 0.0
        {
            self.give_up(table, None);
        }
    }

    /// Loosens the rank's rows of a table, but for the idlest that it can serve in `keep_ns`.
    fn give_up(&mut self, table: usize, keep_ns: Option<f64>) {
        let priced = &self.problem.entries[table].priced;
        let is_ours = |band: &&Band| band.tiles.iter().any(|t| t.owner == Owner::Rank(self.rank));
        let bands: Vec<_> = self.from.tables[table].layout.bands().iter().filter(is_ours).collect();
        let is_plain = bands.iter().all(|b| b.tiles.len() == 1 && b.tiles == bands[0].tiles);
        let Some(keep_ns) = keep_ns.filter(|_| is_plain) else {
            return self.loose[table].extend(bands.iter().map(|band| band.rows.clone()));
        };
        let mut stretches: Vec<_> =
            bands.iter().flat_map(|band| priced.rows.slice(band.rows.clone())).collect();
        stretches.sort_by(|a, b| a.share_of_each_row().total_cmp(&b.share_of_each_row()));
        let (rows, device) = (Rows::new(stretches), bands[0].tiles[0].device);
        let holds =
            |count| priced.tile(rows.heat(0..count), priced.whole, device).own.ns <= keep_ns;
        let kept = if holds(1) { largest(rows.count(), holds) } else { 0 };
        self.loose[table].extend(rows.slice(kept..rows.count()).map(|stretch| stretch.rows));
    }
}

fn start(
    problem: &Problem<'_>,
    from: &Solution,
    table: usize,
    mut ranges: Vec<Range<usize>>,
    how: Shedding,
) -> Start {
    let (entry, placed) = (&problem.entries[table], &from.tables[table]);
    if ranges.is_empty() {
        return Start::settled(entry.pinned.as_ref().unwrap_or(placed));
    }
    if entry.kinds.is_some() {
        return Start::anew(entry, placed.layout.main_device());
    }
    if how == Shedding::Tables {
        ranges = vec![0..entry.priced.table.rows];
    }
    ranges.sort_by_key(|range| range.start);
    let (mut kept, mut loose) = (Vec::new(), Vec::new());
    for Band { rows, tiles } in placed.layout.bands() {
        let device = if how == Shedding::ColdRows { problem.home() } else { tiles[0].device };
        let mut reached = rows.start;
        for range in ranges.iter().chain([&(rows.end..rows.end)]) {
            let [start, end] = [range.start, range.end].map(|edge| edge.clamp(reached, rows.end));
            kept.extend(
                (reached < start).then(|| Band { rows: reached..start, tiles: tiles.clone() }),
            );
            loose.extend(entry.priced.rows.slice(start..end).map(|part| (device, part)));
            reached = end;
        }
    }
    Start::new(entry, kept, loose)
}
