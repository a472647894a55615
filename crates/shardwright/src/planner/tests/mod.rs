mod exhaustive;
mod moves;
mod wishes;

use rand::prelude::*;

use super::problem::Problem;
use super::*;
use crate::layout::{Device, Owner, Recipe, World};
use crate::table::{Optimizer, Table};
use crate::testing::{OPTIMIZERS, table};

/// All that a request borrows.
#[derive(Clone, Debug)]
struct Case {
    tables: Vec<Table>,
    demands: Vec<Demand>,
    world: World,
    device: Device,
    wishes: Wishes,
    current: Vec<Layout>,
    drained: Vec<usize>,
}

impl Case {
    /// Tables of these rows and ids a bag, 64 wide, with 512 samples a rank.
    fn new(tables: &[(usize, f64)], size: usize) -> Self {
        let shaped = |(index, &(rows, _)): (usize, &(usize, f64))| {
            table(&format!("t{index}"), rows, 64, Optimizer::RowWiseAdagrad)
        };
        Self {
            tables: tables.iter().enumerate().map(shaped).collect(),
            demands: tables.iter().map(|&(_, bag)| demand(512.0, bag)).collect(),
            world: World { size, ranks_per_host: size },
            device: Device::Cpu,
            wishes: Wishes {
                caps: [Some(1e15), None, None],
                reserve: Some(0.0),
                ..Wishes::default()
            },
            current: Vec::new(),
            drained: Vec::new(),
        }
    }

    /// Any shapes, optimizers and traffic, with memory that is plentiful, tight or too little.
    fn random(random: &mut SmallRng, most_tables: usize, most_ranks: usize) -> Self {
        let size = random.random_range(1..=most_ranks);
        let mut case = Self::new(&[], size);
        case.world.ranks_per_host = random.random_range(1..=size);
        let samples = *[32.0, 512.0, 4096.0].choose(random).unwrap();
        for index in 0..random.random_range(1..=most_tables) {
            let rows = 10_f64.powf(random.random_range(0.0..7.5)) as usize;
            let columns = *[1, 4, 16, 50, 128, 256].choose(random).unwrap();
            let optimizer = *OPTIMIZERS.choose(random).unwrap();
            case.tables.push(table(&format!("t{index}"), rows, columns, optimizer));
            let mut demand =
                demand(samples, *[0.2, 1.0, 1.0, 3.0, 20.0, 100.0].choose(random).unwrap());
            (demand.pooled, demand.trains) = (random.random_bool(0.8), random.random_bool(0.9));
            if rows > 100 && random.random_bool(0.3) {
                let (edge, share) =
                    (rows / random.random_range(2..100), random.random_range(0.0..1.0));
                demand.ranges = vec![(edge, share), (rows, 1.0 - share)];
            }
            case.demands.push(demand);
        }
        if random.random_bool(0.5) {
            let even = Problem::new(&case.request()).unwrap().plain_load().total_bytes();
            case.wishes.caps[0] = Some(even * random.random_range(1.0..2.0));
        }
        case
    }

    fn request(&self) -> Request<'_> {
        let model = (&self.tables[..], &self.demands[..]);
        Request {
            current: self.current.iter().cloned().map(Some).collect(),
            drained: &self.drained,
            ..Request::new(model, self.world, self.device, Costs::BUILT_IN, &self.wishes)
        }
    }

    fn plan(&self) -> Vec<Layout> {
        plan(&self.request()).unwrap()
    }

    fn explain(&self) -> Report {
        explain(&self.request()).unwrap()
    }

    fn resolve(&self, table: usize, recipe: Recipe) -> Layout {
        recipe.resolve(&self.tables[table], self.world, self.device).unwrap()
    }

    fn on_rank(&self, table: usize, rank: i64) -> Layout {
        self.resolve(table, Recipe::TableWise { rank, device: None })
    }
}

fn demand(samples: f64, bag: f64) -> Demand {
    let features = vec![Flow { samples, ids: samples * bag }];
    Demand { features, pooled: true, trains: true, ranges: Vec::new(), distinct_rows: None }
}

