//! Says in a sentence why a table has its layout.

use super::model::Heat;
use super::problem::{Problem, Solution};
use crate::layout::{Band, Owner};

pub fn why(problem: &Problem<'_>, found: &Solution, table: usize, even_ns: f64) -> String {
    let (entry, layout) = (&problem.entries[table], &found.tables[table].layout);
    let (priced, home) = (&entry.priced, problem.home());
    if entry.pinned.is_some() {
        return "pinned".into();
    }
    if let Some(current) = &entry.current {
        if current.layout == *layout {
            return "stays, as moving it would not pay".into();
        }
        if current.layout.tiles().any(|(_, tile)| !problem.is_open(tile.owner)) {
            return "leaves a drained rank".into();
        }
    }
    let heat_where = |chosen: &dyn Fn(&Band) -> bool| -> Heat {
        let bands = layout.bands().iter().filter(|band| chosen(band));
        bands.map(|band| priced.rows.heat(band.rows.clone())).sum()
    };
    let part = |heat: Heat| {
        let rows = heat.rows / priced.table.rows as f64;
        format!("{} of its rows, with {} of its ids,", percent(rows), percent(heat.share))
    };
    let hot = heat_where(&|band| band.tiles[0].owner == Owner::Replicated);
    let cold = heat_where(&|band| band.tiles[0].device != home);
    let (rows, owners) = (priced.table.rows as f64, found.tables[table].bill.own.len());
    let (whole, ranks) = (entry.whole, problem.open.len());
    let replica_ns = priced.replica(priced.rows.total(), home).ns;

    let mut reasons = Vec::new();
    if entry.kinds.is_some() {
        reasons.push("the best of its sharding types".into());
    } else if hot.rows == rows && replica_ns <= whole.mean(ranks).ns {
        let (replicas, owner) = (time(replica_ns), time(whole.mean(ranks).ns));
        reasons
            .push(format!("replicas cost each rank {replicas}, and an owner would cost {owner}"));
    } else if hot.rows == rows {
        reasons.push(format!("replicas spare one rank the {} of serving it", time(whole.own.ns)));
    } else if hot.rows > 0.0 {
        reasons.push(format!("{} are replicated", part(hot)));
    } else if owners == 1 && cold.rows == 0.0 {
        reasons.push("fits on one rank, and a cut would only add traffic".into());
    }
    if owners > 1 && entry.kinds.is_none() {
        let room =
            problem.capacity[problem.open[0]][home as usize] - found.ledger.shared.total_bytes();
        let (bytes, busy) = (size(whole.own.total_bytes()), time(whole.own.ns));
        reasons.push(match whole.own.total_bytes() > room {
            true if problem.unlimited => format!("at {bytes}, it is over a rank's even share"),
            true => format!("at {bytes}, it is too large for one rank"),
            false if whole.own.ns > even_ns => {
                format!(
                    "one rank would serve it for {busy}, and an even share is {}",
                    time(even_ns)
                )
            }
            false => "cut to even out the ranks".into(),
        });
    }
    if cold.rows > 0.0 {
        let which = if cold.rows == rows { "its rows".into() } else { part(cold) };
        reasons.push(format!("{which} leave {} to busier ones", home.name()));
    }
    reasons.join("; ")
}

pub fn size(bytes: f64) -> String {
    let units = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB"];
    let power = ((bytes.max(1.0).log2() / 10.0) as usize).min(units.len() - 1);
    let value = bytes / 1024_f64.powi(power as i32);
    let decimals = if power == 0 { 0 } else { decimals(value) };
    format!("{value:.decimals$} {}", units[power])
}

fn time(ns: f64) -> String {
    let (value, unit) = if ns < 1e6 { (ns / 1e3, "µs") } else { (ns / 1e6, "ms") };
    format!("{value:.*} {unit}", decimals(value))
}

fn percent(part: f64) -> String {
    match part * 100.0 {
        value if value < 0.01 => "under 0.01%".into(),
        value => format!("{value:.*}%", decimals(value).saturating_sub(usize::from(value >= 1.0))),
    }
}

/// For three digits.
fn decimals(value: f64) -> usize {
    usize::from(value < 100.0) + usize::from(value < 10.0)
}
