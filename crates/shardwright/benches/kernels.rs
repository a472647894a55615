//! The kernels and the routing alone, on one thread, beside what the memory bus gives that thread.
//!
//! Sizes are the standard workload's, and every sample has fresh ids. An argument is the ids in a
//! bag. Throughput counts the bytes of table rows once, though an update also writes them back.

use std::hint::black_box;
use std::sync::Arc;

use divan::Bencher;
use divan::counter::{BytesCount, ItemsCount};
use rand::prelude::*;
use serde_json::json;
use shardwright::internal::*;

const TABLES: usize = 8;
const ROWS: usize = 500_000;
const COLUMNS: usize = 64;
const SAMPLES: usize = 2048;
const ROW_BYTES: usize = COLUMNS * size_of::<f32>();
const BAG_LENGTHS: [usize; 2] = [1, 20];

fn main() {
    divan::Divan::default().sample_count(30).sample_size(1).config_with_args().main();
}

fn tables(optimizer: Optimizer) -> Arc<[Table]> {
    let table = |index| Table {
        name: format!("t{index}"),
        stream: String::new(),
        rows: ROWS,
        columns: COLUMNS,
        element_type: ElementType::Float32,
        optimizer,
        initial_range: (0.0, 0.0),
        initial_state: 0.0,
    };
    (0..TABLES).map(table).collect()
}

fn strip(table: usize) -> Strip {
    Strip { table, columns: 0..COLUMNS }
}

fn filled_store(tables: &Arc<[Table]>) -> MappedStore {
    let mut store = MappedStore::new(tables.clone(), VectorPath::from_environment().unwrap());
    let ones = vec![1.0_f32; ROWS * COLUMNS];
    for (index, table) in tables.iter().enumerate() {
        store
            .hold(index, &[Holding { columns: 0..COLUMNS, rows: Vec::from([0..ROWS; 1]) }])
            .unwrap();
        for (array, spec) in table.arrays().iter().enumerate() {
            let area = Area {
                strip: strip(index),
                array,
                rect: Rect { rows: 0..ROWS, columns: 0..COLUMNS },
            };
            let values = Matrix::new(bytemuck::cast_slice(&ones), ROWS, spec.row_bytes(COLUMNS));
            store.write_rows(&area, values).unwrap();
        }
    }
    store
}

/// Makes the ids of all tables for one step, and new ones at each call.
fn fresh_ids(bag_length: usize) -> impl FnMut() -> Vec<u32> {
    let mut random = SmallRng::seed_from_u64(0);
    move || {
        (0..TABLES * SAMPLES * bag_length).map(|_| random.random_range(0..ROWS as u32)).collect()
    }
}

fn bag_ends(bag_length: usize) -> Vec<u32> {
    (1..=SAMPLES).map(|bag| (bag * bag_length) as u32).collect()
}

fn bags_by_table<'a>(ids: &'a [u32], ends: &'a [u32]) -> impl Iterator<Item = Bags<'a>> {
    ids.chunks(ids.len() / TABLES).map(|ids| Bags { ids, ends: Some(ends), weights: None })
}

fn row_bytes_touched(bag_length: usize) -> BytesCount {
    BytesCount::new(TABLES * SAMPLES * bag_length * ROW_BYTES)
}

/// The limits: a gigabyte on huge pages, touched once in each cache line, with no arithmetic.
#[divan::bench_group]
mod memory_bus {
    use super::*;

    fn gigabyte() -> Buffer<u64> {
        Buffer::collect(1 << 27, 0..)
    }

    #[divan::bench]
    fn read(bencher: Bencher) {
        let words = gigabyte();
        let bencher = bencher.counter(BytesCount::of_slice(&words[..]));
        bencher.bench_local(|| words.iter().step_by(8).fold(0, |all, word| all ^ word));
    }

    #[divan::bench(args = BAG_LENGTHS)]
    fn read_random_rows(bencher: Bencher, bag_length: usize) {
        let (words, bencher) = (gigabyte(), bencher.counter(row_bytes_touched(bag_length)));
        let (rows, _) = words.as_chunks::<{ ROW_BYTES / 8 }>();
        bencher.with_inputs(fresh_ids(bag_length)).bench_local_refs(|ids| {
            let by_table = ids.chunks(ids.len() / TABLES).zip(rows.chunks(ROWS));
            let touched =
                by_table.flat_map(|(ids, table)| ids.iter().map(|&id| &table[id as usize]));
            touched.fold(0, |all, row| all ^ row[0] ^ row[8] ^ row[16] ^ row[24])
        });
    }

    #[divan::bench]
    fn read_and_write_back(bencher: Bencher) {
        let mut words = gigabyte();
        let bencher = bencher.counter(BytesCount::of_slice(&words[..]));
        bencher.bench_local(|| black_box(&mut words).iter_mut().step_by(8).for_each(|w| *w += 1));
    }
}

