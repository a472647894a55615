"""Nothing depends on what a collection is called, where it sits, or what it derives from."""

from functools import partial

import pytest
import torch
from torch import nn

import shardwright as sw
from support.batches import bags, keyed
from support.layouts import on_every_layout, plan_for
from support.models import collection, config, shard, unsharded
from support.tables import EVERY_KIND, SGD, Table, ramp
from support.twins import Twins, assert_equal, raises_on_all_ranks, refused
from support.world import gather, rank


def ramp_table(name="t", module="bags"):
    return Table(name, 4, 3, SGD.but(lr=1), module, features=("f",), initial=ramp(4, 3))


class Sum(nn.Module):
    """Adds up the outputs of the collections at some paths."""

    def __init__(self, paths, **children):
        super().__init__()
        self.paths = paths
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, batch):
        return sum(self.get_submodule(path)(batch)["f"] for path in self.paths)


def step(model):
    """Looks row 3 up, and gives the output a gradient of 1."""
    output = model(keyed({"f": bags([3])}))
    output = output["f"] if isinstance(output, sw.KeyedTensor) else output
    output.sum().backward()
    return output[0, 0].item()


def ramp_with_last_row(value):
    return torch.cat([ramp(3, 3), torch.full((1, 3), float(value))])


def placed(path):
    """A model with one collection at `path`."""
    module = collection([ramp_table()])
    if not path:
        return module
    first, *rest = path.split(".")
    for name in reversed(rest):
        module = (
            nn.ModuleList([nn.Identity(), module]) if name == "1" else Sum([], **{name: module})
        )
    return Sum([path], **{first: module})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "path",
    ["", "a.b.c.d", "module", "module.module", "towers.1", "embedding_bags.t", "weight", "é [x]/@"],
)
def test_a_collection_anywhere_under_any_name(path):
    module = placed(path)
    (key,) = module.state_dict()
    model = shard(module, {"t": sw.row_wise()})
    sharded = model.module.get_submodule(path)
    assert sharded.unsharded_module_type is sw.EmbeddingBagCollection
    assert sharded.embedding_bag_configs() == [config(ramp_table())]
    assert step(model) == 3
    model.reshard({f"{path}.t".lstrip("."): sw.column_wise()})
    assert step(model) == 2
    assert list(model.state_dict()) == [key]
    assert_equal(model.full_state_dict(), {key: ramp_with_last_row(1)})
    model.load_state_dict({key: ramp_with_last_row(7)})
    assert step(model) == 7


@pytest.mark.ranks(2)
@on_every_layout
def test_one_collection_registered_twice_is_one_table(layout):
    shared = collection([ramp_table()])
    module = Sum(["a", "b.0"], a=shared, b=nn.ModuleList([shared]))
    keys = list(module.state_dict())
    model = shard(module, plan_for([ramp_table()], layout))
    assert model.module.a is model.module.b[0]
    assert list(model.plan) == ["t"]
    assert step(model) == 6
    model.reshard({"t": sw.table_wise(0)})
    assert step(model) == 2
    assert list(model.state_dict()) == keys
    assert_equal(model.full_state_dict(), dict.fromkeys(keys, ramp_with_last_row(-1)))


@pytest.mark.ranks(2)
def test_one_table_name_in_two_modules():
    def module():
        towers = nn.ModuleList(collection([ramp_table()]) for _ in range(2))
        return Sum(["towers.0", "towers.1", "towers.1"], towers=towers)

    with raises_on_all_ranks(sw.PlanError, r"towers\.0\.t", r"towers\.1\.t"):
        shard(module(), {"t": sw.row_wise()})
    model = shard(module(), {"towers.0.t": sw.table_wise(0), "towers.1.t": sw.table_wise(1)})
    assert list(model.plan) == ["towers.0.t", "towers.1.t"]
    assert [group["name"] for group in model.fused_optimizer.param_groups] == list(model.plan)
    assert step(model) == 9
    with refused(model, sw.PlanError, r"towers\.0\.t"):
        model.reshard({"t": sw.row_wise()})
    model.reshard({"t": sw.data_parallel()}, "towers.1")
    assert len(model.local_tiles("towers.0.t")) == (rank() == 0)
    assert len(model.local_tiles("towers.1.t")) == 1
    assert_equal(
        list(model.full_state_dict().values()), [ramp_with_last_row(2), ramp_with_last_row(1)]
    )


class Scaled(sw.EmbeddingBagCollection):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, batch):
        return super().forward(batch)["f"] * self.scale

    def describe(self):
        return f"scaled by {self.scale.item()}"