fn owners(layout: &Layout) -> Vec<Owner> {
    layout.tiles().map(|(_, tile)| tile.owner).collect()
}

/// The layouts pass the check that a user's must, and the report fits and respects its own bound.
fn assert_sound(case: &Case, report: &Report) {
    for (table, recipe) in case.tables.iter().zip(report.plan.clone().into_recipes()) {
        recipe.resolve(table, case.world, case.device).unwrap();
    }
    for rank in &report.ranks {
        let fits = |(device, bytes): (&Device, &u64)| *bytes <= rank.capacity[device] + 1;
        assert!(rank.devices.iter().all(fits), "{rank:?} in {case:?}");
    }
    assert!(report.lower_bound_ms <= report.step_ms * (1.0 + 1e-9), "{report:?} in {case:?}");
}

#[test]
fn a_huge_table_is_spread_a_tiny_one_replicated_and_others_stay_whole() {
    let mut case = Case::new(&[(9_000_000, 1.0), (50_000, 1.0), (50_000, 1.0), (10, 1.0)], 2);
    case.wishes.caps[0] = None;
    let counts = Vec::from_iter(case.plan().iter().map(|layout| layout.tiles().count()));
    assert_eq!(counts, [2, 1, 1, 1]);
    assert_eq!(owners(&case.plan()[3]), [Owner::Replicated]);
}

#[test]
fn with_no_cap_memory_stays_even() {
    let random = &mut SmallRng::seed_from_u64(1);
    for _ in 0..100 {
        let (count, size) = (random.random_range(1..30), random.random_range(1..9));
        let tables = Vec::from_iter((0..count).map(|_| (100 << random.random_range(0..18), 1.0)));
        let mut case = Case::new(&tables, size);
        case.wishes.caps[0] = None;
        let fullest = case.explain().ranks.iter().map(|rank| rank.bytes).max().unwrap();
        let even = tables.iter().map(|(rows, _)| rows * 260).sum::<usize>() / size;
        assert!((fullest as f64) < even as f64 * 1.15 + 1e8, "{tables:?} on {size} ranks");
    }
}

#[test]
fn larger_plans_are_sound_near_the_bound_and_the_same_twice() {
    let random = &mut SmallRng::seed_from_u64(2);
    let mut gaps = Vec::new();
    for _ in 0..40 {
        let case = Case::random(random, 150, 40);
        let Ok(report) = explain(&case.request()) else { continue };
        assert_sound(&case, &report);
        assert_eq!(case.explain().plan, report.plan);
        gaps.push(report.step_ms / report.lower_bound_ms);
    }
    gaps.sort_by(f64::total_cmp);
    assert!(gaps.len() > 32 && gaps[gaps.len() / 2] < 1.03, "{gaps:?}");
}

#[test]
fn busy_rows_get_narrow_bands() {
    let mut case = Case::new(&[(10_000_000, 50.0)], 4);
    case.demands[0].ranges = vec![(1_000_000, 0.9), (10_000_000, 0.1)];
    let layout = case.plan().swap_remove(0);
    let edges = Vec::from_iter(layout.bands().iter().map(|band| band.rows.end));
    assert!(edges.len() == 4 && edges[2] < 1_000_000, "{edges:?}");
}

#[test]
fn a_few_hot_rows_are_replicated_and_the_rest_are_not() {
    let mut case = Case::new(&[(10_000_000, 1.0)], 8);
    case.demands[0].ranges = vec![(16, 0.9), (10_000_000, 0.1)];
    let layout = case.plan().swap_remove(0);
    assert_eq!(layout.bands()[0].rows, 0..16);
    let replicated = Vec::from_iter(owners(&layout).into_iter().map(|o| o == Owner::Replicated));
    assert!(replicated[0] && !replicated[1..].contains(&true), "{layout:?}");
}

