//! One table's cheapest layout among those that the ranks have room for.

use std::rc::Rc;

use super::bins::Bins;
use super::sketch::{Start, replicated};
use crate::layout::{Cut, Device, Layout, Owner, Recipe};
use crate::planner::kinds::Kind;
use crate::planner::model::{Load, Priced, Rows};
use crate::planner::problem::Placed;

/// The cheapest layout so far for one table.
struct Choice {
    table: usize,
    best: Option<(f64, Rc<Placed>)>,
}

impl Choice {
    fn price(&self) -> f64 {
        self.best.as_ref().map_or(f64::INFINITY, |(price, _)| *price)
    }
}

impl Bins<'_> {
    pub fn place(&mut self, table: usize, start: &Start) -> Option<Rc<Placed>> {
        let (problem, mut choice) = (self.problem, Choice { table, best: None });
        let entry = &problem.entries[table];
        if let Some(current) = &entry.current {
            self.weigh(&mut choice, Some(current.layout.clone()));
        }
        let (cuts_rows, is_free) = (entry.allows(Kind::RowWise), entry.kinds.is_none());
        if cuts_rows || entry.allows(Kind::TableWise) || start.loose.is_empty() {
            let poured = self.pour(entry, start, 1, cuts_rows);
            self.weigh(&mut choice, poured);
        }
        if entry.allows(Kind::ColumnWise) && !start.loose.is_empty() {
            self.weigh_columns(&mut choice, start);
        }
        let (rows, home) = (&entry.priced.rows, problem.home());
        if entry.allows(Kind::DataParallel) {
            for &device in &problem.devices[..if is_free { 1 } else { problem.devices.len() }] {
                if entry.priced.replica(rows.total(), device).ns < choice.price() {
                    let band = replicated(entry, 0..rows.count(), device);
                    self.weigh(&mut choice, Some(Layout::trusted(vec![band])));
                }
            }
        }
        if !is_free {
            let first = start.loose.first().map_or(home, |(device, _)| *device);
            for &device in problem.devices.iter().skip_while(|&&device| device != first) {
                self.weigh_recipes(&mut choice, device);
            }
        }
        choice.best.map(|(_, placed)| placed)
    }

    /// Ever more tiles in a band, until the tiles alone would cost more than the best so far.
    fn weigh_columns(&mut self, choice: &mut Choice, start: &Start) {
        let (entry, ranks) = (&self.problem.entries[choice.table], self.problem.open.len());
        let (priced, is_free) = (&entry.priced, entry.kinds.is_none());
        // Where rows may be cut too, narrower tiles than these seldom help.
        let most = ranks.min(priced.table.columns).min(if is_free { 8 } else { usize::MAX });
        let mut tiles = most.min(2);
        loop {
            let width = Priced::width(priced.table, priced.table.columns / tiles, tiles);
            let price = |rows: &Rows, width, device| {
                priced.tile(rows.total(), width, device).mean(ranks).ns
            };
            let extra = |(device, rows): &(Device, Rows)| {
                tiles as f64 * price(rows, width, *device) - price(rows, priced.whole, *device)
            };
            if start.ideal.mean(ranks).ns + start.loose.iter().map(extra).sum::<f64>()
                >= choice.price()
            {
                return;
            }
            let poured = self.pour(entry, start, tiles, is_free);
            self.weigh(choice, poured);
            if tiles == most {
                return;
            }
            tiles = most.min(tiles + tiles.div_ceil(2));
        }
    }

    /// The even layouts that a constraint may ask for, on the least busy ranks or hosts.
    fn weigh_recipes(&self, choice: &mut Choice, device: Device) {
        let (problem, world) = (self.problem, self.problem.world);
        let entry = &problem.entries[choice.table];
        let by_load = |groups: Vec<(f64, i64)>| -> Vec<Vec<i64>> {
            let mut sorted = groups;
            sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
            let counts = std::iter::successors(Some(1), |&count| {
                (count < sorted.len()).then(|| sorted.len().min(count * 2))
            });
            let first = |count: usize| {
                let mut members: Vec<_> = sorted[..count].iter().map(|group| group.1).collect();
                members.sort_unstable();
                members
            };
            counts.map(first).collect()
        };
        let busy = |loads: &[Load]| loads.iter().map(|load| load.ns).fold(0.0, f64::max);
        let hosts = self.ledger.own.chunks(world.ranks_per_host).map(busy).zip(0..);
        let mut recipes = Vec::new();
        if entry.allows(Kind::RowWise) && choice.best.is_none() {
            let ranks = problem.open.iter().map(|&rank| (self.ledger.own[rank].ns, rank as i64));
            let cut = |ranks| Recipe::RowWise(Cut { ranks: Some(ranks), ..Cut::default() });
            recipes.push(Vec::from_iter(by_load(ranks.collect()).into_iter().map(cut)));
        }
        if entry.allows(Kind::GridShard) {
            let grid = |host_indexes| Recipe::GridShard { host_indexes };
            recipes.push(by_load(hosts.clone().collect()).into_iter().map(grid).collect());
        }
        if entry.allows(Kind::TableRowWise) || entry.allows(Kind::GridShard) {
            let mut hosts: Vec<_> = hosts.collect();
            hosts.sort_by(|a, b| a.0.total_cmp(&b.0));
            let on = |(_, host_index)| Recipe::TableRowWise { host_index };
            recipes.push(hosts.into_iter().map(on).collect());
        }
        for cheapest_first in recipes {
            let resolve = |recipe: &Recipe| recipe.resolve(entry.priced.table, world, device).ok();
            cheapest_first.iter().any(|recipe| self.weigh(choice, resolve(recipe)));
        }
    }

    /// Returns whether the layout is allowed and fits.
    fn weigh(&self, choice: &mut Choice, layout: Option<Layout>) -> bool {
        let problem = self.problem;
        let Some(layout) = layout.filter(|layout| problem.admits(choice.table, layout)) else {
            return false;
        };
        let placed = problem.place(choice.table, layout);
        let (bill, price) = (&placed.bill, problem.price(&placed));
        let slack = Load { ns: self.target * 1e-9, ..Load::default() };
        let mut fits =
            bill.own.iter().all(|(rank, load)| load.is_within(&(self.room(*rank) + slack)));
        if placed.layout.tiles().any(|(_, tile)| tile.owner == Owner::Replicated) {
            let mut capacity = problem.capacity.iter().enumerate();
            fits &=
                capacity.all(|(rank, c)| (self.ledger.of(rank) + bill.shared).has_bytes_within(c));
        }
        if fits && price < choice.price() {
            choice.best = Some((price, placed));
        }
        fits
    }
}
