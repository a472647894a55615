"""The two collections once sharded: thin adapters onto the model's engine."""

from functools import cache
from typing import Any

import torch
from torch import nn

from shardwright import _core
from shardwright._errors import ShardwrightError
from shardwright._modules.base import _Collection
from shardwright._modules.collections import EmbeddingBagCollection, EmbeddingCollection
from shardwright._sharded.arrays import TableArray
from shardwright._sharded.buffers import to_tensor
from shardwright._sharded.engine import Engine
from shardwright._tensors.jagged import JaggedTensor
from shardwright._tensors.keyed import KeyedTensor
from shardwright._tensors.keyed_jagged import KeyedJaggedTensor
from shardwright._tensors.sharded_table import ShardedTable


class _Table(nn.Module):
    """Stands where a table's own module stood, so that state dicts keep their keys."""

    def __init__(self, array: TableArray) -> None:
        super().__init__()
        self._array = array

    @property
    def weight(self) -> ShardedTable:
        return self._array.sharded()

    def extra_repr(self) -> str:
        return ", ".join(map(str, self._array.shape))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = prefix + "weight"
        unexpected_keys += [name for name in state_dict if name.startswith(prefix) and name != key]
        if key in state_dict:
            self._array.check(state_dict[key], key)
            self._array.load(state_dict[key])
        else:
            missing_keys.append(key)


class ShardedCollection(_Collection[Any]):
    unsharded_module_type: type[nn.Module]
    _engine: Engine | None = None
    _index: int
    """Among the engine's collections."""

    def _bind(self, engine: Engine, index: int) -> None:
        self._engine, self._index = engine, index
        self._keys = [feature.key for feature in self._features]
        self._widths = [self._configs[feature.table].embedding_dim for feature in self._features]
        tables = zip(self._configs, engine.declarations.tables_of[index], strict=True)
        modules = {config.name: _Table(engine.arrays[table][0]) for config, table in tables}
        self.add_module(self._tables_attribute, nn.ModuleDict(modules).train(self.training))

    def _initialize_tables(self) -> None:
        # Before it is bound, a subclass is only resetting dense parameters of its own.
        if self._engine is not None:
            raise ShardwrightError("a sharded table cannot be reset. Load a state dict instead.")

    def _look_up(self, batch: object) -> tuple[_core.Call, list[torch.Tensor]]:
        if self._engine is None:
            raise ShardwrightError(
                "this module works once DistributedModelParallel is constructed."
            )
        return self._engine.look_up(self._index, batch, self.training)


class ShardedEmbeddingBagCollection(ShardedCollection, EmbeddingBagCollection):
    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        _, (pooled,) = self._look_up(features)
        return KeyedTensor(self._keys.copy(), self._widths.copy(), pooled)


class ShardedEmbeddingCollection(ShardedCollection, EmbeddingCollection):
    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        call, rows = self._look_up(features)
        # Not the batch's own lengths, since on_bad_id="skip" shortens bags.
        given = features.lengths_or_none()
        dtype = (features.offsets() if given is None else given).dtype
        lengths = to_tensor(call.lengths(), "int64").to(rows[0].device, dtype)
        by_feature = lengths.view(len(rows), len(lengths) // len(rows))
        return {
            key: JaggedTensor(values, lengths=bags)
            for key, values, bags in zip(self._keys, rows, by_feature, strict=True)
        }


def sharded_copy(module: _Collection[Any]) -> ShardedCollection:
    """A module with the same attributes, children and hooks, and no tables until it is bound."""
    unsharded: type = type(module)
    copy = nn.Module.__new__(_sharded_type(unsharded))
    for name, value in vars(module).items():
        vars(copy)[name] = value.copy() if isinstance(value, dict | set) else value
    copy.add_module(module._tables_attribute, nn.ModuleDict())
    copy.unsharded_module_type = unsharded
    return copy


@cache
def _sharded_type(unsharded: type[nn.Module]) -> type[ShardedCollection]:
    """For a user's subclass, one whose `super().forward` is the sharded look-up."""
    pooled = issubclass(unsharded, EmbeddingBagCollection)
    sharded = ShardedEmbeddingBagCollection if pooled else ShardedEmbeddingCollection
    if issubclass(sharded, unsharded):
        return sharded
    return type(f"Sharded{unsharded.__name__}", (unsharded, sharded), {})
