"""A reshard keeps every bit, and leaves a model that cannot be told from a fresh one."""

import gc
from itertools import product

import pytest
import torch

import shardwright as sw
from support.layouts import RECIPES, held, on_every_layout, plan_for, rectangle, tiles_of
from support.models import DEFAULT_DEVICE, Attentive, shard, unsharded
from support.tables import ADAM, EVERY_KIND, ROW_WISE_ADAGRAD, Table, altered
from support.twins import DENSE_LR, Twins, assert_equal, curved_loss, snapshot
from support.world import assert_same_on_all_ranks, rank, world_size

ONE_ROW_A_SLICE = max(table.rows for table in EVERY_KIND)


def bytes_that_must_move(tables, old, new):
    """Each rank needs what it will hold and does not hold yet."""
    total = 0
    for table, owner in product(tables, range(world_size())):
        had, has = (held(table, plan[table.name], owner) for plan in (old, new))
        arrays = {"Adagrad": 1, "Adam": 2}.get(table.optimizer.name, 0)
        total += int((has & ~had).sum()) * ((2 if table.half else 4) + 4 * arrays)
        if table.optimizer.name == "RowWiseAdagrad":
            # Every tile of a band has its own copy of the rows' sums.
            for rows, *_ in tiles_of(new[table.name], owner):
                total += 4 * int((~had[rows.start : rows.stop].any(dim=1)).sum())
    return total


def assert_reshards(twins, layout, slices=1):
    """Reshards, then trains on beside a model built with the new plan and the same state."""
    model, tables = twins.model, twins.tables
    old, before = model.plan, snapshot(model)
    report = twins.reshard(layout, slices)
    assert_equal(snapshot(model), before)
    assert_same_on_all_ranks((report.bytes_moved, report.seconds, report.tables))
    assert report.bytes_moved == bytes_that_must_move(tables, old, model.plan), report
    assert set(report.tables) == {name for name in old if old[name] != model.plan[name]}, report

    fresh = shard(unsharded(tables, "meta"), plan_for(tables, layout))
    assert model.plan == fresh.plan, f"{model.plan}\n{fresh.plan}"
    fresh.load_state_dict(before["weights"])
    fresh.load_full_optimizer_state_dict(before["state"])
    dense = torch.optim.SGD(fresh.parameters(), lr=DENSE_LR)
    for _ in range(2):
        batches = twins.batches()
        loss, fresh_loss = twins.forward(batches), curved_loss(fresh(batches[rank()]))
        assert_equal(loss.ours, fresh_loss)
        twins.backward(loss)
        fresh_loss.backward()
        dense.step()
        dense.zero_grad()
    assert_equal(twins.check(), snapshot(fresh))


def trained(layout, *args, **kwargs):
    twins = Twins(layout, *args, **kwargs)
    twins.step()
    twins.step()
    return twins


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("old", "new"), list(product(RECIPES, RECIPES)))
def test_every_ordered_pair_of_layouts(old, new):
    assert_reshards(trained(old), new)


@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("slices", [1, 3, ONE_ROW_A_SLICE])
def test_a_sweep_in_slices_there_and_back(layout, slices):
    twins = trained(2)
    assert_reshards(twins, layout, slices)
    assert_reshards(twins, 2, slices)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("slices", [1, 3, ONE_ROW_A_SLICE])
def test_a_chain_of_random_layouts(slices, world):
    first = 10 * slices + 1000 * world
    twins = trained(first)
    for later in (1, 3, 4):
        assert_reshards(twins, first + later, slices)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("slices", [1, 5])
def test_tables_of_many_pages(slices):
    tables = [Table("big", 70_001, 24, ADAM), Table("tall", 600_001, 3, ROW_WISE_ADAGRAD)]
    twins = trained("row_wise", tables)
    before = snapshot(twins.model)
    for layout in ("table_wise", "data_parallel", "mixed", "column_wise", "mixed_devices", 4):
        twins.reshard(layout, slices)
        assert_equal(snapshot(twins.model), before)
    twins.train(1)


@pytest.mark.ranks(2)
@on_every_layout
def test_fp16_tables(layout):
    # Rounding to fp16 at each of four steps takes the weights this far from the reference's.
    twins = trained(4, altered(EVERY_KIND, half=True), tolerance=2e-2)
    assert_reshards(twins, layout, slices=2)


@pytest.mark.ranks(2)
@on_every_layout
def test_a_table_left_out_is_not_even_copied(layout):
    twins = trained(layout)
    model, old = twins.model, twins.model.plan

    def addresses():
        return [
            tile.weight.data_ptr() for name in ("user", "item") for tile in model.local_tiles(name)
        ]

    before = addresses()
    report = model.reshard({"tag": sw.column_wise([1, 0, 1]), "item": old["item"]})
    assert list(report.tables) == ["tag"]
    assert addresses() == before
    assert [name for name in old if old[name] != model.plan[name]] == ["tag"]
    twins.train()


@pytest.mark.ranks(2)
def test_a_layout_that_names_no_device_keeps_the_present_one():
    twins = trained({"user": sw.table_wise(0, "cuda"), "tag": sw.table_wise(0)})
    twins.reshard({"user": sw.row_wise(), "tag": sw.row_wise()})
    devices = [tile.device for name in ("user", "tag") for tile in twins.model.local_tiles(name)]
    assert devices == ["cuda", DEFAULT_DEVICE]
    assert twins.reshard({"user": sw.row_wise(devices="cpu")}).bytes_moved == 0
    twins.train()


@pytest.mark.ranks(2)
def test_the_model_and_its_parts_stay_the_same_objects():
    twins = trained("table_wise")
    model = twins.model

    def parts():
        return [model.fused_optimizer, *model.modules(), *model.parameters(), *model.sharders]

    before = parts()
    twins.reshard("mixed")
    assert all(old is new for old, new in zip(before, parts(), strict=True))


@pytest.mark.ranks(3)
@on_every_layout
def test_a_reshard_between_a_forward_and_its_backward(layout):
    twins = trained(layout)
    first = twins.forward()
    twins.reshard(5)
    second = twins.forward()
    twins.reshard(6, slices=3)
    twins.backward(first + second)
    twins.train(1)


@pytest.mark.ranks(2)
@on_every_layout
def test_a_reshard_between_a_forward_and_the_gradients_of_its_per_id_weights(layout):
    twins = trained(layout, net=Attentive)
    loss = twins.forward()
    twins.reshard(8)
    twins.backward(loss)
    twins.train(1)


@pytest.mark.ranks(2)
@on_every_layout
def test_gradients_held_under_no_sync_survive_a_reshard(layout):
    twins = trained(layout)
    twins.accumulate()
    twins.reshard(5)
    twins.accumulate()
    twins.reshard(6, slices=3)
    twins.train()


@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("source", ["local_tiles", "state_dict"])
def test_views_outlive_a_reshard_and_the_model(layout, source):
    # Big enough that whole pages could be given back.
    table = Table("t", 100_000, 32)
    model = shard(unsharded([table]), plan_for([table], layout))
    if source == "local_tiles":
        views = [tile.weight for tile in model.local_tiles("t")]
    else:
        views = [piece.tensor for piece in model.state_dict()[table.key].local_shards()]
    whole = table.weight()
    expected = [whole[rectangle(tile.rows, tile.columns)] for tile in model.local_tiles("t")]
    for owner in (0, 1):
        model._reshard({"t": sw.table_wise(owner, "cpu")}, slices=3)
        assert all(map(torch.equal, views, expected))
    assert torch.equal(model.full_state_dict()[table.key], whole)
    del model
    gc.collect()
    assert all(map(torch.equal, views, expected))
