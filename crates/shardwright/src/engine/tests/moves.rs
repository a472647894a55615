//! Random moves with failures injected: no value is ever lost, and no row is kept without need.

use std::collections::BTreeSet;

use rand::prelude::*;

use super::job::{Rank, run, setup};
use crate::digest::digest;
use crate::engine::{Pace, Piece, Progress};
use crate::error::{Error, Result};
use crate::layout::{Layout, Rect};
use crate::memory::MatrixMut;
use crate::table::Table;
use crate::testing::{random_plan, random_tables, recipe_json};

/// Bytes that tell every value of every array apart.
fn marks(tables: &[Table], (table, array): (usize, usize), rect: &Rect) -> Vec<u8> {
    let bytes = tables[table].arrays()[array].cell_bytes();
    let places = rect.rows.clone().flat_map(|row| rect.columns.clone().map(move |c| (row, c)));
    places
        .flat_map(|at| digest(&(table, array, at)).to_le_bytes().into_iter().take(bytes))
        .collect()
}

impl Rank {
    fn arrays(&self) -> Vec<(usize, usize)> {
        let tables = self.engine.tables().iter().enumerate();
        tables.flat_map(|(index, t)| (0..t.arrays().len()).map(move |a| (index, a))).collect()
    }

    fn mark(&mut self) {
        for (table, array) in self.arrays() {
            let areas = self.engine.local_areas(table, array);
            let values =
                areas.iter().map(|(_, a)| marks(self.engine.tables(), (table, array), &a.rect));
            let values: Vec<_> = values.collect();
            let piece = |((_, area), bytes): (&(_, crate::store::Area), _)| Piece {
                rect: area.rect.clone(),
                bytes,
            };
            let pieces: Vec<_> =
                areas.iter().zip(values.iter().map(Vec::as_slice)).map(piece).collect();
            self.engine.load(table, array, &pieces).unwrap();
        }
    }

    fn assert_intact(&self) {
        let mut needed = BTreeSet::new();
        for (table, array) in self.arrays() {
            for (device, area) in self.engine.local_areas(table, array) {
                let expected = marks(self.engine.tables(), (table, array), &area.rect);
                let (mut found, rows) = (vec![0; expected.len()], area.rect.rows.len());
                let into = MatrixMut::new(&mut found, rows, expected.len() / rows);
                self.engine.stores.get(device).unwrap().read_rows(&area, into).unwrap();
                assert_eq!(found, expected);
                let columns = (area.strip.columns.start, area.strip.columns.end);
                needed.extend(area.rect.rows.map(|row| (device, table, columns, row)));
            }
        }
        let mut held = BTreeSet::new();
        for (&(device, table), holdings) in self.ledger.lock().unwrap().iter() {
            for holding in holdings {
                let columns = (holding.columns.start, holding.columns.end);
                held.extend(
                    holding.rows.iter().cloned().flatten().map(|r| (device, table, columns, r)),
                );
            }
        }
        assert_eq!(held, needed);
    }

    fn plan(&self) -> Vec<Layout> {
        self.engine.plan.layouts.clone()
    }

    fn move_to(&mut self, plan: &[Layout], pace: Pace) -> Result<Progress> {
        let recipes = plan.iter().map(|layout| Some(recipe_json(layout))).collect();
        let mut progress = self.engine.begin_move(Ok((recipes, pace)))?;
        while progress.slices_done < progress.slices {
            progress = self.engine.advance_move(&|_| ())?;
        }
        Ok(progress)
    }

    /// Fails `victim`'s store call number `calls`, and checks all that is promised after it.
    /// Returns the error and the plan reached, for ranks to compare.
    fn move_with_fault(
        &mut self,
        plan: &[Layout],
        pace: Pace,
        (victim, calls): (usize, usize),
    ) -> Option<(String, Vec<Layout>)> {
        let before = self.plan();
        self.fuse.light((self.engine.rank() == victim).then_some(calls));
        let outcome = self.move_to(plan, pace);
        let unspent = self.fuse.light(None);
        assert!(self.engine.rank() != victim || unspent == outcome.is_ok());
        self.assert_intact();

        let fault = outcome.err().map(|error| {
            let Error::Reshard(message) = error else { panic!("{error:?}") };
            let named =
                self.engine.world.size == 1 || message.contains(&format!("on rank {victim},"));
            assert!(named && message.contains("the fuse blew"), "{message}");
            let reached = self.plan();
            assert!(pace != Pace::Slices(1) || reached == before);
            self.move_to(plan, Pace::Slices(1)).unwrap();
            self.assert_intact();
            (message, reached)
        });
        assert_eq!(self.plan(), plan);
        fault
    }
}

