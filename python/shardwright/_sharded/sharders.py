"""A sharder turns one type of module into its sharded form, and hears when its tables move."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwright._layout import Layout
from shardwright._modules.base import _Collection
from shardwright._modules.optimizers import recorded_options
from shardwright._sharded.collections import ShardedCollection, sharded_collection


class Sharder:
    """Knows our own collections. The public sharders add other modules by the private methods."""

    module_type: type[nn.Module]

    def shard(
        self,
        module: nn.Module,
        params: Mapping[str, Layout],
        env: Any = None,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> nn.Module:
        """The module to put in place of `module`. `params` has the layouts of its tables.

        An override calls this one, and may change or wrap what it returns.
        """
        return self._with_sharded_collections(module)

    def reshard(self, module: nn.Module, plan: Mapping[str, Layout]) -> None:
        """Called on every rank after tables of `module` have moved, with all of their layouts."""

    def _module_types(self) -> list[type]:
        return [self.module_type]

    def _excludes(self, module: nn.Module) -> bool:
        return False

    def _as_collection(self, module: nn.Module, path: str) -> _Collection[Any] | None:
        """What declares the module's own tables, if it has any."""
        return module if isinstance(module, _Collection) else None

    def _sharded(self, module: nn.Module) -> nn.Module:
        """The sharded copy of a module that has tables of its own. Any other stays as it is."""
        return sharded_collection(module) if isinstance(module, _Collection) else module

    def _table_options(self, weight: torch.Tensor) -> dict[str, Any] | None:
        """The param group of the optimizer that the user chose for a table."""
        return recorded_options(weight)

    def _with_sharded_collections(self, module: nn.Module) -> nn.Module:
        if not isinstance(module, ShardedCollection):
            module = self._sharded(module)
        for name, child in module._modules.items():
            if child is not None:
                module._modules[name] = self._with_sharded_collections(child)
        return module


def sharder_for(module_type: type, sharders: list[Sharder]) -> Sharder | None:
    """The first of those whose type is the nearest base of the given one."""
    types = [(sharder, sharder._module_types()) for sharder in sharders]
    return next((s for base in module_type.__mro__ for s, taken in types if base in taken), None)
