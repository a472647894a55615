//! Looks for the plan with the shortest step that fits.
//!
//! Its one tool is to pack tables so that no rank serves for longer than a target. It packs from
//! nothing in several orders, and it packs again what it takes off the slowest ranks of a plan,
//! each time over a range of targets. It has no clock and no chance, so it is deterministic.

mod bins;
mod choice;
mod exact;
mod loosen;
mod pack;
mod pour;
mod scan;
mod sketch;

use bins::Fit;
use pack::{Order, pack};
use scan::Search;
use sketch::{Start, even_sketch, sketch};

use super::problem::{Problem, Solution};
use super::shortage;
use crate::error::Result;

/// The parts of a device that tables may count on when some rows must go to a slower one.
const FILLS: [f64; 5] = [0.98, 0.9, 0.7, 0.4, 0.0];

pub fn solve(problem: &mut Problem<'_>) -> Result<Solution> {
    // An even spread is only a wish, so it yields to pins and constraints.
    for _ in 0..if problem.unlimited { 40 } else { 1 } {
        if let Some(found) = search(problem) {
            return Ok(unless_not_worth_it(problem, found));
        }
        if problem.unlimited {
            problem.capacity.iter_mut().flatten().for_each(|bytes| *bytes *= 1.5);
        }
    }
    Err(shortage::describe(problem))
}

/// Whether any plan is found that fits, however slow.
pub fn anything_fits(problem: &Problem<'_>) -> bool {
    roomy_sketch(problem)
        .or_else(|| exact::search(problem, None).map(|found| (vec![], found)))
        .is_some()
}

/// The first sketch that can be packed, with a plan made of it.
fn roomy_sketch(problem: &Problem<'_>) -> Option<(Vec<Start>, Solution)> {
    let fills = &FILLS[..if problem.devices.len() > 1 { FILLS.len() } else { 1 }];
    let ways = fills.iter().flat_map(|&fill| [(fill, true), (fill, false)]);
    let sketches = ways.map(|(fill, replicas)| sketch(problem, fill, replicas));
    sketches.chain(std::iter::once_with(|| even_sketch(problem, FILLS[0]))).find_map(|starts| {
        let packed =
            |fit| pack(problem, &starts, f64::INFINITY, (Order::Memory, fit), f64::INFINITY);
        let found = packed(Fit::Loose).or_else(|| packed(Fit::Tight))?;
        Some((starts, found))
    })
}

fn search(problem: &Problem<'_>) -> Option<Solution> {
    let mut search = Search::new(problem);
    if let Some(current) = problem.current() {
        search.improve(&current);
        search.polish();
    }
    // Polished by itself, since at first it may look no better than what is there.
    let mut fresh = Search::new(problem);
    if let Some((starts, found)) = roomy_sketch(problem) {
        fresh.offer(Some(found));
        let own: f64 = starts.iter().map(|start| start.ideal.own.ns).sum();
        let orders = [Order::Memory, Order::BusyThenMemory, Order::Time];
        let ways = [Fit::Loose, Fit::Tight].map(|fit| orders.map(|order| (order, fit)));
        fresh.scan(own, &ways.concat(), |way, target, cost| {
            pack(problem, &starts, target, way, cost)
        });
    }
    fresh.polish();
    let mut last = Search::new(problem);
    last.offer(search.best);
    last.offer(fresh.best);
    if last.offer(exact::search(problem, last.best.as_ref())) {
        last.polish();
    }
    last.best
}

/// Keeps the current plan, if it may stay and the move would not pay.
fn unless_not_worth_it(problem: &Problem<'_>, found: Solution) -> Solution {
    let may_stay = |current: &Solution| {
        let mut tables = problem.entries.iter().zip(&current.tables).enumerate();
        (problem.unlimited || current.ledger.fits(&problem.capacity))
            && tables.all(|(index, (entry, placed))| {
                entry.pinned.as_ref().is_none_or(|pinned| pinned.layout == placed.layout)
                    && problem.admits(index, &placed.layout)
            })
    };
    let Some(current) = problem.current().filter(may_stay) else { return found };
    let (wishes, before) = (problem.request.wishes, current.ledger.step_ns());
    let (gain, (_, pause)) = (before - found.ledger.step_ns(), problem.move_to(&found));
    if gain > before * wishes.min_gain && gain * wishes.horizon > pause { found } else { current }
}