#[test]
fn what_does_not_fit_goes_to_slower_devices_coldest_first() {
    let mut case = Case::new(&[(10_000_000, 10.0), (10_000_000, 0.01)], 2);
    case.demands[0].ranges = vec![(6_000_000, 0.1), (9_000_000, 0.2), (10_000_000, 0.7)];
    (case.device, case.wishes.caps) = (Device::Cuda, [Some(5e8), Some(1e10), Some(2e8)]);
    assert_sound(&case, &case.explain());
    let layouts = case.plan();
    let device_of = |table: usize, row: usize| {
        layouts[table].tiles().find(|(band, _)| band.rows.contains(&row)).unwrap().1.device
    };
    let found =
        [(0, 9_500_000), (0, 8_500_000), (0, 5_900_000), (1, 0)].map(|(t, r)| device_of(t, r));
    assert_eq!(found, [Device::Cuda, Device::Cpu, Device::Ssd, Device::Ssd]);
}

#[test]
fn plans_that_spill_are_sound_and_near_the_bound() {
    let random = &mut SmallRng::seed_from_u64(6);
    let mut gaps = Vec::new();
    for _ in 0..40 {
        let mut case = Case::random(random, 30, 8);
        let even = Problem::new(&case.request()).unwrap().plain_load().total_bytes();
        case.wishes.caps = [Some(even * random.random_range(0.4..1.0)), Some(1e15), None];
        let Ok(report) = explain(&case.request()) else { continue };
        assert_sound(&case, &report);
        gaps.push(report.step_ms / report.lower_bound_ms);
    }
    gaps.sort_by(f64::total_cmp);
    assert!(gaps.len() > 30 && gaps[gaps.len() / 2] < 1.1, "{gaps:?}");
}

#[test]
fn links_between_hosts_slow_a_step() {
    let near = Case::new(&Vec::from_iter((1..=40).map(|step| (step * 20, 20.0))), 8);
    let far = Case { world: World { size: 8, ranks_per_host: 2 }, ..near.clone() };
    let [near, far] = [near, far].map(|case| case.explain());
    assert!(far.step_ms > near.step_ms * 1.2, "{} and {}", near.step_ms, far.step_ms);
}

#[test]
fn calibration_finds_the_costs_that_made_its_timings() {
    let mut truth = Costs::BUILT_IN;
    let factors = [0.5, 2.0, 3.0, 0.7].into_iter().cycle();
    truth.measurable().into_iter().zip(factors).for_each(|(cost, factor)| *cost *= factor);
    let random = &mut SmallRng::seed_from_u64(3);
    let probes = (0..120).map(|_| {
        let case = Case::random(random, 3, 2);
        let recipes = case.tables.iter().map(|_| serde_json::json!({"row_wise": {}}));
        let demands = case.demands.iter().map(|d| {
            let features = [serde_json::json!({"samples": d.features[0].samples, "ids": d.ids()})];
            serde_json::json!({"features": features, "pooled": d.pooled, "trains": d.trains})
        });
        let question: Question = serde_json::from_value(serde_json::json!({
            "tables": case.tables, "demands": Vec::from_iter(demands), "device": "cpu",
            "ranks": case.world.size, "ranks_per_host": 2, "current": Vec::from_iter(recipes),
        }))
        .unwrap();
        let request = question.request(truth).unwrap();
        let seconds = Problem::new(&request).unwrap().current().unwrap().ledger.step_ns() / 1e9;
        Probe { question, seconds }
    });
    let probes = Vec::from_iter(probes);
    // Half of them are kept back, to be predicted.
    let (costs, _) = calibrate(&probes[..60], 1.0).unwrap();
    for Probe { question, seconds } in &probes[60..] {
        let request = question.request(Costs::from_json(&costs.to_json()).unwrap()).unwrap();
        let predicted = Problem::new(&request).unwrap().current().unwrap().ledger.step_ns() / 1e9;
        assert!((predicted / seconds - 1.0).abs() < 0.1, "{predicted} for {seconds}");
    }
}
