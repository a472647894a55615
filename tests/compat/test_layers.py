"""`nn.Embedding` and `nn.EmbeddingBag`, sharded, against themselves."""

import subprocess
import sys
import warnings
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.utils import parametrizations

import shardwright as sw
from compat.lockstep import Lockstep, adagrad, layer_sharders, loss_of
from support.models import shard
from support.twins import assert_close, assert_equal, raises_on_all_ranks, refused, snapshot
from support.world import is_last_rank, rank

ROWS, WIDTH = 9, 4
ids = torch.tensor


def draw(generator, *shape, dtype=torch.int64):
    return torch.randint(ROWS, shape, generator=generator, dtype=dtype)


def through_layouts(lockstep, *tables):
    lockstep.train()
    for layout in sw.row_wise(), sw.column_wise(), sw.data_parallel():
        lockstep.model.reshard(dict.fromkeys(tables, layout))
        lockstep.train(2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 2, 4)])
@pytest.mark.parametrize("padding_idx", [None, -2])
def test_an_embedding_takes_ids_of_any_shape(shape, padding_idx):
    # From given weights, so that the padding row is not zero.
    weights = torch.randn(ROWS, WIDTH)
    layer = nn.Embedding.from_pretrained(weights, freeze=False, padding_idx=padding_idx)
    module = nn.Sequential(layer, nn.ReLU(inplace=True), nn.Linear(WIDTH, 2))
    lockstep = Lockstep(module, lambda g: [draw(g, *shape)], {"0": sw.table_wise(1)})
    through_layouts(lockstep, "0")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", ["matrix", "offsets", "last_offset"])
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_a_bag_takes_each_form_of_call(form, mode, padding_idx):
    def arguments(generator):
        values = draw(generator, 12, dtype=torch.int32)
        values[:3] = 2  # A bag of nothing but padding.
        offsets = ids([0, 3, 3, 4, 9, 12][: 5 + (form == "last_offset")], dtype=torch.int32)
        if form == "matrix":
            values, offsets = values.view(4, 3), None
        weights = torch.rand(values.shape, generator=generator) if mode == "weighted" else None
        return values, offsets, weights

    layer = nn.EmbeddingBag(
        ROWS,
        WIDTH,
        mode=mode.replace("weighted", "sum"),
        include_last_offset=form == "last_offset",
        padding_idx=padding_idx,
    )
    through_layouts(Lockstep(layer, arguments), "weight")


class Scaled(nn.Embedding):
    def __init__(self):
        super().__init__(ROWS, WIDTH)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, values):
        return super().forward(values) * self.scale


