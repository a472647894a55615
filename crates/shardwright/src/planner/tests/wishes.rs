//! Constraints, pins, and memory that is short.

use serde_json::json;

use super::*;
use crate::planner::kinds::Kind;
use crate::planner::request::Constraint;

const KINDS: [Kind; 6] = [
    Kind::TableWise,
    Kind::RowWise,
    Kind::ColumnWise,
    Kind::DataParallel,
    Kind::TableRowWise,
    Kind::GridShard,
];

fn only(kind: Kind) -> Constraint {
    Constraint { kinds: Some(vec![kind]), pinned: None }
}

#[test]
fn each_sharding_type_gives_its_own_shape() {
    let mut case = Case::new(&[(100_000, 1.0); 6], 8);
    (case.world.ranks_per_host, case.wishes.constraints) = (4, KINDS.map(only).into());
    let [table, row, column, replicated, host, grid] = &case.plan()[..] else { panic!() };
    let shape = |layout: &Layout| (layout.bands().len(), layout.bands()[0].tiles.len());
    assert!(shape(table) == (1, 1) && owners(table) != [Owner::Replicated]);
    assert!(matches!((shape(row), shape(column)), ((2.., 1), (1, 2..))), "{row:?} {column:?}");
    assert_eq!(owners(replicated), [Owner::Replicated]);
    let on_host = |host_index| case.resolve(4, Recipe::TableRowWise { host_index });
    assert!([on_host(0), on_host(1)].contains(host));
    assert_eq!(shape(grid).0, 4);
}

#[test]
fn random_constraints_and_pins_are_honoured() {
    let random = &mut SmallRng::seed_from_u64(6);
    for _ in 0..80 {
        let mut case = Case::random(random, 20, 12);
        case.wishes.caps[0] = Some(1e15);
        let constraint = |_| match random.random_range(0..4) {
            0 => Constraint::default(),
            1 => Constraint { kinds: None, pinned: Some(json!({"table_wise": {"rank": 0}})) },
            count => Constraint {
                kinds: Some(KINDS.sample(random, count - 1).copied().collect()),
                pinned: None,
            },
        };
        case.wishes.constraints = (0..case.tables.len()).map(constraint).collect();
        assert_sound(&case, &case.explain());
        for (index, (layout, given)) in case.plan().iter().zip(&case.wishes.constraints).enumerate()
        {
            let is = |kind: &Kind| {
                kind.describes(layout, &case.tables[index], case.world, case.world.size)
            };
            assert!(given.kinds.as_ref().is_none_or(|kinds| kinds.iter().any(is)));
            assert!(given.pinned.is_none() || *layout == case.on_rank(index, 0));
        }
    }
}

#[test]
fn free_tables_make_room_for_a_pinned_one() {
    let mut case = Case::new(&[(1_000_000, 1.0); 2], 2);
    case.wishes.constraints =
        Wishes::pinning(&[None, Some(json!({"table_wise": {"rank": 0}}))]).constraints;
    assert_eq!(case.plan(), [case.on_rank(0, 1), case.on_rank(1, 0)]);
}

#[test]
fn tables_that_fill_97_percent_of_all_memory_are_placed() {
    let random = &mut SmallRng::seed_from_u64(7);
    for _ in 0..50 {
        let shapes =
            (0..random.random_range(1..60)).map(|_| (1 << random.random_range(22..28), 2.0));
        let mut case = Case::new(&Vec::from_iter(shapes), random.random_range(1..20));
        let bytes = case.tables.iter().map(|table| table.rows * 260).sum::<usize>() as f64;
        case.wishes.caps[0] = Some(bytes / case.world.size as f64 / 0.97 + 2e7);
        assert_sound(&case, &case.explain());
    }
}

#[test]
fn a_shortage_names_the_amount_the_tables_and_the_remedies() {
    let mut case = Case::new(&[(1000, 1.0), (40_000_000, 1.0)], 2);
    (case.tables[1].optimizer, case.wishes.caps[0]) =
        (Optimizer::Adam, Some(f64::from(1 << 30) * 8.0));
    let message = plan(&case.request()).unwrap_err().to_string();
    // 40,000,000 x 64 x 12 bytes are 28.6 GiB, which is 6.3 GiB more than 8 for each of 2 ranks.
    let parts = [
        "each rank is 6.3",
        "blame: \"t1\" (28.6 GiB)",
        "at least 4 ranks",
        "row-wise Adagrad, which saves 18.9 GiB",
    ];
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_table_that_may_not_be_cut_is_blamed_before_a_larger_one() {
    let mut case = Case::new(&[(8_000_000, 1.0), (6_000_000, 1.0)], 8);
    case.wishes.constraints = vec![Constraint::default(), only(Kind::TableWise)];
    case.wishes.caps[0] = Some(1e9);
    let message = plan(&case.request()).unwrap_err().to_string();
    let parts = ["blame: \"t1\" (1.45 GiB, constrained)", "fewer pins and constraints"];
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}
