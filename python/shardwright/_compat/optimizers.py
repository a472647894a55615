"""TorchRec's optimizer wrappers, as real optimizers that share their parts' groups and state."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright._errors import ConfigError
from shardwright._sharded.composite_optimizer import CompositeOptimizer, innermost
from shardwright._sharded.declarations import join
from shardwright._sharded.fused_optimizer import FusedOptimizer, refuse_scaler


def in_backward_optimizer_filter(
    named_parameters: Iterable[tuple[str, nn.Parameter]], include: bool = False
) -> Iterator[tuple[str, nn.Parameter]]:
    """Those with no optimizer in backward, or with `include` those that have one."""
    return (pair for pair in named_parameters if hasattr(pair[1], "_optimizer_classes") == include)


class _Wrapper(CompositeOptimizer):
    """It reads groups and state from its parts each time, since a load replaces theirs."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self._parts = parts
        # Schedulers look here to see whether every group has a momentum.
        shared = {k: v for k, v in parts[0].defaults.items() if all(k in p.defaults for p in parts)}
        # Not Optimizer.__init__, which would make groups of its own. This sets up the hooks.
        self.__setstate__({"defaults": shared})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self._parts for group in part.param_groups]

    @property
    def state(self) -> Mapping[torch.Tensor, Any]:  # type: ignore[override]
        states = [part.state for part in self._parts]
        # Plain copies: a part's own dict would answer for any parameter.
        return states[0] if len(states) == 1 else dict(ChainMap(*map(dict, states)))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self._parts:
            part.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError(f"a {type(self).__name__} takes no more groups. Build a new one.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "step"}

    def _dense_part(self) -> Optimizer | None:
        """For `save` and `load`, in which the tables' optimizer goes with the tables."""
        unwrapped = (p._dense_part() if isinstance(p, _Wrapper) else p for p in self._parts)
        dense = [p for p in unwrapped if p is not None and not isinstance(p, FusedOptimizer)]
        return CombinedOptimizer(dense) if len(dense) > 1 else next(iter(dense), None)


class KeyedOptimizerWrapper(_Wrapper):
    """The optimizer that `optim_factory` makes of `params`, with their names in its state dict."""

    def __init__(
        self, params: Mapping[str, torch.Tensor], optim_factory: Callable[[Any], Optimizer]
    ) -> None:
        if not isinstance(params, Mapping):
            raise ConfigError("params must be a dict, such as dict(model.named_parameters()).")
        self.params = dict(params)
        # PyTorch refuses an empty list, which is all that a model of tables alone has.
        super().__init__([optim_factory(list(params.values()) or [{"params": []}])])
        if {id(p) for g in self.param_groups for p in g["params"]} - set(map(id, params.values())):
            raise ConfigError("optim_factory gave its optimizer a parameter that params lacks.")

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        return self._parts[0].step(closure)

    def state_dict(self) -> dict[str, Any]:
        names = {id(parameter): name for name, parameter in self.params.items()}
        in_order = [names[id(p)] for group in self.param_groups for p in group["params"]]
        return _relabelled(self._parts[0].state_dict(), lambda position: in_order[position])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Pairs parameters by name. With no `param_groups`, as from TorchRec, the groups stay."""
        own = self.state_dict()["param_groups"]
        saved = state_dict.get("param_groups", own)
        names = [set(group["params"]) for group in own]
        unknown = state_dict["state"].keys() - self.params.keys()
        if unknown or names != [set(group["params"]) for group in saved]:
            found = {name for group in saved for name in group["params"]} | unknown
            odd = sorted(map(str, found ^ set().union(*names)))
            raise ConfigError(
                f"the state dict has other parameters or groups than the optimizer: {odd[:5]}."
            )
        groups = [{**s, "params": group["params"]} for s, group in zip(saved, own, strict=True)]
        self._parts[0].load_state_dict({"state": state_dict["state"], "param_groups": groups})


class CombinedOptimizer(_Wrapper):
    """Several optimizers as one, for a training loop or a scheduler.

    Each of `optims` is an optimizer, or `(prefix, optimizer)` to prefix its keys in state dicts.
    """

    def __init__(self, optims: Iterable[Optimizer | tuple[str, Optimizer]]) -> None:
        self.optimizers = [each if isinstance(each, tuple) else ("", each) for each in optims]
        parts = [part for _, part in self.optimizers]
        if not parts or not all(isinstance(part, Optimizer) for part in parts):
            raise ConfigError("CombinedOptimizer takes a list of one or more optimizers.")
        super().__init__(parts)
        owners = Counter(id(p) for group in self.param_groups for p in group["params"])
        if max(owners.values(), default=1) > 1:
            raise ConfigError("two of the optimizers share a parameter, so would step it twice.")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """So that `step` can refuse."""
        parts = innermost(self)
        return any(isinstance(p, FusedOptimizer) and p._updates_in_backward() for p in parts)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        refuse_scaler(self)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for part in self._parts:
            part.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The parts' states and groups, in one dict."""
        states = [
            _relabelled(part.state_dict(), self._labeller(index))
            for index, part in enumerate(self._parts)
        ]
        groups = [group for state in states for group in state["param_groups"]]
        for label, uses in Counter(label for g in groups for label in g["params"]).most_common(1):
            if uses > 1:
                raise ConfigError(f'two of the optimizers have "{label}". Give them prefixes.')
        merged = {label: each for state in states for label, each in state["state"].items()}
        return {"state": merged, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (found := len(state_dict.get("param_groups", ()))) != len(self.param_groups):
            raise ConfigError(
                f"the state dict has {found} param groups, but the optimizers have "
                f"{len(self.param_groups)}."
            )
        saved = iter(state_dict["param_groups"])
        for prefix, part in self.optimizers:
            groups = list(islice(saved, len(part.param_groups)))
            start = f"{prefix}." if prefix else ""
            labels = {old: str(old).removeprefix(start) for g in groups for old in g["params"]}
            state = {old: each for old, each in state_dict["state"].items() if old in labels}
            own = _relabelled({"state": state, "param_groups": groups}, labels.__getitem__)
            part.load_state_dict(own)

    def _labeller(self, index: int) -> Callable[[Any], str]:
        prefix = self.optimizers[index][0]
        # PyTorch's optimizers all count their parameters from 0.
        return lambda own: join(prefix, own if isinstance(own, str) else f"{index}.{own}")


def _relabelled(state_dict: Mapping[str, Any], label: Callable[[Any], str]) -> dict[str, Any]:
    return {
        "state": {label(key): state for key, state in state_dict["state"].items()},
        "param_groups": [
            {**group, "params": list(map(label, group["params"]))}
            for group in state_dict["param_groups"]
        ],
    }
