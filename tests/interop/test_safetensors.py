"""`load_safetensors` gives each rank its slices of what the `safetensors` library wrote."""

import random
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwright as sw
from interop.files import in_turn, write, write_indexed
from interop.meshes import bytes_read_so_far, distributed, meshes, random_case
from support.layouts import LAYOUTS, assert_tiles_follow_plan, plan_for
from support.models import shard, unsharded
from support.tables import EVERY_KIND, Table
from support.twins import assert_close, assert_equal

PIECE_BYTES = "shardwright._interop.weight_files._PIECE_BYTES"


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3), nn.BatchNorm1d(3)).eval()


def random_mlp():
    module = mlp()
    module.train()(torch.randn(4, 5))
    return module.eval()


def meta(build):
    with torch.device("meta"):
        return build()


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize(("device", "piece_bytes"), [("cpu", 1 << 20), ("meta", 24)])
def test_random_shapes_and_meshes(device, piece_bytes, tmp_path):
    rng, module, whole, expected = random.Random(1), nn.Module(), {}, {}
    for name in map("t{}".format, range(80)):
        shape, placements, mesh = random_case(rng)
        whole[name] = torch.randn(shape).to(rng.choice([torch.float64, torch.bfloat16, torch.half]))
        if mesh.get_coordinate() is not None:
            expected[name] = distributed(whole[name].float(), placements, mesh).to_local()
        blank = sw.shard_full_tensor(torch.zeros(shape, device=device), placements, mesh)
        module.register_parameter(name, nn.Parameter(blank))
    with mock.patch(PIECE_BYTES, piece_bytes):
        sw.load_safetensors(module, write_indexed(whole, tmp_path))
    assert_equal({name: module.get_parameter(name).to_local() for name in expected}, expected)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("layout", [*LAYOUTS, 1, 2])
def test_tables(layout, tmp_path):
    tables = (*EVERY_KIND, Table("small", 9, 7, half=True))
    whole = {key: value.float() / 2 for key, value in unsharded(tables).state_dict().items()}
    model = shard(unsharded(tables, "meta"), plan_for(tables, layout))
    with mock.patch(PIECE_BYTES, 100):
        report = sw.load_safetensors(model, write(whole, tmp_path / "tables.safetensors"))
    assert (report.missing_keys, report.unexpected_keys) == ([], [])
    assert_equal({key: value.float() for key, value in model.full_state_dict().items()}, whole)
    for table in EVERY_KIND:
        assert_tiles_follow_plan(model, table.name, whole[table.key])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("style", ["tensor_parallel", "fully_shard", "ddp", "compiled"])
def test_pytorchs_own_wrappers(style, tmp_path):
    plain, batch, mesh = random_mlp(), torch.randn(6, 5), meshes()[0]
    write(plain.state_dict(), tmp_path / "model.safetensors")
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    module = {
        "tensor_parallel": lambda: parallelize_module(meta(mlp), mesh, plan),
        "fully_shard": lambda: fully_shard(meta(mlp), mesh=mesh),
        "ddp": lambda: nn.parallel.DistributedDataParallel(mlp()),
        "compiled": lambda: torch.compile(mlp(), backend="eager"),
    }[style]()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (module, plain)]
    sw.load_safetensors(module, str(tmp_path))
    for each, optimizer in zip((module, plain), optimizers, strict=True):
        each(batch).square().mean().backward()
        optimizer.step()
    assert_close(module(batch), plain(batch))
    # FSDP holds gathered parameters after a forward.
    for each in module, plain:
        sw.load_safetensors(each, tmp_path)
    assert_close(module(batch), plain(batch))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counters")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["dtensor", "table"])
