use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use proptest::prelude::*;
use rand::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::layout::{Layout, Rect};
use crate::route::Pooling;
use crate::table::{ElementType, Table};
use crate::testing::{random_layout, random_tables, seeded};

/// Tells every byte of every array from its neighbours.
fn byte(table: usize, array: usize, row: usize, column: usize) -> u8 {
    crate::digest::digest(&(table, array, row, column)) as u8
}

fn bytes_of(table: usize, array: usize, cells: &Rect, cell_bytes: usize) -> Vec<u8> {
    let columns = cells.columns.start * cell_bytes..cells.columns.end * cell_bytes;
    let row = |row| columns.clone().map(move |column| byte(table, array, row, column));
    cells.rows.clone().flat_map(row).collect()
}

/// Saves tables under random layouts, as `world_size` ranks would.
fn save(folder: &Path, tables: &[Table], world_size: usize, random: &mut SmallRng) {
    let (mut saved, mut by_file) = (Vec::new(), vec![Vec::new(); world_size]);
    for (index, table) in tables.iter().enumerate() {
        let layout: Layout = random_layout(random, table, world_size);
        let (key, features) = (format!("{}.weight", table.name), vec![table.name.clone()]);
        let usage = Usage { key, features, pooling: Pooling::Sum, weighted: false };
        saved.push(SavedTable::new(table, usage, 3, &layout));
        for array in 0..table.arrays().len() {
            for piece in saved[index].pieces((index, world_size), &layout, array) {
                let cell_bytes = piece.tensor.bytes() / piece.cells.elements();
                let bytes = bytes_of(index, array, &piece.cells, cell_bytes);
                by_file[piece.file].push((piece.tensor, bytes));
            }
        }
    }
    let staging = Staging::begin(folder).unwrap();
    let mut manifest = Manifest::new(saved, BTreeMap::new());
    for (rank, tensors) in by_file.into_iter().enumerate() {
        let path = Staging::file_name(staging.id, rank);
        let specs = tensors.iter().map(|(spec, _)| spec.clone()).collect();
        let mut writer = TensorWriter::create(&folder.join(&path), specs, None).unwrap();
        for (spec, bytes) in tensors {
            bytes.chunks(50_001).try_for_each(|part| writer.append(&spec.name, part)).unwrap();
        }
        let (bytes, checksum) = writer.finish().unwrap();
        manifest.files.push(FileEntry { path, bytes, checksum });
    }
    staging.commit(&manifest).unwrap();
}

fn within(length: usize, random: &mut SmallRng) -> std::ops::Range<usize> {
    let start = random.random_range(0..length);
    start..random.random_range(start + 1..=length)
}

#[test]
fn any_rectangle_of_a_checkpoint_or_its_export_reads_back() {
    let (mut random, folder) = (SmallRng::seed_from_u64(1), tempfile::tempdir().unwrap());
    for round in 0..12 {
        let mut tables = random_tables(&mut random);
        tables[0].rows *= 200; // Several blocks.
        save(folder.path(), &tables, 1 + round % 4, &mut random);
        let saved = Checkpoint::open(folder.path()).unwrap();
        let export = saved.export(&folder.path().join("whole.safetensors"), None).unwrap();
        assert!(safetensors::SafeTensors::deserialize(&fs::read(&export).unwrap()).is_ok());

        for checkpoint in [saved, Checkpoint::open(&export).unwrap()] {
            checkpoint.verify().unwrap();
            for (index, table) in checkpoint.manifest.tables.iter().enumerate() {
                for (array, spec) in table.table().arrays().iter().enumerate() {
                    let columns = spec.cells(&within(table.columns, &mut random));
                    let wanted = Rect { rows: within(table.rows, &mut random), columns };
                    let (pieces, mut seen) = (checkpoint.pieces(index, array), BTreeMap::new());
                    let wanted = std::slice::from_ref(&wanted);
                    for block in checkpoint.blocks(&pieces, wanted).unwrap() {
                        block.check(&mut Vec::new()).unwrap();
                        let read = block.read(&mut Vec::new(), |_, part, rows| {
                            let found: Vec<_> =
                                (0..rows.rows()).flat_map(|r| rows.row(r)).copied().collect();
                            let cell_bytes = found.len() / part.elements();
                            assert_eq!(found, bytes_of(index, array, &part, cell_bytes));
                            for row in part.rows {
                                seen.extend(part.columns.clone().map(|column| ((row, column), ())));
                            }
                            Ok(())
                        });
                        read.unwrap();
                    }
                    assert_eq!(seen.len(), wanted[0].elements());
                }
            }
        }
    }
}

