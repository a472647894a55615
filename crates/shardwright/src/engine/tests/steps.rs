//! Steps that the Python tests cannot reach cheaply: many ranks, and rows past 2^32.

use rand::prelude::*;

use super::job::{Rank, run, setup};
use crate::engine::{Engine, Mode, Recorded};
use crate::error::Result;
use crate::layout::{Band, Device, Layout, Owner, Tile};
use crate::memory::Buffer;
use crate::route::{Call, Collection, Integers, RawBatch};
use crate::table::{ElementType, Hyperparameters, Optimizer, Table};
use crate::testing::{random_plan, random_tables, table};

fn collection(tables: usize, pooling: &str) -> Collection {
    let feature = |table| serde_json::json!({"name": format!("f{table}"), "table": table, "pooling": pooling});
    let features: Vec<_> = (0..tables).map(feature).collect();
    let json = serde_json::json!({"name": pooling, "weighted": false, "features": features});
    serde_json::from_value(json).unwrap()
}

/// For each table, a bag for each sample.
type Bags = Vec<Vec<Vec<i64>>>;

fn look_up(
    engine: &mut Engine,
    collection: usize,
    bags: &Bags,
) -> Result<(Call, Vec<Buffer<f32>>)> {
    let keys: Vec<_> = (0..bags.len()).map(|table| format!("f{table}")).collect();
    let lengths: Vec<_> = bags.iter().flatten().map(|bag| bag.len() as i32).collect();
    let values = bags.concat().concat();
    let (values, lengths) = (Integers::I64(&values), Some(Integers::I32(&lengths)));
    let raw = RawBatch { keys: &keys, values, lengths, offsets: None, weights: None, stride: None };
    let mode = Mode {
        collection,
        training: true,
        records_gradients: true,
        syncs: true,
        learns_weights: false,
    };
    engine.forward(mode, Ok(raw), None)
}

/// An SGD step that takes one from a row for each time that any rank looked it up.
fn count_down(engine: &mut Engine, call: &Call) {
    let ones =
        (0..call.output_count()).map(|output| call.shape(output)).map(|(r, c)| vec![1.0; r * c]);
    let ones: Vec<_> = ones.collect();
    let recorded = Recorded { call, gradients: ones.iter().map(|ones| Some(&ones[..])).collect() };
    let settings = Hyperparameters { lr: engine.world.size as f64, ..Hyperparameters::default() };
    engine.backward(Ok((vec![recorded], vec![settings; engine.tables().len()]))).unwrap();
}

#[test]
fn random_layouts_on_many_ranks_count_every_id_exactly() {
    for (seed, size) in (0..40).map(|seed| (seed, 1 << (seed % 5))) {
        run(size, |rank, wire| {
            let random = &mut SmallRng::seed_from_u64(seed);
            let exact = |table| Table {
                optimizer: Optimizer::Sgd,
                element_type: ElementType::Float32,
                initial_range: (0.0, 0.0),
                ..table
            };
            let tables: Vec<_> = random_tables(random).into_iter().map(exact).collect();
            let collections = ["sum", "sequence"].map(|pooling| collection(tables.len(), pooling));
            let plan = random_plan(random, &tables, size);
            let mut engine = Rank::new(rank, wire, setup(&tables, &collections, &plan)).engine;
            let mut rows: Vec<_> = tables.iter().map(|table| vec![0.0_f32; table.rows]).collect();

            for step in 0..6 {
                let batches = Vec::from_iter((0..size).map(|_| random_bags(random, &tables)));
                let (call, outputs) = look_up(&mut engine, step % 2, &batches[rank]).unwrap();
                let (own, mut expected) = (&batches[rank], Vec::new());
                let mut emit = |table: usize, bag: &[i64]| {
                    let sum: f32 = bag.iter().map(|&id| rows[table][id as usize]).sum();
                    expected.extend(std::iter::repeat_n(sum, tables[table].columns));
                };
                if step % 2 == 0 {
                    for sample in 0..own[0].len() {
                        own.iter().enumerate().for_each(|(table, bags)| emit(table, &bags[sample]));
                    }
                } else {
                    for (table, bags) in own.iter().enumerate() {
                        bags.concat().iter().for_each(|&id| emit(table, &[id]));
                    }
                }
                let found: Vec<_> = outputs.iter().flat_map(|output| output.to_vec()).collect();
                assert_eq!(found, expected, "seed {seed}, step {step}");

                count_down(&mut engine, &call);
                for (table, bags) in batches.iter().flat_map(|batch| batch.iter().enumerate()) {
                    bags.concat().iter().for_each(|&id| rows[table][id as usize] -= 1.0);
                }
            }
        });
    }
}

fn random_bags(random: &mut SmallRng, tables: &[Table]) -> Bags {
    let samples = random.random_range(0..6);
    let mut bag =
        |rows| Vec::from_iter((0..random.random_range(0..5)).map(|_| random.random_range(0..rows)));
    tables.iter().map(|table| (0..samples).map(|_| bag(table.rows as i64)).collect()).collect()
}

#[test]
fn ids_past_32_bits_reach_their_own_rows() {
    const EDGE: i64 = 1 << 32;
    let huge = table("huge", 2 * EDGE as usize + 9, 1, Optimizer::Sgd);
    let band = |rows, rank| Band {
        rows,
        tiles: vec![Tile { columns: 0..1, owner: Owner::Rank(rank), device: Device::Cuda }],
    };
    let layout = Layout::trusted(vec![band(0..7, 0), band(7..huge.rows, 1)]);
    run(2, |rank, wire| {
        let mut setup = setup(
            std::slice::from_ref(&huge),
            &[collection(1, "sequence")],
            std::slice::from_ref(&layout),
        );
        // So the tiles are never filled, and take no memory but the rows touched.
        setup.given_weights = vec![true];
        let mut engine = Rank::new(rank, wire, setup).engine;
        let (call, _) =
            look_up(&mut engine, 0, &vec![vec![vec![EDGE + 8, 2 * EDGE + 8, EDGE + 8]]]).unwrap();
        count_down(&mut engine, &call);
        let (_, rows) =
            look_up(&mut engine, 0, &vec![vec![vec![8, EDGE + 8, 2 * EDGE + 8]]]).unwrap();
        assert_eq!(*rows[0], [0.0, -4.0, -2.0]);
    });
}

#[test]
fn a_store_that_fails_in_a_look_up_fails_it_on_every_rank() {
    let tables = [table("t", 4, 2, Optimizer::Sgd)];
    let layout = Layout::whole(
        crate::layout::Rect { rows: 0..4, columns: 0..2 },
        Owner::Rank(1),
        Device::Cuda,
    );
    run(3, |rank, wire| {
        let mut me = Rank::new(
            rank,
            wire,
            setup(&tables, &[collection(1, "sum")], std::slice::from_ref(&layout)),
        );
        me.fuse.light((rank == 1).then_some(0));
        let error = look_up(&mut me.engine, 0, &vec![vec![vec![3]]]).err().unwrap();
        assert_eq!(error.to_string(), "on rank 1, the fuse blew.");
        assert!(look_up(&mut me.engine, 0, &vec![vec![vec![3]]]).is_ok());
    });
}
