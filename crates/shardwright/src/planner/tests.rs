use rand::prelude::*;

use super::*;
use crate::layout::Owner;
use crate::table::Optimizer;
use crate::testing::table;

fn plan_rows(rows: &[usize], pinned: Vec<Option<Layout>>, size: usize) -> Vec<Layout> {
    let tables: Vec<_> = rows.iter().map(|&rows| table("t", rows, 8, Optimizer::Sgd)).collect();
    let world = World { size, ranks_per_host: size };
    plan(&tables, &vec![1; rows.len()], pinned, world, Device::Cpu).unwrap()
}

fn owners(layout: &Layout) -> Vec<Owner> {
    layout.tiles().map(|(_, tile)| tile.owner).collect()
}

#[test]
fn a_huge_table_is_spread_a_tiny_one_replicated_and_others_stay_whole() {
    let layouts = plan_rows(&[9_000_000, 50_000, 50_000, 10], vec![None; 4], 2);
    let [first, second] = [0, 1].map(Owner::Rank);
    let expected = [vec![first, second], vec![first], vec![second], vec![Owner::Replicated]];
    assert_eq!(layouts.iter().map(owners).collect::<Vec<_>>(), expected);
}

#[test]
fn free_tables_make_room_for_a_pinned_one() {
    let pinned = plan_rows(&[1000, 1000], vec![None; 2], 2).swap_remove(0);
    let layouts = plan_rows(&[1000, 1000], vec![None, Some(pinned.clone())], 2);
    assert_eq!((owners(&layouts[0]), &layouts[1]), (vec![Owner::Rank(1)], &pinned));
}

#[test]
fn memory_and_ids_are_balanced_for_tables_of_any_sizes() {
    let random = &mut SmallRng::seed_from_u64(1);
    for _ in 0..300 {
        let (count, size) = (random.random_range(1..40), random.random_range(1..9));
        let rows = Vec::from_iter((0..count).map(|_| 100 << random.random_range(0..16)));
        let (mut memory, mut ids) = (vec![0.0; size], vec![0.0; size]);
        for (layout, &table_rows) in plan_rows(&rows, vec![None; count], size).iter().zip(&rows) {
            for (band, tile) in layout.tiles() {
                for rank in tile.owner.ranks(size) {
                    let copies = tile.owner.ranks(size).len();
                    memory[rank] += band.rows.len() as f64 / rows.iter().sum::<usize>() as f64;
                    ids[rank] += band.rows.len() as f64 / (table_rows * copies * count) as f64;
                }
            }
        }
        for loads in [memory, ids] {
            let peak = loads.iter().copied().fold(0.0, f64::max) * size as f64;
            assert!(peak < 1.3, "{rows:?} on {size} ranks: {loads:?}");
        }
    }
}
