"""`Module.requires_grad_` reaches only parameters, which sharded tables are not."""

import weakref
from typing import Any

from torch import nn

from shardwright._errors import ShardwrightError
from shardwright._sharded.collections import ShardedCollection, _Table, set_tables_trainable


def extend_requires_grad(root: nn.Module) -> None:
    """Makes that method reach the tables, on every module that holds some at any depth."""
    with_their_own = ShardedCollection, _Table
    for module in root.modules():
        holds_tables = any(isinstance(inner, with_their_own) for inner in module.modules())
        if holds_tables and not isinstance(module, with_their_own):
            vars(module)["requires_grad_"] = _RequiresGrad(module)


class _RequiresGrad:
    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # Tiles should not wait for the cycle collector.

    def __call__(self, requires_grad: bool = True) -> nn.Module:
        if (module := self._module()) is None:
            raise ShardwrightError("the module is gone. Keep it in a variable for requires_grad_.")
        set_tables_trainable(module, requires_grad)
        return type(module).requires_grad_(module, requires_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a copy of the module gets one of its own."""
        return type(self), (self._module(),)
