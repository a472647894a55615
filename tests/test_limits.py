"""The limits of docs/limits.md. Those of data files and checkpoints are tested with them."""

import json

import numpy as np
import pytest
import torch

import shardwright as sw
from support.batches import bags, keyed
from support.twins import raises_on_all_ranks
from support.world import is_last_rank

LAYOUT_TILES = 262_144


def collection(tables, rows=LAYOUT_TILES, columns=1):
    configs = [
        sw.EmbeddingBagConfig(num_embeddings=rows, embedding_dim=columns, name=f"t{index}")
        for index in range(tables)
    ]
    module = sw.EmbeddingBagCollection(configs, device="meta")
    sw.apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 0.1})
    return module


def plan(module, ranks):
    return sw.EmbeddingShardingPlanner(sw.Topology(ranks)).plan(module)


def assert_looks_up(model):
    batch = keyed({name: bags([0]) for name in model.plan})
    assert model(batch).values().shape == (1, len(model.plan))


def test_the_shape_of_a_table():
    assert len(plan(collection(1, 2**23, 2**20), 1)) == 1
    with pytest.raises(sw.PlanError, match="1 to 1048576 columns"):
        plan(collection(1, 1, 2**20 + 1), 1)
    with pytest.raises(sw.PlanError, match=f"limit of {2**43} elements"):
        plan(collection(1, 2**23 + 1, 2**20), 1)


def test_the_tables_of_a_model(monkeypatch):
    # Declaring 65,537 takes long. `shardwright plan` is tested with that many.
    monkeypatch.setattr("shardwright._limits.MAX_TABLES", 3)
    assert len(sw.DistributedModelParallel(collection(3, rows=1)).plan) == 3
    with pytest.raises(sw.PlanError, match="4 tables, past the limit of 3"):
        sw.DistributedModelParallel(torch.nn.ModuleList([collection(2), collection(2)]))


@pytest.mark.ranks(2)
def test_the_tiles_of_a_layout():
    band = sw.Band(range(1), [sw.Tile(range(1), 0)] * 1000)
    layouts = [
        sw.Layout([band] * 5000),
        sw.row_wise(ranks=[0] * (LAYOUT_TILES + 1)),
        sw.column_wise(range(10**12)),
        sw.grid_shard([0] * (LAYOUT_TILES // 2 + 1)),  # Only the core knows a host's ranks.
    ]
    model = sw.DistributedModelParallel(collection(1))
    for layout in layouts:
        given = {"t0": layout if is_last_rank() else sw.row_wise()}
        with raises_on_all_ranks(sw.PlanError, '"t0"', f"tiles, past the limit of {LAYOUT_TILES}"):
            model.reshard(given)
    assert_looks_up(model)


def test_the_tiles_of_a_plan():
    most = {f"t{index}": sw.row_wise(ranks=[0] * LAYOUT_TILES) for index in range(8)}
    model = sw.DistributedModelParallel(collection(9))
    # With the ninth table, it is one tile too many.
    with pytest.raises(sw.PlanError, match="plan is past the limit of 2097152 tiles"):
        model.reshard(most)
    assert_looks_up(model)
    with pytest.raises(sw.PlanError, match="plan is past the limit of 2097152 tiles"):
        sw.DistributedModelParallel(collection(9), plan=most | {"t8": sw.table_wise(0)})


def test_the_size_of_a_plans_json():
    with pytest.raises(sw.PlanError, match="past the limit of 256 MiB"):
        sw.ShardingPlan.from_json(" " * (2**28 + 1))
    tiles = ",".join([json.dumps({"columns": [0, 1], "rank": 0})] * (2**21 + 1))
    table = f'{{"name": "t", "bands": [{{"rows": [0, 1], "tiles": [{tiles}]}}]}}'
    with pytest.raises(sw.PlanError, match="past the limit of 2097152 tiles"):
        sw.ShardingPlan.from_json(f'{{"version": 1, "tables": [{table}]}}')


@pytest.mark.parametrize(
    ("tables", "ranks", "cause"),
    [(1, 16_385, "1 to 16384 ranks"), (1, 2**62, "1 to 16384 ranks"), (513, 16_384, "times ranks")],
)
def test_what_the_planner_is_asked(tables, ranks, cause):
    with pytest.raises(sw.PlanError, match=cause):
        plan(collection(tables), ranks)


def test_the_ids_of_a_batch(tmp_path):
    ids = np.memmap(tmp_path / "holes", np.int32, "w+", shape=2**31 + 1)
    batch = sw.KeyedJaggedTensor(["t0"], torch.from_numpy(ids), lengths=torch.tensor([len(ids)]))
    model = sw.DistributedModelParallel(collection(1))
    with pytest.raises(sw.BatchError, match=f"past the limit of {2**31}"):
        model(batch)
    assert_looks_up(model)
