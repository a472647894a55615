//! Decides which rows are replicated, and which go to a slower device, before any rank is chosen.

use std::rc::Rc;

use crate::layout::{Band, Cut, Device, Owner, Recipe, Tile};
use crate::planner::bound::Floor;
use crate::planner::kinds::Kind;
use crate::planner::model::{Charge, Heat, Rows, Stretch};
use crate::planner::problem::{Entry, Placed, Problem};

/// Of the model's device, what replicas may take even when other rows are pushed off it.
const REPLICAS_PART: f64 = 0.02;

/// How a table enters a packing.
#[derive(Clone)]
pub struct Start {
    /// Its whole layout, if that is not to change.
    pub settled: Option<Rc<Placed>>,
    pub kept: Vec<Band>,
    /// The rows that need a rank, by the device that they should be on.
    pub loose: Vec<(Device, Rows)>,
    /// What it costs if nothing more is cut.
    pub ideal: Charge,
}

impl Start {
    pub fn settled(placed: &Rc<Placed>) -> Self {
        let (settled, ideal) = (Some(placed.clone()), placed.bill.total());
        Self { settled, kept: Vec::new(), loose: Vec::new(), ideal }
    }

    pub fn new(entry: &Entry<'_>, kept: Vec<Band>, mut loose: Vec<(Device, Stretch)>) -> Self {
        loose.sort_by_key(|(device, stretch)| (*device, stretch.rows.start));
        let by_device = loose.chunk_by(|a, b| a.0 == b.0);
        let loose: Vec<_> = by_device
            .map(|same| (same[0].0, Rows::new(same.iter().map(|(_, s)| s.clone()).collect())))
            .collect();
        let mut ideal = entry.priced.bill(&kept).total();
        for (device, rows) in &loose {
            let Charge { shared, own } =
                entry.priced.tile(rows.total(), entry.priced.whole, *device);
            ideal = Charge { shared: ideal.shared + shared, own: ideal.own + own };
        }
        Self { settled: None, kept, loose, ideal }
    }

    /// With every row loose.
    pub fn anew(entry: &Entry<'_>, device: Device) -> Self {
        let stretches = entry.priced.rows.stretches().iter();
        Self::new(entry, Vec::new(), stretches.map(|stretch| (device, stretch.clone())).collect())
    }
}

pub fn replicated(entry: &Entry<'_>, rows: std::ops::Range<usize>, device: Device) -> Band {
    let columns = 0..entry.priced.table.columns;
    Band { rows, tiles: vec![Tile { columns, owner: Owner::Replicated, device }] }
}

/// Tables count on the part `fill` of the room on each device but the slowest.
pub fn sketch(problem: &Problem<'_>, fill: f64, replicas: bool) -> Vec<Start> {
    let (home, entries) = (problem.home(), &problem.entries);
    let hot = if replicas { choose_replicas(problem) } else { vec![Vec::new(); entries.len()] };
    let mut cold = Vec::new();
    let mut room: Vec<f64> = (problem.devices.iter())
        .map(|&d| problem.open.iter().map(|&rank| problem.capacity[rank][d as usize]).sum())
        .collect();
    let ranks = problem.open.len() as f64;
    room[0] -= problem.fixed.total_bytes() * ranks;
    for (index, (entry, hot)) in entries.iter().zip(&hot).enumerate() {
        if let Some(pinned) = &entry.pinned {
            let taken = pinned.bill.total().mean(problem.open.len()) * ranks;
            room.iter_mut().zip(&problem.devices).for_each(|(r, &d)| *r -= taken.bytes[d as usize]);
            continue;
        }
        let row_bytes = entry.priced.whole.row_bytes;
        let weights = entry.priced.rows.total().rows * row_bytes;
        room[0] -= entry.whole.mean(problem.open.len()).total_bytes() * ranks - weights;
        room[0] -= hot.iter().map(|stretch| stretch.heat.rows * row_bytes * ranks).sum::<f64>();
        let is_cold = |s: &&Stretch| !hot.iter().any(|other| other.rows == s.rows);
        cold.extend(entry.priced.rows.stretches().iter().filter(is_cold).map(|s| (index, s)));
    }
    room.iter_mut().for_each(|bytes| *bytes *= fill);

    let mut loose = share_out(problem, cold, room).into_iter();
    let start = |(entry, hot): (&Entry<'_>, &Vec<&Stretch>)| {
        let loose = loose.next().unwrap_or_default();
        let most = loose.iter().max_by_key(|(_, stretch)| stretch.rows.len());
        match (&entry.pinned, most) {
            (Some(pinned), _) => Start::settled(pinned),
            (_, Some((device, _))) if !entry.allows(Kind::RowWise) => Start::anew(entry, *device),
            _ => {
                let kept = hot.iter().map(|stretch| replicated(entry, stretch.rows.clone(), home));
                Start::new(entry, kept.collect(), loose)
            }
        }
    };
    entries.iter().zip(&hot).map(start).collect()
}

