"""Habits of plain PyTorch that would train a sharded layer wrongly, with no word said."""

import ast
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

import shardwright as sw
from compat.lockstep import Lockstep, layer_sharders, loss_of
from support.models import quantize, shard
from support.twins import assert_close, raises_on_all_ranks
from support.world import rank

ROWS, WIDTH = 9, 4
PADDED = {
    "embedding": lambda w, **k: nn.Embedding.from_pretrained(w, False, **k),
    "sum": lambda w, **k: nn.EmbeddingBag.from_pretrained(w, False, mode="sum", **k),
    "mean": lambda w, **k: nn.EmbeddingBag.from_pretrained(w, False, mode="mean", **k),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", PADDED)
@pytest.mark.parametrize("padding_idx", [0, 3])
def test_a_bad_id_that_reads_row_0_is_padding_if_that_row_is(kind, padding_idx):
    plain = PADDED[kind](torch.randn(ROWS, WIDTH), padding_idx=padding_idx)
    model = shard(deepcopy(plain), sharders=layer_sharders({"learning_rate": 1}), on_bad_id="zero")
    calls = torch.tensor([[[1, ROWS, 3], [-1, -1, 0]], [[2, 0, 3], [4, 4, 1]]])
    mapped = calls.where((calls >= 0) & (calls < ROWS), 0)
    weights = [torch.arange(12.0).view(2, 2, 3).requires_grad_() for _ in range(2)]

    def call(layer, ids, factors):
        return layer(ids, None, factors) if kind == "sum" else layer(ids)

    ours = call(model, calls[rank()], weights[0][rank()])
    expected = [call(plain, *each) for each in zip(mapped, weights[1], strict=True)]
    assert_close(ours, expected[rank()])
    loss_of(ours).backward()
    sum(map(loss_of, expected)).backward()
    assert_close(model.full_state_dict()["weight"], plain.weight - plain.weight.grad / 2)
    assert model.stats().bad_ids["weight"] == (3, 0)[rank()]
    if kind == "sum":
        assert_close(weights[0].grad[rank()], weights[1].grad[rank()])


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Embedding(ROWS, WIDTH) for _ in range(3))
        self.by_name, self.pairs = {"a": self.a}, ([self.b], (self.c, "c"))

    def forward(self, ids):
        return self.by_name["a"](ids) * self.pairs[0][0](ids) + self.pairs[1][0](ids)


@pytest.mark.ranks(2)
def test_layers_that_are_called_through_plain_containers_train():
    Lockstep(Aliased(), lambda g: [torch.randint(ROWS, (5,), generator=g)]).train()


class Narrow(nn.Embedding):
    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.02)


def hooked(method):
    layer = nn.Embedding(ROWS, WIDTH)
    getattr(layer.weight, method)(lambda _: None)
    return layer


def sharing_memory():
    module = nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS))
    module[1].weight.data = module[0].weight.data
    return module


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: hooked("register_hook"), "gradient hook"),
        (lambda: hooked("register_post_accumulate_grad_hook"), "gradient hook"),
        (sharing_memory, "tied to another layer"),
        (lambda: Narrow(ROWS, WIDTH, device="meta"), "its own reset_parameters"),
    ],
)
def test_what_sharding_would_drop_is_refused(build, cause):
    with pytest.raises(sw.PlanError, match=cause):
        shard(build(), sharders=layer_sharders())


def test_what_only_looks_like_those_is_sharded():
    pretrained = torch.randn(ROWS, WIDTH)
    frozen = (nn.Embedding.from_pretrained(pretrained) for _ in range(2))
    module = nn.ModuleList([Narrow(ROWS, WIDTH), *frozen])
    _apply_optimizer_in_backward(torch.optim.SGD, module[0].parameters(), {"lr": 0.5})
    model = shard(module, sharders=layer_sharders())
    assert [group["lr"] for group in model.fused_optimizer.param_groups] == [0.5, 0.1, 0.1]


def test_a_sharded_weight_refuses_new_data_and_hooks():
    weight = shard(nn.Embedding(ROWS, WIDTH), sharders=layer_sharders()).module.weight
    assert weight.data.shape == (ROWS, WIDTH)
    with pytest.raises(sw.ShardwrightError, match="write_rows"):
        weight.data = torch.ones(ROWS, WIDTH)
    for register in weight.register_hook, weight.register_post_accumulate_grad_hook:
        with pytest.raises(sw.ShardwrightError, match="look-up's output"):
            register(print)


@pytest.mark.ranks(2)
def test_a_dense_layer_thaws_only_if_it_was_frozen_after_sharding():
    def build():
        return nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, 3), nn.Linear(3, 1))

    early = build()
    early[1].requires_grad_(False)
    model = shard(early, sharders=layer_sharders()).requires_grad_(True)
    with raises_on_all_ranks(sw.ShardwrightError, '"1.weight" was frozen', "find_unused"):
        model(torch.tensor([1]))

    late = Lockstep(
        build(),
        lambda g: [torch.randint(ROWS, (5,), generator=g)],
        ddp_kwargs={"find_unused_parameters": True},
    )
    for trains in False, True:
        for module in late.model.module, late.plain:
            module[1].requires_grad_(trains)
        late.train(2)


@pytest.mark.parametrize("path", ["", "tower", "tower.0", "tower.0.bags.embedding_bags"])
def test_any_module_freezes_and_thaws_the_tables_within_it(path):
    bags = sw.EmbeddingBagCollection([sw.EmbeddingBagConfig(ROWS, WIDTH, "t")])
    inner = nn.ModuleDict({"bags": bags, "layer": nn.Embedding(ROWS, WIDTH)})
    plain = nn.ModuleDict({"tower": nn.Sequential(inner), "other": nn.Embedding(ROWS, WIDTH)})
    sharders = [*layer_sharders(), sw.EmbeddingBagCollectionSharder({"learning_rate": 1})]
    model = shard(deepcopy(plain), sharders=sharders)
    copied = quantize(model, "int8")
    copied.module.get_submodule(path).requires_grad_(False)
    tables = [group["params"][0] for group in model.fused_optimizer.param_groups]
    assert all(table.requires_grad for table in tables)
    for trains in False, True:
        for root in model.module, plain:
            assert root.get_submodule(path).requires_grad_(trains) is root.get_submodule(path)
        assert [t.requires_grad for t in tables] == [p.requires_grad for p in plain.parameters()]


def test_the_core_does_not_import_this_layer():
    package = Path(sw.__file__).parent
    importers = {
        file.relative_to(package).parts[0]
        for file in package.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom) and "_compat" in ast.unparse(node)
    }
    assert importers - {"_cli"} == {"__init__.py", "_compat"}