class Ranker(nn.Module):
    """Has a subclass, a layer that is called twice, learned weights of ids, and a dense table."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleDict({"item": Scaled()})
        self.tags = nn.EmbeddingBag(ROWS, WIDTH, mode="sum", padding_idx=0)
        self.attention = nn.Embedding(ROWS, 1)
        self.top = nn.Linear(WIDTH, 3)

    def forward(self, items, tags):
        weights = self.attention(tags)[..., 0]
        pooled = self.tags(tags, per_sample_weights=weights) + self.tags(tags[:, :1])
        return self.top(pooled * self.towers["item"](items))


def ranker(dense_attention=True):
    module = Ranker()
    sharders = layer_sharders(exclude=[module.attention] * dense_attention)
    return Lockstep(module, lambda g: (draw(g, 5), draw(g, 5, 3)), sharders=sharders)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dense_attention", [True, False])
def test_a_model_of_layers_trains_across_reshards(dense_attention):
    lockstep = ranker(dense_attention)
    assert ("attention" not in lockstep.model.plan) == dense_attention
    assert isinstance(lockstep.model.module.towers["item"], Scaled)
    through_layouts(lockstep, "towers.item", "tags")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["save", "state_dict", "torch.distributed.checkpoint"])
def test_checkpoints_have_the_users_own_keys(way, tmp_path):
    trained, fresh = ranker(), ranker().model
    trained.train()
    model = trained.model
    assert list(model.state_dict()) == list(trained.plain.state_dict())
    assert list(model.full_optimizer_state_dict()) == ["towers.item.weight", "tags.weight"]
    fresh.reshard({"towers.item": sw.column_wise(), "tags": sw.row_wise()})
    if way == "save":
        sw.save(model, tmp_path / "saved")
        sw.load(fresh, tmp_path / "saved")
    elif way == "state_dict":
        fresh.load_state_dict(trained.plain.state_dict())
        fresh.load_full_optimizer_state_dict(model.full_optimizer_state_dict())
    else:
        dcp.save({"model": model, "tables": model.fused_optimizer}, checkpoint_id=tmp_path)
        dcp.load({"model": fresh, "tables": fresh.fused_optimizer}, checkpoint_id=tmp_path)
    assert_close(snapshot(fresh), snapshot(model))
    state = {**model.full_state_dict(), "tags.bias": torch.zeros(1)}
    del state["towers.item.scale"]
    assert fresh.load_state_dict(state, strict=False) == (["towers.item.scale"], ["tags.bias"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [sw.row_wise(), sw.column_wise(), sw.data_parallel()], ids=str)
def test_a_layer_on_meta_has_unit_variance_and_a_zero_padding_row(layout):
    layer = nn.Embedding(1000, 16, padding_idx=700, device="meta")
    weight = shard(layer, {"weight": layout}, sharders=layer_sharders()).full_state_dict()["weight"]
    assert weight.any(dim=1).logical_not().nonzero().tolist() == [[700]]
    assert weight.std() == pytest.approx(1, abs=0.03)


@pytest.mark.ranks(2)
def test_a_frozen_half_layer_gives_halves_and_can_thaw():
    weights = torch.randn(ROWS, WIDTH).half()
    model = shard(nn.Embedding.from_pretrained(weights.clone()), sharders=layer_sharders())
    assert_equal(model(ids([3, 1])), weights[[3, 1]])
    assert not model(ids([3])).requires_grad
    model.requires_grad_(True)
    model(ids([3])).sum().backward()
    assert (model.full_state_dict()["weight"] != weights).any(dim=1).nonzero().tolist() == [[3]]


@pytest.mark.ranks(2)
def test_a_skipped_id_keeps_its_place_as_zeros():
    layer = nn.Embedding(ROWS, WIDTH)
    expected = layer(ids([[1, 0], [0, 4]])).detach() * torch.eye(2).unsqueeze(-1)
    model = shard(layer, sharders=layer_sharders(), on_bad_id="skip")
    assert_equal(model(ids([[1, ROWS], [-1, 4]])), expected)


BAD_CALLS = {
    "has id 9": (ids([[1, ROWS]]),),
    "float32": (torch.zeros(1, 2),),
    "is a list": ([[1]],),
    "no offsets": (ids([1, 2]),),
    r"\[1, 2\] and offsets": (ids([[1, 2]]), ids([0])),
    "start at": (ids([1, 2]), ids([1])),
    "decrease": (ids([0, 0, 1]), ids([0, 2, 1])),
    "input's shape": (ids([[1, 2]]), None, torch.ones(2)),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("padding_idx", [None, 0])
def test_a_bad_call_on_one_rank_raises_on_all(padding_idx):
    layer = nn.EmbeddingBag(ROWS, WIDTH, mode="sum", padding_idx=padding_idx)
    lockstep = Lockstep(layer, lambda g: [draw(g, 2, 2)])
    for cause, arguments in BAD_CALLS.items():
        with refused(lockstep.model, sw.BatchError, cause, "rank 1"):
            lockstep.model(*(arguments if is_last_rank() else [ids([[1]])]))
    lockstep.train()
    mean = shard(nn.EmbeddingBag(ROWS, WIDTH), sharders=layer_sharders())
    with raises_on_all_ranks(sw.BatchError, 'need mode="sum"'):
        mean(ids([[1]]), None, torch.ones(1, 1) if is_last_rank() else None)


def tied():
    module = nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS))
    module[1].weight = module[0].weight
    return module


UNSUPPORTED = {
    "max_norm=1": lambda: nn.Embedding(ROWS, WIDTH, max_norm=1),
    "scale_grad_by_freq": lambda: nn.EmbeddingBag(ROWS, WIDTH, scale_grad_by_freq=True),
    'mode="max"': lambda: nn.EmbeddingBag(ROWS, WIDTH, mode="max"),
    "bfloat16": lambda: nn.Embedding(ROWS, WIDTH, dtype=torch.bfloat16),
    "computed": lambda: parametrizations.weight_norm(nn.Embedding(ROWS, WIDTH)),
    "tied to another layer": tied,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_cannot_be_honoured_is_refused_and_can_stay_dense(cause):
    module = nn.ModuleDict({"odd": UNSUPPORTED[cause](), "fine": nn.Embedding(ROWS, WIDTH)})
    before = deepcopy(module.state_dict())
    with raises_on_all_ranks(sw.PlanError, cause, '"odd', "exclude"):
        shard(module, sharders=layer_sharders())
    model = shard(module, sharders=layer_sharders(exclude=[module["odd"]]))
    assert list(model.plan) == ["fine"]
    assert_equal(model.full_state_dict(), before)


def test_layers_stay_dense_by_default_and_within_a_dense_collection():
    collection = sw.EmbeddingCollection([sw.EmbeddingConfig(ROWS, WIDTH, "t")])
    module = nn.ModuleDict({"collection": collection, "layer": nn.Embedding(ROWS, WIDTH)})
    with pytest.warns(UserWarning, match="no optimizer"):
        assert list(shard(deepcopy(module)).plan) == ["t"]
    assert list(shard(module, sharders=layer_sharders()).plan) == ["layer"]


def test_computing_on_a_sharded_weight_says_what_to_do():
    model = shard(nn.Embedding(ROWS, WIDTH), sharders=layer_sharders())
    with pytest.raises(sw.ShardwrightError, match="needs a whole table"):
        nn.functional.linear(torch.ones(WIDTH), model.module.weight)


@pytest.mark.ranks(2)
def test_layers_are_clipped_with_the_dense_part_while_a_rank_has_run_out():
    plain, generator = Ranker(), torch.Generator().manual_seed(1)
    model = shard(deepcopy(plain), sharders=layer_sharders(), defer_update=True)
    optimizer = sw.CombinedOptimizer([model.fused_optimizer, adagrad(model.parameters())])
    whole = adagrad(plain.parameters())
    steps = [[(draw(generator, 5), draw(generator, 5, 3)) for _ in range(n)] for n in (2, 1, 1)]
    with model.join(optimizer):
        for call in (calls[rank()] for calls in steps if rank() < len(calls)):
            optimizer.zero_grad()
            loss_of(model(*call)).backward()
            model.clip_grad_norm_(0.1)
            optimizer.step()
    for calls in steps:
        whole.zero_grad()
        (sum(loss_of(plain(*call)) for call in calls) / 2).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.1) > 0.1
        whole.step()
    assert_close(model.full_state_dict(), plain.state_dict())


@pytest.mark.ranks(2)
def test_the_dense_part_runs_under_autocast():
    lockstep = ranker()
    for module in lockstep.model.module, lockstep.plain:
        module.forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
    lockstep.train(2)
    assert lockstep.model(ids([1]), ids([[1]])).dtype == torch.bfloat16


@pytest.mark.ranks(2)
@pytest.mark.parametrize("part", ["dense", "module", "sharded model"])
def test_it_runs_under_torch_compile(part):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    lockstep = ranker()
    if part == "sharded model":
        lockstep.call = torch.compile(lockstep.model, backend=backend)
    else:
        module = lockstep.model.module
        target = module.top if part == "dense" else module
        target.forward = torch.compile(target.forward, backend=backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lockstep.train(2)
        compiled = len(graphs)
        through_layouts(lockstep, "tags")
    assert not [str(each.message) for each in caught if "Dynamo" in str(each.message)]
    assert any("linear" in code for code in graphs)
    assert len(graphs) == compiled


def test_a_layer_keeps_its_name_within_a_compiled_module():
    compiled = torch.compile(Ranker(), backend="eager")
    model = shard(compiled, {"tags": sw.row_wise()}, sharders=layer_sharders())
    assert list(model.plan) == ["towers.item", "tags", "attention"]


def test_torchrec_is_not_imported(tmp_path):
    (tmp_path / "torchrec.py").write_text("raise SystemExit('imported')")
    script = (
        "import torch, shardwright as sw\n"
        "[getattr(sw, name) for name in sw.__all__]\n"
        "print(sw.DistributedModelParallel(torch.nn.Linear(1, 1)).sharders)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
