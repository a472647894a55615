"""TorchRec's own modules under our `DistributedModelParallel`. `make test-peer` runs these."""

from copy import deepcopy
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

import shardwright as sw
from compat.lockstep import ADAGRAD, Lockstep, loss_of
from support.models import shard
from support.twins import assert_close, assert_equal, raises_on_all_ranks, snapshot
from support.world import is_last_rank, rank, world_size

if find_spec("torchrec"):
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.datasets.utils import Batch
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.models.dlrm import DLRM, DLRMTrain
    from torchrec.modules import mc_modules
    from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

pytestmark = [
    pytest.mark.skipif(not find_spec("torchrec"), reason="needs TorchRec: run `make test-peer`"),
    pytest.mark.ranks(2),
]

ROWS, WIDTH, SAMPLES = 13, 8, 6
FEATURES = ["a", "b", "c"]
META = torch.device("meta")


def ids(generator, weighted=False):
    lengths = torch.randint(4, (len(FEATURES) * SAMPLES,), generator=generator, dtype=torch.int32)
    values = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return torchrec.KeyedJaggedTensor(FEATURES, values, weights, lengths)


def bags(device=None, is_weighted=False, **options):
    configs = [
        torchrec.EmbeddingBagConfig(ROWS, WIDTH, f"t_{name}", feature_names=[name], **options)
        for name in FEATURES
    ]
    return torchrec.EmbeddingBagCollection(configs, is_weighted, device)


def sharders():
    return [sw.EmbeddingBagCollectionSharder(ADAGRAD), sw.EmbeddingCollectionSharder(ADAGRAD)]


def clicks(generator):
    labels = torch.randint(2, (SAMPLES,), generator=generator)
    return Batch(torch.rand(SAMPLES, 3, generator=generator), ids(generator), labels)


@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "RowWiseAdagrad"])
@pytest.mark.parametrize("loop", ["plain", "pipeline"])
def test_dlrm_matches_itself_unsharded_across_a_reshard(optimizer, loop):
    kind = getattr(torchrec.optim if optimizer == "RowWiseAdagrad" else torch.optim, optimizer)
    options = {"lr": 0.1} if optimizer == "SGD" else {"lr": 0.1, "eps": 1e-3}
    module = DLRMTrain(DLRM(bags(), 3, [8, WIDTH], [8, 1]))
    plain, initial = deepcopy(module), deepcopy(module.state_dict())
    for each in module, plain:
        _apply_optimizer_in_backward(kind, each.model.sparse_arch.parameters(), options)
    tables = [f"t_{name}" for name in FEATURES]
    model = sw.DistributedModelParallel(
        module, plan={table: sw.table_wise(index % 2) for index, table in enumerate(tables)}
    )
    dense, plain_dense = (
        sw.KeyedOptimizerWrapper(
            dict(sw.in_backward_optimizer_filter(each.named_parameters())),
            partial(torch.optim.SGD, lr=0.1),
        )
        for each in (model, plain)
    )
    generator = torch.Generator().manual_seed(1)
    steps = [[clicks(generator) for _ in range(world_size())] for _ in range(10)]
    pipeline = sw.TrainPipelineSparseDist(model, dense, "cpu")
    own = (batches[rank()] for batches in steps)
    for step, batches in enumerate(steps):
        if step == 5:
            assert model.reshard(dict.fromkeys(tables, sw.row_wise())).bytes_moved > 0
        if loop == "pipeline":
            output = pipeline.progress(own)
        else:
            dense.zero_grad()
            loss, output = model(next(own))
            loss.backward()
            dense.step()
        plain_dense.zero_grad()
        results = [plain(batch) for batch in batches]
        (sum(loss for loss, _ in results) / world_size()).backward()
        plain_dense.step()
        assert_close(output, results[rank()][1])
    trained = model.full_state_dict()
    assert_close(trained, plain.state_dict())
    assert all((trained[key] - initial[key]).abs().max() > 1e-4 for key in initial if "t_" in key)
    assert all([tile.rows for tile in model.local_tiles(t)] != [range(ROWS)] for t in tables)


