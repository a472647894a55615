"""The optimizers that a sharded table can run inside backward, and how a user chooses one."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch.optim import SGD, Adagrad, Adam, Optimizer
from torch.optim.optimizer import ParamsT

from shardwright._errors import ConfigError


class RowWiseAdagrad(Optimizer):
    """Adagrad with one accumulator for each row of a table.

    A step is `sum += mean(g²)`, then `w -= lr · g / (√sum + eps)`. The options mean what they do in
    `torch.optim.Adagrad`. A sparse gradient updates and decays only the rows that it names.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
        }
        super().__init__(params, {name: _checked(name, value) for name, value in defaults.items()})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for table in param_group["params"]:
            if table.ndim != 2:
                self.param_groups.pop()
                raise ConfigError(
                    f"RowWiseAdagrad updates tables, but a parameter has the shape "
                    f"{tuple(table.shape)}. Give that one to another optimizer."
                )
        for table in param_group["params"]:
            initial = param_group["initial_accumulator_value"]
            self.state[table] = {
                "step": torch.zeros((), dtype=torch.float32, device="cpu"),
                "sum": table.new_full(table.shape[:1], initial, dtype=_arithmetic_dtype(table)),
            }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # PyTorch would round the sums to each table's type, in which small ones vanish.
        steps = {key: {"step": state["step"].clone()} for key, state in state_dict["state"].items()}
        super().load_state_dict({**state_dict, "state": steps})
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for table, key in zip(group["params"], saved["params"], strict=True):
                sums = state_dict["state"][key]["sum"]
                self.state[table]["sum"] = sums.to(
                    table.device, _arithmetic_dtype(table), copy=True
                )

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                for table in group["params"]:
                    if table.grad is not None:
                        self._update(table, table.grad, group)
        return loss

    def _update(self, table: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[table]
        rows: torch.Tensor | slice = slice(None)
        gradient = gradient.to(state["sum"].dtype)
        if gradient.is_sparse:
            if gradient.sparse_dim() != 1:
                gradient = gradient.to_dense().to_sparse(1)
            gradient = gradient.coalesce()
            rows, gradient = gradient.indices()[0], gradient.values()
        weights = table[rows].to(gradient.dtype)
        if group["maximize"]:
            gradient = -gradient
        if group["weight_decay"]:
            gradient = gradient.add(weights, alpha=group["weight_decay"])
        lr = group["lr"] / (1 + float(state["step"]) * group["lr_decay"])
        state["step"] += 1
        state["sum"][rows] += gradient.square().mean(dim=1)
        divisor = state["sum"][rows].sqrt().add(group["eps"]).unsqueeze(1)
        table[rows] = weights.addcdiv(gradient, divisor, value=-lr).to(table.dtype)


def _arithmetic_dtype(table: torch.Tensor) -> torch.dtype:
    return torch.promote_types(table.dtype, torch.float32)


_COMMON_OPTIONS = ("lr", "weight_decay", "maximize")
_ADAGRAD_OPTIONS = (*_COMMON_OPTIONS, "eps", "lr_decay", "initial_accumulator_value")
# Each optimizer's name in the kernels, and the options that they honour.
_FUSED: dict[type[Optimizer], tuple[str, tuple[str, ...]]] = {
    SGD: ("sgd", _COMMON_OPTIONS),
    Adagrad: ("adagrad", _ADAGRAD_OPTIONS),
    RowWiseAdagrad: ("rowwise_adagrad", _ADAGRAD_OPTIONS),
    Adam: ("adam", (*_COMMON_OPTIONS, "eps", "betas")),
}
# These cannot change a result: they pick an implementation, or act only through momentum.
_HARMLESS_OPTIONS = ("foreach", "fused", "capturable", "dampening")


def apply_optimizer_in_backward(
    optimizer_class: type[Optimizer],
    params: Iterable[torch.Tensor],
    optimizer_kwargs: Mapping[str, Any],
) -> None:
    """Chooses the optimizer that updates the tables in `params` once they are sharded.

    Call it before `DistributedModelParallel`. It only records the choice, so an unsharded module
    is not updated. `optimizer_class` is `torch.optim.SGD`, `Adagrad`, `Adam` or `RowWiseAdagrad`.
    """
    fused_options(optimizer_class, optimizer_kwargs)
    if isinstance(params, torch.Tensor):
        raise ConfigError("params is one tensor. Pass a list of parameters, such as [weight].")
    parameters = list(dict.fromkeys(params))
    for parameter in parameters:
        if not isinstance(parameter, torch.Tensor):
            raise ConfigError(
                f"params holds a {type(parameter).__name__}. Pass a collection's parameters()."
            )
    if not parameters or any(getattr(p, "_shardwright_sharded", False) for p in parameters):
        found = "a table that is already sharded" if parameters else "no parameters"
        raise ConfigError(
            f"apply_optimizer_in_backward was given {found}. It must be called before sharding, "
            "with a collection's parameters()."
        )
    for parameter in parameters:
        vars(parameter).setdefault("_optimizer_classes", []).append(optimizer_class)
        vars(parameter).setdefault("_optimizer_kwargs", []).append(dict(optimizer_kwargs))


def recorded_options(parameter: torch.Tensor) -> dict[str, Any] | None:
    """The `fused_options` of the optimizer chosen for a parameter, by our function or PyTorch's."""
    recorded = recorded_optimizer(parameter)
    return None if recorded is None else fused_options(*recorded)


def recorded_optimizer(parameter: torch.Tensor) -> tuple[type[Optimizer], dict[str, Any]] | None:
    classes = getattr(parameter, "_optimizer_classes", [])
    if not classes:
        return None
    if len(classes) > 1:
        raise ConfigError(
            f"a table has {len(classes)} optimizers ({', '.join(c.__name__ for c in classes)}). "
            "Call apply_optimizer_in_backward once for each table."
        )
    return classes[0], vars(parameter)["_optimizer_kwargs"][0]


def fused_options(optimizer_class: type[Optimizer], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A param group for the kernels: the optimizer's name, and each option that they honour."""
    # A subclass does not count, since its step may be anything. AdamW is one.
    if optimizer_class not in _FUSED:
        raise ConfigError(
            f"tables cannot be updated by {optimizer_class!r}. Pass one of the classes "
            "torch.optim.SGD, torch.optim.Adagrad, torch.optim.Adam and shardwright.RowWiseAdagrad."
        )
    if not isinstance(kwargs, Mapping):
        raise ConfigError(f'optimizer_kwargs is {kwargs!r}. Pass a dict, such as {{"lr": 0.01}}.')
    name, honoured = _FUSED[optimizer_class]
    arguments = inspect.signature(optimizer_class).parameters
    defaults = {option: arguments[option].default for option in arguments if option != "params"}
    advice = f"The options for tables are {', '.join(honoured)}."
    for option, value in kwargs.items():
        if option not in defaults:
            raise ConfigError(f"{optimizer_class.__name__} has no option {option!r}. {advice}")
        if option not in (*honoured, *_HARMLESS_OPTIONS) and value != defaults[option]:
            raise ConfigError(
                f"{optimizer_class.__name__} with {option}={value!r} is not supported. {advice}"
            )
    chosen = {option: _checked(option, kwargs.get(option, defaults[option])) for option in honoured}
    return {"optimizer": name, **chosen}


def _checked(option: str, value: Any) -> Any:
    """An option's value in plain Python types."""
    if option == "maximize":
        if value not in (False, True):
            raise ConfigError(f"maximize={value!r} must be True or False.")
        return bool(value)
    if option == "betas":
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise ConfigError(f"betas={value!r} must be a pair of numbers.")
        return tuple(_number(f"betas[{i}]", beta, below=1) for i, beta in enumerate(value))
    return _number(option, value, below=math.inf)


def _number(option: str, value: Any, below: float) -> float:
    number = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not isinstance(number, Real) or not 0 <= float(number) < below:
        raise ConfigError(f"{option}={value!r} must be a number in [0, {below}).")
    return float(number)
