"""What must give the same bits: two runs, any vector path, any thread count, any first plan."""

import os
from dataclasses import replace

import pytest
import torch

import shardwright as sw
from shardwright import _core
from support.batches import bags, keyed, random_batch
from support.layouts import LAYOUTS, on_every_layout, plan_for
from support.models import collection, shard, unsharded
from support.tables import EVERY_KIND, OPTIMIZERS, SGD, Table, altered
from support.twins import Twins, assert_close, assert_equal, curved_loss, linear_loss, snapshot
from support.world import gather, rank

# Every tail that a vector of 8 or 16 can leave, and the widths that kernels like to specialise.
WIDTHS = [1, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 100, 128, 130]
EVERY_WIDTH = [
    Table(f"{name}{width}", 12, width, optimizer, module, mean=module == "bags" and width % 2 == 1)
    for width in WIDTHS
    for (name, optimizer), module in zip(
        OPTIMIZERS.items(), ["weighted", "sequences", "bags", "bags"], strict=True
    )
]
on_every_vector_path = pytest.mark.parametrize(
    "path",
    [
        pytest.param(
            path,
            marks=pytest.mark.skipif(
                path not in _core.vector_paths(), reason=f"this CPU lacks {path}"
            ),
        )
        for path in ("avx512", "avx2", "portable")
    ],
)


def run(layout, tables=EVERY_KIND, *, device="meta", size=6, steps=3, loss=curved_loss, seed=0):
    """Every output, and the final state, of a short run."""
    torch.manual_seed(seed)
    model = shard(unsharded(tables, device, dense=False), plan_for(tables, layout))
    outputs = []
    for step in range(steps):
        outputs.append(model(random_batch(tables, size + rank(), seed=10 * step + rank())))
        loss(outputs[-1]).backward()
    return {"outputs": outputs} | snapshot(model)


@pytest.mark.ranks(3)
@on_every_layout
def test_the_same_plan_and_seed_give_the_same_bits_twice(layout):
    assert_equal(run(layout), run(layout))


@pytest.mark.ranks(2)
@on_every_vector_path
def test_every_vector_path_matches_pytorch_at_every_width(path):
    os.environ["SHARDWRIGHT_VECTOR_PATH"] = path
    Twins("row_wise", EVERY_WIDTH, dense=False).train(3)


@pytest.mark.ranks(2)
@on_every_vector_path
@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
def test_every_vector_path_gives_the_same_bits(path, half):
    tables = altered(EVERY_WIDTH, half=half)
    expected = run("mixed", tables)
    # Even when the ranks' CPUs differ.
    os.environ["SHARDWRIGHT_VECTOR_PATH"] = path if rank() else "portable"
    assert_equal(run("mixed", tables), expected)


def test_an_unknown_vector_path_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_VECTOR_PATH", "sse9")
    with pytest.raises((sw.ShardwrightError, ValueError), match="sse9"):
        shard(unsharded(EVERY_KIND))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("layout", ["table_wise", "mixed"])
def test_the_number_of_threads_changes_no_bit(layout):
    # Enough work to be shared out. PyTorch's own part of a linear loss's gradient is exact.
    tables = [replace(table, rows=100 * table.rows, width=48) for table in EVERY_KIND]
    expected = run(layout, tables, size=3000, steps=2, loss=linear_loss)
    for threads in (2, 3):
        torch.set_num_threads(threads)
        assert_equal(run(layout, tables, size=3000, steps=2, loss=linear_loss), expected)


def initial_weights(layout, seed=5):
    # Only rank 0's seed counts.
    tables = (*EVERY_KIND, Table("fp16", 9, 7, half=True))
    return run(layout, tables, steps=0, seed=seed + rank())["weights"]


def test_initial_weights_depend_on_neither_the_plan_nor_the_world_size(pool):
    (expected,) = pool.run(1, initial_weights, "table_wise")
    for world in (2, 3, 4):
        for layout in (None, *LAYOUTS, 1, 2):
            assert_equal(pool.run(world, initial_weights, layout), [expected] * world)


def test_initial_weights_depend_on_the_seed():
    first, second = initial_weights(None, seed=1), initial_weights(None, seed=2)
    assert not any(torch.equal(first[table.key], second[table.key]) for table in EVERY_KIND)


@pytest.mark.filterwarnings("ignore:.*SGD")
def test_initial_weights_are_uniform_within_their_bounds():
    configs = [
        sw.EmbeddingBagConfig(2500, 40, "a"),
        sw.EmbeddingBagConfig(2500, 40, "b"),
        sw.EmbeddingBagConfig(2500, 40, "given", weight_init_min=1.0, weight_init_max=3.0),
    ]
    torch.manual_seed(0)
    a, b, given = (
        shard(sw.EmbeddingBagCollection(configs, device="meta")).full_state_dict().values()
    )
    for weight, low, high in [(a, -0.02, 0.02), (b, -0.02, 0.02), (given, 1, 3)]:
        assert low <= weight.min() < weight.max() <= high
        assert_close(weight.histc(10, low, high) / 10_000, torch.ones(10), 0.03)
    for one, other in [(a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1])]:
        assert torch.stack([one.flatten(), other.flatten()]).corrcoef()[0, 1].abs() < 0.02


@pytest.mark.ranks(3)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_replicas_stay_equal(device):
    twins = Twins(
        {
            table.name: sw.Layout(
                [sw.Band(range(table.rows), [sw.Tile(range(table.width), sw.REPLICATED, device)])]
            )
            for table in EVERY_KIND
        }
    )
    twins.train(10)
    ours = [
        tile.weight.clone() for table in EVERY_KIND for tile in twins.model.local_tiles(table.name)
    ]
    assert_equal(gather(ours), [ours] * 3)


@pytest.mark.ranks(2)
@on_every_layout
def test_fp16_rounding_does_not_depend_on_the_layout(layout):
    # Gradients add up exactly and the products are exact too, so only the last rounding is left.
    tables = altered(EVERY_KIND, half=True, mean=False, optimizer=SGD.but(lr=2**-9))
    ours, expected = (
        run(it, tables, device="cpu", loss=linear_loss) for it in (layout, "table_wise")
    )
    assert_equal(ours["weights"], expected["weights"])
    assert {weight.dtype for weight in ours["weights"].values()} == {torch.float16}


@pytest.mark.ranks(2)
@on_every_layout
def test_fp16_updates_smaller_than_a_rounding_step_add_up(layout):
    table = Table("t", 60, 50, SGD.but(lr=2**-14), half=True, initial=torch.ones(60, 50))
    model = shard(collection([table]), plan_for([table], layout))
    for _ in range(16):
        model(keyed({"t": bags(range(60))})).values().sum().backward()
    (weight,) = model.full_state_dict().values()
    # Rounding to nearest would leave every weight at 1. The standard error is 1.3 %.
    moved = (1 - weight.double()) / (16 * 2**-14)
    assert abs(moved.mean() - 1) < 0.06, moved.mean()
    assert len(moved.unique()) > 4
