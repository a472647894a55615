"""Kinds of fault that users of other libraries have met, each with its known right answer."""

import re
from pathlib import Path

import pytest
import torch

import shardwright as sw
from support.batches import bags, keyed
from support.layouts import RECIPES, on_every_layout, plan_for
from support.models import about_the_cpu_store, collection, shard, unsharded
from support.tables import ADAGRAD, ADAM, EVERY_KIND, OPTIMIZERS, SGD, Table, ramp
from support.twins import Twins, assert_close, assert_equal
from support.world import is_last_rank, rank


def sharded(layout, *tables):
    return shard(collection(tables), plan_for(tables, layout))


def only_weight(model):
    (weight,) = model.full_state_dict().values()
    return weight


@pytest.mark.ranks(2)
@on_every_layout
def test_a_mean_divides_by_the_whole_bag(layout):
    model = sharded(layout, Table("t", 4, 4, mean=True, initial=ramp(4, 4)))
    assert_equal(model(keyed({"t": bags([1, 3])})).values(), torch.full((1, 4), 2.0))


@pytest.mark.ranks(2)
@on_every_layout
def test_empty_bags_give_zeros_and_no_gradient(layout):
    model = sharded(layout, Table("t", 4, 3, SGD.but(lr=1), mean=True, initial=ramp(4, 3)))
    pooled = model(keyed({"t": bags([], [1, 3], [], [2], [])})).values()
    assert_equal(pooled, torch.tensor([0.0, 2, 0, 2, 0])[:, None].expand(5, 3))
    pooled.backward(torch.tensor([100.0, 1, 100, 1, 100])[:, None].expand(5, 3))
    assert_equal(only_weight(model), torch.tensor([0, 0.5, 1, 2.5])[:, None].expand(4, 3))


@pytest.mark.ranks(3)
@on_every_layout
def test_batches_with_no_samples(layout):
    twins = Twins(layout)
    for sizes in ([0, 3, 2], [4, 1, 0], [0, 0, 0], [0, 5, 0]):
        twins.step(twins.batches(sizes))
    twins.check()


@pytest.mark.ranks(2)
@on_every_layout
def test_widths_one_two_and_three_in_one_collection(layout):
    tables = [
        Table(f"{name}{width}", 6, width, optimizer)
        for name, optimizer in OPTIMIZERS.items()
        for width in (1, 2, 3)
    ]
    Twins(layout, tables).train(3)


@pytest.mark.ranks(3)
@on_every_layout
def test_keys_and_columns_keep_the_declared_order(layout):
    tables = [
        Table(name, 5, width, initial=torch.full((5, width), float(width)))
        for name, width in zip("abc", (3, 1, 2), strict=True)
    ]
    model = sharded(layout, *tables)
    for target in ({}, *RECIPES, 1, 2):
        plan = plan_for(tables, target)
        model.reshard(dict(reversed(plan.items())))
        output = model(keyed({"c": bags([0]), "a": bags([4]), "b": bags([2])}))
        assert output.keys() == ["a", "b", "c"], target
        assert output.values().tolist() == [[3, 3, 3, 1, 2, 2]], target