#[divan::bench(args = BAG_LENGTHS)]
fn pool(bencher: Bencher, bag_length: usize) {
    let (store, ends) = (filled_store(&tables(Optimizer::Sgd)), bag_ends(bag_length));
    let mut pooled = Buffer::new(SAMPLES * TABLES * COLUMNS);
    let bencher = bencher.counter(row_bytes_touched(bag_length));
    bencher.with_inputs(fresh_ids(bag_length)).bench_local_refs(|ids| {
        let outputs = MatrixMut::new(&mut pooled, SAMPLES, TABLES * COLUMNS);
        let outputs = outputs.split_columns([COLUMNS; TABLES].into_iter());
        let lookups =
            bags_by_table(ids, &ends).zip(outputs).enumerate().map(|(table, (bags, output))| {
                Lookup { strip: strip(table), base: 0, bags, output, targets: None }
            });
        store.lookup(&mut Vec::from_iter(lookups)).unwrap();
    });
}

fn gradients<'a>(ids: &'a [u32], ends: &'a [u32], values: &'a [f32]) -> Vec<Gradient<'a>> {
    let all = Matrix::new(values, SAMPLES, TABLES * COLUMNS);
    let gradient = |(table, bags)| {
        let gradients = all.with_columns(table * COLUMNS..(table + 1) * COLUMNS);
        Gradient::new(&[Part { bags, gradients, rows: None, scales: None }], COLUMNS)
    };
    bags_by_table(ids, ends).enumerate().map(gradient).collect()
}

#[divan::bench(args = BAG_LENGTHS)]
fn group_by_row(bencher: Bencher, bag_length: usize) {
    let (ends, values) = (bag_ends(bag_length), vec![1e-3; SAMPLES * TABLES * COLUMNS]);
    let bencher = bencher.counter(ItemsCount::new(TABLES * SAMPLES * bag_length));
    bencher
        .with_inputs(fresh_ids(bag_length))
        .bench_local_refs(|ids| gradients(ids, &ends, &values).len());
}

fn group_and_update(bencher: Bencher, optimizer: Optimizer, bag_length: usize) {
    let (tables, ends) = (tables(optimizer), bag_ends(bag_length));
    let (mut store, values) = (filled_store(&tables), vec![1e-3; SAMPLES * TABLES * COLUMNS]);
    let settings =
        Hyperparameters { lr: 0.01, eps: 1e-8, betas: (0.9, 0.99), ..Default::default() };
    let rule = Rule::new(&tables[0], &settings, 1, 1);
    let bencher = bencher.counter(row_bytes_touched(bag_length));
    bencher.with_inputs(fresh_ids(bag_length)).bench_local_refs(|ids| {
        let updates =
            gradients(ids, &ends, &values).into_iter().enumerate().map(|(table, gradient)| {
                Update { strip: strip(table), base: 0, gradient, rule, norms: None }
            });
        store.update(&Vec::from_iter(updates)).unwrap();
    });
}

#[divan::bench(args = BAG_LENGTHS)]
fn update_sgd(bencher: Bencher, bag_length: usize) {
    group_and_update(bencher, Optimizer::Sgd, bag_length);
}

#[divan::bench(args = BAG_LENGTHS)]
fn update_row_wise_adagrad(bencher: Bencher, bag_length: usize) {
    group_and_update(bencher, Optimizer::RowWiseAdagrad, bag_length);
}

/// Checks a batch and splits it over this many bands.
#[divan::bench(args = BAG_LENGTHS, consts = [1, 2, 64])]
fn route<const BANDS: usize>(bencher: Bencher, bag_length: usize) {
    let tables = tables(Optimizer::Sgd);
    let recipe = Recipe::from_json(&json!({"row_wise": {}}), &tables[0]).unwrap();
    let layout =
        recipe.resolve(&tables[0], World { size: BANDS, ranks_per_host: 1 }, Device::Cpu).unwrap();
    let routes = Vec::from_iter((0..TABLES).map(|_| Routes::new(&layout, BANDS)));
    let keys = Vec::from_iter(tables.iter().map(|table| table.name.clone()));
    let features = (0..TABLES).map(|t| json!({"name": keys[t], "table": t, "pooling": "sum"}));
    let collection = json!({"name": "", "weighted": false, "features": Vec::from_iter(features)});
    let collection: Collection = serde_json::from_value(collection).unwrap();
    let lengths = vec![bag_length as i32; TABLES * SAMPLES];

    let bencher = bencher.counter(ItemsCount::new(TABLES * SAMPLES * bag_length));
    bencher.with_inputs(fresh_ids(bag_length)).bench_local_refs(|ids| {
        let (values, lengths) =
            (Integers::I32(bytemuck::cast_slice(ids)), Some(Integers::I32(&lengths)));
        let raw =
            RawBatch { keys: &keys, values, lengths, offsets: None, weights: None, stride: None };
        let batch = Batch::new(&raw, &collection, &tables, OnBadId::Raise, 0).unwrap();
        black_box(Call::new(batch, &collection, &tables, false).routed(&routes, 0, 0));
    });
}
