"""The dense weights and their optimizer: what is saved of them, and whether it fits a model."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright._errors import CheckpointError
from shardwright._sharded.fused_optimizer import FusedOptimizer
from shardwright._tensors.sharded_table import ShardedTable

Tolerate = Callable[[str, str], None]
"""Takes a difference from the checkpoint, and what comes of it. It raises in a strict load."""


def stored_key(key: str) -> str:
    """Without the name of `torch.compile`'s wrapper, which the next job may not have."""
    return ".".join(word for word in key.split(".") if word != "_orig_mod")


def dense_weights(module: nn.Module) -> dict[str, Any]:
    return {stored_key(key): value for key, value in _dense_state(module).items()}


def _dense_state(module: nn.Module) -> "OrderedDict[str, Any]":
    state = module.state_dict()
    for key in [key for key, value in state.items() if isinstance(value, ShardedTable)]:
        del state[key]
    return state  # type: ignore[return-value]  # It is one, with the modules' versions attached.


def fit_dense(module: nn.Module, saved: dict[str, Any], tolerate: Tolerate) -> dict[str, Any]:
    """The part of the saved weights that the module can load."""
    state = _dense_state(module)
    own_keys = {stored_key(key): key for key in state}
    for key in [key for key in saved if key not in own_keys]:
        tolerate(f'has "{key}", which the model lacks', "it is skipped")
    for key, own_key in own_keys.items():
        present = state[own_key]
        if key not in saved:
            difference = f'has no "{key}"'
        elif nn.parameter.is_lazy(present) or _shape(saved[key]) == _shape(present):
            state[own_key] = saved[key]
            continue
        else:
            difference = f'has "{key}" as {_shape(saved[key])}, but the model as {_shape(present)}'
        tolerate(difference, "it keeps its values")
        del state[own_key]
    return state


def _shape(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def dense_optimizer(optimizer: object) -> Optimizer | None:
    if (unwrap := getattr(optimizer, "_dense_part", None)) is not None:  # One made of others.
        optimizer = unwrap()
    if optimizer is None or isinstance(optimizer, FusedOptimizer):  # It goes with the tables.
        return None
    if not isinstance(optimizer, Optimizer):
        raise CheckpointError(
            f"optimizer must be one torch.optim.Optimizer, not a {type(optimizer).__name__}. "
            "The state_dict() of another fits in extra."
        )
    return optimizer


def optimizer_state(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Its state dict, with each parameter's name and shape in place of a position."""
    state, parameters = optimizer.state_dict(), _parameters(module, optimizer)
    positions = [position for group in state["param_groups"] for position in group["params"]]
    names = dict(zip(positions, parameters, strict=True))
    return {
        "class": type(optimizer).__name__,
        "shapes": {name: list(parameter.shape) for name, parameter in parameters.items()},
        "state": {names.get(position, position): each for position, each in state["state"].items()},
        "param_groups": [
            {**group, "params": [names[position] for position in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def fit_optimizer(
    module: nn.Module, optimizer: Optimizer, saved: dict[str, Any] | None, tolerate: Tolerate
) -> dict[str, Any] | None:
    """A state dict for the optimizer, from as much of `optimizer_state` as fits it."""
    kind = type(optimizer).__name__
    if saved is None or saved["class"] != kind:
        found = "no dense optimizer" if saved is None else f"the dense optimizer {saved['class']}"
        tolerate(f"has {found}, but the load was given {kind}", "that keeps its state")
        return None
    fitted = optimizer_state(module, optimizer)
    for name, shape in fitted["shapes"].items():
        if saved["shapes"].get(name) != shape:
            tolerate(f'has no optimizer state for "{name}" of shape {shape}', "it keeps its own")
        elif name in saved["state"]:
            fitted["state"][name] = saved["state"][name]
        else:
            fitted["state"].pop(name, None)
    ours, theirs = ([set(g["params"]) for g in each["param_groups"]] for each in (fitted, saved))
    paired = len(ours) == len(theirs)
    if ours != theirs:
        outcome = "groups are paired in order" if paired else "the groups keep their settings"
        tolerate("has a dense optimizer whose param groups hold other parameters", outcome)
    if paired:
        for group, settings in zip(fitted["param_groups"], saved["param_groups"], strict=True):
            group.update({k: v for k, v in settings.items() if k not in ("params", "param_names")})
    # Parameters are paired with these labels in order, whatever they are.
    return {"state": fitted["state"], "param_groups": fitted["param_groups"]}


def _parameters(module: nn.Module, optimizer: Optimizer) -> dict[str, torch.Tensor]:
    """The optimizer's, in its order. Those outside the model go by their order among themselves."""
    names = {id(parameter): stored_key(name) for name, parameter in module.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    outside = [parameter for parameter in parameters if id(parameter) not in names]
    names |= {id(parameter): f"#{index}" for index, parameter in enumerate(outside)}
    return {names[id(parameter)]: parameter for parameter in parameters}
