"""A sharder turns one type of module into its sharded form, and hears when its tables move."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwright._layout import Layout
from shardwright._modules.base import _Collection
from shardwright._modules.collections import EmbeddingBagCollection, EmbeddingCollection
from shardwright._sharded.collections import ShardedCollection, sharded_copy


class ModuleSharder:
    """A subclass sets `module_type`: a collection, a subclass of one, or a module holding some."""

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
        return _with_sharded_collections(module)

    def reshard(self, module: nn.Module, plan: Mapping[str, Layout]) -> None:
        """Called on every rank after tables of `module` have moved, with all of their layouts."""


class EmbeddingBagCollectionSharder(ModuleSharder):
    module_type = EmbeddingBagCollection


class EmbeddingCollectionSharder(ModuleSharder):
    module_type = EmbeddingCollection


def sharder_for(module_type: type, sharders: list[ModuleSharder]) -> ModuleSharder | None:
    """The first of those whose type is the nearest base of the given one."""
    matches = (s for base in module_type.__mro__ for s in sharders if s.module_type is base)
    return next(matches, None)


def _with_sharded_collections(module: nn.Module) -> nn.Module:
    if isinstance(module, _Collection) and not isinstance(module, ShardedCollection):
        module = sharded_copy(module)
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = _with_sharded_collections(child)
    return module
