"""What the recipes resolve to, and what a plan can do."""

import os
import pickle
from collections.abc import Mapping

import pytest

import shardwright as sw
from support.layouts import describe, held, on_every_layout, plan_for
from support.models import shard, unsharded
from support.tables import EVERY_KIND, Table
from support.world import assert_same_on_all_ranks

TABLE = Table("t", 12, 8)
ROWS, COLUMNS = range(12), range(8)


def resolved(layout, table=TABLE):
    return shard(unsharded([table]), {"t": layout}).plan["t"]


def band(start, stop, rank, device="cpu"):
    return range(start, stop), COLUMNS, rank, device


def stripe(start, stop, rank, device="cpu"):
    return ROWS, range(start, stop), rank, device


# On two hosts of two ranks.
RESOLVED = {
    "table_wise": (sw.table_wise(2), [band(0, 12, 2)]),
    "table_wise device": (sw.table_wise(1, "cuda"), [band(0, 12, 1, "cuda")]),
    "row_wise": (sw.row_wise(), [band(3 * rank, 3 * rank + 3, rank) for rank in range(4)]),
    "row_wise ranks": (
        sw.row_wise(ranks=[3, 1, 3]),
        [band(0, 4, 3), band(4, 8, 1), band(8, 12, 3)],
    ),
    "row_wise sizes": (sw.row_wise(sizes=[1, 0, 11, 0]), [band(0, 1, 0), band(1, 12, 2)]),
    "row_wise devices": (
        sw.row_wise(ranks=[0, 0], sizes=[2, 10], devices=["cuda", "cpu"]),
        [band(0, 2, 0, "cuda"), band(2, 12, 0)],
    ),
    "column_wise": (sw.column_wise(), [stripe(2 * rank, 2 * rank + 2, rank) for rank in range(4)]),
    "column_wise options": (
        sw.column_wise([2, 0, 1], sizes=[1, 0, 7], devices="cuda"),
        [stripe(0, 1, 2, "cuda"), stripe(1, 8, 1, "cuda")],
    ),
    "data_parallel": (sw.data_parallel(), [band(0, 12, sw.REPLICATED)]),
    "table_row_wise": (sw.table_row_wise(1), [band(0, 6, 2), band(6, 12, 3)]),
    "grid_shard": (
        sw.grid_shard([1, 0]),
        [
            (range(6), range(4), 2, "cpu"),
            (range(6), range(4, 8), 0, "cpu"),
            (range(6, 12), range(4), 3, "cpu"),
            (range(6, 12), range(4, 8), 1, "cpu"),
        ],
    ),
    "empty pieces are dropped": (
        sw.Layout(
            [
                sw.Band(rows=range(0), tiles=[sw.Tile(columns=COLUMNS, rank=1, device="cpu")]),
                sw.Band(rows=ROWS, tiles=[sw.Tile(COLUMNS, 3), sw.Tile(range(8, 8), 2)]),
            ]
        ),
        [band(0, 12, 3)],
    ),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("case", RESOLVED)
def test_what_a_recipe_resolves_to(case):
    recipe, expected = RESOLVED[case]
    layout = resolved(recipe)
    assert isinstance(layout, sw.Layout)
    assert describe(layout) == expected, describe(layout)


@pytest.mark.ranks(4)
def test_an_uneven_cut_is_as_even_as_can_be():
    table = Table("t", 10, 3)
    assert sorted(len(band.rows) for band in resolved(sw.row_wise(), table).bands) == [2, 2, 3, 3]
    assert [len(columns) for _, columns, *_ in describe(resolved(sw.column_wise(), table))] == [
        1
    ] * 3


@pytest.mark.ranks(4)
def test_hosts_follow_local_world_size():
    for per_host, host, owners in [(1, 3, [3]), (2, 0, [0, 1]), (4, 0, [0, 1, 2, 3])]:
        os.environ["LOCAL_WORLD_SIZE"] = str(per_host)
        model = sw.DistributedModelParallel(unsharded([TABLE]), plan={"t": sw.table_row_wise(host)})
        assert [rank for _, _, rank, _ in describe(model.plan["t"])] == owners


@pytest.mark.ranks(3)
@on_every_layout
def test_a_plan_is_a_value(layout):
    plan = shard(unsharded(EVERY_KIND), plan_for(EVERY_KIND, layout)).plan
    assert isinstance(plan, sw.ShardingPlan) and isinstance(plan, Mapping)
    assert list(plan) == [table.name for table in EVERY_KIND]
    assert all(name in str(plan) for name in plan)
    assert_same_on_all_ranks(plan.to_json())
    assert sw.ShardingPlan.from_json(plan.to_json()) == plan
    assert pickle.loads(pickle.dumps(plan)) == plan
    model = shard(unsharded(EVERY_KIND), plan)
    assert model.plan == plan
    model.reshard({"tag": sw.column_wise([2, 1])})
    assert model.plan != plan
    model.reshard(plan)
    assert model.plan == plan


def test_a_tables_name_stays_text_in_json():
    name = 'é "quoted" \\ </script>'
    plan = shard(unsharded([Table(name, 3, 2)])).plan
    assert list(sw.ShardingPlan.from_json(plan.to_json())) == [name]


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize(
    "rows", [[300_000], [50_000] * 12, [400_000, 90_000, 5_000, 10, 10]], ids=len
)
def test_the_default_plan_balances_memory(rows, world):
    tables = [Table(f"t{index}", count, 8) for index, count in enumerate(rows)]
    plan = shard(unsharded(tables, "meta")).plan
    assert_same_on_all_ranks(plan)
    loads = [
        sum(int(held(it, plan[it.name], rank).sum()) for it in tables) for rank in range(world)
    ]
    assert max(loads) <= 1.5 * 8 * sum(rows) / world, loads


@pytest.mark.ranks(2)
def test_a_table_left_out_of_a_plan_is_planned():
    plan = shard(unsharded(EVERY_KIND), {"tag": sw.column_wise([1, 0])}).plan
    assert list(plan) == [table.name for table in EVERY_KIND]
    assert [rank for _, _, rank, _ in describe(plan["tag"])] == [1, 0]