@pytest.mark.ranks(2)
@on_every_layout
def test_a_subclass_keeps_its_forward_and_parameters(layout):
    module = collection([ramp_table()], cls=Scaled)
    keys = list(module.state_dict())
    model = shard(module, plan_for([ramp_table()], layout))
    assert model.module.unsharded_module_type is Scaled
    assert model.module.describe() == "scaled by 2.0"
    assert list(model.state_dict()) == keys
    model(keyed({"f": bags([3] if rank() else [])})).sum().backward()
    (scale,) = model.parameters()
    assert scale.grad == 4.5
    assert_equal(model.full_state_dict()["embedding_bags.t.weight"], ramp_with_last_row(2))


class Watched(sw.EmbeddingBagCollection):
    pass


class WatchingSharder(sw.ModuleSharder):
    module_type = Watched

    def __init__(self):
        self.calls = []
        self.model = None

    def reshard(self, module, plan):
        self.calls.append((module, plan["w"], len(self.model.local_tiles("w"))))


@pytest.mark.ranks(2)
def test_a_users_sharder_hears_of_its_modules_reshards():
    sharder = WatchingSharder()
    watched = collection([ramp_table("w")], cls=Watched)
    module = Sum(
        ["deep.0", "other"], deep=nn.ModuleList([watched]), other=collection([ramp_table()])
    )
    sharders = [sw.EmbeddingBagCollectionSharder(), sharder]
    model = sharder.model = shard(module, {"w": sw.table_wise(0)}, sharders=sharders)
    assert all(any(kept is given for kept in model.sharders) for given in sharders)
    assert model.module.deep[0].unsharded_module_type is Watched
    assert model.module.other.unsharded_module_type is sw.EmbeddingBagCollection
    model.reshard({"t": sw.column_wise([1, 0]), "w": sw.table_wise(0)})
    assert sharder.calls == []
    model.reshard({"w": sw.table_wise(1)})
    assert sharder.calls == [(model.module.deep[0], model.plan["w"], rank())], sharder.calls
    assert step(model) == 6


@pytest.mark.ranks(2)
def test_the_wrapper_adds_no_prefix_and_shows_only_dense_parameters():
    module = unsharded(EVERY_KIND)
    model = shard(module)
    assert model.module is module
    assert [name for name, _ in model.named_parameters()] == ["gain"]
    assert module.sequences.unsharded_module_type is sw.EmbeddingCollection
    assert module.sequences.embedding_configs() == [config(table) for table in EVERY_KIND[-2:]]


@pytest.mark.ranks(2)
def test_dense_parameters_on_meta_are_reset_and_buffers_stay_each_ranks_own():
    torch.manual_seed(rank())
    module = Sum(
        ["bags"],
        bags=collection([ramp_table()], "meta"),
        linear=nn.Linear(3, 3, device="meta"),
        norm=nn.BatchNorm1d(3, device="meta"),
    )
    module.register_forward_hook(lambda self, _, pooled: self.norm(self.linear(pooled)))
    model = shard(module)
    assert 0 < module.linear.weight.abs().max() <= 3**-0.5
    assert_equal([module.norm.weight.data, module.norm.running_var], [torch.ones(3)] * 2)
    assert_equal(*gather(module.linear.weight.data))
    for _ in range(3):
        module.norm.num_batches_tracked += rank()
        model(keyed({"f": bags([0], [1])})).sum().backward()
    assert module.norm.num_batches_tracked == 3 + 3 * rank()


@pytest.mark.ranks(2)
def test_two_models_in_one_process_train_apart():
    first, second = Twins("row_wise"), Twins("mixed")
    for _ in range(2):
        losses = first.forward(), second.forward()
        first.backward(losses[0])
        second.backward(losses[1])
    first.check()
    second.check()


@pytest.mark.ranks(2)
def test_a_forked_data_loader_beside_training_and_resharding():
    torch.set_num_threads(2)
    twins = Twins("row_wise")
    twins.step()
    steps = [twins.batches() for _ in range(3)]
    loader = torch.utils.data.DataLoader(
        [batches[rank()] for batches in steps],
        batch_size=None,
        collate_fn=partial(keyed, weighted=True),
        num_workers=1,
        multiprocessing_context="fork",
    )
    # Each epoch forks anew, and reshards while the child lives.
    for layout in ("column_wise", "mixed"):
        for batch, batches in zip(loader, steps, strict=True):
            twins.step([batch] * 2, plain_batches=batches)
            twins.reshard(layout)
    twins.check()
