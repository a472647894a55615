"""Checkpoints cross between TorchRec and Shardwright. `make test-peer` runs these."""

from importlib.util import find_spec

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardwright as sw
from support.batches import keyed, random_batch
from support.layouts import plan_for
from support.models import Net, shard, unsharded
from support.tables import ADAGRAD, ADAM, ROW_WISE_ADAGRAD, SGD, Table
from support.twins import assert_close, assert_equal, curved_loss, refused, snapshot
from support.world import rank

pytestmark = [
    pytest.mark.skipif(not find_spec("torchrec"), reason="needs TorchRec: run `make test-peer`"),
    pytest.mark.ranks(2),
]

# Each table is named after its layout in TorchRec.
FUSED = ("table_wise", "row_wise", "column_wise")
EVERY_LAYOUT = (*FUSED, "data_parallel")


def tables_of(names, optimizer):
    return [Table(name, 11, 8, optimizer) for name in names]


class PeerNet(Net):
    def look_up(self, name, batch):
        import torchrec

        # TorchRec takes the order of the keys from its first batch.
        ours = keyed({feature: batch[feature] for feature in sorted(batch)})
        features = torchrec.KeyedJaggedTensor(ours.keys(), ours.values(), lengths=ours.lengths())
        return {f"{name}.{key}": value for key, value in self.bags(features).to_dict().items()}


def peer(tables):
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import sharding_plan as layouts
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    configs = [
        torchrec.EmbeddingBagConfig(t.rows, t.width, t.name, feature_names=[t.name]) for t in tables
    ]
    module = PeerNet(
        {"bags": torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))}
    )
    optimizer = tables[0].optimizer
    kind = {"SGD": "SGD", "Adagrad": "ADAGRAD", "RowWiseAdagrad": "ROWWISE_ADAGRAD"}[optimizer.name]
    options = {"learning_rate": optimizer.options["lr"], "eps": optimizer.options.get("eps", 0.0)}
    sharder = EmbeddingBagCollectionSharder({"optimizer": EmbOptimType[f"EXACT_{kind}"], **options})
    known = {
        "table_wise": layouts.table_wise(rank=1, compute_kernel="fused"),
        "row_wise": layouts.row_wise(compute_kernel="fused"),
        "column_wise": layouts.column_wise(ranks=[0, 1], compute_kernel="fused"),
        "data_parallel": layouts.data_parallel(),
    }
    plan = layouts.construct_module_sharding_plan(
        module.bags, {t.name: known[t.name] for t in tables}, sharder, 2, 2, device_type="cpu"
    )
    return torchrec.distributed.DistributedModelParallel(
        module, device=torch.device("cpu"), plan=ShardingPlan({"bags": plan}), sharders=[sharder]
    )


def ours(tables, layout="mixed_devices"):
    return shard(unsharded(tables, "meta"), plan_for(tables, layout))


def step(model, tables, seed):
    """Returns the outputs from before the update."""
    outputs = model(random_batch(tables, 6, seed + rank() / 2, torch.int64))
    curved_loss(outputs).backward()
    return outputs


def trained_peer(tables, path):
    model = peer(tables)
    step(model, tables, 0)
    state = {"model": model.state_dict(), "optim": model.fused_optimizer.state_dict()}
    dcp.save(state, checkpoint_id=path)
    return model


@pytest.mark.parametrize("layout", ["row_wise", "data_parallel", "mixed_devices"])
def test_its_weights_load_into_our_model(layout, tmp_path):
    tables = tables_of(EVERY_LAYOUT, SGD)
    theirs, model = trained_peer(tables, tmp_path), ours(tables, layout)
    dcp.load({"model": model}, checkpoint_id=tmp_path)
    assert_close(step(model, tables, 1), step(theirs, tables, 1))


@pytest.mark.parametrize("layout", ["row_wise", "data_parallel", "mixed_devices"])
def test_our_weights_load_into_its_model(layout, tmp_path):
    tables = tables_of(EVERY_LAYOUT, SGD)
    theirs, model = peer(tables), ours(tables, layout)
    step(model, tables, 0)
    dcp.save({"model": model}, checkpoint_id=tmp_path)
    dcp.load({"model": theirs}, checkpoint_id=tmp_path)
    assert_close(step(theirs, tables, 1), step(model, tables, 1))


@pytest.mark.parametrize(("optimizer", "names"), [(ADAGRAD, FUSED), (ROW_WISE_ADAGRAD, FUSED[:2])])
def test_training_goes_on_from_its_optimizer_state(optimizer, names, tmp_path):
    tables = tables_of(names, optimizer)
    theirs, model, forgetful = trained_peer(tables, tmp_path), ours(tables), ours(tables)
    for each in model, forgetful:
        dcp.load({"model": each}, checkpoint_id=tmp_path)
    sw.load_torchrec_optimizer_state(model, tmp_path)
    for each in model, forgetful, theirs:
        step(each, tables, 1)
    expected = step(theirs, tables, 2)
    assert_close(step(model, tables, 2), expected)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(step(forgetful, tables, 2), expected)


def test_state_that_depends_on_its_layout_is_refused_and_can_be_left_out(tmp_path):
    tables = tables_of(EVERY_LAYOUT, ROW_WISE_ADAGRAD)
    trained_peer(tables, tmp_path)
    model = ours(tables)
    with refused(model, sw.CheckpointError, '2 values for each row of table "column_wise"'):
        sw.load_torchrec_optimizer_state(model, tmp_path)
    with refused(model, sw.CheckpointError, "data_parallel.momentum1", "data-parallel"):
        sw.load_torchrec_optimizer_state(model, tmp_path, tables=["data_parallel"])
    sw.load_torchrec_optimizer_state(model, tmp_path, tables=FUSED[:2], step=1)
    states = snapshot(model)["state"].values()
    found = [(bool(state["sum"].any()), int(state["step"])) for state in states]
    assert_equal(found, [(True, 1), (True, 1), (False, 0), (False, 0)])


def test_the_state_of_another_optimizer_is_refused(tmp_path):
    trained_peer(tables_of(FUSED, ADAGRAD), tmp_path)
    for optimizer, cause in (SGD, "sgd"), (ADAM, "exp_avg_sq"), (ROW_WISE_ADAGRAD, r"\(11, 8\)"):
        model = ours(tables_of(FUSED, optimizer))
        with refused(model, sw.CheckpointError, "table_wise", cause):
            sw.load_torchrec_optimizer_state(model, tmp_path)