/// A last resort. A table that must be on several ranks finds none with room once others have filled
/// them to the brim, so here each such table is spread evenly before any other is placed.
pub fn even_sketch(problem: &Problem<'_>, fill: f64) -> Vec<Start> {
    let ranks = Some(problem.open.iter().map(|&rank| rank as i64).collect());
    let cut = Cut { ranks, ..Cut::default() };
    let recipes = [Recipe::RowWise(cut.clone()), Recipe::ColumnWise(cut), Recipe::DataParallel {}];
    let mut starts = sketch(problem, fill, false);
    for (index, (entry, start)) in problem.entries.iter().zip(&mut starts).enumerate() {
        if entry.pinned.is_none() && !entry.allows(Kind::TableWise) {
            let resolve =
                |r: &Recipe| r.resolve(entry.priced.table, problem.world, problem.home()).ok();
            let mut layouts = recipes.iter().filter_map(resolve);
            if let Some(layout) = layouts.find(|layout| problem.admits(index, layout)) {
                *start = Start::settled(&problem.place(index, layout));
            }
        }
    }
    starts
}

/// Those that save most time for each byte, while there is memory to spare.
fn choose_replicas<'a>(problem: &'a Problem<'a>) -> Vec<Vec<&'a Stretch>> {
    let (home, ranks) = (problem.home(), problem.open.len());
    let mut offers = Vec::new();
    for (index, entry) in problem.entries.iter().enumerate().filter(|(_, e)| e.pinned.is_none()) {
        let (priced, hot) = (&entry.priced, Floor::new(problem, &entry.priced).hot_stretches());
        let is_all = hot.len() == priced.rows.stretches().len();
        if hot.is_empty() || !(entry.kinds.is_none() || is_all && entry.allows(Kind::DataParallel))
        {
            continue;
        }
        let heat: Heat = hot.iter().map(|stretch| stretch.heat).sum();
        let rest = priced.tile(priced.rows.total() - heat, priced.whole, home).mean(ranks);
        let after = priced.replica(heat, home) + rest * f64::from(u8::from(!is_all));
        let change = after - entry.whole.mean(ranks);
        offers.push((change.ns / change.total_bytes().max(1.0), change.total_bytes(), index, hot));
    }
    offers.sort_by(|a, b| a.0.total_cmp(&b.0));

    let capacity = problem.capacity.iter().map(|bytes| bytes[home as usize]);
    let (least, mean) =
        (capacity.clone().fold(f64::MAX, f64::min), capacity.sum::<f64>() / ranks as f64);
    let mut spare = ((mean - problem.plain_load().bytes[home as usize]) * 0.8).min(least / 2.0);
    if problem.devices.len() > 1 {
        spare = spare.max(least * REPLICAS_PART);
    }
    let mut chosen = vec![Vec::new(); problem.entries.len()];
    for (_, bytes, index, hot) in offers {
        if bytes <= spare.max(0.0) {
            (spare, chosen[index]) = (spare - bytes, hot);
        }
    }
    chosen
}

/// The rows that would lose most for each byte get the fastest device.
fn share_out(
    problem: &Problem<'_>,
    mut stretches: Vec<(usize, &Stretch)>,
    mut room: Vec<f64>,
) -> Vec<Vec<(Device, Stretch)>> {
    let (devices, slowest) = (&problem.devices, problem.devices.len() - 1);
    if slowest > 0 {
        stretches.sort_by_cached_key(|&(index, stretch)| {
            let priced = &problem.entries[index].priced;
            let on = |device| priced.tile(stretch.heat, priced.whole, device).own.ns;
            let loss = (on(devices[slowest]) - on(devices[0])).max(0.0);
            // The bits of floats that are not negative sort as the floats do.
            std::cmp::Reverse((loss / (stretch.heat.rows * priced.whole.row_bytes)).to_bits())
        });
    }
    let (mut loose, mut tier) = (vec![Vec::new(); problem.entries.len()], 0);
    for (index, stretch) in stretches {
        let (row_bytes, mut rest) =
            (problem.entries[index].priced.whole.row_bytes, stretch.rows.clone());
        while !rest.is_empty() {
            let fitting =
                if tier == slowest { usize::MAX } else { (room[tier] / row_bytes) as usize };
            let taken = rest.start..rest.start + fitting.min(rest.len());
            room[tier] -= taken.len() as f64 * row_bytes;
            rest.start = taken.end;
            if !taken.is_empty() {
                loose[index].push((devices[tier], stretch.part(taken)));
            }
            tier += usize::from(!rest.is_empty());
        }
    }
    loose
}
