//! The default plan: it balances the memory that each rank holds and the ids that it serves.
//!
//! It knows no traffic, so it takes every feature to bring equally many ids.

use crate::error::Result;
use crate::layout::{Cut, Device, Layout, Recipe, World};
use crate::table::Table;

/// How far above an even share a whole table may take a rank. Keeping a table whole is worth some
/// imbalance, since a table cut into bands sends a partial sum from each.
const TOLERATED_LOAD: f64 = 1.15;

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
    let mut order: Vec<usize> = (0..tables.len()).collect();
    // Pinned tables first, since the rest must fit around them; then the heaviest.
    order.sort_by(|&a, &b| {
        let free = |table: usize| pinned[table].is_none();
        free(a).cmp(&free(b)).then(peak(costs[b]).total_cmp(&peak(costs[a])))
    });

    let mut layouts = pinned;
    let mut ranks = vec![Load::default(); world.size];
    for index in order {
        let (table, cost) = (&tables[index], costs[index]);
        let layout = match layouts[index].take() {
            Some(layout) => layout,
            None => choose(cost, &ranks).resolve(table, world, device)?,
        };
        for (band, tile) in layout.tiles() {
            let elements = (band.rows.len() * tile.columns.len()) as f64;
            let share = elements / (table.rows * table.columns) as f64;
            let holders = tile.owner.ranks(world.size);
            let work = cost[1] * share / holders.len() as f64;
            for load in &mut ranks[holders] {
                *load = [load[0] + cost[0] * share, load[1] + work];
            }
        }
        layouts[index] = Some(layout);
    }
    Ok(layouts.into_iter().flatten().collect())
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

/// The whole table on the rank that it burdens least, or spread over all if none has room.
fn choose(cost: Load, ranks: &[Load]) -> Recipe {
    let after = ranks.iter().map(|load| peak([load[0] + cost[0], load[1] + cost[1]]));
    match after.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)) {
        Some((rank, load)) if load * ranks.len() as f64 <= TOLERATED_LOAD => {
            Recipe::TableWise { rank: rank as i64, device: None }
        }
        _ => Recipe::RowWise(Cut::default()),
    }
}

#[cfg(test)]
mod tests;
