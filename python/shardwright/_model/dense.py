"""The dense part of a model: everything but its sharded tables."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright._errors import PlanError


def materialize(root: nn.Module, device: torch.device) -> None:
    """Moves the dense part to `device`. What is on `meta` gets memory and its initial values."""
    made: dict[int, torch.Tensor] = {}  # By the meta tensor's id, so that tied weights stay tied.
    keep_alive = [*root.parameters(), *root.buffers()]
    on_meta = []
    for path, module in root.named_modules():
        slots: list[dict[str, Any]] = [module._parameters, module._buffers]
        names = [
            (slot, n) for slot in slots for n, t in slot.items() if t is not None and t.is_meta
        ]
        for slot, name in names:
            if id(slot[name]) not in made:
                made[id(slot[name])] = _empty_like(slot[name], device)
            slot[name] = made[id(slot[name])]
        if names:
            on_meta.append((path, module))
    root.to(device)

    given = [tensor for tensor in keep_alive if not tensor.is_meta]
    # Children first, as in construction, so that a parent has the last word.
    for path, module in reversed(on_meta):
        _reset(path, module, set(map(id, given)))


def _empty_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    empty = torch.zeros_like(tensor, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _reset(path: str, module: nn.Module, given: set[int]) -> None:
    # MultiheadAttention has only the private name.
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is None:
        raise PlanError(
            f'module "{path}" ({type(module).__name__}) has tensors on the meta device, and no '
            "reset_parameters() to give them values. Add one, or build it on a real device."
        )
    tensors = (*module.parameters(), *module.buffers())
    kept = [(tensor, tensor.detach().clone()) for tensor in tensors if id(tensor) in given]
    with torch.no_grad():
        reset()
        for tensor, values in kept:
            tensor.copy_(values)


def replicate(
    root: nn.Module, group: dist.ProcessGroup, options: Mapping[str, Any]
) -> DistributedDataParallel | None:
    """Collective. Gives every rank rank 0's dense part, under DDP if any of it trains."""
    trains = any(parameter.requires_grad for parameter in root.parameters())
    for tensor in (*root.buffers(), *(() if trains else root.parameters())):
        values = tensor.detach().contiguous()
        # As bytes, since Gloo lacks some types.
        dist.broadcast(values.view(-1).view(torch.uint8), dist.get_global_rank(group, 0), group)
        tensor.detach().copy_(values)
    if not trains:
        return None
    names = ("forward_sync_buffers", "broadcast_buffers")  # The newer name first.
    known = inspect.signature(DistributedDataParallel).parameters
    if options.keys().isdisjoint(names):
        options = {**options, next(name for name in names if name in known): False}
    return DistributedDataParallel(root, process_group=group, **options)
