//! A plan with its estimate, as JSON carries it to Python and to other ranks.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::bound::lower_bound_ns;
use super::kinds::Kind;
use super::model::Ledger;
use super::problem::{Problem, Solution};
use super::reasons::why;
use crate::layout::{Device, PlanFile};

const NS_PER_MS: f64 = 1e6;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub plan: PlanFile,
    /// Spent planning.
    pub seconds: f64,
    pub step_ms: f64,
    pub lower_bound_ms: f64,
    pub ranks: Vec<RankReport>,
    pub tables: Vec<TableReport>,
    /// From the current plan, if every table has a layout in it.
    pub r#move: Option<MoveReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankReport {
    /// Weights, optimizer state and buffers.
    pub bytes: u64,
    pub step_ms: f64,
    pub devices: BTreeMap<Device, u64>,
    /// What it may use of each device that has a limit.
    pub capacity: BTreeMap<Device, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableReport {
    pub name: String,
    pub layout: String,
    pub why: String,
    /// One copy of its weights and optimizer state.
    pub bytes: u64,
    /// What it adds to the average rank's step.
    pub step_ms: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MoveReport {
    /// Between ranks.
    pub bytes: usize,
    pub seconds: f64,
    /// Those whose layout changes.
    pub tables: Vec<String>,
    pub plan_before: PlanFile,
    pub step_ms_before: f64,
    pub ranks_before: Vec<RankReport>,
}

impl Report {
    pub(super) fn new(problem: &Problem<'_>, found: &Solution, started: Instant) -> Self {
        let tables = problem.request.tables;
        let plan_of = |solution: &Solution| {
            let layouts = solution.tables.iter().map(|placed| &placed.layout);
            PlanFile::new(tables.iter().map(|table| &*table.name).zip(layouts))
        };
        let own_ns: f64 = found.ledger.own.iter().map(|load| load.ns).sum();
        let explained = (problem.entries.iter().zip(&found.tables).enumerate()).map(
            |(index, (entry, placed))| TableReport {
                name: tables[index].name.clone(),
                layout: Kind::name_of(&placed.layout).into(),
                why: why(problem, found, index, own_ns / problem.open.len() as f64),
                bytes: (tables[index].rows * tables[index].row_bytes(tables[index].columns)) as u64,
                step_ms: (entry.priced.fixed() + placed.bill.total().mean(problem.world.size)).ns
                    / NS_PER_MS,
            },
        );
        let r#move = problem.current().map(|before| {
            let (bytes, pause_ns) = problem.move_to(found);
            let changed = (tables.iter().zip(&before.tables).zip(&found.tables))
                .filter(|((_, old), new)| old.layout != new.layout);
            MoveReport {
                bytes,
                seconds: pause_ns / 1e9,
                tables: changed.map(|((table, _), _)| table.name.clone()).collect(),
                plan_before: plan_of(&before),
                step_ms_before: before.ledger.step_ns() / NS_PER_MS,
                ranks_before: rank_reports(problem, &before.ledger),
            }
        });
        Self {
            plan: plan_of(found),
            step_ms: found.ledger.step_ns() / NS_PER_MS,
            lower_bound_ms: lower_bound_ns(problem) / NS_PER_MS,
            ranks: rank_reports(problem, &found.ledger),
            tables: explained.collect(),
            r#move,
            seconds: started.elapsed().as_secs_f64(),
        }
    }
}

fn rank_reports(problem: &Problem<'_>, ledger: &Ledger) -> Vec<RankReport> {
    let report = |rank| {
        let load = ledger.of(rank);
        let used = Device::ALL.into_iter().zip(load.bytes.map(|bytes| bytes.round() as u64));
        let devices: BTreeMap<_, _> = used.filter(|(_, bytes)| *bytes > 0).collect();
        let limited = problem.devices.iter().filter(|_| !problem.unlimited);
        let limit =
            |&device: &Device| (device, problem.capacity[rank][device as usize].ceil() as u64);
        let (bytes, capacity) = (devices.values().sum(), limited.map(limit).collect());
        RankReport { bytes, step_ms: load.ns / NS_PER_MS, devices, capacity }
    };
    (0..problem.world.size).map(report).collect()
}
