//! A reshard, one slice at a time: stage, vote, send, vote, swap.
//!
//! Until the swap, a slice only writes to rows that the layout in force does not use. So whatever
//! fails before it, giving those rows back is all that it takes to undo the slice.

use serde::Deserialize;
use serde_json::Value;

use super::Engine;
use super::headroom::{CHECKED_DEVICES, bytes_by_rank};
use super::setup::agree_on_layouts;
use super::stats::Phase;
use crate::digest::digest;
use crate::error::{Error, Result, ensure};
use crate::layout::{Device, Layout, Recipe, TileCount};
use crate::peers::Operation;
use crate::reshard::{Courier, Ends, STAGING_BYTES, Schedule, Slicing, Whole, transfers};
use crate::route::Routes;
use crate::table::Table;

/// How a move is cut into slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pace {
    /// One slice is an atomic move.
    Slices(usize),
    /// The most memory that a rank may take beyond the larger of its before and after.
    MaxExtraBytes(usize),
    /// The most that a slice may copy, over all ranks.
    BytesPerStep(usize),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub slices: usize,
    pub slices_done: usize,
    /// Between ranks, so far.
    pub bytes_moved: usize,
    /// Those whose layout the move changes.
    pub tables: Vec<usize>,
}

pub(super) struct Move {
    schedule: Schedule,
    progress: Progress,
    staging_bytes: usize,
    /// For each of the checked devices, each rank's bytes before and after the whole move.
    held: [[Vec<usize>; 2]; CHECKED_DEVICES.len()],
}

/// All that a slice needs, so that nothing but a store or the transport can fail from here on.
struct Staged {
    courier: Courier,
    routes: Vec<Routes>,
    bytes_between_ranks: usize,
}

impl Engine {
    /// Collective. Schedules a move to the given recipes, as JSON. A table with none stays put.
    pub fn begin_move(&mut self, request: Result<(Vec<Option<Value>>, Pace)>) -> Result<Progress> {
        let pace = request.as_ref().map_or(Pace::Slices(1), |(_, pace)| *pace);
        let layouts = request.and_then(|(recipes, _)| self.resolve(&recipes));
        let general = self.operation("a reshard", Error::Reshard);
        let describe = &|fact| match fact {
            0 => (general.describe)(fact),
            _ => "its budget of bytes".to_owned(),
        };
        let facts = vec![self.identity, digest(&pace)];
        let operation = Operation { name: general.name.clone(), facts, describe, ..general };
        let layouts = agree_on_layouts(&mut self.peers, operation, &self.tables, layouts)?;

        // From here on every rank has the same input, so all reach the same verdict unaided.
        let (slicing, staging_bytes) = match pace {
            Pace::Slices(count) => (Slicing::Count(count), STAGING_BYTES),
            Pace::BytesPerStep(bytes) => (Slicing::BytesInAll(bytes), STAGING_BYTES),
            Pace::MaxExtraBytes(bytes) => {
                let staging_bytes = STAGING_BYTES.min(bytes / 4);
                (Slicing::BytesPerRank(bytes - staging_bytes), staging_bytes)
            }
        };
        let (old, size) = (&self.plan.layouts, self.world.size);
        let schedule = Schedule::new(&self.tables, old, &layouts, size, slicing)?;
        let (slices, tables) = (schedule.slices(), schedule.tables().collect());
        let progress = Progress { slices, tables, ..Progress::default() };
        let held = CHECKED_DEVICES.map(|device| {
            [old, &layouts].map(|layouts| bytes_by_rank(&self.tables, layouts, size, device))
        });
        self.moving = Some(Move { schedule, progress: progress.clone(), staging_bytes, held });
        Ok(progress)
    }

    /// Collective. Moves the next slice, and calls `show` with the fraction of it that is done.
    /// After any error but a mismatched call, the move is over, at the layout reached.
    pub fn advance_move(&mut self, show: &dyn Fn(f64)) -> Result<Progress> {
        let Some(mut moving) = self.moving.take() else {
            return Err(Error::Reshard("no move is under way.".into()));
        };
        let outcome = self.metered(Phase::Reshard, |engine| engine.move_slice(&mut moving, show));
        let progress = moving.progress.clone();
        let goes_on = match outcome {
            Ok(()) => progress.slices_done < progress.slices,
            Err(ref error) => matches!(error, Error::Mismatch(_)),
        };
        self.moving = goes_on.then_some(moving);
        outcome.map(|()| progress)
    }

    /// Ends the move at the layout reached. Every rank must do so after the same slice.
    pub fn end_move(&mut self) {
        self.moving = None;
    }

    pub fn is_moving(&self) -> bool {
        self.moving.is_some()
    }

