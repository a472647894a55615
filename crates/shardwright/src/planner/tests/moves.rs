//! Plans that start from a current one.

use super::*;
use crate::layout::Cut;

fn all_on_rank_0(mut case: Case) -> Case {
    case.current = (0..case.tables.len()).map(|table| case.on_rank(table, 0)).collect();
    case
}

#[test]
fn a_plan_once_made_stays_and_so_does_one_that_a_move_reached() {
    let random = &mut SmallRng::seed_from_u64(8);
    for round in 0..60 {
        let mut case = Case::random(random, 40, if round % 5 == 0 { 100 } else { 8 });
        case.wishes.caps[0] = Some(1e15);
        if round % 2 == 0 {
            // With a shorter horizon, each move could make room for one more that pays.
            case = all_on_rank_0(case);
            case.wishes.horizon = 1e9;
        }
        case.current = case.plan();
        let report = case.explain();
        let moved = report.r#move.unwrap();
        assert!(moved.tables.is_empty(), "{round}: {} to {}", moved.step_ms_before, report.step_ms);
    }
}

#[test]
fn a_move_is_made_only_if_it_pays_within_the_horizon() {
    let mut case = all_on_rank_0(Case::new(&[(10_000_000, 20.0); 2], 2));
    case.wishes.horizon = 10.0;
    assert_eq!(case.plan(), case.current);
    case.wishes.horizon = 100_000.0;
    let report = case.explain();
    let moved = report.r#move.unwrap();
    assert_eq!((moved.tables.len(), moved.bytes), (1, 10_000_000 * 260));
    assert!(report.step_ms < moved.step_ms_before * 0.7);
}

#[test]
fn only_the_hot_rows_move_off_a_rank_that_gets_nearly_all_ids() {
    let mut case = Case::new(&[(10_000_000, 50.0)], 2);
    case.demands[0].ranges = vec![(500_000, 0.98), (10_000_000, 0.02)];
    case.current = vec![case.resolve(0, Recipe::RowWise(Cut::default()))];
    let report = case.explain();
    assert!(report.step_ms < report.lower_bound_ms * 1.1, "{report:?}");
    assert!(report.r#move.unwrap().bytes < 300_000 * 260);
}

#[test]
fn one_busy_table_among_many_moves_little_else() {
    let mut case = Case::new(&[(1_000_000, 5.0); 400], 50);
    case.current = case.plan();
    case.demands[7] = demand(512.0, 200.0);
    let report = case.explain();
    assert!(report.step_ms < report.lower_bound_ms * 1.15, "{report:?}");
    assert!(report.r#move.unwrap().tables.len() < 80);
}

#[test]
fn a_drained_rank_is_left_with_nothing_not_even_replicas() {
    let random = &mut SmallRng::seed_from_u64(9);
    for round in 0..40 {
        let mut case = Case::random(random, 40, if round % 4 == 0 { 100 } else { 6 });
        case.wishes.caps[0] = Some(1e15);
        case.current = case.plan();
        case.drained = vec![random.random_range(0..case.world.size)];
        if case.world.size == 1 {
            assert!(
                plan(&case.request()).unwrap_err().to_string().contains("no rank would be left")
            );
            continue;
        }
        assert_sound(&case, &case.explain());
        assert!(case.plan().iter().all(|layout| layout.tiles_on(case.drained[0]).count() == 0));
    }
}

#[test]
fn draining_moves_what_the_rank_held_and_no_more() {
    let mut case = Case::new(&[(1_000_000, 1.0); 12], 4);
    case.current = (0..12).map(|table| case.on_rank(table, table as i64 % 4)).collect();
    case.drained = vec![1];
    assert_eq!(case.explain().r#move.unwrap().tables, ["t1", "t5", "t9"]);
}
