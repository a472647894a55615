//! The search and the bound, against trying everything.

use super::*;
use crate::layout::Cut;
use crate::planner::model::Bill;
use crate::testing::random_layout;

/// Each of the six layouts, on every list of distinct ranks or hosts.
fn six_layouts(case: &Case, table: usize) -> Vec<Layout> {
    fn lists(count: i64, prefix: Vec<i64>) -> Vec<Vec<i64>> {
        let longer = (0..count).filter(|next| !prefix.contains(next));
        let longer = longer.map(|next| [&prefix[..], &[next]].concat());
        longer.flat_map(|list| [vec![list.clone()], lists(count, list)].concat()).collect()
    }
    let ranks = case.world.size as i64;
    let hosts = case.world.size.div_ceil(case.world.ranks_per_host) as i64;
    let cut = |ranks| Cut { ranks: Some(ranks), ..Cut::default() };
    let mut recipes = vec![Recipe::DataParallel {}];
    recipes.extend((0..ranks).map(|rank| Recipe::TableWise { rank, device: None }));
    recipes.extend(lists(ranks, vec![]).into_iter().map(cut).map(Recipe::RowWise));
    recipes.extend(lists(ranks, vec![]).into_iter().map(cut).map(Recipe::ColumnWise));
    recipes.extend((0..hosts).map(|host_index| Recipe::TableRowWise { host_index }));
    let grids = lists(hosts, vec![]).into_iter();
    recipes.extend(grids.map(|host_indexes| Recipe::GridShard { host_indexes }));
    recipes.into_iter().map(|recipe| case.resolve(table, recipe)).collect()
}

/// Each rank's time and memory.
type Totals = [[f64; 2]; 3];

/// The fastest of all combinations that fit, with no pruning.
fn best_of_all(menus: &[Vec<Totals>], so_far: Totals, cap: f64) -> f64 {
    let Some((menu, rest)) = menus.split_first() else {
        let fits = so_far.iter().all(|[_, bytes]| *bytes <= cap);
        return if fits { so_far.iter().map(|[ns, _]| *ns).fold(0.0, f64::max) } else { f64::MAX };
    };
    let with = |more: &Totals| std::array::from_fn(|r| [0, 1].map(|k| so_far[r][k] + more[r][k]));
    menu.iter().map(|more| best_of_all(rest, with(more), cap)).fold(f64::MAX, f64::min)
}

fn totals(bill: &Bill, ranks: usize) -> Totals {
    std::array::from_fn(|rank| {
        let own = bill.own.iter().filter(|(owner, _)| *owner == rank).map(|(_, load)| *load);
        let load = bill.shared + own.sum();
        if rank < ranks { [load.ns, load.total_bytes()] } else { [0.0; 2] }
    })
}

#[test]
fn small_plans_are_within_2_percent_of_exhaustive_search_over_the_six_layouts() {
    let random = &mut SmallRng::seed_from_u64(4);
    let (mut compared, mut worst, mut beaten) = (0, 0.0_f64, 0);
    for _ in 0..400 {
        let case = Case::random(random, 5, 3);
        let request = case.request();
        let problem = Problem::new(&request).unwrap();
        let menu = |table: usize| {
            let bill = |layout: &Layout| problem.entries[table].priced.bill(layout.bands());
            let mut menu: Vec<_> = six_layouts(&case, table)
                .iter()
                .map(|l| totals(&bill(l), case.world.size))
                .collect();
            menu.sort_by(|a, b| a.partial_cmp(b).unwrap());
            menu.dedup();
            menu
        };
        let menus = Vec::from_iter((0..case.tables.len()).map(menu));
        let fixed = totals(&Bill { shared: problem.fixed, own: Vec::new() }, case.world.size);
        let best = best_of_all(&menus, fixed, case.wishes.caps[0].unwrap()) / 1e6;
        if best < 1e300 {
            let report = case.explain();
            assert_sound(&case, &report);
            assert!(report.lower_bound_ms <= best * (1.0 + 1e-9), "{case:?}");
            assert!(report.step_ms <= best * 1.02, "{} for {best} in {case:?}", report.step_ms);
            (compared, worst) = (compared + 1, worst.max(report.step_ms / best));
            beaten += usize::from(report.step_ms < best * 0.98);
        }
    }
    println!("{compared} compared, {beaten} beaten by over 2%, and the worst is {worst}");
    assert!(compared > 350);
}

#[test]
fn no_mix_of_bands_tiles_and_replicas_beats_the_bound() {
    let random = &mut SmallRng::seed_from_u64(5);
    for _ in 0..300 {
        let mut case = Case::random(random, 2, 4);
        (case.device, case.wishes.caps) = (Device::Cuda, [Some(1e15), None, Some(1e15)]);
        let bound = case.explain().lower_bound_ms;
        for _ in 0..100 {
            let layouts = case.tables.iter().map(|t| random_layout(random, t, case.world.size));
            let request = Request { current: layouts.map(Some).collect(), ..case.request() };
            let ledger = Problem::new(&request).unwrap().current().unwrap().ledger;
            assert!(bound <= ledger.step_ns() / 1e6 * (1.0 + 1e-9), "{:?}", request.current);
        }
    }
}

#[test]
fn the_bound_charges_a_table_for_the_cuts_that_it_cannot_avoid() {
    let case = Case::new(&[(50_000_000, 100.0)], 16);
    let request = case.request();
    let uncut = Problem::new(&request).unwrap().plain_load().ns / 1e6;
    let report = case.explain();
    assert!(report.lower_bound_ms > uncut * 1.1, "{} for {uncut}", report.lower_bound_ms);
    assert_sound(&case, &report);
}
