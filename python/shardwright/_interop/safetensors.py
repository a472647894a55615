"""Fills a module from safetensors files, each rank reading only its own slices."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from shardwright._errors import CheckpointError, ConfigError
from shardwright._interop.dtensors import Part, assemble, local_parts, local_shape
from shardwright._interop.matching import Matches, match, targets_of
from shardwright._interop.verdicts import on_all_ranks
from shardwright._interop.weight_files import WeightFiles
from shardwright._sharded.arrays import TableArray


@dataclass(frozen=True)
class LoadReport:
    missing_keys: list[str]
    """The module's keys that the files lack."""
    unexpected_keys: list[str]
    """The files' tensors that the module has no use for."""
    bytes_read: int
    """By this rank, headers included."""


def load_safetensors(
    module: nn.Module, path: str | os.PathLike[str], *, strict: bool = True
) -> LoadReport:
    """Fills DTensors, sharded tables, and plain parameters and buffers, in place.

    Every rank that shares the module's tables or meshes calls it. They exchange no weights, only
    whether they failed. All is checked before anything is written.

    Args:
        module: Its tensors may be on `meta`, and of another precision than the files'.
        path: A safetensors file, an index, or a Hugging Face folder that has either.
        strict: If False, what the files lack is left as it is.
    """
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"module must be a torch.nn.Module, not a {type(module).__name__}. The arguments are "
            "(module, path)."
        )
    if isinstance(module, DistributedDataParallel):
        module = module.module

    def check() -> tuple[Matches, int]:
        targets, files = targets_of(module), WeightFiles(path)
        matches = match(module, targets, files)
        if strict and (missing := matches.missing_keys):
            raise CheckpointError(
                f'"{files.path}" lacks {_some(missing)}. Its tensors that match nothing: '
                f"{_some(matches.unexpected_keys)}. Pass strict=False to load the rest."
            )
        return matches, files.header_bytes

    matches, header_bytes = on_all_ranks(module, "checking safetensors files", check)
    tensor_bytes = on_all_ranks(module, "reading safetensors files", lambda: _fill(matches))
    tensors = (*module.named_parameters(), *module.named_buffers())
    if unset := [key for key, t in tensors if t.is_meta and key not in matches.missing_keys]:
        warnings.warn(
            f"no state dict has {_some(unset)}, so they are still on the meta device. Give them "
            "their values before the module runs.",
            stacklevel=2,
        )
    return LoadReport(matches.missing_keys, matches.unexpected_keys, header_bytes + tensor_bytes)


@torch.no_grad()
def _fill(matches: Matches) -> int:
    meshes = (tensor.device_mesh for tensor, _ in matches.pairs if isinstance(tensor, DTensor))
    device = next((mesh.device_type for mesh in meshes), "cpu")
    count = 0
    for tensor, stored in matches.pairs:
        target = _with_memory(tensor, device) if tensor.is_meta else tensor
        count += sum(stored.read(part, view) for part, view in _parts(target))
        if target is not tensor:
            # The object stays, so ties and optimizers still hold.
            vars(target).update(vars(tensor))
            torch.utils.swap_tensors(tensor, target)
    return count


def _with_memory(meta: torch.Tensor, device: str) -> torch.Tensor:
    if isinstance(meta, DTensor):
        place = meta.shape, meta.placements, meta.device_mesh
        local = torch.empty(local_shape(*place), dtype=meta.dtype, device=place[2].device_type)
        real: torch.Tensor = assemble(local, *place)
    else:
        real = torch.empty_like(meta, device=device)
    if isinstance(meta, nn.Parameter):
        return nn.Parameter(real, meta.requires_grad)
    return real.requires_grad_(meta.requires_grad)


def _parts(tensor: torch.Tensor) -> Iterator[tuple[Part, torch.Tensor]]:
    """Each part of the whole that this rank holds, with a view of it."""
    if (table := TableArray.behind(tensor)) is not None:
        for row, cell, view in table.shards():
            yield (range(row, row + len(view)), range(cell, cell + view.shape[1])), view
    elif isinstance(tensor, DTensor):
        local = tensor.to_local()
        yield from local_parts(local, tensor.shape, tensor.placements, tensor.device_mesh)
    else:
        yield tuple(map(range, tensor.shape)), tensor


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    return ", ".join(f'"{key}"' for key in keys[:3]) + more if keys else "none"
