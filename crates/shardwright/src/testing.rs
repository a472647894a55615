//! What the crate's tests share: seeded random tables and layouts.

use std::ops::Range;

use rand::prelude::*;

use crate::layout::{Band, Device, Layout, Owner, Tile};
use crate::table::{ElementType, Optimizer, Table};

pub const OPTIMIZERS: [Optimizer; 4] =
    [Optimizer::Sgd, Optimizer::Adagrad, Optimizer::RowWiseAdagrad, Optimizer::Adam];

pub fn table(name: &str, rows: usize, columns: usize, optimizer: Optimizer) -> Table {
    Table {
        name: name.into(),
        stream: name.into(),
        rows,
        columns,
        element_type: ElementType::Float32,
        optimizer,
        initial_range: (-1.0, 1.0),
        initial_state: 0.0,
    }
}

pub fn random_tables(random: &mut SmallRng) -> Vec<Table> {
    let tables = (0..random.random_range(1..=3)).map(|index| {
        let (rows, columns) = (random.random_range(1..40), random.random_range(1..12));
        let element_type = *[ElementType::Float32, ElementType::Float16].choose(random).unwrap();
        let optimizer = *OPTIMIZERS.choose(random).unwrap();
        Table { element_type, ..table(&format!("t{index}"), rows, columns, optimizer) }
    });
    tables.collect()
}

/// Any mix of bands, tiles and replicas, on the `cpu` and `cuda` devices.
pub fn random_layout(random: &mut SmallRng, table: &Table, world_size: usize) -> Layout {
    let bands = cuts(random, table.rows).into_iter().map(|rows| {
        let replicated = random.random_bool(0.2);
        let columns = if replicated { vec![0..table.columns] } else { cuts(random, table.columns) };
        let tiles = columns.into_iter().map(|columns| {
            let rank = Owner::Rank(random.random_range(0..world_size));
            let device = if random.random_bool(0.25) { Device::Cuda } else { Device::Cpu };
            Tile { columns, owner: if replicated { Owner::Replicated } else { rank }, device }
        });
        Band { rows, tiles: tiles.collect() }
    });
    Layout::trusted(bands.collect())
}

pub fn random_plan(random: &mut SmallRng, tables: &[Table], world_size: usize) -> Vec<Layout> {
    tables.iter().map(|table| random_layout(random, table, world_size)).collect()
}

fn cuts(random: &mut SmallRng, length: usize) -> Vec<Range<usize>> {
    let mut edges: Vec<_> =
        (0..random.random_range(0..4)).map(|_| random.random_range(0..length)).collect();
    edges.extend([0, length]);
    edges.sort_unstable();
    edges.dedup();
    edges.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// A layout as the JSON of a recipe.
pub fn recipe_json(layout: &Layout) -> serde_json::Value {
    let file = serde_json::json!(crate::layout::PlanFile::new([("", layout)]));
    serde_json::json!({ "bands": file["tables"][0]["bands"] })
}

/// A fixed seed, and no files of past failures, so that every run is the same.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
