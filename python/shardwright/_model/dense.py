"""The dense part of a model: everything but its sharded tables."""

import inspect
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright._errors import ConfigError, PlanError
from shardwright._sharded.wire import group_for

_UNSET_BYTE = 0xA5


def materialize(root: nn.Module, device: torch.device) -> None:
    """Moves the dense part to `device`. What is on `meta` gets memory and its initial values."""
    before = _tensors(root)  # Also keeps the meta tensors alive, so that their ids stay theirs.
    made = {id(tensor): _unset_like(tensor, device) for tensor in before.values() if tensor.is_meta}
    for module in root.modules():
        for slots in module._parameters, module._buffers:
            new: dict[str, Any] = {n: made[id(t)] for n, t in slots.items() if id(t) in made}
            slots.update(new)
    root.to(device)

    after = _tensors(root)
    given = {id(after[name]) for name, tensor in before.items() if not tensor.is_meta}
    # Children first, as in construction, so that a parent has the last word.
    for path, module in reversed(list(root.named_modules())):
        if not given.issuperset(map(id, _tensors(module).values())):
            _reset(path, module, given)
    for name, tensor in _tensors(root).items():
        if id(tensor) not in given and _is_unset(tensor):
            raise PlanError(
                f'"{name}" was on the meta device, and no reset_parameters() gave it a value. '
                "Set it in its module's reset_parameters(), or build it on a real device."
            )


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict((*module.named_parameters(), *module.named_buffers()))


def _unset_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Filled with what shows if it is left alone: NaN, or for integers an unlikely pattern."""
    unset = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if unset.is_floating_point():
        unset.fill_(torch.nan)
    else:
        _bytes(unset).fill_(_UNSET_BYTE)
    return nn.Parameter(unset, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else unset


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((_bytes(tensor.detach().contiguous()) == _UNSET_BYTE).all())


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _reset(path: str, module: nn.Module, given: set[int]) -> None:
    """Keeps the values of the tensors whose ids are given."""
    # MultiheadAttention has only the private name.
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is not None:
        kept = [(t, t.detach().clone()) for t in _tensors(module).values() if id(t) in given]
        with torch.no_grad():
            try:
                reset()
            except Exception as error:
                raise PlanError(
                    f'reset_parameters() of module "{path}" raised {error!r}. It is called for '
                    "the dense tensors on the meta device, and cannot reach a table's weight."
                ) from error
            for tensor, values in kept:
                tensor.copy_(values)


def dense_digest(root: nn.Module) -> int:
    """For ranks to compare before they broadcast: Gloo aborts the process if sizes differ."""
    forms = [
        (tensor.shape, tensor.dtype, tensor.requires_grad, tensor.device.type)
        for tensor in _tensors(root).values()
    ]
    return zlib.crc32(repr(forms).encode())


def refuse_thawed(frozen: Mapping[str, nn.Parameter]) -> None:
    """DDP never averages what was frozen when it was built, so the ranks would drift apart."""
    for name, parameter in frozen.items():
        if parameter.requires_grad:
            raise ConfigError(
                f'the dense parameter "{name}" was frozen when the model was sharded, so the ranks '
                "cannot average its gradient. Freeze it after sharding instead, with "
                'ddp_kwargs={"find_unused_parameters": True}.'
            )


def broadcast(tensors: Iterable[torch.Tensor], group: dist.ProcessGroup, source: int) -> None:
    for tensor in tensors:
        values = tensor.detach().contiguous()
        # As bytes, since Gloo lacks some types.
        carrier = group_for(group, values.device)
        dist.broadcast(_bytes(values), dist.get_global_rank(group, source), carrier)
        tensor.detach().copy_(values)


def replicate(
    root: nn.Module, group: dist.ProcessGroup, options: Mapping[str, Any]
) -> DistributedDataParallel | None:
    """Collective. Gives every rank rank 0's dense part, under DDP if any of it trains."""
    trains = any(parameter.requires_grad for parameter in root.parameters())
    broadcast((*root.buffers(), *(() if trains else root.parameters())), group, 0)
    if not trains:
        return None
    names = ("forward_sync_buffers", "broadcast_buffers")  # The newer name first.
    known = inspect.signature(DistributedDataParallel).parameters
    if options.keys().isdisjoint(names):
        options = {**options, next(name for name in names if name in known): False}
    carrier = group_for(group, next(root.parameters()).device)
    return DistributedDataParallel(root, process_group=carrier, **options)
