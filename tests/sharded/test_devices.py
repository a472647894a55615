"""One table across devices, and the `cuda` store. Only the last tests need a GPU."""

import inspect
import os
from itertools import permutations
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import shardwright as sw
from shardwright._sharded.torch_strip import Strip
from support.batches import bags, keyed, random_batch
from support.layouts import plan_for
from support.models import Net, shard, unsharded
from support.tables import ADAM, EVERY_KIND, OPTIMIZERS, SGD, Table, altered, ramp
from support.twins import Twins, assert_close, assert_equal, curved_loss, refused, snapshot
from support.world import assert_same_on_all_ranks, rank

DEVICES = ("cuda", "cpu", "ssd")
KIB = 1 << 10
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def blocks_of(size):
    return mock.patch("shardwright._sharded.torch_strip.BLOCK_BYTES", size)


def on(device, owner=0):
    return {"t": sw.table_wise(owner, device)}


def move(twins, plan, mode):
    if mode == "atomic":
        twins.model.reshard(plan)
    elif mode == "budgeted":
        twins.model.reshard(plan, max_extra_bytes=3000)
    else:
        handle = twins.model.begin_reshard(plan, bytes_per_step=3000)
        while not handle.done:
            twins.step(twins.batches([0, 0]))  # Takes a slice, and touches no row.


def arrays_of(model):
    found = snapshot(model)
    for state in found["state"].values():
        del state["step"]
    return found


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["atomic", "budgeted", "gradual"])
def test_moves_between_every_two_devices_keep_every_bit(mode):
    tables = (*EVERY_KIND, Table("short", 12, 5, ADAM, half=True, frozen=True))

    def plan(devices, ranks):
        return {table.name: sw.row_wise(ranks=ranks, devices=devices) for table in tables}

    with blocks_of(256):
        twins = Twins(plan(DEVICES, [0, 0, 1]), tables)
        for index, devices in enumerate(permutations(DEVICES)):
            twins.step()
            before = arrays_of(twins.model)
            move(twins, plan(devices, [0, index % 2, 1 - index % 2]), mode)
            assert_equal(arrays_of(twins.model), before)
            assert tuple(band.tiles[0].device for band in twins.model.plan["user"].bands) == devices
    twins.reshard({table.name: sw.row_wise(devices="ssd") for table in tables})
    twins.train(1)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_device_takes_the_same_steps(optimizer, half):
    tables = [Table("t", 40, 6, OPTIMIZERS[optimizer].but(weight_decay=0.01), half=half)]

    def trained(device):
        torch.manual_seed(0)
        model = shard(unsharded(tables), {"t": sw.column_wise([0, 0], devices=device)})
        for step in range(5):
            curved_loss(model(random_batch(tables, 8, step))).backward()
        return snapshot(model)

    expected = trained("cpu")
    assert_equal(trained("ssd"), expected)
    with blocks_of(128):
        assert_close(trained("cuda"), expected)