@pytest.mark.ranks(2, 4)
def test_row_wise_on_cpu_ranks(world):
    plan = {"t": sw.row_wise(devices="cpu")}
    model = sharded(plan, Table("t", 8, 2, initial=ramp(8, 2)))
    assert [len(tile.rows) for tile in model.local_tiles("t")] == [8 // world]
    assert model(keyed({"t": bags([0, 7], [3, 4, 5])})).values().tolist() == [[7, 7], [12, 12]]


@pytest.mark.ranks(3)
@on_every_layout
def test_sequence_rows_come_in_the_order_of_the_ids(layout):
    model = sharded(layout, Table("t", 9, 4, module="sequences", initial=ramp(9, 4)))
    output = model(keyed({"t": bags([8, 0, 4, 8], [], [rank(), 7, 1])}))["t"]
    assert output.values().tolist() == [[id_] * 4 for id_ in (8, 0, 4, 8, rank(), 7, 1)]
    assert output.lengths().tolist() == [4, 0, 3]


@pytest.mark.ranks(3)
@on_every_layout
def test_weights_set_by_hand_are_kept_and_are_rank_zeros(layout):
    weight = torch.randn(10, 5)
    weight[0, :3] = torch.tensor([-0.0, 1e-42, float("inf")])
    model = sharded(layout, Table("t", 10, 5, initial=weight if rank() == 0 else weight + 1))
    assert_equal(only_weight(model).view(torch.int32), weight.view(torch.int32))


@pytest.mark.ranks(2)
@on_every_layout
def test_gradients_are_averaged_over_ranks(layout):
    model = sharded(layout, Table("t", 3, 3, SGD.but(lr=1), initial=torch.zeros(3, 3)))
    batch = bags([0, 1, 2] if is_last_rank() else [])
    (model(keyed({"t": batch})).values().sum() * 0.5).backward()
    assert_equal(only_weight(model), torch.full((3, 3), -0.25))


@pytest.mark.ranks(2)
@on_every_layout
def test_adagrad_sees_the_sum_of_accumulated_gradients(layout):
    model = sharded(
        layout, Table("t", 3, 3, ADAGRAD.but(lr=1, eps=1e-10), initial=torch.zeros(3, 3))
    )
    batch = keyed({"t": bags([0, 1, 2])})
    with model.no_sync():
        model(batch).values().sum().backward()
    model(batch).values().sum().backward()
    assert_close(only_weight(model), torch.full((3, 3), -1.0))


@pytest.mark.ranks(2)
@on_every_layout
def test_a_frozen_table_still_gives_per_id_weights_their_gradients(layout):
    rows = torch.tensor([[1.0, 1], [3, 3]])
    model = sharded(layout, Table("t", 2, 2, module="weighted", frozen=True, initial=rows))
    weights = torch.ones(2, requires_grad=True)
    batch = keyed({"t": bags([0, 1])._replace(weights=weights)}, weighted=True)
    model(batch).values().sum().backward()
    assert_equal(weights.grad, torch.tensor([2.0, 6]))
    assert_equal(only_weight(model), rows)


@pytest.mark.ranks(3)
@on_every_layout
def test_optimizer_state_has_the_same_names_and_shapes_under_every_layout(layout):
    tables = [Table(name, 10, 6, optimizer) for name, optimizer in OPTIMIZERS.items()]
    state = sharded(layout, *tables).full_optimizer_state_dict()
    shapes = {key: {name: value.shape for name, value in own.items()} for key, own in state.items()}
    assert shapes == {
        "embedding_bags.SGD.weight": {"step": ()},
        "embedding_bags.Adagrad.weight": {"step": (), "sum": (10, 6)},
        "embedding_bags.RowWiseAdagrad.weight": {"step": (), "sum": (10,)},
        "embedding_bags.Adam.weight": {"step": (), "exp_avg": (10, 6), "exp_avg_sq": (10, 6)},
    }, shapes


@pytest.mark.ranks(2)
@on_every_layout
def test_int32_ids(layout):
    twins = Twins(layout)
    twins.step(twins.batches(dtype=torch.int32))
    # Ranks need not agree on the type.
    twins.step([twins.batches(dtype=torch.int32)[0], twins.batches()[1]])
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ranks", [[0, 0], [1, 0, 1], [0, 1, 1, 0]], ids=str)
def test_two_column_tiles_of_one_table_on_one_rank(ranks):
    Twins({table.name: sw.column_wise(ranks) for table in EVERY_KIND}).train(3)


@pytest.mark.ranks(4)
@on_every_layout
def test_fewer_rows_than_ranks(layout):
    tables = [
        Table("one", 1, 1, ADAM),
        Table("two", 2, 5, OPTIMIZERS["RowWiseAdagrad"], mean=True),
        Table("three", 3, 2, ADAGRAD, "sequences"),
    ]
    twins = Twins(layout, tables)
    twins.train()
    twins.reshard("column_wise" if layout == "row_wise" else "row_wise", slices=3)
    twins.train()


@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("module", ["bags", "sequences"])
def test_two_features_that_share_a_table_and_an_id_make_one_update(layout, module):
    optimizer = ADAGRAD.but(lr=1, eps=1e-10)
    table = Table("t", 3, 3, optimizer, module, features=("f", "g"), initial=torch.zeros(3, 3))
    model = shard(unsharded([table], dense=False), plan_for([table], layout))
    outputs = model({"f": bags([0, 1, 2]), "g": bags([2, 1, 0])})
    (outputs[f"{module}.f"] + outputs[f"{module}.g"]).sum().backward()
    assert_close(only_weight(model), torch.full((3, 3), -1.0))
    assert_equal(model.full_optimizer_state_dict()[table.key]["sum"], torch.full((3, 3), 4.0))


def free_bytes():
    """What the host and our cgroup have left, or 0 where we cannot tell."""
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():
        return 0
    free = int(re.search(r"MemAvailable:\s+(\d+)", meminfo.read_text())[1]) * 1024
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limit = Path("/sys/fs/cgroup", name)
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            free = min(free, int(text))
    return free


@about_the_cpu_store
@pytest.mark.ranks(1)
@pytest.mark.skipif(free_bytes() < 7 << 30, reason="needs 7 GiB of free memory, on Linux")
def test_a_tile_of_more_than_two_to_the_31_elements():
    rows, width = 2**25 + 4, 64
    table = Table("t", rows, width, SGD.but(lr=1), half=True)
    model = shard(collection([table], "meta"), {"t": sw.table_wise(0)})
    (tile,) = model.local_tiles("t")
    assert tile.weight.numel() > 2**31
    assert tile.weight[-1].any()
    # An offset that wrapped around would land in the first rows.
    tile.weight[:4] = 0
    tile.weight[-4:] = ramp(4, width)
    pooled = model(keyed({"t": bags([rows - 1, rows - 2], dtype=torch.int32)})).values()
    assert_equal(pooled, torch.full((1, width), 5.0))
    pooled.sum().backward()
    assert tile.weight[-4:].tolist() == [[value] * width for value in (0, 1, 1, 2)]
    assert not tile.weight[:4].any()
