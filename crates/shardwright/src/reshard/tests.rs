//! Schedules, checked value by value against a plain map of who holds what.

use std::collections::HashSet;

use proptest::prelude::*;
use rand::prelude::*;

use super::transfer::{Place, Transfer};
use super::*;
use crate::layout::{Device, Layout, Recipe, World};
use crate::table::{Extent, Table};
use crate::testing::{random_plan, random_tables, recipe_json, seeded};

/// One copy of one value: its place's rank, device and columns, then its array, row and column.
type Copy = ((usize, Device, usize, usize), (usize, usize, usize));

fn copies(table: &Table, layout: &Layout, world_size: usize) -> HashSet<Copy> {
    let mut all = HashSet::new();
    for (band, tile) in layout.tiles() {
        for rank in tile.owner.ranks(world_size) {
            let place = (rank, tile.device, tile.columns.start, tile.columns.end);
            for (array, spec) in table.arrays().iter().enumerate() {
                let columns = if spec.extent == Extent::Row { 0..1 } else { tile.columns.clone() };
                for row in band.rows.clone() {
                    all.extend(columns.clone().map(|column| (place, (array, row, column))));
                }
            }
        }
    }
    all
}

fn copies_at(transfer: &Transfer, place: &Place) -> Vec<Copy> {
    let place = (place.rank, place.device, place.columns.start, place.columns.end);
    let row = |row| transfer.rect.columns.clone().map(move |c| (place, (transfer.array, row, c)));
    transfer.rect.rows.clone().flat_map(row).collect()
}

struct Case {
    tables: Vec<Table>,
    world_size: usize,
    old: Vec<Layout>,
    new: Vec<Layout>,
}

impl Case {
    fn new(seed: u64) -> Self {
        let random = &mut SmallRng::seed_from_u64(seed);
        let (tables, world_size) = (random_tables(random), random.random_range(1..=5));
        let [old, new] = [(); 2].map(|()| random_plan(random, &tables, world_size));
        Self { tables, world_size, old, new }
    }

    fn schedule(&self, slicing: Slicing) -> crate::error::Result<Schedule> {
        Schedule::new(&self.tables, &self.old, &self.new, self.world_size, slicing)
    }

    /// What each slice copies. It checks that every layout on the way is valid.
    fn sweep(&self, schedule: &Schedule) -> Vec<Vec<Transfer>> {
        let (mut layouts, mut slices) = (self.old.clone(), Vec::new());
        for done in 1..=schedule.slices() {
            let mut slice = Vec::new();
            for (index, next) in schedule.layouts_after(done) {
                let (table, world) =
                    (&self.tables[index], World { size: self.world_size, ranks_per_host: 1 });
                let recipe = Recipe::from_json(&recipe_json(&next), table).unwrap();
                assert_eq!(recipe.resolve(table, world, Device::Cpu).unwrap(), next);
                let all = transfers(index, table, &layouts[index], &next, self.world_size);
                slice.extend(all.into_iter().filter(|transfer| !transfer.stays()));
                layouts[index] = next;
            }
            slices.push(slice);
        }
        assert_eq!(layouts, self.new);
        slices
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_schedule_gives_each_new_tile_each_value_once_and_sends_none_that_could_stay(
        seed: u64,
        slices in prop::sample::select(&[1, 3, usize::MAX]),
    ) {
        let case = Case::new(seed);
        let moved = case.sweep(&case.schedule(Slicing::Count(slices)).unwrap()).concat();
        for (index, table) in case.tables.iter().enumerate() {
            let [old, new] = [&case.old, &case.new].map(|p| copies(table, &p[index], case.world_size));
            let on_rank: HashSet<_> = old.iter().map(|(place, value)| (place.0, *value)).collect();
            let mut delivered = HashSet::new();
            for transfer in moved.iter().filter(|transfer| transfer.table == index) {
                prop_assert!(copies_at(transfer, &transfer.from).iter().all(|copy| old.contains(copy)));
                for copy in copies_at(transfer, &transfer.to) {
                    prop_assert!(delivered.insert(copy), "{copy:?} arrives twice");
                    let was_here = on_rank.contains(&(transfer.to.rank, copy.1));
                    prop_assert_eq!(transfer.crosses_ranks(), !was_here);
                }
            }
            prop_assert_eq!(delivered, &new - &old);
        }
    }

    #[test]
    fn no_slice_exceeds_its_budget(seed: u64, budget in 0..3000_usize, for_each_rank: bool) {
        let case = Case::new(seed);
        let slicing = if for_each_rank { Slicing::BytesPerRank } else { Slicing::BytesInAll };
        let load = |slice: &[Transfer], bytes: fn(&Transfer) -> usize| {
            let of = |rank| slice.iter().filter(|t| t.to.rank == rank).map(bytes).sum::<usize>();
            let by_rank = (0..case.world_size).map(of);
            if for_each_rank { by_rank.max().unwrap() } else { by_rank.sum() }
        };
        let whole = case.sweep(&case.schedule(Slicing::Count(1)).unwrap()).concat();
        match case.schedule(slicing(budget)) {
            Ok(schedule) => for slice in case.sweep(&schedule) {
                prop_assert!(load(&slice, Transfer::bytes) <= budget);
            },
            Err(_) => prop_assert!(load(&whole, Transfer::row_bytes) > budget),
        }
    }

    #[test]
    fn a_table_whose_layout_stays_is_not_in_the_schedule(seed: u64) {
        let mut case = Case::new(seed);
        case.new[0] = case.old[0].clone();
        prop_assert!(case.schedule(Slicing::Count(2)).unwrap().tables().all(|table| table != 0));
    }
}
