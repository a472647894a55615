"""The helpers give what `distribute_tensor` does, and send nothing."""

import gc
import random
import weakref

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.profiler import profile

import shardwright as sw
from interop.meshes import distributed, meshes, random_case
from support.twins import assert_close, assert_equal
from support.world import rank


def assert_same(ours, theirs):
    def describe(tensor):
        form = tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.is_leaf
        return type(tensor), tensor.device_mesh, tensor.placements, form

    assert describe(ours) == describe(theirs), (describe(ours), describe(theirs))
    if ours.device_mesh.get_coordinate() is None:
        assert ours.to_local().shape == theirs.to_local().shape == (0,)
    else:
        assert_equal(ours.to_local(), theirs.to_local())


@pytest.mark.ranks(1, 2, 3, 4)
def test_random_shapes_and_meshes():
    rng = random.Random(0)
    for _ in range(150):
        shape, placements, mesh = random_case(rng)
        full = torch.randn(shape, requires_grad=rng.random() < 0.5)
        theirs = distributed(full, placements, mesh)
        assert_same(sw.shard_full_tensor(full, placements, mesh), theirs)
        assert_same(sw.convert_to_dtensor(full, theirs), theirs)


@pytest.mark.ranks(4)
def test_ten_rows_on_four_ranks():
    full = torch.arange(20.0).view(10, 2)
    sharded = sw.shard_full_tensor(full, [Shard(0)], meshes()[0])
    assert sharded.to_local().shape == ([3, 3, 3, 1][rank()], 2)
    assert sharded.shape == (10, 2)
    assert_equal(sharded.full_tensor(), full)


@pytest.mark.ranks(4)
def test_one_dimension_sharded_twice():
    full = torch.arange(5)
    sharded = sw.shard_full_tensor(full, [Shard(0), Shard(-1)], meshes()[2])
    assert sharded.to_local().tolist() == [[0, 1], [2], [3], [4]][rank()]
    assert_equal(sharded.full_tensor(), full)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore")
def test_every_dtype():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for dtype in (dtype for dtype in dtypes if "qint" not in str(dtype).replace("qu", "q")):
        raw = torch.randint(2 if dtype == torch.bool else 256, (3, 5 * dtype.itemsize)).byte()
        sharded = sw.shard_full_tensor(raw.view(dtype), [Shard(1)], meshes()[0])
        assert sharded.dtype == dtype
        expected = raw.tensor_split([3 * dtype.itemsize], 1)[rank()]
        assert_equal(sharded.to_local().view(torch.uint8), expected)


def collectives_of(work):
    with profile() as recorded:
        work()
    return [event.name for event in recorded.events() if "c10d" in event.name]


@pytest.mark.ranks(4)
def test_no_collective_runs():
    full, mesh = torch.randn(5, 7), meshes()[2]
    for placements in [Shard(0), Shard(1)], [Replicate(), Shard(0)], [Partial(), Replicate()]:
        template = distribute_tensor(full, mesh, placements)
        assert collectives_of(lambda p=placements: distribute_tensor(full, mesh, p))
        assert not collectives_of(lambda p=placements: sw.shard_full_tensor(full, p, mesh))
        assert not collectives_of(lambda t=template: sw.convert_to_dtensor(full, t))
        # A collective that only one rank joins would never end.
        if rank() == 1:
            assert_same(sw.shard_full_tensor(full, placements, mesh), template)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("placement", [Shard(0), Replicate()], ids=str)
def test_the_full_tensors_memory_is_let_go(placement):
    memory = torch.ones(64, 4).numpy().copy()
    full, alive = torch.from_numpy(memory).requires_grad_(), weakref.ref(memory)
    sharded = sw.shard_full_tensor(full, [placement], meshes()[0])
    del memory, full
    gc.collect()
    assert alive() is None
    assert sharded.to_local().untyped_storage().nbytes() == sharded.to_local().nbytes


@pytest.mark.ranks(2)
def test_gradients_reach_the_dtensor_of_a_transposed_result():
    full = (torch.randn(3, 5, requires_grad=True) * 2).t()
    sharded = sw.shard_full_tensor(full, [Shard(0)], meshes()[0])
    sharded.square().sum().full_tensor().backward()
    assert_close(sharded.grad.full_tensor(), 2 * full.detach())


@pytest.mark.ranks(2)
def test_meta_tensors():
    template = sw.shard_full_tensor(torch.empty(5, 2, device="meta"), [Shard(0)], meshes()[0])
    assert template.is_meta and template.to_local().shape == (3 - rank(), 2)
    full = torch.randn(5, 2).half()
    assert_equal(sw.convert_to_dtensor(full, template).full_tensor(), full)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("reduction", ["sum", "avg", "min", "max"])
def test_partial(reduction):
    full, placements, mesh = torch.randn(5, 3), [Partial(reduction), Shard(0)], meshes()[2]
    sharded = sw.shard_full_tensor(full, placements, mesh)
    assert_same(sharded, distribute_tensor(full, mesh, placements))
    assert_close(sharded.full_tensor(), full)


@pytest.mark.ranks(2)
def test_bad_arguments():
    full, mesh = torch.ones(4, 2), meshes()[0]
    template = DTensor.from_local(full, mesh, [Shard(0)])
    for arguments, cause in [
        ((full, [Shard(2)], mesh), "no dimension"),
        ((full, [Shard(-3)], mesh), "no dimension"),
        ((torch.tensor(1), [Shard(0)], mesh), "no dimension"),
        ((full, [Shard(0), Shard(1)], mesh), "one for each"),
        ((full, Shard(0), mesh), "one for each"),
        ((full, mesh, [Shard(0)]), "must be a DeviceMesh"),
        ((full, [Partial("product")], mesh), "not supported"),
        ((full.long(), [Partial()], mesh), "int64"),
        ((full.to_sparse(), [Shard(0)], mesh), "sparse"),
        ((template, [Shard(0)], mesh), "already"),
        ((full.numpy(), [Shard(0)], mesh), "ndarray"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=cause):
            sw.shard_full_tensor(*arguments)
    with pytest.raises(ValueError, match=r"\(4, 2\).*\(8, 2\)"):
        sw.convert_to_dtensor(full, template)
    with pytest.raises(ValueError, match="must be a DTensor"):
        sw.convert_to_dtensor(full, full)
