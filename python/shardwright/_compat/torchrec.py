"""TorchRec's two collections. Its classes are only looked up, so it is never imported here."""

import sys
from collections.abc import Mapping
from dataclasses import fields
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.stand_in import StandIn
from shardwright._errors import ConfigError, PlanError
from shardwright._modules.configs import (
    DataType,
    EmbeddingBagConfig,
    EmbeddingConfig,
    PoolingType,
    TableConfig,
)
from shardwright._sharded.collections import ShardedCollection, _Table, sharded_copy

# Each has state that changes as it trains, which would drift apart from rank to rank.
_UNSUPPORTED = (
    "modules.mc_embedding_modules.BaseManagedCollisionEmbeddingCollection",
    "modules.itep_embedding_modules.ITEPEmbeddingBagCollection",
    "modules.itep_embedding_modules.ITEPEmbeddingCollection",
    "modules.fused_embedding_modules.FusedEmbeddingBagCollection",
    "modules.fused_embedding_modules.FusedEmbeddingCollection",
)
_CHOICES: dict[str, Mapping[str, object]] = {
    "data_type": {"FP32": DataType.FP32, "FP16": DataType.FP16},
    "pooling": PoolingType.__members__,
}


def _loaded(name: str) -> Any:
    """A class of TorchRec's, or None if the user has not imported it."""
    module, _, attribute = f"torchrec.{name}".rpartition(".")
    return getattr(sys.modules.get(module), attribute, None)


class _Sharded(ShardedCollection):
    def _hold_tables(self, tables: dict[str, _Table]) -> None:
        super()._hold_tables(tables)
        if self._engine is not None:
            self._device = self._engine.device  # Behind TorchRec's `device`, which may say meta.


class ShardedEmbeddingBagCollection(_Sharded):
    _tables_attribute = "embedding_bags"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, features: Any) -> Any:
        _, (pooled,) = self._look_up(features)
        keyed = _loaded("sparse.jagged_tensor.KeyedTensor")
        return keyed(self._keys.copy(), self._widths.copy(), pooled)


class ShardedEmbeddingCollection(_Sharded):
    _tables_attribute = "embeddings"
    _need_indices: bool

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, features: Any) -> dict[str, Any]:
        jagged, outputs = _loaded("sparse.jagged_tensor.JaggedTensor"), {}
        for feature, (rows, lengths) in zip(self._features, self._sequences(features), strict=True):
            ids = features[feature.name].values() if self._need_indices else None
            if ids is not None and len(ids) != len(rows):  # on_bad_id="skip" has dropped some.
                ids = ids[(ids >= 0) & (ids < self._configs[feature.table].num_embeddings)]
            outputs[feature.key] = jagged(values=rows, weights=ids, lengths=lengths)
        return outputs


_SHARDED: dict[str, type[_Sharded]] = {
    "EmbeddingBagCollection": ShardedEmbeddingBagCollection,
    "EmbeddingCollection": ShardedEmbeddingCollection,
}


def module_types(name: str) -> list[type]:
    """The collection of that name. And what its sharder must take in order to refuse it."""
    names = (f"modules.embedding_modules.{name}", *_UNSUPPORTED)
    return [found for found in map(_loaded, names) if found is not None]


def _base_of(module: nn.Module) -> type | None:
    bases = (_loaded(f"modules.embedding_modules.{name}") for name in _SHARDED)
    return next((base for base in bases if base and isinstance(module, base)), None)


def stand_in(module: Any, path: str) -> StandIn | None:
    if isinstance(module, tuple(filter(None, map(_loaded, _UNSUPPORTED)))):
        raise PlanError(
            f'module "{path}" is TorchRec\'s {type(module).__name__}, which cannot be sharded. '
            "Use a plain EmbeddingBagCollection or EmbeddingCollection."
        )
    if (base := _base_of(module)) is None:
        return None
    holder = _SHARDED[base.__name__]._tables_attribute
    pooled = holder == "embedding_bags"
    given = module.embedding_bag_configs() if pooled else module.embedding_configs()
    configs = [_config(each, EmbeddingBagConfig if pooled else EmbeddingConfig) for each in given]
    keys = {config.name: f"{holder}.{config.name}.weight" for config in configs}
    return StandIn(module, configs, keys, pooled and bool(module.is_weighted()))


def sharded(module: nn.Module) -> nn.Module | None:
    base = _base_of(module)
    return None if base is None else sharded_copy(module, _sharded_type(base))


@cache
def _sharded_type(base: type) -> type[ShardedCollection]:
    ours = _SHARDED[base.__name__]
    return type(ours.__name__, (ours, base), {})


def _config(theirs: Any, kind: type[TableConfig]) -> TableConfig:
    """Ours has the same fields, and refuses those that it cannot honour."""
    options = {f.name: getattr(theirs, f.name) for f in fields(kind) if hasattr(theirs, f.name)}
    # For feature processors, which here have run by the time of the look-up.
    options.pop("need_pos", None)
    for name, ours in _CHOICES.items():
        if name in options:
            if (member := options[name].name) not in ours:
                raise ConfigError(
                    f'table "{theirs.name}": {name}={member} is not supported. Use '
                    f"{' or '.join(ours)}."
                )
            options[name] = ours[member]
    # TorchRec writes its default as an init_fn, which we can run without the whole table.
    init = options["init_fn"]
    is_uniform = isinstance(init, partial) and init.func is nn.init.uniform_
    if is_uniform and init.keywords.keys() == {"a", "b"}:
        low, high = init.keywords["a"], init.keywords["b"]
        options.update(init_fn=None, weight_init_min=low, weight_init_max=high)
    return kind(**options)
