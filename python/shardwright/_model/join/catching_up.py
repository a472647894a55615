"""What ranks that were idle take from one that was not: the state of all that steps by itself."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardwright._errors import ConfigError
from shardwright._sharded.composite_optimizer import CompositeOptimizer, innermost


def unwrapped(stateful: Sequence[object]) -> list[object]:
    """Checked, with each scheduler's optimizer, and with a combined optimizer's parts for it."""
    found: list[object] = []
    for item in stateful:
        usable = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
        if not usable or isinstance(item, nn.Module):
            raise ConfigError(
                f"join() takes optimizers, schedulers and scalers, not a {type(item).__name__}."
            )
        found += innermost(item) if isinstance(item, Optimizer) else [item]
        found += _scheduled_by(item)
    return list({id(item): item for item in found}.values())


def _scheduled_by(item: object) -> list[Optimizer]:
    """A scheduler's state lacks the learning rate in force, which is in these."""
    optimizer = getattr(item, "optimizer", None)
    return innermost(optimizer) if isinstance(optimizer, Optimizer) else []


def state_of(item: Any) -> Any:
    if not isinstance(item, Optimizer):
        return item.state_dict()
    # Not its state dict, which for `fused_optimizer` has this rank's tiles.
    settings = [{k: v for k, v in group.items() if k != "params"} for group in item.param_groups]
    return settings, [item.state.get(parameter) for parameter in _parameters(item)]


def restore(item: Any, state: Any) -> None:
    if not isinstance(item, Optimizer):
        item.load_state_dict(state)
        return
    for group, settings in zip(item.param_groups, state[0], strict=True):
        group.update(settings)
    for parameter, values in zip(_parameters(item), state[1], strict=True):
        if values is not None:
            item.state[parameter] = values


def to_bytes(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def from_bytes(data: bytes, device: torch.device) -> Any:
    """From another rank of this job. What was on its GPU goes to this rank's."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


@contextmanager
def finding_forgotten(
    dense: Iterable[nn.Parameter], stateful: Sequence[object]
) -> Iterator[set[str]]:
    """Names the dense part's optimizers and schedulers that need `join()`, but were not given."""
    given = (_parameters(item) for item in stateful if isinstance(item, Optimizer))
    scheduled = (_parameters(part) for item in stateful for part in _scheduled_by(item))
    every = set(dense)
    others, unscheduled = every.difference(*given), every.difference(*scheduled)
    first_rates: dict[int, float] = {}
    found: set[str] = set()

    def after_step(optimizer: Optimizer, *_: object) -> None:
        if isinstance(optimizer, CompositeOptimizer):  # Its parts come here too.
            return
        if any(state and parameter in others for parameter, state in optimizer.state.items()):
            found.add(type(optimizer).__name__)
        for group in optimizer.param_groups:
            # A scheduler leaves this key. One that steps between epochs needs no catching up.
            if "initial_lr" in group and not unscheduled.isdisjoint(group["params"]):
                rate = float(group["lr"])
                if first_rates.setdefault(id(group), rate) != rate:
                    found.add("scheduler")

    with register_optimizer_step_post_hook(after_step):
        yield found


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
