"""Which part of a tensor a rank of a mesh holds, and DTensors made from that without talking."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, product

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from shardwright._errors import ConfigError

Part = tuple[range, ...]
"""Some of a tensor: a range in each dimension."""


def shard_full_tensor(
    full: torch.Tensor, placements: Sequence[Placement], device_mesh: DeviceMesh
) -> DTensor:
    """What `distribute_tensor` gives, with no communication: each rank copies its own shard.

    Every rank must hold the same `full`; nothing checks that. The result is a leaf that has
    `full`'s dtype and `requires_grad`, and shares no memory with it.
    """
    _check_arguments(full, placements, device_mesh)
    placements = [_checked(placement, full) for placement in placements]
    device = "meta" if full.is_meta else device_mesh.device_type
    shape = local_shape(full.shape, placements, device_mesh)
    local = torch.empty(shape, dtype=full.dtype, device=device)
    for part, target in local_parts(local, full.shape, placements, device_mesh):
        copy(target, window(full.detach(), part))
    for dimension, placement in enumerate(placements):
        if placement.is_partial("sum"):
            local /= device_mesh.size(dimension)
    sharded = assemble(local, full.shape, placements, device_mesh)
    sharded.requires_grad = full.requires_grad
    return sharded


def convert_to_dtensor(full: torch.Tensor, template: DTensor) -> DTensor:
    """`shard_full_tensor` with the mesh and placements of `template`, whose shape `full` has."""
    if not isinstance(template, DTensor):
        raise ConfigError(f"template must be a DTensor, not a {type(template).__name__}.")
    if isinstance(full, torch.Tensor) and full.shape != template.shape:
        raise ConfigError(
            f"full has the shape {tuple(full.shape)}, but the template's global shape is "
            f"{tuple(template.shape)}. Pass the whole tensor."
        )
    return shard_full_tensor(full, template.placements, template.device_mesh)


def assemble(
    local: torch.Tensor, shape: torch.Size, placements: Sequence[Placement], mesh: DeviceMesh
) -> DTensor:
    # Not from_local, which cannot be told a scalar's shape, and guesses it wrong outside the mesh.
    whole = TensorMeta(shape, torch.empty(shape, device="meta").stride(), local.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), whole), requires_grad=False)


def local_shape(
    shape: Sequence[int], placements: Sequence[Placement], mesh: DeviceMesh
) -> list[int]:
    return [sum(map(len, ranges)) for ranges in _held(shape, placements, mesh)]


def local_parts(
    local: torch.Tensor, shape: Sequence[int], placements: Sequence[Placement], mesh: DeviceMesh
) -> Iterator[tuple[Part, torch.Tensor]]:
    """Each part of the whole that this rank holds, with its place in `local`."""
    sides = [zip(ranges, _packed(ranges), strict=True) for ranges in _held(shape, placements, mesh)]
    for pairs in product(*sides):
        yield tuple(whole for whole, _ in pairs), window(local, [own for _, own in pairs])


def window(tensor: torch.Tensor, part: Sequence[range]) -> torch.Tensor:
    return tensor[tuple(slice(side.start, side.stop) for side in part)]


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    # PyTorch has no strided copy for some of its one-byte types.
    if target.dtype == source.dtype and target.itemsize == 1:
        target, source = target.view(torch.uint8), source.view(torch.uint8)
    target.copy_(source)


def _held(
    shape: Sequence[int], placements: Sequence[Placement], mesh: DeviceMesh
) -> list[list[range]]:
    """For each dimension, the indices that this rank holds. Only a strided shard has gaps."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return [[]]  # PyTorch gives a rank outside the mesh an empty vector.
    held = [[range(size)] for size in shape]
    for placement, count, index in zip(placements, mesh.shape, coordinate, strict=True):
        if isinstance(placement, Shard | _StridedShard):
            ranges, groups = held[placement.dim], int(getattr(placement, "split_factor", 1))
            held[placement.dim] = [
                kept
                for group in range(groups)
                for kept in (
                    _chunk(ranges, group * count + index, groups * count)
                    if groups > 1 and _strides_are_cut_at_once()
                    else _chunk(_chunk(ranges, group, groups), index, count)
                )
            ]
    return held


@cache
def _strides_are_cut_at_once() -> bool:
    """PyTorch 2.9 cuts a strided shard's pieces in one go, and 2.14 group by group."""
    if torch.__version__ >= "2.14":
        return False
    shards, _ = _StridedShard(0, split_factor=2)._split_tensor(
        torch.empty(13), 2, with_padding=False
    )
    return len(shards[0]) == 4 + 4


def _chunk(ranges: list[range], index: int, count: int) -> list[range]:
    """One of `count` chunks of the ranges laid end to end. The last chunks are short, or empty."""
    size = -(-sum(map(len, ranges)) // count)
    start, stop = index * size, (index + 1) * size
    kept = (
        whole[max(start - own.start, 0) : max(stop - own.start, 0)]
        for whole, own in zip(ranges, _packed(ranges), strict=True)
    )
    return [side for side in kept if side]


def _packed(ranges: list[range]) -> list[range]:
    """Where each range lies once they are laid end to end."""
    stops = accumulate(map(len, ranges))
    return [range(stop - len(side), stop) for side, stop in zip(ranges, stops, strict=True)]


def _check_arguments(full: object, placements: object, mesh: object) -> None:
    if isinstance(full, DTensor):
        raise ConfigError("full is a DTensor already. Use its redistribute().")
    if not isinstance(full, torch.Tensor):
        raise ConfigError(f"full must be a tensor, not a {type(full).__name__}.")
    if full.layout != torch.strided or full.is_quantized or full.is_nested:
        raise ConfigError("full is sparse, quantized or nested. Only a dense tensor is sharded.")
    if not isinstance(mesh, DeviceMesh):
        raise ConfigError(
            f"device_mesh must be a DeviceMesh, not a {type(mesh).__name__}. The arguments are "
            "(full, placements, device_mesh)."
        )
    if not isinstance(placements, Sequence) or len(placements) != mesh.ndim:
        raise ConfigError(
            f"placements is {placements!r}, but it must be a list with one for each of the "
            f"mesh's {mesh.ndim} dimensions."
        )


def _checked(placement: object, full: torch.Tensor) -> Placement:
    """With its dimension counted from the front."""
    if isinstance(placement, Shard | _StridedShard):
        if not -full.ndim <= placement.dim < full.ndim:
            raise ConfigError(f"{placement!r} names no dimension of the shape {tuple(full.shape)}.")
        if isinstance(placement, _StridedShard):
            return _StridedShard(placement.dim % full.ndim, split_factor=placement.split_factor)
        return Shard(placement.dim % full.ndim)
    if isinstance(placement, Replicate):
        return placement
    # Its private subclasses have other rules.
    if type(placement) is not Partial or placement.reduce_op not in ("sum", "avg", "min", "max"):
        raise ConfigError(
            f"{placement!r} is not supported. Pass Shard, Replicate, or Partial with sum, avg, "
            "min or max."
        )
    divides = (full.is_floating_point() or full.is_complex()) and full.itemsize > 1
    if placement.reduce_op == "sum" and not divides:
        raise ConfigError(
            f"{placement!r} divides a tensor among the ranks, which {full.dtype} cannot hold. "
            "Use Replicate(), or convert the tensor."
        )
    return placement
