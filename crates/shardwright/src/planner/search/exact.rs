//! Branch and bound over the named layouts, for a few tables on a few ranks. There one unlucky
//! choice decides the step, and packing cannot make up for it with many small tables.

use std::rc::Rc;

use crate::layout::{Cut, Recipe};
use crate::planner::model::Ledger;
use crate::planner::problem::{Placed, Problem, Solution};

const MAX_RANKS: usize = 4;
const MAX_TABLES: usize = 12;
/// A few milliseconds' worth.
const MAX_BRANCHES: usize = 200_000;

/// A plan that costs less than `to_beat`.
pub fn search(problem: &Problem<'_>, to_beat: Option<&Solution>) -> Option<Solution> {
    if problem.world.size > MAX_RANKS || problem.entries.len() > MAX_TABLES {
        return None;
    }
    let mut menus: Vec<_> = (0..problem.entries.len()).map(|t| (t, menu(problem, t))).collect();
    let cheapest = |menu: &Menu| menu.first().map_or(f64::INFINITY, |(price, _)| *price);
    menus.sort_by(|a, b| cheapest(&b.1).total_cmp(&cheapest(&a.1)));
    let mut tree = Tree {
        problem,
        menus: &menus,
        ledger: Ledger::new(problem.fixed, problem.world.size),
        path: Vec::new(),
        branches: 0,
        cost: to_beat.map_or(f64::INFINITY, |best| best.cost),
        best: None,
    };
    tree.descend(problem.fixed.ns + menus.iter().map(|(_, menu)| cheapest(menu)).sum::<f64>(), 0.0);
    let mut chosen: Vec<_> = menus.iter().map(|(table, _)| table).zip(tree.best?).collect();
    chosen.sort_by_key(|(table, _)| **table);
    Some(problem.solution(chosen.into_iter().map(|(_, placed)| placed.clone()).collect()))
}

/// Layouts with what they add to the average rank, the cheapest first.
type Menu = Vec<(f64, Rc<Placed>)>;

fn menu(problem: &Problem<'_>, table: usize) -> Menu {
    let (entry, world) = (&problem.entries[table], problem.world);
    let subsets = |count: usize| {
        let members =
            move |set: usize| (0..count as i64).filter(|bit| set >> bit & 1 == 1).collect();
        (1..1 << count).map(members)
    };
    let cuts = || subsets(world.size).map(|ranks| Cut { ranks: Some(ranks), ..Cut::default() });
    let hosts = subsets(world.size.div_ceil(world.ranks_per_host));
    let recipes = (cuts().map(Recipe::RowWise).chain(cuts().map(Recipe::ColumnWise)))
        .chain(hosts.map(|host_indexes| Recipe::GridShard { host_indexes }))
        .chain([Recipe::DataParallel {}]);

    let mut layouts = Vec::from_iter(entry.current.iter().map(|current| current.layout.clone()));
    for recipe in recipes {
        let resolve = |&device| recipe.resolve(entry.priced.table, world, device).ok();
        for layout in problem.devices.iter().filter_map(resolve) {
            layouts.extend((!layouts.contains(&layout)).then_some(layout));
        }
    }
    layouts.retain(|layout| problem.admits(table, layout));
    let placed = match &entry.pinned {
        Some(pinned) => vec![pinned.clone()],
        None => layouts.into_iter().map(|layout| problem.place(table, layout)).collect(),
    };
    let mut menu: Menu =
        placed.into_iter().map(|placed| (problem.price(&placed), placed)).collect();
    menu.sort_by(|a, b| a.0.total_cmp(&b.0));
    menu
}

struct Tree<'a> {
    problem: &'a Problem<'a>,
    menus: &'a [(usize, Menu)],
    ledger: Ledger,
    path: Vec<&'a Rc<Placed>>,
    branches: usize,
    cost: f64,
    best: Option<Vec<&'a Rc<Placed>>>,
}

impl Tree<'_> {
    /// `average` is the average rank's cost if the remaining tables get their cheapest layouts.
    fn descend(&mut self, average: f64, moving_ns: f64) {
        let cost = self.ledger.step_ns() + moving_ns;
        if cost >= self.cost || !self.ledger.fits(&self.problem.capacity) {
            return;
        }
        let Some((_, menu)) = self.menus.get(self.path.len()) else {
            return (self.cost, self.best) = (cost, Some(self.path.clone()));
        };
        for (price, placed) in menu {
            let average = average + price - menu[0].0;
            self.branches += 1;
            if average >= self.cost || self.branches > MAX_BRANCHES {
                return;
            }
            self.ledger.add(&placed.bill);
            self.path.push(placed);
            self.descend(average, moving_ns + placed.moving_ns);
            self.path.pop();
            self.ledger.remove(&placed.bill);
        }
    }
}
