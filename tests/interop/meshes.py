"""Meshes and placements to test on, and what this process has read."""

from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from support.world import world_size

# Some leave ranks out, and some list them out of order.
RANKS_BY_WORLD = {
    1: [[0], [[0]]],
    2: [[0, 1], [1], [[0], [1]]],
    3: [[0, 1, 2], [0, 2], [[0, 1, 2]]],
    4: [[0, 1, 2, 3], [1, 2, 3], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[[0, 1]], [[2, 3]]]],
}


def meshes():
    """The first is the whole world in a line."""
    return _meshes(dist.group.WORLD)


@cache
def _meshes(_world):
    return [DeviceMesh("cpu", torch.tensor(ranks)) for ranks in RANKS_BY_WORLD[world_size()]]


def random_case(rng):
    """A shape that may be empty or a scalar's, its placements, and their mesh."""
    mesh = rng.choice(meshes())
    sizes = [0, 1, 1, 2, 3, 5, 7, 8, 13]
    if torch.__version__ < "2.14" and world_size() > 2:
        sizes = [5, 7, 8, 13]  # PyTorch 2.9's own distribute_tensor fails to pad an empty shard.
    shape = [rng.choice(sizes) for _ in range(rng.randrange(4))]

    def placement():
        if not shape or (draw := rng.random()) < 0.2:
            return Replicate()
        dim = rng.randrange(-len(shape), len(shape))
        return _StridedShard(dim, split_factor=rng.choice([2, 3])) if draw < 0.4 else Shard(dim)

    return shape, [placement() for _ in range(mesh.ndim)], mesh


def distributed(full, placements, mesh):
    """PyTorch cannot scatter an uneven strided shard, so there each rank cuts its own copy."""
    placements = [  # PyTorch 2.9 drops the stride of a dimension that is counted from the end.
        _StridedShard(each.dim % full.ndim, split_factor=each.split_factor)
        if isinstance(each, _StridedShard)
        else each
        for each in placements
    ]
    strided = any(isinstance(placement, _StridedShard) for placement in placements)
    return distribute_tensor(full, mesh, placements, src_data_rank=None if strided else 0)


def bytes_read_so_far():
    """By this thread's system calls, as Linux counts them. Gloo's sockets have other threads."""
    counters = dict(
        line.split(": ") for line in Path("/proc/thread-self/io").read_text().splitlines()
    )
    return int(counters["rchar"])