def peak_of_tensors(action):
    """The most bytes that PyTorch's allocator holds during the action, above those before it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak, held


@pytest.mark.ranks(2)
def test_a_budget_holds_for_cuda_tiles_to_within_one_block():
    tables = [Table(name, 1024, 16, ADAM) for name in "abcdefgh"]  # 192 KiB each.
    models, block, budget = [], 48 * KIB, 128 * KIB

    def plan(shift):
        return {t.name: sw.table_wise((i + shift) % 2, "cuda") for i, t in enumerate(tables)}

    def build_and_swap():
        # Built here, since the profiler sees only what it saw allocated being freed.
        models.append(shard(unsharded(tables, "meta", dense=False), plan(0)))
        models[0].reshard(plan(1), max_extra_bytes=budget)

    with blocks_of(block):
        peak, held = peak_of_tensors(build_and_swap)
    assert 4 * 192 * KIB <= held < 4 * 192 * KIB + KIB
    assert held < peak <= held + budget + block


def test_a_small_cuda_band_takes_only_its_own_rows():
    table, models = Table("t", 100_000, 16), []
    layout = sw.row_wise(ranks=[0, 0], sizes=[1024, 100_000 - 1024], devices=["cuda", "cpu"])
    module = unsharded([table], "meta", dense=False)
    _, held = peak_of_tensors(lambda: models.append(shard(module, {"t": layout})))
    assert held // KIB == 64


@pytest.mark.parametrize("device", DEVICES)
def test_a_view_follows_the_rows_that_stay_and_keeps_those_that_leave(device):
    table = Table("t", 9, 2, SGD.but(lr=1), initial=ramp(9, 2))
    other = "ssd" if device == "cpu" else "cpu"

    def plan(*devices):
        return {"t": sw.row_wise(ranks=[0, 0, 0], devices=devices)}

    model = shard(unsharded([table], dense=False), plan(device, device, other))
    left, stayed = (tile.weight.detach()[:, 0] for tile in model.local_tiles("t")[:2])
    model.reshard(plan(other, device, device))
    model({"t": bags(range(9))})["bags.t"].sum().backward()
    assert (left.tolist(), stayed.tolist()) == ([0, 1, 2], [2, 3, 4])
    del left, stayed
    model.reshard({"t": sw.table_wise(0, device)})
    (whole,) = model.local_tiles("t")
    assert torch.equal(whole.weight, ramp(9, 2) - 1)


@pytest.mark.ranks(2)
def test_a_full_gpu_refuses_new_rows_and_still_gives_rows_up():
    twins = Twins({"t": sw.row_wise(devices="cuda")}, [Table("t", 12, 4, ADAM)])
    twins.step()
    full = mock.patch.object(Strip, "_new_block", side_effect=torch.OutOfMemoryError("no room"))
    with refused(twins.model, sw.ReshardError, "no room", "plan has not changed"), full:
        twins.reshard(on("cuda", 1))
    with full:
        twins.reshard({"t": sw.row_wise(ranks=[0, 0, 1, 1], devices=["cuda", "cpu"] * 2)})
    twins.train()


def test_the_cuda_store_ignores_autocast():
    tables = altered(EVERY_KIND, half=True, frozen=True)
    batch, plan = random_batch(tables, 5, 0), {t.name: sw.table_wise(0, "cuda") for t in tables}
    with blocks_of(64):
        model = shard(unsharded(tables))
        expected = model(batch), model.full_state_dict()
        with torch.autocast("cpu", torch.bfloat16):
            model._reshard(plan, slices=3)
            assert_close((model(batch), model.full_state_dict()), expected)


class WithBuffer(Net):
    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("origin", torch.tensor([rank()]))


@pytest.mark.ranks(2)
def test_a_process_group_that_takes_no_cpu_tensors():
    # As with NCCL, a CPU tensor finds no backend in it.
    group = dist.new_group(backend="cuda:gloo")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.broadcast(torch.zeros(1), 0, group)
    Twins("mixed_devices", env=group).train()
    model = shard(unsharded(EVERY_KIND, net=WithBuffer), env=group)
    assert model.module.origin.item() == 0


@pytest.mark.ranks(2)
@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters,
    reason="this PyTorch sorts every group's ranks",
)
def test_a_process_group_whose_ranks_are_not_in_order():
    group = dist.new_group([1, 0], sort_ranks=False)
    table = Table("t", 4, 2, initial=ramp(4, 2))
    model = shard(unsharded([table], net=WithBuffer), on("cpu"), env=group)
    assert len(model.local_tiles("t")) == rank()
    assert model.module.origin.item() == 1
    assert torch.equal(model.full_state_dict()[table.key], table.weight())


def test_a_gpu_that_does_not_exist():
    with pytest.raises(sw.PlanError, match='"cuda:99", which this rank does not have'):
        sw.DistributedModelParallel(unsharded(EVERY_KIND), device="cuda:99")


def train_beside_the_cpu(tables, device, folder, group=None):
    """Compares a model that has `cuda` tiles with one that is all on the CPU."""
    models = []
    for env, where, layout in (group, device, "mixed_devices"), (None, "cpu", "row_wise"):
        torch.manual_seed(0)
        plan = plan_for(tables, layout)
        models += [sw.DistributedModelParallel(unsharded(tables), env, where, plan, ssd_dir=folder)]
    ours, plain = models
    for step in range(4):
        batch = random_batch(tables, 5, 10 * step + rank())
        found = ours(keyed(batch, weighted=True).to(device))
        assert {value.device.type for value in found.values()} == {torch.device(device).type}
        found, expected = {key: value.cpu() for key, value in found.items()}, plain(batch)
        assert_close(found, expected, 1e-3 if tables[0].half else 1e-5)
        curved_loss(found).backward()
        curved_loss(expected).backward()
        before = snapshot(ours)
        ours.reshard(plan_for(tables, 2 * step + 1), max_extra_bytes=4000)
        assert_equal(snapshot(ours), before)
    assert_close(snapshot(ours), snapshot(plain), 1e-3 if tables[0].half else 1e-5)
    assert_same_on_all_ranks(ours.module.gain.grad.tolist())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("half", [False, True])
def test_on_cpu_tensors_as_on_a_gpu(half, tmp_path):
    os.environ["SHARDWRIGHT_EMULATE_CUDA"] = "1"
    train_beside_the_cpu(altered(EVERY_KIND, half=half), "cpu", tmp_path)


@needs_a_gpu
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_on_a_gpu_over_gloo(device, half, tmp_path):
    train_beside_the_cpu(altered(EVERY_KIND, half=half), device, tmp_path)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_on_two_gpus_over_nccl(device, tmp_path):
    with torch.cuda.device(rank()):
        train_beside_the_cpu(EVERY_KIND, device, tmp_path, dist.new_group(backend="nccl"))