@pytest.mark.parametrize(("dim", "width", "share"), [(0, 64, 0.5), (1, 256, 0.5), (1, 64, 1)])
def test_a_rank_reads_only_its_slices_and_gaps_below_a_sector(kind, dim, width, share, tmp_path):
    table = Table("wide", 5000, width)
    if kind == "table":
        plan = plan_for([table], ["row_wise", "column_wise"][dim])
        module = shard(unsharded([table], "meta", dense=False), plan)
    else:
        module = unsharded([table], "meta", dense=False)
        holder = module.bags.embedding_bags.wide
        holder.weight = nn.Parameter(sw.shard_full_tensor(holder.weight, [Shard(dim)], meshes()[0]))
    weight = table.weight()
    path = write({table.key: weight, "unused": weight.clone()}, tmp_path / "wide.safetensors")
    sw.load_safetensors(module, path)  # Imports read files too.
    before = bytes_read_so_far()
    report = sw.load_safetensors(module, path)
    assert 0 <= bytes_read_so_far() - before - report.bytes_read < 1000
    assert abs(report.bytes_read - share * weight.nbytes) < 1000
    assert report.unexpected_keys == ["unused"]
    state = (
        module.full_state_dict() if kind == "table" else {table.key: holder.weight.full_tensor()}
    )
    assert_equal(state, {table.key: weight})


@pytest.mark.ranks(1)
def test_every_type_loads_bit_for_bit(tmp_path):
    names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32"
    names += " float64 complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
    module, whole = nn.Module(), {}
    for name in names.split():
        dtype = getattr(torch, name)
        raw = torch.randint(2 if name == "bool" else 100, (3, 2 * dtype.itemsize)).byte()
        whole[f"a_{name}"] = raw.view(dtype)
        module.register_buffer(f"a_{name}", torch.empty(2, 3, dtype=dtype).t())
    sw.load_safetensors(module, write(whole, tmp_path / "types.safetensors"))
    for name, value in module.named_buffers():
        assert_equal(value.contiguous().view(torch.uint8), whole[name].view(torch.uint8))


@pytest.mark.ranks(1)
def test_an_integer_widens_but_does_not_wrap_around(tmp_path):
    file = write({"count": torch.tensor([300, -1], dtype=torch.int16)}, tmp_path / "w")
    module = nn.Module()
    for dtype in (torch.int8, torch.uint32):
        module.register_buffer("count", torch.zeros(2, dtype=dtype))
        with pytest.raises(sw.CheckpointError, match="wrong values"):
            sw.load_safetensors(module, file)
    module.register_buffer("count", torch.zeros(2, dtype=torch.int64))
    sw.load_safetensors(module, file)
    assert module.count.tolist() == [300, -1]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("still_tied", [True, False])
@pytest.mark.parametrize(("kept", "dropped"), [("0", "1"), ("1", "0")])
def test_a_tied_weight_is_stored_under_either_name(still_tied, kept, dropped, tmp_path):
    module = meta(lambda: nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)))
    weight, notes = torch.randn(6, 4), {f"{dropped}.weight": f"{kept}.weight"}
    if still_tied:
        module[1].weight, notes = module[0].weight, None
    sw.load_safetensors(module, write({f"{kept}.weight": weight}, tmp_path / "w", notes))
    assert_equal([layer.weight for layer in module], [weight, weight])
    assert (module[0].weight is module[1].weight) == still_tied


@pytest.mark.ranks(1)
def test_what_the_file_lacks_stays_unless_strict(tmp_path):
    whole, module = random_mlp().state_dict(), mlp()
    expected = whole | {"2.bias": module[2].bias.clone()}
    whole["head.bias"] = whole.pop("2.bias")
    report = sw.load_safetensors(module, write(whole, tmp_path / "w"), strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["2.bias"], ["head.bias"])
    assert_equal(module.state_dict(), expected)


@pytest.mark.ranks(1)
def test_a_meta_buffer_that_no_file_can_have_is_pointed_out(tmp_path):
    module = meta(mlp)
    module.register_buffer("angles", torch.empty(3, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match='"angles".*meta'):
        sw.load_safetensors(module, write(mlp().state_dict(), tmp_path / "w"))


@pytest.mark.ranks(1)
def test_the_hub_caches_links_are_followed(tmp_path):
    whole, module, snapshot = random_mlp().state_dict(), mlp(), tmp_path / "snapshot"
    blobs = list(write_indexed(whole, tmp_path).iterdir())
    with in_turn():
        snapshot.mkdir()
        for place, file in enumerate(blobs):
            (snapshot / file.name).symlink_to(f"../{file.rename(tmp_path / str(place)).name}")
    sw.load_safetensors(module, snapshot)
    assert_equal(module.state_dict(), whole)