class Sequences(nn.Module):
    """Feature "a" feeds two tables."""

    def __init__(self):
        super().__init__()
        configs = [
            torchrec.EmbeddingConfig(ROWS, WIDTH, "one", feature_names=["b", "a"]),
            torchrec.EmbeddingConfig(ROWS, WIDTH, "two", feature_names=["a"]),
        ]
        self.collection = torchrec.EmbeddingCollection(configs, need_indices=True)

    def forward(self, batch):
        found = self.collection(batch)
        assert list(found) == ["b", "a@one", "a@two"]
        assert all(type(each) is torchrec.JaggedTensor for each in found.values())
        assert_equal(found["a@two"].weights(), batch["a"].values())
        pad = torch.ops.fbgemm.jagged_2d_to_dense
        return torch.cat([pad(each.values(), each.offsets(), 3) for each in found.values()])


class Pooled(nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.collection = collection

    def forward(self, batch):
        found = self.collection(batch)
        return torch.cat(type(found).regroup([found], [["c", "a"], ["b"]]), dim=1)


def doubling():
    class Doubling(torchrec.EmbeddingBagCollection):
        def forward(self, features):
            found = super().forward(features)
            assert type(found) is torchrec.KeyedTensor
            return torchrec.KeyedTensor(found.keys(), found.length_per_key(), 2 * found.values())

    return Pooled(Doubling(bags().embedding_bag_configs()))


def position_weighted():
    positions = PositionWeightedModuleCollection(dict.fromkeys(FEATURES, 3))
    return Pooled(FeatureProcessedEmbeddingBagCollection(bags(is_weighted=True), positions))


MODULES = {
    "sequences": Sequences,
    "mean": lambda: Pooled(bags(pooling=torchrec.PoolingType.MEAN)),
    "weighted": lambda: Pooled(bags(is_weighted=True)),
    "subclass": doubling,
    "position_weighted": position_weighted,
    "ours": lambda: Pooled(
        sw.EmbeddingBagCollection([sw.EmbeddingBagConfig(ROWS, WIDTH, name) for name in FEATURES])
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_its_modules_train_reshard_and_resume(name, tmp_path):
    lockstep = Lockstep(MODULES[name](), lambda g: [ids(g, name == "weighted")], None, sharders())
    model = lockstep.model
    lockstep.train()
    model.reshard(dict.fromkeys(model.plan, sw.column_wise()))
    lockstep.train()
    assert list(model.state_dict()) == list(lockstep.plain.state_dict())
    sw.save(model, tmp_path / "saved")
    fresh = shard(MODULES[name](), sharders=sharders())
    sw.load(fresh, tmp_path / "saved")
    assert_equal(snapshot(fresh), snapshot(model))


def test_a_collection_on_meta_gets_its_range_and_keeps_its_accessors():
    collection = bags(META, weight_init_min=2.0, weight_init_max=3.0)
    model = shard(collection, sharders=sharders())
    weights = torch.cat(list(model.full_state_dict().values()))
    assert 2 <= weights.min() < 2.1 and 2.9 < weights.max() <= 3
    assert isinstance(model.module, torchrec.EmbeddingBagCollection)
    assert model.module.embedding_bag_configs() == collection.embedding_bag_configs()
    assert model.module.device == torch.device("cpu")


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
def test_the_same_fused_params_train_as_under_torchrec(optimizer):
    fused_params = {"optimizer": EmbOptimType[optimizer]}
    model = shard(bags(), sharders=[sw.EmbeddingBagCollectionSharder(fused_params)])
    sharder, collection = EmbeddingBagCollectionSharder(dict(fused_params)), bags(META)
    layouts = dict.fromkeys(model.plan, sharding_plan.table_wise(0, compute_kernel="fused"))
    plan = sharding_plan.construct_module_sharding_plan(collection, layouts, sharder, 2, 2, "cpu")
    theirs = torchrec.distributed.DistributedModelParallel(
        collection, plan=torchrec.distributed.types.ShardingPlan({"": plan}), sharders=[sharder]
    )
    weights = model.full_state_dict()
    for key, table in theirs.state_dict().items():
        for part in table.local_shards():
            part.tensor.copy_(weights[key])
    generator = torch.Generator().manual_seed(rank())
    for _ in range(4):
        batch = ids(generator)
        outputs = [each(batch).values() for each in (model, theirs)]
        assert_close(*outputs)
        for output in outputs:
            # So small that Adagrad's eps matters.
            loss_of(output).mul(1 if optimizer == "EXACT_SGD" else 1e-8).backward()


def test_its_placeholder_optimizers_take_fbgemms_names():
    collection = bags(META)
    options = {"lr": 0.2, "beta1": 0.5}
    _apply_optimizer_in_backward(torchrec.optim.Adam, collection.parameters(), options)
    group = shard(collection).fused_optimizer.param_groups[0]
    assert (group["optimizer"], group["lr"], group["betas"]) == ("adam", 0.2, (0.5, 0.999))


def managed_collisions():
    collection, policy = bags(), mc_modules.LFU_EvictionPolicy()
    configs = collection.embedding_bag_configs()
    managers = {
        config.name: mc_modules.MCHManagedCollisionModule(ROWS, torch.device("cpu"), policy, 1)
        for config in configs
    }
    return ManagedCollisionEmbeddingBagCollection(
        collection, mc_modules.ManagedCollisionCollection(managers, configs)
    )


def with_lamb():
    collection = bags(META)
    _apply_optimizer_in_backward(torchrec.optim.LAMB, collection.parameters(), {"lr": 0.1})
    return collection


UNSUPPORTED = {
    "ManagedCollisionEmbeddingBagCollection": managed_collisions,
    "LAMB": with_lamb,
    "init_fn": lambda: bags(META, init_fn=nn.init.normal_),
    "BF16": lambda: bags(data_type=torchrec.DataType.BF16),
    "num_embeddings_post_pruning": lambda: bags(num_embeddings_post_pruning=5),
    "FusedEmbeddingBagCollection": lambda: FusedEmbeddingBagCollection(
        bags().embedding_bag_configs(), torch.optim.SGD, {"lr": 0.1}
    ),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_cannot_be_honoured_is_refused(cause):
    with raises_on_all_ranks(sw.PlanError, cause):
        shard(Pooled(UNSUPPORTED[cause]()))


def test_its_own_sharder_and_its_other_optimizers_are_refused():
    with pytest.raises(ValueError, match="LARS_SGD"):
        sw.EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.LARS_SGD})
    with pytest.raises(sw.PlanError, match="Import sharders from shardwright"):
        shard(bags(), sharders=[EmbeddingBagCollectionSharder()])


def test_a_batch_size_for_each_key_is_refused_on_all_ranks():
    model, batch = shard(bags(), sharders=sharders()), ids(None)
    if is_last_rank():
        strides = [[SAMPLES - 1], [SAMPLES + 1], [SAMPLES]]
        batch = torchrec.KeyedJaggedTensor(
            FEATURES, batch.values(), lengths=batch.lengths(), stride_per_key_per_rank=strides
        )
    with raises_on_all_ranks(sw.BatchError, "rank 1", "a batch size for each key"):
        model(batch)


def test_the_planner_takes_its_model_and_its_reservation():
    module = DLRM(bags(META), 3, [8, WIDTH], [8, 1])
    kinds = [torchrec.distributed.types.ShardingType.ROW_WISE.value]

    def plan(percentage):
        reservations = torchrec.distributed.planner.storage_reservations
        return sw.EmbeddingShardingPlanner(
            sw.Topology(2, ddr_cap=1 << 30),
            constraints={"t_a": sw.ParameterConstraints(sharding_types=kinds)},
            storage_reservation=reservations.FixedPercentageStorageReservation(percentage),
        ).collective_plan(module, sw.get_default_sharders(), torch.distributed.group.WORLD)

    with raises_on_all_ranks(sw.PlanError, "fit"):
        plan(1)
    model = shard(module, plan(0.5), sharders=sharders())
    assert model.plan.plan["sparse_arch.embedding_bag_collection"]["t_a"].sharding_type == kinds[0]
