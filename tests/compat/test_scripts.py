"""The names that TorchRec's training scripts use."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adagrad, Adam
from torch.optim.lr_scheduler import StepLR

import shardwright as sw
from compat.lockstep import Lockstep, layer_sharders
from support.batches import keyed, random_batch
from support.layouts import describe
from support.models import shard
from support.tables import Table
from support.twins import assert_close, assert_equal, snapshot
from support.world import rank

Kind = sw.EmbOptimType


def collection(device="meta"):
    configs = [sw.EmbeddingBagConfig(10, 6, name) for name in "ab"]
    return sw.EmbeddingBagCollection(configs, device=device)


def groups_of(module, fused_params):
    sharder = sw.EmbeddingBagCollectionSharder(fused_params)
    return shard(module, sharders=[sharder]).fused_optimizer.param_groups


@pytest.mark.parametrize(
    ("fused_params", "expected"),
    [
        ({"learning_rate": 0.3, "eps": 1, "beta1": 0}, {"optimizer": "sgd", "lr": 0.3}),
        ({"optimizer": Kind.EXACT_ADAGRAD}, {"optimizer": "adagrad", "lr": 0.01, "eps": 1e-8}),
        ({"optimizer": Kind.ROWWISE_ADAGRAD, "eps": 2}, {"optimizer": "rowwise_adagrad", "eps": 2}),
        ({"optimizer": Kind.ADAM, "beta2": 0.5}, {"optimizer": "adam", "betas": (0.9, 0.5)}),
        ({"optimizer": Adam, "weight_decay": 0.2}, {"lr": 0.01, "weight_decay": 0.2}),
    ],
)
def test_fused_params_choose_the_optimizer(fused_params, expected):
    for group in groups_of(collection(), fused_params):
        assert {key: group[key] for key in expected} == expected


def test_an_optimizer_on_the_weight_comes_before_fused_params():
    module = collection()
    sw.apply_optimizer_in_backward(Adagrad, module.embedding_bags["a"].parameters(), {"lr": 0.5})
    groups = groups_of(module, {"optimizer": Adam, "learning_rate": 0.1, "eps": 0.25})
    found = [(group["optimizer"], group["lr"], group["eps"]) for group in groups]
    assert found == [("adagrad", 0.5, 0.25), ("adam", 0.1, 0.25)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([{"lr": 0.1}], "'lr'.*learning_rate"),
        ([{"cache_load_factor": 0.1}], "cache_load_factor"),
        ([{"optimizer": "adam"}], "a class or an EmbOptimType"),
        ([{"optimizer": torch.optim.AdamW}], "AdamW"),
        ([{"optimizer": Adam, "beta1": 1}], "betas"),
        ([{"learning_rate": -1}], "lr=-1"),
        ([[0.1]], "must be a dict"),
        ([None, {"pooled": object()}], "wire_dtype"),
    ],
)
def test_a_sharder_refuses_what_it_cannot_honour(arguments, cause):
    for sharder in sw.EmbeddingBagCollectionSharder, sw.EmbeddingCollectionSharder:
        with pytest.raises(sw.ShardwrightError, match=cause):
            sharder(*arguments)


def test_a_sharder_can_be_named_with_a_module_type():
    class Holding(sw.ModuleSharder[nn.Sequential]):
        module_type = nn.Sequential

    model = shard(nn.Sequential(collection()), sharders=[Holding({"learning_rate": 0.5})])
    assert [group["lr"] for group in model.fused_optimizer.param_groups] == [0.5, 0.5]


@pytest.mark.ranks(3)
def test_torchrecs_arguments_give_sizes_from_rank_0_on():
    env = sw.ShardingEnv.from_process_group(dist.group.WORLD)
    assert (env.world_size, env.rank, env.process_group) == (3, rank(), dist.group.WORLD)
    plan = {"a": sw.row_wise(([3, 7], ["cpu", "ssd"])), "b": sw.column_wise(size_per_rank=[4, 2])}
    sharders = [sw.EmbeddingBagCollectionSharder({"learning_rate": 1})]
    plan = shard(collection(), plan, env=env, sharders=sharders).plan
    assert describe(plan["a"]) == [
        (range(3), range(6), 0, "cpu"),
        (range(3, 10), range(6), 1, "ssd"),
    ]
    assert [tile[1:3] for tile in describe(plan["b"])] == [(range(4), 0), (range(4, 6), 1)]
    with pytest.raises(ValueError, match="of 3"):
        sw.ShardingEnv(2, rank(), dist.group.WORLD)
    with pytest.raises(ValueError, match="ranks="):
        sw.row_wise([0, 1])


def test_the_local_size_follows_torchrun(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert (sw.get_local_size(), sw.get_local_size(16)) == (1, 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (sw.get_local_size(2), sw.get_local_size(16)) == (2, 4)


def test_the_filter_parts_tables_from_the_rest():
    module = nn.ModuleDict({"tables": collection(), "top": nn.Linear(1, 1, bias=False)})
    sw.apply_optimizer_in_backward(SGD, module["tables"].parameters(), {})
    for include, count in (False, 1), (True, 2):
        names = dict(sw.in_backward_optimizer_filter(module.named_parameters(), include))
        assert [name.startswith("tables") for name in names] == [include] * count


def scripted(prefixes=("", "")):
    """As TorchRec's scripts set it up."""
    module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    lockstep = Lockstep(module, lambda g: [torch.randint(9, (5,), generator=g)])
    named = dict(lockstep.model.named_parameters())
    dense = sw.KeyedOptimizerWrapper(named, partial(Adagrad, lr=0.1, eps=1e-3))
    parts = zip(prefixes, [lockstep.model.fused_optimizer, dense], strict=True)
    lockstep.dense = sw.CombinedOptimizer(parts)
    return lockstep


