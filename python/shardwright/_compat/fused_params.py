"""The optimizer of a table, from a sharder's `fused_params` and from TorchRec's classes."""

import inspect
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch.optim import SGD, Adagrad, Adam

from shardwright._errors import ConfigError
from shardwright._modules.optimizers import RowWiseAdagrad, fused_options, recorded_optimizer


class EmbOptimType(Enum):
    """Those of FBGEMM's that tables can run. A sharder takes FBGEMM's own members too."""

    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"


_BY_MEMBER = {"SGD": SGD, "ADAM": Adam, "ADAGRAD": Adagrad, "ROWWISE_ADAGRAD": RowWiseAdagrad}
_BY_CLASS_NAME = {
    "torchrec.optim.rowwise_adagrad.RowWiseAdagrad": RowWiseAdagrad,
    "torchrec.optim.optimizers.SGD": SGD,
    "torchrec.optim.optimizers.Adagrad": Adagrad,
    "torchrec.optim.optimizers.Adam": Adam,
}
_KEYS = ("optimizer", "learning_rate", "eps", "beta1", "beta2", "weight_decay")
# FBGEMM's, so that a script that leaves them out trains as it did.
_DEFAULTS = {"optimizer": SGD, "learning_rate": 0.01, "eps": 1e-8}
_BETAS = {"beta1": 0.9, "beta2": 0.999}


def checked(fused_params: object) -> dict[str, Any]:
    if not isinstance(fused_params, Mapping):
        raise ConfigError(f"fused_params={fused_params!r} must be a dict.")
    if unknown := [key for key in fused_params if key not in _KEYS]:
        raise ConfigError(
            f"fused_params has {unknown[0]!r}, which is not supported. The keys are "
            f"{', '.join(_KEYS)}."
        )
    _options(_DEFAULTS | dict(fused_params), {})
    return dict(fused_params)


def table_options(weight: torch.Tensor, fused_params: Mapping[str, Any]) -> dict[str, Any] | None:
    """An optimizer set on the weight comes first. `fused_params` fills in what it leaves out."""
    if (recorded := recorded_optimizer(weight)) is None:
        return _options({**_DEFAULTS, **fused_params}, {}) if fused_params else None
    optimizer, kwargs = recorded
    # TorchRec passes these on to FBGEMM, so its users give them FBGEMM's names.
    renamed = {key: kwargs[key] for key in ("learning_rate", *_BETAS) if key in kwargs}
    rest = {key: value for key, value in kwargs.items() if key not in renamed}
    return _options({**fused_params, **renamed, "optimizer": optimizer}, rest)


def _options(fused_params: Mapping[str, Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    optimizer = _our_class(fused_params["optimizer"])
    fused_options(optimizer, {})
    given = {key: fused_params[key] for key in ("eps", "weight_decay") if key in fused_params}
    if "learning_rate" in fused_params:
        given["lr"] = fused_params["learning_rate"]
    if not fused_params.keys().isdisjoint(_BETAS):
        given["betas"] = tuple(fused_params.get(key, default) for key, default in _BETAS.items())
    # Scripts give eps and the betas whatever the optimizer. Where it has none, they change nothing.
    known = inspect.signature(optimizer).parameters
    return fused_options(optimizer, {**{k: v for k, v in given.items() if k in known}, **kwargs})


def _our_class(optimizer: Any) -> Any:
    if isinstance(optimizer, Enum):
        if optimizer.name not in EmbOptimType.__members__:
            raise ConfigError(
                f"tables cannot be updated by {optimizer.name}. Pass one of "
                f"{', '.join(EmbOptimType.__members__)}."
            )
        return _BY_MEMBER[optimizer.name.removeprefix("EXACT_")]
    if not isinstance(optimizer, type):
        raise ConfigError(f"optimizer={optimizer!r} must be a class or an EmbOptimType.")
    return _BY_CLASS_NAME.get(f"{optimizer.__module__}.{optimizer.__name__}", optimizer)