/// Puts something odd in the place of a random part of the JSON.
fn spoil(json: &mut Value, random: &mut SmallRng) {
    let mut children: Vec<&mut Value> = match json {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    if !children.is_empty() && random.random_bool(0.93) {
        let index = random.random_range(0..children.len());
        return spoil(children[index], random);
    }
    let odd = json!([
        0,
        1,
        2,
        7,
        -1,
        1_u64 << 31,
        1_u64 << 43,
        i64::MAX,
        u64::MAX,
        i64::MIN,
        0.5,
        null,
        "",
        "0",
        "/",
        "..",
        "é",
        "replicated",
        "adam",
        "float16",
        "int4",
        "F16",
        "F4",
        [],
        [0],
        [1, 0],
        {}
    ]);
    *json = odd.as_array().unwrap().choose(random).unwrap().clone();
}

/// With a right checksum, so that the damage reaches all that comes after that check.
fn resealed(json: &Value) -> String {
    let mut text = json.to_string();
    if text.split_once("\"checksum\":\"").is_some_and(|(_, rest)| rest.find('"') == Some(16)) {
        seal::seal(&mut text);
    }
    text
}

/// Does all that can be done with a checkpoint. Any of it may fail, but none may panic.
fn exercise(path: &Path) -> bool {
    for table in crate::Tables::open(path).iter().flat_map(crate::Tables::iter) {
        let ids = [0, table.rows() as i64 - 1];
        table.sequence(&ids, &mut vec![0.0; 2 * table.columns()]).unwrap();
    }
    Checkpoint::open(path).is_ok_and(|checkpoint| {
        checkpoint.describe();
        let out = path.with_extension("out");
        drop(checkpoint.export(&out, Some(ElementType::Int4))); // Random bytes may be a NaN.
        let exported = checkpoint.export(&out, None);
        checkpoint.verify().is_ok() && exported.is_ok()
    })
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn a_damaged_manifest_or_header_is_refused_and_never_panics(seed: u64) {
        let (random, folder) = (&mut SmallRng::seed_from_u64(seed), tempfile::tempdir().unwrap());
        let root = folder.path().join("saved");
        save(&root, &random_tables(random), 2, random);
        let export = Checkpoint::open(&root).unwrap().export(folder.path(), None).unwrap();
        prop_assert!(exercise(&root) && exercise(&export));
        let (manifest, file) = (fs::read(root.join("manifest.json")).unwrap(), fs::read(&export).unwrap());
        let (header, data) = file[8..].split_at(u64::from_le_bytes(file[..8].try_into().unwrap()) as usize);

        for _ in 0..150 {
            let mut bytes = manifest.clone();
            let place = random.random_range(0..bytes.len());
            match random.random_range(0..3) {
                0 => bytes.truncate(place),
                1 => bytes[place] ^= 1 << random.random_range(0..8),
                _ => bytes.insert(place, random.random()),
            }
            fs::write(root.join("manifest.json"), bytes).unwrap();
            prop_assert!(Checkpoint::open(&root).is_err());

            let mut json = serde_json::from_slice(&manifest).unwrap();
            spoil(&mut json, random);
            fs::write(root.join("manifest.json"), resealed(&json)).unwrap();
            exercise(&root);

            let mut json = serde_json::from_slice(header).unwrap();
            spoil(&mut json, random);
            let text = resealed(&json);
            let length = (text.len() as u64).to_le_bytes();
            fs::write(&export, [&length, text.as_bytes(), data].concat()).unwrap();
            exercise(&export);
        }
    }
}
