"""Plans as TorchRec's scripts make and read them."""

import pickle

import pytest
import torch.distributed as dist
from torch import nn

import shardwright as sw
from support.layouts import describe
from support.models import shard
from support.world import assert_same_on_all_ranks

SHARDERS = [sw.EmbeddingBagCollectionSharder({"learning_rate": 1})]


def collection(names, rows=12):
    configs = [sw.EmbeddingBagConfig(rows, 4, name) for name in names]
    return sw.EmbeddingBagCollection(configs, device="meta")


def towers():
    return nn.ModuleDict({"left": collection("ab"), "right": nn.Sequential(collection("bc"))})


def kinds_of(plan):
    return {
        path: {table: layout.sharding_type for table, layout in tables.items()}
        for path, tables in plan.plan.items()
    }


@pytest.mark.ranks(2)
def test_a_collective_plan_is_read_by_module_and_table():
    kind, module = sw.ShardingType, towers()
    wanted = {
        "a": kind.ROW_WISE.value,
        "left.b": kind.COLUMN_WISE,
        "right.0.b": kind.DATA_PARALLEL.value,
        "c": kind.TABLE_WISE.value,
    }
    planner = sw.EmbeddingShardingPlanner(
        topology=sw.Topology(2, compute_device="cpu", local_world_size=sw.get_local_size()),
        constraints={key: sw.ParameterConstraints([each]) for key, each in wanted.items()},
        storage_reservation=sw.HeuristicalStorageReservation(percentage=0.05),
    )
    plan = planner.collective_plan(module, sw.get_default_sharders(), dist.GroupMember.WORLD)
    assert_same_on_all_ranks(plan)
    model = shard(module, plan, sharders=SHARDERS)
    for each in plan, model.plan, planner.plan(model), pickle.loads(pickle.dumps(plan)):
        assert kinds_of(each) == {
            "left": {"a": "row_wise", "b": "column_wise"},
            "right.0": {"b": "data_parallel", "c": "table_wise"},
        }
    assert plan.get_plan_for_module("left")["b"] == plan["left.b"]
    with pytest.raises(TypeError):
        plan.plan["left"]["a"] = sw.table_wise(0)
    with pytest.raises(sw.PlanError, match=r"plan\[table\]"):
        sw.ShardingPlan.from_json(plan.to_json()).get_plan_for_module("left")


@pytest.mark.ranks(2)
def test_a_plan_written_for_one_module_builds_and_reshards():
    module = towers()
    layouts = {"b": sw.column_wise([1, 0]), "c": sw.row_wise(([5, 7], ["cpu", "ssd"]))}
    own = sw.construct_module_sharding_plan(module["right"][0], layouts, device_type="cpu")
    assert (own["b"].ranks, [tile[3] for tile in describe(own["c"])]) == ([1, 0], ["cpu", "ssd"])
    plan = sw.ShardingPlan(plan={"right.0": own})
    assert "right.0.c" in str(plan)
    model = shard(module, plan, sharders=SHARDERS)
    assert model.plan.plan["right.0"] == plan.plan["right.0"] == own
    model.reshard(sw.ShardingPlan({"left": {"b": own["c"]}}))
    assert model.plan["left.b"] == own["c"]


def test_a_modules_plan_is_for_the_world_that_it_names():
    layouts = {"a": sw.row_wise(), "b": sw.table_row_wise(1), "c": sw.grid_shard([0, 2])}
    plan = sw.construct_module_sharding_plan(collection("abc"), layouts, None, 2, 6, "cuda")
    assert [each.ranks for each in plan.values()] == [[*range(6)], [2, 3], [0, 4, 1, 5]]
    assert plan["c"].sharding_type == "grid_shard"
    assert {tile[3] for each in plan.values() for tile in describe(each)} == {"cuda"}
    for names, cause in ("abcd", 'no layout for table "d"'), ("ab", 'unknown table "c"'):
        with pytest.raises(sw.PlanError, match=cause):
            sw.construct_module_sharding_plan(collection(names), layouts, None, 2, 6)


@pytest.mark.parametrize(
    ("reservation", "fits"),
    [
        (sw.FixedPercentageStorageReservation(0.7), True),
        (sw.FixedPercentageStorageReservation(0.9), False),
        (sw.HeuristicalStorageReservation(0.1), True),
        (sw.HeuristicalStorageReservation(0.3), False),
        (sw.HeuristicalStorageReservation(0.3, parameter_multiplier=2), True),
        (sw.HeuristicalStorageReservation(0, dense_tensor_estimate=900 << 20), False),
    ],
)
def test_a_storage_reservation_comes_off_the_cap(reservation, fits):
    # A table of 200 MiB, and 100 MiB of dense parameters, in 1,000 MiB.
    dense = nn.Linear(25 << 10, 1 << 10, bias=False, device="meta")
    module = nn.Sequential(collection("a", rows=(200 << 20) // 16), dense)
    topology = sw.Topology(1, ddr_cap=1000 << 20)
    planner = sw.EmbeddingShardingPlanner(topology, storage_reservation=reservation)
    if fits:
        assert planner.plan(module)["a"].ranks == [0]
    else:
        with pytest.raises(sw.PlanError, match="fit"):
            planner.plan(module)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"storage_reservation": 0.1}, "must be a Fixed"),
        ({"storage_reservation": sw.FixedPercentageStorageReservation(15)}, "at most 1"),
        (
            {"storage_reservation": sw.FixedPercentageStorageReservation(0), "reserve": 1},
            "Give one",
        ),
    ],
)
def test_a_bad_reservation_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        sw.EmbeddingShardingPlanner(**options)