fn job<T: Send + PartialEq + std::fmt::Debug>(
    seed: u64,
    size: usize,
    script: impl Fn(&mut Rank, &[Table], &mut SmallRng) -> T + Sync,
) -> T {
    let mut results = run(size, |rank, wire| {
        let random = &mut SmallRng::seed_from_u64(seed);
        let tables = random_tables(random);
        let mut rank =
            Rank::new(rank, wire, setup(&tables, &[], &random_plan(random, &tables, size)));
        rank.mark();
        script(&mut rank, &tables, random)
    });
    assert!(results.iter().all(|result| *result == results[0]), "seed {seed}: {results:?}");
    results.swap_remove(0)
}

#[test]
fn thousands_of_random_moves_survive_a_random_failure_on_up_to_64_ranks() {
    let sizes = [(1, 10), (2, 30), (3, 30), (4, 20), (7, 12), (16, 5), (33, 2), (64, 2)];
    let mut faults = 0;
    for (size, seed) in sizes.into_iter().flat_map(|(size, jobs)| (0..jobs).map(move |j| (size, j)))
    {
        let outcomes = job(seed * 100 + size as u64, size, |rank, tables, random| {
            let moves = (0..20).map(|_| {
                let plan = random_plan(random, tables, size);
                // The budget is small enough that transfers are cut into many parcels.
                let paces = [Pace::Slices(1), Pace::Slices(3), Pace::MaxExtraBytes(4000)];
                let owner = plan[0].bands()[0].tiles[0].owner;
                let fault =
                    (owner.nearest(random.random_range(0..size)), random.random_range(0..8));
                rank.move_with_fault(&plan, *paces.choose(random).unwrap(), fault)
            });
            moves.collect::<Vec<_>>()
        });
        faults += outcomes.iter().flatten().count();
    }
    assert!(faults > 1000, "only {faults} of the moves met their failure");
}

#[test]
fn a_failure_at_every_store_call_of_every_slice_on_each_rank_loses_nothing() {
    let mut messages = String::new();
    for (seed, slices) in (0..8).flat_map(|seed| [(seed, 1), (seed, 3)]) {
        let faults = job(seed, 3, |rank, tables, random| {
            let (old, new, mut faults) = (rank.plan(), random_plan(random, tables, 3), Vec::new());
            for victim in 0..3 {
                for calls in 0.. {
                    let fault = rank.move_with_fault(&new, Pace::Slices(slices), (victim, calls));
                    rank.move_to(&old, Pace::Slices(1)).unwrap();
                    let Some(fault) = fault else { break };
                    faults.push(fault);
                }
            }
            faults
        });
        messages.extend(faults.into_iter().map(|(message, _)| message));
    }
    for outcome in ["has not changed", "after 1 of 3 slices", "after 2 of 3 slices"] {
        assert!(messages.contains(outcome));
    }
}

#[test]
fn ranks_that_outlive_a_peer_keep_their_tiles_and_refuse_later_calls() {
    run(3, |rank, wire| {
        let random = &mut SmallRng::seed_from_u64(5);
        let tables = random_tables(random);
        let [old, new] = [(); 2].map(|()| random_plan(random, &tables, 3));
        let mut me = Rank::new(rank, wire, setup(&tables, &[], &old));
        me.mark();
        let recipes = new.iter().map(|layout| Some(recipe_json(layout))).collect();
        me.engine.begin_move(Ok((recipes, Pace::Slices(2)))).unwrap();
        me.engine.advance_move(&|_| ()).unwrap();
        if rank != 1 {
            let error = me.engine.advance_move(&|_| ()).unwrap_err();
            assert!(error.to_string().contains("during slice 2 of 2 of a reshard"), "{error}");
            me.assert_intact();
            assert!(matches!(me.engine.agree("anything", Ok(0)), Err(Error::Lost(_))));
        }
    });
}
