"""The tables' optimizer as a `torch.optim.Optimizer`. The engine takes its steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright import _core
from shardwright._errors import ConfigError, ShardwrightError
from shardwright._sharded.arrays import TableArray
from shardwright._sharded.declarations import TableDeclaration
from shardwright._sharded.deferred import DeferredUpdate

TableStates = dict[str, dict[str, torch.Tensor]]
"""By the key of a table's weight, then by `torch.optim`'s name."""


def refuse_scaler(optimizer: Optimizer) -> None:
    """For `step`. `GradScaler` first sets these on an optimizer that claims to support it."""
    if vars(optimizer).pop("found_inf", None) is not None:
        del vars(optimizer)["grad_scale"]
        raise ShardwrightError(
            "GradScaler needs DistributedModelParallel(..., defer_update=True). Without it, "
            "backward() has already updated the tables with the scaled gradients."
        )


class FusedOptimizer(Optimizer):
    """One param group for each table, the same on every rank. Each update reads it anew."""

    _deferred: DeferredUpdate | None = None

    def __init__(
        self,
        core: _core.Engine,
        tables: Sequence[TableDeclaration],
        arrays: Sequence[Sequence[TableArray]],
    ) -> None:
        options = [table.options for table in tables] or [{}]
        shared = {key: value for key, value in options[0].items() if all(key in o for o in options)}
        # PyTorch refuses an optimizer with no parameters, which a model with no tables has.
        super().__init__([{"params": []}], shared)
        # A group's one parameter stands for the table, and says if it is frozen.
        self.param_groups = [
            {"params": [table.handle], "name": table.key, **table.options} for table in tables
        ]
        self._core, self._sealed = core, True
        self._keys = [table.weight_key for table in tables]
        self._arrays = [[array for array in table if array.is_state] for table in arrays]
        # Or a scheduler warns that step() was not called, which no user needs to do.
        self._opt_called = True

    def _updates_in_backward(self) -> bool:
        tables = (group["params"][0] for group in self.param_groups)
        return self._deferred is None and any(table.requires_grad for table in tables)

    _step_supports_amp_scaling = property(_updates_in_backward)  # So that `step` can refuse.

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """With `defer_update=True`, collective: updates the tables and uses their gradients up.

        Otherwise it only calls `closure`, since each backward pass ends with an update.
        """
        refuse_scaler(self)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._deferred is not None:
            self._deferred.step(self.param_groups)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the tables' gradients, which they keep only with `defer_update=True`."""
        if self._deferred is not None:
            self._deferred.zero_grad()
        # PyTorch's state dict helpers first take a step on gradients of their own making. They
        # would go on to a bare KeyError, since tables are not among the model's parameters.
        if planted := [p for g in self.param_groups for p in g["params"] if p.grad is not None]:
            for handle in planted:
                handle.grad = None
            raise ShardwrightError(
                "fused_optimizer was given gradients, as by get_state_dict or set_state_dict of "
                "torch.distributed.checkpoint, which cannot take it. Give those the dense "
                "optimizer only, and use fused_optimizer.state_dict() and load_state_dict()."
            )

    def _settings(self) -> tuple[Any, ...]:
        """All that a rank's training loop may have changed here, for an idle rank to take."""
        groups = [{**g, "params": g["params"][0].requires_grad} for g in self.param_groups]
        return groups, self._deferred and (self._deferred.norms, self._deferred.stand_ins())

    def _adopt(self, settings: tuple[Any, ...]) -> None:
        for group, given in zip(self.param_groups, settings[0], strict=True):
            group["params"][0].requires_grad = given["params"]
            group.update(given, params=group["params"])
        if self._deferred is not None and settings[1] is not None:
            self._deferred.adopt(*settings[1])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_sealed"):
            raise ConfigError("fused_optimizer updates tables only. Use another for the rest.")

    def state_dict(self) -> dict[str, Any]:
        """No collective. State is a `ShardedTable` that aliases this rank's tiles."""
        groups = zip(self.param_groups, self._keys, strict=True)
        return {
            "state": self._table_states(TableArray.sharded),
            "param_groups": [{**group, "params": [key]} for group, key in groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes sharded or whole tensors."""
        saved = {group["params"][0]: group for group in state_dict["param_groups"]}
        for key, group in zip(self._keys, self.param_groups, strict=True):
            found = saved.get(key, {}).get("optimizer")
            if found != group["optimizer"]:
                raise ShardwrightError(
                    f'"{key}" is updated by {group["optimizer"]}, but the state dict has {found}.'
                )
        self._check_table_states(state_dict["state"])
        self._load_table_states(state_dict["state"])
        for key, group in zip(self._keys, self.param_groups, strict=True):
            group.update(saved[key], params=group["params"], name=group["name"])

    def _table_states(self, read: Callable[[TableArray], Any]) -> TableStates:
        return {
            key: {
                "step": torch.tensor(self._core.step(table), device="cpu"),
                **{array.name: read(array) for array in arrays},
            }
            for table, (key, arrays) in enumerate(zip(self._keys, self._arrays, strict=True))
        }

    def _check_table_states(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        if unknown := sorted(states.keys() - set(self._keys)):
            raise ShardwrightError(f'the optimizer state has "{unknown[0]}", which is not a table.')
        for key, arrays in zip(self._keys, self._arrays, strict=True):
            state = states.get(key, {})
            # torch.optim.SGD has no state, not even a step.
            wanted = {"step", *(array.name for array in arrays)} if arrays or state else set()
            if set(state) != wanted:
                raise ShardwrightError(
                    f'the optimizer state of "{key}" has {sorted(state)}, but its optimizer needs '
                    f"{sorted(wanted)}."
                )
            if not float(step := state.get("step", 0)).is_integer() or step < 0:
                raise ShardwrightError(f'the step of "{key}" is {step}, which is not a count.')
            for array in arrays:
                array.check(state[array.name], f"{key}.{array.name}")

    def _load_table_states(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        """They must have passed `_check_table_states`."""
        for table, (key, arrays) in enumerate(zip(self._keys, self._arrays, strict=True)):
            for array in arrays:
                array.load(states[key][array.name])
            self._core.set_step(table, int(states.get(key, {}).get("step", 0)))
