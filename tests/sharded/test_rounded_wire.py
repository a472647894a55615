"""`wire_dtype=torch.bfloat16` rounds pooled rows and their gradients, and nothing else."""

import pytest
import torch

import shardwright as sw
from support.batches import bags
from support.layouts import on_every_layout, plan_for
from support.models import shard, unsharded
from support.tables import EVERY_KIND, SGD, Table, altered
from support.twins import Twins, assert_equal, curved_loss, raises_on_all_ranks, snapshot
from support.world import assert_same_on_all_ranks, is_last_rank, rank

# bfloat16 keeps 8 bits, and several rounded terms meet in a sum.
TOLERANCE = 2e-2
ROUNDED = {"wire_dtype": torch.bfloat16}


def inexact(tables):
    """With weights that bfloat16 cannot hold."""
    return [altered([table], initial=table.weight() / 1.1 + 0.013)[0] for table in tables]


@pytest.mark.ranks(2, 3)
@on_every_layout
def test_training_stays_close_to_pytorch(layout):
    Twins(layout, inexact(EVERY_KIND), tolerance=TOLERANCE, **ROUNDED).train(3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("width", [1, 7, 40])
def test_rows_and_gradients_that_cross_are_rounded_as_pytorch_rounds(width):
    weight, gradient = torch.randn(2, 9, width)
    table = Table("t", 9, width, SGD.but(lr=2.0), initial=weight)
    model = shard(unsharded([table], dense=False), {"t": sw.table_wise(1)}, **ROUNDED)
    rows = model({"t": bags(*([row] for row in range(9)))})["bags.t"]
    assert_equal(rows, weight if rank() == 1 else weight.bfloat16().float())
    rows.backward(gradient * (rank() == 0))
    assert_equal(model.full_state_dict()[table.key], weight - gradient.bfloat16().float())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["row_wise", "column_wise"])
def test_a_step_sends_about_half_the_bytes(layout):
    tables = [Table("t", 400, 256)]

    def bytes_sent(**options):
        model = shard(unsharded(tables), plan_for(tables, layout), **options)
        model.stats(reset=True)
        curved_loss(model({"t": bags(*([n, 399 - n] for n in range(100)))})).backward()
        return model.stats().bytes_sent

    assert 0.5 < bytes_sent(**ROUNDED) / bytes_sent() < 0.53


@pytest.mark.ranks(3)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_replicas_stay_equal(device):
    plan = {
        table.name: sw.Layout(
            [sw.Band(range(table.rows), [sw.Tile(range(table.width), sw.REPLICATED, device)])]
        )
        for table in EVERY_KIND
    }
    twins = Twins(plan, inexact(EVERY_KIND), tolerance=TOLERANCE, **ROUNDED)
    twins.train(4)
    for name in plan:
        (tile,) = twins.model.local_tiles(name)
        assert_same_on_all_ranks(tile.weight.tolist())


@pytest.mark.ranks(3)
@on_every_layout
def test_sequences_keep_every_bit(layout):
    tables = inexact(table for table in EVERY_KIND if table.module == "sequences")
    rounded, exact = Twins(layout, tables, **ROUNDED), Twins(layout, tables)
    rounded.train()
    exact.train()
    assert_equal(snapshot(rounded.model), snapshot(exact.model))


@pytest.mark.ranks(2)
@on_every_layout
def test_construction_moves_and_state_dicts_keep_every_bit(layout):
    twins = Twins(layout, inexact(EVERY_KIND), tolerance=TOLERANCE, **ROUNDED)
    weights = twins.model.full_state_dict()
    assert all(torch.equal(weights[table.key], table.weight()) for table in twins.tables)
    twins.step()
    before = snapshot(twins.model)
    twins.reshard(5, slices=2)
    assert_equal(snapshot(twins.model), before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float16, "bfloat16", torch.bfloat16])
def test_a_wire_type_that_is_unknown_or_on_one_rank_only_is_refused(dtype):
    with raises_on_all_ranks(sw.ShardwrightError, "rank 1", "wire_dtype"):
        shard(unsharded(EVERY_KIND), wire_dtype=dtype if is_last_rank() else torch.float32)
