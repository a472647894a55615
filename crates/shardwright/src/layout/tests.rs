use proptest::prelude::*;
use rand::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::error::{Error, Result};
use crate::table::Optimizer;
use crate::testing::{random_layout, recipe_json, seeded, table};

const WORLD: World = World { size: 3, ranks_per_host: 2 };

fn resolve(json: &Value, rows: usize, columns: usize) -> Result<Layout> {
    let table = table("t", rows, columns, Optimizer::Sgd);
    Recipe::from_json(json, &table)?.resolve(&table, WORLD, Device::Cpu)
}

fn covers_exactly(layout: &Layout, rows: usize, columns: usize) -> bool {
    let mut counts = vec![0; rows * columns];
    for (band, tile) in layout.tiles() {
        assert!(!band.rows.is_empty() && !tile.columns.is_empty());
        for row in band.rows.clone() {
            counts[row * columns..][tile.columns.clone()].iter_mut().for_each(|count| *count += 1);
        }
    }
    counts.iter().all(|&count| count == 1)
}

#[test]
fn every_recipe_covers_tables_smaller_and_larger_than_the_world() {
    let recipes = [
        json!({"table_wise": {"rank": 2}}),
        json!({"row_wise": {}}),
        json!({"column_wise": {"ranks": [1, 1, 0, 2]}}),
        json!({"data_parallel": {}}),
        json!({"table_row_wise": {"host_index": 1}}),
        json!({"grid_shard": {"host_indexes": [1, 0]}}),
    ];
    for recipe in &recipes {
        for (rows, columns) in [(1, 1), (2, 3), (10, 7)] {
            assert!(covers_exactly(&resolve(recipe, rows, columns).unwrap(), rows, columns));
        }
    }
}

#[test]
fn a_bad_layout_is_refused_with_its_cause() {
    let band = |rows: [i64; 2], columns: [i64; 2], rank: Value| json!({"rows": rows, "tiles": [{"columns": columns, "rank": rank}]});
    let rows = |rows| band(rows, [0, 4], json!(0));
    let split = json!([{"columns": [0, 2], "rank": "replicated"}, {"columns": [2, 4], "rank": 0}]);
    let cases = [
        (json!({"bands": []}), "gap: no tile holds rows 0..10"),
        (json!({"bands": [rows([0, 3]), rows([5, 10])]}), "gap: no tile holds rows 3..5"),
        (json!({"bands": [rows([0, 6]), rows([4, 10])]}), "overlap: two tiles hold rows 4..6"),
        (json!({"bands": [rows([-1, 10])]}), "outside the table's rows 0..10"),
        (json!({"bands": [band([0, 10], [0, 3], json!(0))]}), "columns 3..4 of rows 0..10"),
        (json!({"bands": [band([0, 10], [0, 4], json!(-1))]}), "rank -1, which does not exist"),
        (json!({"bands": [{"rows": [0, 10], "tiles": split}]}), "replicates only some columns"),
        (json!({"row_wise": {"ranks": [0, 3], "sizes": [10, 0]}}), "rank 3, which does not exist"),
        (json!({"row_wise": {"ranks": []}}), "has no ranks"),
        (json!({"row_wise": {"sizes": [5, 5]}}), "2 sizes for 3 ranks"),
        (json!({"row_wise": {"sizes": [11, -1, 0]}}), "negative size"),
        (json!({"column_wise": {"sizes": [i64::MAX, i64::MAX, 6]}}), "table has 4 columns"),
        (json!({"column_wise": {"devices": "tpu"}}), "a device"),
        (json!({"grid_shard": {"host_indexes": [2]}}), "host 2, which does not exist"),
    ];
    for (recipe, cause) in cases {
        let Err(Error::Plan(message)) = resolve(&recipe, 10, 4) else { panic!("{recipe} passed") };
        assert!(message.contains("table \"t\"") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_plan_file_of_another_version_or_form_is_refused() {
    let twice =
        r#"{"version": 1, "tables": [{"name": "a", "bands": []}, {"name": "a", "bands": []}]}"#;
    let cases = [(r#"{"version": 2}"#, "version 2"), ("[", "not a plan"), (twice, "two layouts")];
    for (text, cause) in cases {
        assert!(PlanFile::from_json(text).unwrap_err().to_string().contains(cause));
    }
}

fn rects() -> impl Strategy<Value = Vec<Rect>> {
    let range = || (0..12_usize, 0..6_usize).prop_map(|(start, length)| start..start + length);
    prop::collection::vec(
        (range(), range()).prop_map(|(rows, columns)| Rect { rows, columns }),
        0..8,
    )
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_layout_survives_json(seed: u64) {
        let table = table("t", 30, 9, Optimizer::Sgd);
        let layout = random_layout(&mut SmallRng::seed_from_u64(seed), &table, WORLD.size);
        let file = PlanFile::new([("t", &layout)]);
        prop_assert_eq!(PlanFile::from_json(&file.to_json()), Ok(file));
        prop_assert_eq!(resolve(&recipe_json(&layout), 30, 9), Ok(layout));
    }

    #[test]
    fn bands_are_accepted_exactly_when_they_cover_the_table(
        bands in prop::collection::vec((0..4_usize, 0..5_usize), 0..4),
    ) {
        let tiles = json!([{"columns": [0, 1], "rank": 0}]);
        let drafts = Vec::from_iter(bands.iter().map(|rows| json!({"rows": rows, "tiles": tiles})));
        let holders = |row| bands.iter().filter(|(start, end)| (*start..*end).contains(&row)).count();
        let valid = bands.iter().all(|(start, end)| start <= end) && [0, 1, 2, 3].map(holders) == [1, 1, 1, 0];
        prop_assert_eq!(resolve(&json!({"bands": drafts}), 3, 1).is_ok(), valid);
    }

    #[test]
    fn intersections_match_a_search_of_every_element(left in rects(), right in rects()) {
        let elements = |rect: &Rect| {
            let columns = rect.columns.clone();
            rect.rows.clone().flat_map(move |row| columns.clone().map(move |column| (row, column)))
        };
        let mut expected = Vec::new();
        for (i, a) in left.iter().enumerate() {
            for (j, b) in right.iter().enumerate() {
                let shared = elements(a).filter(|element| elements(b).any(|other| other == *element));
                expected.extend(shared.map(|element| (i, j, element)));
            }
        }
        let mut found = Vec::new();
        for (i, j, shared) in intersections(&left, &right) {
            prop_assert!(shared.elements() > 0);
            found.extend(elements(&shared).map(|element| (i, j, element)));
        }
        found.sort_unstable();
        prop_assert_eq!(found, expected);
    }
}
