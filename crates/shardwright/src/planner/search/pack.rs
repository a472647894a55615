//! Gives each table in turn its cheapest layout that keeps every rank within a target.

use super::bins::{Bins, Fit, Headroom};
use super::sketch::Start;
use crate::planner::model::Ledger;
use crate::planner::problem::{Problem, Solution, WORK_OF_A_TILE};

const MANY_TABLES: usize = 100;

/// Which tables go first.
#[derive(Clone, Copy)]
pub enum Order {
    Memory,
    /// Those that need most of a rank's time, while ranks are empty enough to keep them whole.
    BusyThenMemory,
    Time,
}

/// Gives up on a plan that will not cost less than `to_beat`.
pub fn pack(
    problem: &Problem<'_>,
    starts: &[Start],
    target: f64,
    (order, fit): (Order, Fit),
    to_beat: f64,
) -> Option<Solution> {
    let mut ledger = Ledger::new(problem.fixed, problem.world.size);
    problem.count_work(WORK_OF_A_TILE * starts.len() + problem.world.size);
    let mut waiting = Vec::new();
    for (table, start) in starts.iter().enumerate() {
        match &start.settled {
            Some(placed) => ledger.add(&placed.bill),
            None => {
                ledger.shared += start.ideal.shared;
                waiting.push(table);
            }
        }
    }
    let weight = |table: usize| {
        let own = starts[table].ideal.own;
        // A table with fewer choices goes before one that can flow around it.
        let is_rigid = problem.entries[table].kinds.is_some();
        let is_busy = (target * 0.6..=target).contains(&own.ns);
        match order {
            Order::BusyThenMemory if is_busy => (is_rigid, f64::MAX, own.ns),
            // Tables of about one size count as equal, whatever their buffers.
            Order::Memory | Order::BusyThenMemory => {
                (is_rigid, own.total_bytes().max(1.0).log2().round(), -own.ns)
            }
            Order::Time => (is_rigid, own.ns, own.total_bytes()),
        }
    };
    let mut weights: Vec<_> = waiting.iter().map(|&table| (weight(table), table)).collect();
    weights.sort_by(|(a, _), (b, _)| {
        b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)).then(b.2.total_cmp(&a.2))
    });

    let ranks = problem.open.len();
    let floor = problem.fixed.ns + starts.iter().map(|s| s.ideal.mean(ranks).ns).sum::<f64>();
    let headroom = if target.is_finite() { headroom(problem, starts) } else { Headroom::default() };
    let mut reserved = ledger.shared.bytes;
    reserved[problem.home() as usize] +=
        (ledger.shared.total_bytes() / 2.0).min(headroom.most_bytes / 4.0);
    // Each cut adds buffers to ranks that may be full already. If so, leave room and go again.
    for _ in 0..3 {
        let mut bins = Bins { problem, ledger: ledger.clone(), target, reserved, headroom, fit };
        let mut tables: Vec<_> = starts.iter().map(|start| start.settled.clone()).collect();
        let (mut least, mut serving) = (floor, starts.iter().map(|s| s.ideal.own.ns).sum::<f64>());
        for &(_, table) in &weights {
            let start = &starts[table];
            bins.ledger.shared -= start.ideal.shared;
            let placed = bins.place(table, start)?;
            bins.ledger.add(&placed.bill);
            least += problem.price(&placed) - start.ideal.mean(ranks).ns;
            serving += placed.bill.total().own.ns - start.ideal.own.ns;
            // Only replicas could save it now, and of many tables too few would.
            let overflows = serving > target * ranks as f64 && waiting.len() > MANY_TABLES;
            if overflows || least > to_beat && problem.request.current.is_empty() {
                return None;
            }
            tables[table] = Some(placed);
        }
        let found = problem.solution(tables.into_iter().flatten().collect());
        if found.ledger.fits(&problem.capacity) {
            return Some(found);
        }
        let (before, after) = (ledger.shared, found.ledger.shared);
        if found.cost > to_beat || after.has_bytes_within(&reserved) {
            return None;
        }
        reserved = (after + (after - before) * 0.1).bytes;
    }
    None
}

/// Enough for the tables that need least memory for their time, if there is that much to spare.
fn headroom(problem: &Problem<'_>, starts: &[Start]) -> Headroom {
    const LEAN_PART: f64 = 0.33;
    let (home, ranks) = (problem.home() as usize, problem.open.len());
    let loose = starts.iter().filter(|start| !start.loose.is_empty()).map(|start| start.ideal.own);
    let mut densities: Vec<_> = loose.map(|own| (own.bytes[home] / own.ns, own.ns)).collect();
    densities.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut lean_ns = densities.iter().map(|(_, ns)| ns).sum::<f64>() * LEAN_PART;
    let lean = densities.iter().find(|(_, ns)| {
        lean_ns -= ns;
        lean_ns < 0.0
    });
    let capacity: f64 = problem.open.iter().map(|&rank| problem.capacity[rank][home]).sum();
    let used = problem.fixed + starts.iter().map(|start| start.ideal.mean(ranks)).sum();
    let most_bytes = (capacity / ranks as f64 - used.bytes[home]).max(0.0) / 2.0;
    lean.map(|lean| Headroom { bytes_per_ns: lean.0 * 1.1, most_bytes }).unwrap_or_default()
}
