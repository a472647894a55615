//! The default plan: it balances the memory that each rank holds and the ids that it serves.
//!
//! It knows no traffic, so it takes every feature to bring equally many ids.

use crate::error::Result;
use crate::layout::{Cut, Device, Layout, Recipe, World};
use crate::table::Table;

/// How far above an even share a whole table may take a rank. Keeping a table whole is worth some
/// imbalance, since a table cut into bands sends a partial sum from each.
const TOLERATED_LOAD: f64 = 1.15;

/// Replicas trade a gradient for each touched row, where an owner would trade two rows for each
/// sample. So a table is replicated if all of its copies have fewer rows than a few batches...
const MAX_REPLICATED_ROWS: usize = 8192;
/// ...and it is a negligible part of a rank's memory.
const MAX_REPLICATED_LOAD: f64 = 0.005;

/// A rank's or a table's fraction of all memory, and of all look-up work.
type Load = [f64; 2];

/// A layout for every table. `features[t]` counts those that feed table `t`, and `pinned[t]` is
/// kept where given.
pub fn plan(
    tables: &[Table],
    features: &[usize],
    pinned: Vec<Option<Layout>>,
    world: World,
    device: Device,
) -> Result<Vec<Layout>> {
    let costs = loads(tables, features);
    let mut heaviest_first: Vec<usize> = (0..tables.len()).collect();
    heaviest_first.sort_by(|&a, &b| peak(costs[b]).total_cmp(&peak(costs[a])));

    let mut settled = pinned;
    for (index, table) in tables.iter().enumerate() {
        if settled[index].is_none() && is_tiny(table, costs[index], world.size) {
            settled[index] = Some(Recipe::DataParallel {}.resolve(table, world, device)?);
        }
    }
    // A table that fits on no rank is spread over all. That leaves less room on each for those
    // already placed, so they are placed again.
    loop {
        let mut ranks = vec![Load::default(); world.size];
        for ((table, cost), layout) in tables.iter().zip(&costs).zip(&settled) {
            layout.iter().for_each(|layout| charge(&mut ranks, table, *cost, layout));
        }
        let (mut layouts, mut all_fit) = (settled.clone(), true);
        for &index in &heaviest_first {
            let (table, cost) = (&tables[index], costs[index]);
            if layouts[index].is_some() {
                continue;
            }
            let layout = match roomiest(&ranks, cost) {
                Some(rank) => {
                    Recipe::TableWise { rank, device: None }.resolve(table, world, device)?
                }
                None => {
                    all_fit = false;
                    let spread = Recipe::RowWise(Cut::default()).resolve(table, world, device)?;
                    settled[index].insert(spread).clone()
                }
            };
            charge(&mut ranks, table, cost, &layout);
            layouts[index] = Some(layout);
        }
        if all_fit {
            return Ok(layouts.into_iter().flatten().collect());
        }
    }
}

fn charge(ranks: &mut [Load], table: &Table, cost: Load, layout: &Layout) {
    for (band, tile) in layout.tiles() {
        let share =
            (band.rows.len() * tile.columns.len()) as f64 / (table.rows * table.columns) as f64;
        let holders = tile.owner.ranks(ranks.len());
        let work = cost[1] * share / holders.len() as f64;
        for load in &mut ranks[holders] {
            *load = [load[0] + cost[0] * share, load[1] + work];
        }
    }
}

fn loads(tables: &[Table], features: &[usize]) -> Vec<Load> {
    let absolute: Vec<Load> = (tables.iter().zip(features))
        .map(|(table, features)| {
            let bytes = table.rows * table.row_bytes(table.columns);
            [bytes as f64, (features * table.columns) as f64]
        })
        .collect();
    let totals = [0, 1].map(|kind| absolute.iter().map(|load| load[kind]).sum::<f64>().max(1.0));
    absolute.iter().map(|load| [load[0] / totals[0], load[1] / totals[1]]).collect()
}

fn peak(load: Load) -> f64 {
    load[0].max(load[1])
}

fn is_tiny(table: &Table, cost: Load, ranks: usize) -> bool {
    let copies_are_small = table.rows * ranks <= MAX_REPLICATED_ROWS;
    ranks > 1 && copies_are_small && cost[0] * ranks as f64 <= MAX_REPLICATED_LOAD
}

/// The rank that a whole table burdens least, if it has room.
fn roomiest(ranks: &[Load], cost: Load) -> Option<i64> {
    let after = ranks.iter().map(|load| peak([load[0] + cost[0], load[1] + cost[1]]));
    let (rank, load) = (0..).zip(after).min_by(|a, b| a.1.total_cmp(&b.1))?;
    (load * ranks.len() as f64 <= TOLERATED_LOAD).then_some(rank)
}

#[cfg(test)]
mod tests;
