"""The sharders that users name."""

from collections.abc import Iterable, Mapping
from types import GenericAlias
from typing import Any

import torch
from torch import nn

from shardwright._compat import layers, torchrec
from shardwright._compat.fused_params import checked, table_options
from shardwright._errors import ConfigError
from shardwright._modules.base import _Collection
from shardwright._modules.collections import EmbeddingBagCollection, EmbeddingCollection
from shardwright._sharded.sharders import Sharder


class ModuleSharder(Sharder):
    """A subclass sets `module_type`: a collection, a subclass of one, or a module holding some.

    `fused_params` chooses the optimizer of its tables, with the keys `optimizer`, `learning_rate`,
    `eps`, `beta1`, `beta2` and `weight_decay`. What `apply_optimizer_in_backward` says comes first.
    """

    fused_params: Mapping[str, Any] | None = None

    def __init__(
        self, fused_params: Mapping[str, Any] | None = None, qcomm_codecs_registry: None = None
    ) -> None:
        if qcomm_codecs_registry:
            raise ConfigError(
                "qcomm_codecs_registry is not supported. To send rounded rows, give "
                "DistributedModelParallel wire_dtype=torch.bfloat16."
            )
        if fused_params is not None:
            self.fused_params = checked(fused_params)

    def __class_getitem__(cls, module_type: Any) -> GenericAlias:
        """TorchRec's is generic, and scripts write `ModuleSharder[nn.Module]`."""
        return GenericAlias(cls, module_type)

    def _module_types(self) -> list[type]:
        if self.module_type in (EmbeddingBagCollection, EmbeddingCollection):
            return [self.module_type, *torchrec.module_types(self.module_type.__name__)]
        return [self.module_type]

    def _as_collection(self, module: nn.Module, path: str) -> _Collection[Any] | None:
        return torchrec.stand_in(module, path) or super()._as_collection(module, path)

    def _sharded(self, module: nn.Module) -> nn.Module:
        sharded = torchrec.sharded(module)
        return super()._sharded(module) if sharded is None else sharded

    def _table_options(self, weight: torch.Tensor) -> dict[str, Any] | None:
        return table_options(weight, checked(self.fused_params or {}))


class EmbeddingBagCollectionSharder(ModuleSharder):
    """For our `EmbeddingBagCollection` and TorchRec's."""

    module_type = EmbeddingBagCollection


class EmbeddingCollectionSharder(ModuleSharder):
    """For our `EmbeddingCollection` and TorchRec's. `use_index_dedup` cannot change a result."""

    module_type = EmbeddingCollection

    def __init__(
        self,
        fused_params: Mapping[str, Any] | None = None,
        qcomm_codecs_registry: None = None,
        use_index_dedup: bool = False,
    ) -> None:
        super().__init__(fused_params, qcomm_codecs_registry)


class _LayerSharder(ModuleSharder):
    _excluded: tuple[nn.Module, ...] = ()

    def __init__(
        self, fused_params: Mapping[str, Any] | None = None, *, exclude: Iterable[nn.Module] = ()
    ) -> None:
        super().__init__(fused_params)
        self._excluded = tuple(exclude) if isinstance(exclude, Iterable) else (None,)
        if not all(isinstance(module, nn.Module) for module in self._excluded):
            raise ConfigError(f"exclude={exclude!r} must be a list of the model's modules.")

    def _excludes(self, module: nn.Module) -> bool:
        return any(module in excluded.modules() for excluded in self._excluded)

    def _takes(self, module: nn.Module) -> bool:
        return isinstance(module, self.module_type) and not self._excludes(module)

    def _as_collection(self, module: Any, path: str) -> _Collection[Any] | None:
        return layers.stand_in(module, path) if self._takes(module) else None

    def _sharded(self, module: Any) -> nn.Module:
        return layers.sharded(module) if self._takes(module) else module


class EmbeddingSharder(_LayerSharder):
    """For each `nn.Embedding` that is not in `exclude`. A plan names one by its path."""

    module_type = nn.Embedding


class EmbeddingBagSharder(_LayerSharder):
    """For each `nn.EmbeddingBag` that is not in `exclude`. A plan names one by its path."""

    module_type = nn.EmbeddingBag


def get_default_sharders() -> list[ModuleSharder]:
    """Those of the two collections. PyTorch's own layers stay dense unless given theirs."""
    return [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]
