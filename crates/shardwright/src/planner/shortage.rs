//! When nothing fits: by how much, which tables are to blame, and what would help.

use super::problem::{Entry, Problem};
use super::reasons::size;
use super::search::anything_fits;
use crate::error::Error;
use crate::layout::Device;
use crate::table::{ElementType, Optimizer, Table};

const TABLES_BLAMED: usize = 3;

pub fn describe(problem: &mut Problem<'_>) -> Error {
    let Some(extra) = missing_bytes(problem) else {
        let constrained =
            problem.entries.iter().filter(|e| e.kinds.is_some() || e.pinned.is_some());
        let names: Vec<_> = constrained.map(|e| &e.priced.table.name).take(10).collect();
        return Error::Plan(format!(
            "no plan meets the constraints, however much {} memory there is. One of {names:?} \
             needs a rank that is drained, or is pinned to a device that has no room.",
            problem.home().name()
        ));
    };
    let (ranks, home) = (problem.open.len(), problem.home());
    let held: f64 = problem.entries.iter().map(|entry| table_bytes(entry.priced.table)).sum();
    let need = problem.plain_load().total_bytes() * ranks as f64;
    let on_rank = |&rank: &usize| problem.devices.iter().map(move |&d| (rank, d as usize));
    let room: f64 =
        problem.open.iter().flat_map(on_rank).map(|(r, d)| problem.capacity[r][d]).sum();

    let mut remedies = Vec::new();
    let cap = problem.request.wishes.caps[home as usize];
    // The default reserve grows with the cap.
    let grown = |cap: f64| match problem.request.wishes.reserve {
        Some(reserve) => cap.max(reserve) + extra,
        None => {
            (cap - problem.reserve).max(0.0) / 0.9
                + (extra + problem.request.wishes.dense_bytes) / 0.9
        }
    };
    remedies.extend(cap.map(|cap| format!("a cap of {} a rank", size(grown(cap) * 1.005))));
    let asking = problem.fixed + problem.entries.iter().map(|entry| entry.whole.shared).sum();
    let usable = room / ranks as f64 - asking.total_bytes();
    if need > room && usable > 0.0 {
        remedies.push(format!("at least {} ranks", (held / usable).ceil().max(ranks as f64 + 1.0)));
    }
    if problem.entries.iter().any(is_restricted) && need <= room {
        remedies.push("fewer pins and constraints".into());
    }
    let slower = if home == Device::Cuda { "ddr_cap or ssd_cap" } else { "ssd_cap" };
    if problem.devices.len() == 1 && held > need / 2.0 {
        remedies.push(format!("a slower device for cold rows ({slower})"));
    }
    let mut offer = |what: &str, change: &dyn Fn(&Table) -> Table| {
        let saving =
            |e: &Entry<'_>| table_bytes(e.priced.table) - table_bytes(&change(e.priced.table));
        let saved: f64 = problem.entries.iter().map(|entry| saving(entry).max(0.0)).sum();
        if saved > need / 100.0 {
            remedies.push(format!("{what}, which saves {}", size(saved)));
        }
    };
    offer("row-wise Adagrad", &|t| Table { optimizer: Optimizer::RowWiseAdagrad, ..t.clone() });
    offer("fp16 weights", &|t| Table { element_type: ElementType::Float16, ..t.clone() });
    if need - held > need / 10.0 {
        remedies.push("a smaller batch".into());
    }
    Error::Plan(format!(
        "the tables do not fit: each rank is {} short on {}. Weights and optimizer state take {}, \
         and buffers {}; {ranks} rank{} room for {}, after a reserve of {} each for the dense \
         part. Most to blame: {}. What would help: {}.",
        size(extra),
        home.name(),
        size(held),
        size((need - held).max(0.0)),
        if ranks == 1 { " has" } else { "s have" },
        size(room),
        size(problem.reserve),
        blamed(problem, need <= room),
        if remedies.is_empty() { "more free memory".into() } else { remedies.join("; ") },
    ))
}

fn table_bytes(table: &Table) -> f64 {
    table.rows as f64 * table.row_bytes(table.columns) as f64
}

fn is_restricted(entry: &Entry<'_>) -> bool {
    entry.kinds.is_some() || entry.pinned.is_some()
}

/// The largest tables. If there is room in all, it is those that cannot be spread.
fn blamed(problem: &Problem<'_>, room_in_all: bool) -> String {
    let mut entries: Vec<_> = problem.entries.iter().collect();
    let weight =
        |e: &Entry<'_>| (room_in_all && is_restricted(e), table_bytes(e.priced.table) as u128);
    entries.sort_by_key(|entry| std::cmp::Reverse(weight(entry)));
    let describe = |entry: &&Entry<'_>| {
        let note = match (&entry.pinned, entry.kinds) {
            (Some(_), _) => ", pinned",
            (_, Some(_)) => ", constrained",
            _ => "",
        };
        let table = entry.priced.table;
        format!("{:?} ({}{note})", table.name, size(table_bytes(table)))
    };
    entries.iter().take(TABLES_BLAMED).map(describe).collect::<Vec<_>>().join(", ")
}

/// How much more of the model's device each rank needs for a plan to be found, within 1%.
fn missing_bytes(problem: &mut Problem<'_>) -> Option<f64> {
    let (given, home) = (problem.capacity.clone(), problem.home() as usize);
    let ranks = problem.open.len() as f64;
    let need = problem.plain_load().total_bytes();
    let room = problem.open.iter().flat_map(|&rank| given[rank]).sum::<f64>() / ranks;
    let mut fits = |extra: f64| {
        let capacity = problem.capacity.iter_mut().zip(&given);
        capacity.for_each(|(bytes, given)| bytes[home] = given[home] + extra);
        let fits = anything_fits(problem);
        problem.capacity.clone_from(&given);
        fits
    };
    let mut too_little = 0.0;
    let mut enough = (need - room).max(need / 100.0).max(1.0) * 1.05;
    while !fits(enough) {
        if enough > need * ranks * ranks * 16.0 {
            return None;
        }
        (too_little, enough) = (enough, enough * 4.0);
    }
    while enough - too_little > (enough / 100.0).max(need / 1e4) {
        let middle = too_little.midpoint(enough);
        *(if fits(middle) { &mut enough } else { &mut too_little }) = middle;
    }
    Some(enough)
}
