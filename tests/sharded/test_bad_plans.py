"""A bad plan raises on every rank, at construction or at a reshard, and training goes on."""

import pytest
import torch

import shardwright as sw
from support.models import shard, unsharded
from support.tables import ADAM, Table
from support.twins import Twins, raises_on_all_ranks, refused
from support.world import is_last_rank

TABLES = [Table("good", 8, 4, ADAM), Table("t", 10, 4, ADAM)]
ALL_COLUMNS = range(4)


def bands(*rows):
    return sw.Layout([sw.Band(own, [sw.Tile(ALL_COLUMNS, 0)]) for own in rows])


def tiles(*columns, rank=0):
    return sw.Layout([sw.Band(range(10), [sw.Tile(own, rank) for own in columns])])


# Each with what its error must say, besides the table's name.
BAD_LAYOUTS = {
    "gap in rows": (bands(range(4), range(6, 10)), "gap"),
    "rows missing at the start": (bands(range(1, 10)), "gap"),
    "rows missing at the end": (bands(range(9)), "gap"),
    "no bands": (bands(), "gap"),
    "overlap in rows": (bands(range(6), range(4, 10)), "overlap"),
    "rows past the end": (bands(range(11)), "rows"),
    "gap in columns": (tiles(range(1), range(2, 4)), "gap"),
    "overlap in columns": (tiles(range(3), range(2, 4)), "overlap"),
    "columns past the end": (tiles(range(5)), "columns"),
    "replica of part of a band": (tiles(range(2), range(2, 4), rank=sw.REPLICATED), "(?i)replica"),
    "no such rank": (sw.table_wise(2), "rank 2"),
    "no such rank for a band": (sw.row_wise(ranks=[0, 5]), "rank 5"),
    "no such host": (sw.table_row_wise(1), "host"),
    "no such host in a grid": (sw.grid_shard([0, 3]), "host"),
    "sizes that fall short": (sw.row_wise(sizes=[4, 4]), "sizes|rows"),
    "sizes that run over": (sw.column_wise(sizes=[4, 4]), "sizes|columns"),
}


def assert_plan_refused(plan, at_construction, at_reshard, *patterns):
    with raises_on_all_ranks(at_construction, *patterns):
        shard(unsharded(TABLES), plan)
    twins = Twins("row_wise", TABLES)
    twins.step()
    with refused(twins.model, at_reshard, *patterns):
        twins.model.reshard(plan)
    twins.train(1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", BAD_LAYOUTS)
def test_an_invalid_layout(fault):
    layout, cause = BAD_LAYOUTS[fault]
    plan = {"good": sw.column_wise(), "t": layout}
    assert_plan_refused(plan, sw.PlanError, sw.PlanError, '"t"', cause)


@pytest.mark.ranks(2)
def test_an_unknown_table():
    assert_plan_refused({"typo": sw.row_wise()}, sw.PlanError, sw.PlanError, '"typo"')


@pytest.mark.ranks(3)
@pytest.mark.parametrize("fault", ["no such rank", "unknown table", "not a layout", "not a plan"])
def test_a_plan_that_is_invalid_on_one_rank_only(fault):
    plan, cause = {
        "no such rank": ({"t": sw.table_wise(7)}, "rank 7"),
        "unknown table": ({"typo": sw.table_wise(0)}, '"typo"'),
        "not a layout": ({"t": "row_wise"}, "(?i)layout"),
        "not a plan": (sw.row_wise(), "(?i)plan"),
    }[fault]
    plan = plan if is_last_rank() else {"t": sw.table_wise(0)}
    assert_plan_refused(plan, sw.PlanError, sw.PlanError, cause)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "other",
    [sw.table_wise(1), sw.table_wise(0, "ssd"), sw.row_wise()],
    ids=["rank", "device", "cut"],
)
def test_ranks_that_pass_different_plans(other):
    plan = {"t": other if is_last_rank() else sw.table_wise(0)}
    assert_plan_refused(plan, sw.PlanError, sw.ReshardError, "plan", "rank")


@pytest.mark.ranks(2)
def test_ranks_that_declare_different_tables():
    with raises_on_all_ranks(sw.ShardwrightError, "rank"):
        shard(unsharded([Table("t", 10, 8 if is_last_rank() else 4)]), {"t": sw.row_wise()})
    Twins("row_wise", TABLES).train(1)


@pytest.mark.ranks(2)
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu():
    plan = {"t": sw.table_wise(1, "cuda")}
    with raises_on_all_ranks(sw.PlanError, "cuda"):
        sw.DistributedModelParallel(unsharded(TABLES), plan=plan)
    model = sw.DistributedModelParallel(unsharded(TABLES))
    with refused(model, sw.PlanError, "cuda"):
        model.reshard(plan)
