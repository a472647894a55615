//! Tries a way of packing at one target after another, and keeps the best plan.

use super::bins::Fit;
use super::loosen::{Shedding, loosen};
use super::pack::{Order, pack};
use crate::planner::problem::{Problem, Solution};

/// Targets, as excesses over what the average rank serves.
const EXCESSES: [f64; 7] = [0.004, 0.016, 0.064, 0.256, 1.0, 4.0, f64::INFINITY];
/// The [work](Problem::work) after which a search only bisects, and after which it stops. They are
/// about 0.07 s and 0.3 s of one core.
const THOROUGH_WORK: usize = 6_000_000;
const MOST_WORK: usize = 30_000_000;
const MAX_POLISH_ROUNDS: usize = 6;

pub struct Search<'a> {
    problem: &'a Problem<'a>,
    pub best: Option<Solution>,
    work_before: usize,
}

impl<'a> Search<'a> {
    pub fn new(problem: &'a Problem<'a>) -> Self {
        Self { problem, best: None, work_before: problem.work.get() }
    }

    pub fn offer(&mut self, found: Option<Solution>) -> bool {
        let better = found.filter(|found| found.cost < self.cost() * (1.0 - 1e-9));
        better.map(|better| self.best = Some(better)).is_some()
    }

    pub fn polish(&mut self) {
        for _ in 0..MAX_POLISH_ROUNDS {
            let Some(before) = self.best.clone().filter(|_| self.work() < 2 * THOROUGH_WORK) else {
                return;
            };
            self.improve(&before);
            if self.cost() > before.cost * 0.999 {
                return;
            }
        }
    }

    pub fn improve(&mut self, from: &Solution) {
        let problem = self.problem;
        let own = from.ledger.own.iter().map(|load| load.ns).sum();
        let mut ways = vec![Shedding::Rows, Shedding::Tiles, Shedding::Tables];
        ways.extend((problem.devices.len() > 1).then_some(Shedding::ColdRows));
        self.scan(own, &ways, |shedding, target, cost| {
            let starts = loosen(problem, from, target, shedding);
            pack(problem, &starts, target, (Order::Time, Fit::Loose), cost)
        });
    }

    /// `attempt` takes a way, a target, and the cost to beat. The ranks serve `own_ns` in all.
    pub fn scan<Way: Copy>(
        &mut self,
        own_ns: f64,
        ways: &[Way],
        attempt: impl Fn(Way, f64, f64) -> Option<Solution>,
    ) {
        let average = (own_ns / self.problem.open.len() as f64).max(1.0);
        let attempt = &attempt;
        let in_way = |way| move |excess: f64, cost| attempt(way, average * (1.0 + excess), cost);
        ways.iter().for_each(|&way| self.bisect(average, in_way(way)));
        let bisected = self.work();
        for &way in ways {
            if bisected < THOROUGH_WORK && self.work() < 2 * THOROUGH_WORK {
                self.close_in(in_way(way));
            }
        }
    }

    fn work(&self) -> usize {
        self.problem.work.get() - self.work_before
    }

    fn cost(&self) -> f64 {
        self.best.as_ref().map_or(f64::INFINITY, |best| best.cost)
    }

    /// Tries every target, and then ever nearer ones around this way's best.
    fn close_in(&mut self, attempt: impl Fn(f64, f64) -> Option<Solution>) {
        let (mut cost, mut best) = (f64::INFINITY, f64::INFINITY);
        let mut trial = |excess: f64| {
            let found = (self.work() < MOST_WORK).then(|| attempt(excess, cost)).flatten();
            let found = found.filter(|found| found.cost < cost);
            cost = found.as_ref().map_or(cost, |found| found.cost);
            found.map(|found| self.offer(Some(found))).is_some()
        };
        for excess in EXCESSES {
            best = if trial(excess) { excess } else { best };
        }
        let mut factor = 2.0_f64;
        while best.is_finite() && factor > 1.02 {
            best = [best / factor, best * factor].into_iter().find(|&e| trial(e)).unwrap_or(best);
            factor = factor.sqrt();
        }
    }

    /// Looks only below the best plan so far, and drops a way that cannot get just under it.
    fn bisect(&mut self, average: f64, attempt: impl Fn(f64, f64) -> Option<Solution>) {
        const PRECISION: f64 = 0.005;
        if self.best.is_none() {
            self.offer(attempt(f64::INFINITY, f64::INFINITY));
        }
        let reached = |best: &Solution| best.ledger.most_own_ns() / average - 1.0;
        let Some(mut high) = self.best.as_ref().map(reached) else { return };
        let mut low = PRECISION / 2.0;
        let mut excess = if high < 0.25 { high - 2.0 * PRECISION } else { 0.125 };
        let mut is_last_chance = high < 0.25;
        while high - low > PRECISION * (1.0 + low) && excess > 0.0 && self.work() < MOST_WORK {
            if self.offer(attempt(excess, self.cost())) {
                high = self.best.as_ref().map_or(excess, reached).min(excess);
            } else if is_last_chance {
                return;
            } else {
                low = excess;
            }
            (excess, is_last_chance) = ((low.max(high / 4.0) * high).sqrt(), false);
        }
    }
}