    pub(super) fn check_no_move(&self) -> Result<()> {
        ensure!(
            !self.is_moving(),
            Reshard,
            "another move is under way. Call finish() or cancel() on its handle first."
        );
        Ok(())
    }

    fn resolve(&self, recipes: &[Option<Value>]) -> Result<Vec<Layout>> {
        self.check_no_move()?;
        let mut count = TileCount::default();
        let resolve = |((table, present), recipe): ((&Table, &Layout), &Option<Value>)| {
            let Some(json) = recipe else { return count.admit(present.clone()) };
            let layout = Recipe::from_json(json, table)?.resolve(
                table,
                self.world,
                present.main_device(),
            )?;
            self.stores.check(&table.name, &layout, self.peers.rank)?;
            count.admit(layout)
        };
        self.tables.iter().zip(&self.plan.layouts).zip(recipes).map(resolve).collect()
    }

    fn move_slice(&mut self, moving: &mut Move, show: &dyn Fn(f64)) -> Result<()> {
        let (slice, slices) = (moving.progress.slices_done + 1, moving.progress.slices);
        let name = format!("slice {slice} of {slices} of a reshard");
        let operation = self.operation(name, Error::Reshard);
        let layouts = moving.schedule.layouts_after(slice);

        let staged = self.stage(moving, &layouts);
        let sent = self.peers.agree(&operation, staged).and_then(|staged| {
            let mut ends = Ends { stores: &mut self.stores, whole: Whole::Neither };
            let outcome = staged.courier.run(&mut self.peers, &mut ends, show);
            self.peers.agree(&operation, outcome)?;
            Ok((staged.routes, staged.bytes_between_ranks))
        });
        let outcome = sent.map(|(routes, bytes)| {
            let changes = layouts.into_iter().zip(routes);
            self.plan.swap(changes.map(|((table, layout), routes)| (table, layout, routes)));
            moving.progress.slices_done = slice;
            moving.progress.bytes_moved += bytes;
        });
        // Gives back the rows that left or, after a failure, those that were to come.
        for &table in &moving.progress.tables {
            let released = self.stores.hold(table, &[&self.plan.layouts[table]], self.peers.rank);
            debug_assert!(released.is_ok(), "holding fewer rows cannot fail");
        }
        outcome.map_err(|error| match error {
            Error::Mismatch(_) => error,
            Error::Lost(cause) => Error::Reshard(cause),
            _ if slice == 1 => Error::Reshard(format!("{error} The plan has not changed.")),
            _ => Error::Reshard(format!(
                "{error} The move stopped after {} of {slices} slices, at the layout that \
                 model.plan shows. Reshard again to go on from there.",
                slice - 1
            )),
        })
    }

    fn stage(&mut self, moving: &Move, layouts: &[(usize, Layout)]) -> Result<Staged> {
        self.check_headroom(moving)?;
        let (mut list, mut routes) = (Vec::new(), Vec::new());
        for (table, new) in layouts {
            let old = &self.plan.layouts[*table];
            self.stores.hold(*table, &[old, new], self.peers.rank)?;
            let all = transfers(*table, &self.tables[*table], old, new, self.world.size);
            list.extend(all.into_iter().filter(|transfer| !transfer.stays()));
            routes.push(Routes::new(new, self.world.size));
        }
        let ends = Ends { stores: &mut self.stores, whole: Whole::Neither };
        let courier = Courier::new(&list, &self.peers, &ends, moving.staging_bytes)?;
        let crossing = list.iter().filter(|transfer| transfer.crosses_ranks());
        Ok(Staged { courier, routes, bytes_between_ranks: crossing.map(|t| t.bytes()).sum() })
    }

    /// Checks the whole of the rest of the move, so that one that cannot finish does not start.
    fn check_headroom(&self, moving: &Move) -> Result<()> {
        let Progress { slices, slices_done, .. } = moving.progress;
        let purpose = "the move (max_extra_bytes lowers what it needs)";
        let all_intake = moving.schedule.intake(slices, None);
        CHECKED_DEVICES.into_iter().zip(&moving.held).try_for_each(|(device, [before, after])| {
            let intake = moving.schedule.intake(slices, Some(device));
            // Rows are packed in main memory, wherever they go.
            let staging_bytes = if device == Device::Cpu { moving.staging_bytes } else { 0 };
            self.headroom.check(device, purpose, |ranks| {
                let total = |bytes: &[usize]| ranks.iter().map(|&rank| bytes[rank]).sum::<usize>();
                let growth = total(after).saturating_sub(total(before));
                let staging = (staging_bytes * ranks.len()).min(2 * total(&all_intake));
                // The peak comes in the last slice, before its outgoing rows are given back.
                growth.div_ceil(slices) * (slices - slices_done - 1) + total(&intake) + staging
            })
        })
    }
}