@pytest.mark.ranks(2)
@pytest.mark.parametrize("prefixes", [("", ""), ("sparse", "dense")])
@pytest.mark.parametrize("way", ["state_dict", "save"])
def test_one_scheduler_steers_both_parts_across_a_reshard_and_a_resume(prefixes, way, tmp_path):
    first, second = scripted(prefixes), scripted(prefixes)
    schedulers = [StepLR(each, 1, 0.5) for each in (first.dense, second.dense, first.whole)]
    first.train()
    for scheduler in schedulers[::2]:
        scheduler.step()
    first.model.reshard({"0": sw.column_wise()})
    first.train()

    second.model.reshard({"0": sw.column_wise()})
    if way == "save":
        sw.save(first.model, tmp_path / "saved", optimizer=first.dense)
        sw.load(second.model, tmp_path / "saved", optimizer=second.dense)
    else:
        state = deepcopy(first.dense.state_dict())
        keys = [(prefixes[0], "0.weight"), (prefixes[1], "1.weight"), (prefixes[1], "1.bias")]
        assert list(state["state"]) == [".".join(filter(None, key)) for key in keys]
        second.model.load_state_dict(first.model.state_dict())
        second.dense.load_state_dict(state)
    second.plain, second.whole = first.plain, first.whole
    second.train()
    for scheduler in schedulers[1:]:
        scheduler.step()
    second.train()
    assert [group["lr"] for group in second.dense.param_groups] == [0.025, 0.025]


def test_a_keyed_optimizer_loads_by_name():
    def build(names):
        parameters = {name: nn.Parameter(torch.zeros(1)) for name in names}
        return parameters, sw.KeyedOptimizerWrapper(parameters, Adagrad)

    (saved, source), (loaded, target) = build("ab"), build("ba")
    (2 * saved["a"] + 3 * saved["b"]).backward()
    source.step()
    target.load_state_dict({"state": source.state_dict()["state"]})
    assert [float(target.state[loaded[name]]["sum"]) for name in "ab"] == [4, 9]
    with pytest.raises(ValueError, match=r"\['b', 'c'\]"):
        build("ac")[1].load_state_dict(source.state_dict())
    assert build("")[1].state_dict()["state"] == {}


def test_plain_optimizers_combine_and_a_closure_runs_once():
    def build():
        parameters = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
        return parameters, sw.CombinedOptimizer([Adagrad([p], lr=1) for p in parameters])

    (one, other), combined = build()
    combined.step(lambda: (2 * one - 3 * other).backward())
    assert_close([one.item(), other.item()], [-1.0, 1.0])
    for copy in deepcopy(combined), build()[1]:
        copy.load_state_dict(deepcopy(combined.state_dict()))
        assert [float(copy.state[g["params"][0]]["sum"]) for g in copy.param_groups] == [4, 9]
    with pytest.raises(ValueError, match="twice"):
        sw.CombinedOptimizer([combined, SGD([one])])


class Scoring(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.users = collection("cpu"), nn.Embedding(3, 12)

    def forward(self, batch):
        scores = (self.bags(batch).values() * self.users(torch.tensor(rank()))).tanh()
        return scores.sum(), scores.detach()


@pytest.mark.ranks(2)
def test_the_pipeline_takes_a_compiled_model():
    tables = [Table(name, 10, 6) for name in "ab"]
    batches = [keyed(random_batch(tables, 4, step + rank() / 2, torch.int64)) for step in range(3)]
    module, results = Scoring(), []
    for wrap in lambda model: model, partial(torch.compile, backend="eager"):
        sharders = [*layer_sharders(), sw.EmbeddingBagCollectionSharder({"learning_rate": 1})]
        model = shard(deepcopy(module), sharders=sharders)
        pipeline, upcoming = sw.TrainPipelineSparseDist(wrap(model), None, "cpu"), iter(batches)
        results.append([[pipeline.progress(upcoming) for _ in batches], snapshot(model)])
    assert_equal(*results)
