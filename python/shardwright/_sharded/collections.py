"""The two collections once sharded: thin adapters onto the model's engine."""

from functools import cache
from typing import Any, NoReturn, Self

import torch
from torch import nn

from shardwright import _core
from shardwright._errors import ShardwrightError
from shardwright._modules.base import _Collection
from shardwright._modules.collections import EmbeddingBagCollection, EmbeddingCollection
from shardwright._modules.quantized import refuse_training
from shardwright._sharded.arrays import TableArray
from shardwright._sharded.buffers import to_tensor
from shardwright._sharded.engine import Engine
from shardwright._tensors.jagged import JaggedTensor
from shardwright._tensors.keyed import KeyedTensor
from shardwright._tensors.keyed_jagged import KeyedJaggedTensor
from shardwright._tensors.sharded_table import ShardedTable

ADVICE_ON_HOOKS = "Its gradient is never a tensor, so put the hook on the look-up's output."


class _Weight(ShardedTable):
    """A table's `weight`, whose `requires_grad` freezes and thaws the table."""

    _table: "_Table"

    @property
    def requires_grad(self) -> bool:
        return self._table._handle.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._table.requires_grad_(value)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    # Each read of `weight` makes a new tensor, on which these would do nothing.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise ShardwrightError(
            "a sharded table's data cannot be set. Use the model's write_rows or load_state_dict."
        )

    def register_hook(self, hook: object) -> NoReturn:
        raise ShardwrightError(f"a sharded table takes no hook. {ADVICE_ON_HOOKS}")

    register_post_accumulate_grad_hook = register_hook


class _Table(nn.Module):
    """Stands where a table's own module stood, so that state dicts keep their keys."""

    def __init__(self, engine: Engine, index: int) -> None:
        super().__init__()
        self._engine, self._index = engine, index

    @property
    def _handle(self) -> nn.Parameter:
        """Not registered: DDP and dense optimizers must not see it."""
        return self._engine.declarations.tables[self._index].handle

    @property
    def _arrays(self) -> dict[str, TableArray]:
        return self._engine.weight_arrays(self._index)

    @property
    def weight(self) -> ShardedTable:
        array = self._arrays["weight"]
        weight = _Weight(array.shape, array.dtype, array.shards())
        weight._table = self
        return weight

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and self._engine.declarations.for_inference:
            refuse_training()
        self._handle.requires_grad = requires_grad
        return self

    def extra_repr(self) -> str:
        config = self._engine.declarations.tables[self._index].config
        return f"{config.num_embeddings}, {config.embedding_dim}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: array.sharded() for name, array in self._arrays.items()})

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
        arrays = {prefix + name: array for name, array in self._arrays.items()}
        unexpected_keys += [k for k in state_dict if k.startswith(prefix) and k not in arrays]
        missing_keys += [key for key in arrays if key not in state_dict]
        given = {key: array for key, array in arrays.items() if key in state_dict}
        for key, array in given.items():
            array.check(state_dict[key], key)
        for key, array in given.items():
            array.load(state_dict[key])


class ShardedCollection(_Collection[Any]):
    unsharded_module_type: type[nn.Module]
    _engine: Engine | None = None
    _index: int
    """Among the engine's collections."""
    _original_id: int
    """The `id` of the module that this is a copy of."""

    def _bind(self, engine: Engine, index: int) -> None:
        self._engine, self._index = engine, index
        self._keys = [feature.key for feature in self._features]
        self._widths = [self._configs[feature.table].embedding_dim for feature in self._features]
        indices, tables = engine.declarations.tables_of[index], engine.declarations.tables
        self._hold_tables({tables[i].config.name: _Table(engine, i) for i in indices})

    def _drop_tables(self) -> None:
        self.add_module(self._tables_attribute, nn.ModuleDict())

    def _hold_tables(self, tables: dict[str, _Table]) -> None:
        self.add_module(self._tables_attribute, nn.ModuleDict(tables).train(self.training))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        set_tables_trainable(self, requires_grad)
        return super().requires_grad_(requires_grad)

    def _initialize_tables(self) -> None:
        # Before it is bound, a subclass is only resetting dense parameters of its own.
        if self._engine is not None:
            raise ShardwrightError("a sharded table cannot be reset. Load a state dict instead.")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, batch: object) -> tuple[_core.Call, list[torch.Tensor]]:
        if self._engine is None:
            raise ShardwrightError(
                "this module works once DistributedModelParallel is constructed."
            )
        return self._engine.look_up(self._index, batch, self.training)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _sequences(self, features: KeyedJaggedTensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each feature's rows, and the lengths of its bags."""
        call, rows = self._look_up(features)
        # Not the batch's own lengths, since on_bad_id="skip" shortens bags.
        given = features.lengths_or_none()
        dtype = (features.offsets() if given is None else given).dtype
        lengths = to_tensor(call.lengths(), "int64").to(rows[0].device, dtype)
        by_feature = lengths.view(len(rows), len(lengths) // len(rows))
        return list(zip(rows, by_feature, strict=True))


class ShardedEmbeddingBagCollection(ShardedCollection, EmbeddingBagCollection):
    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        _, (pooled,) = self._look_up(features)
        return KeyedTensor(self._keys.copy(), self._widths.copy(), pooled)


class ShardedEmbeddingCollection(ShardedCollection, EmbeddingCollection):
    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        found = zip(self._keys, self._sequences(features), strict=True)
        return {key: JaggedTensor(rows, lengths=lengths) for key, (rows, lengths) in found}


def set_tables_trainable(module: nn.Module, trainable: bool) -> None:
    """`Module.requires_grad_` reaches only parameters, which sharded tables are not."""
    for inner in module.modules():
        if isinstance(inner, _Table):
            inner.requires_grad_(trainable)
        elif isinstance(inner, ShardedCollection) and inner._engine is not None:
            for config in inner._configs:
                inner._table(config).requires_grad_(trainable)


def sharded_collection(module: _Collection[Any]) -> ShardedCollection:
    pooled = isinstance(module, EmbeddingBagCollection)
    sharded = ShardedEmbeddingBagCollection if pooled else ShardedEmbeddingCollection
    return sharded_copy(module, sharded)


def sharded_copy(module: nn.Module, sharded: type) -> ShardedCollection:
    """A module with the same attributes, children and hooks, and no tables until it is bound."""
    unsharded: type = type(module)
    copy: ShardedCollection = nn.Module.__new__(_sharded_type(unsharded, sharded))
    for name, value in vars(module).items():
        vars(copy)[name] = value.copy() if isinstance(value, dict | set) else value
    copy._drop_tables()
    copy.unsharded_module_type, copy._original_id = unsharded, id(module)
    return copy


@cache
def _sharded_type(unsharded: Any, sharded: Any) -> Any:
    """For a user's subclass, one whose `super().forward` is the sharded look-up."""
    if issubclass(sharded, unsharded):
        return sharded
    return type(f"Sharded{unsharded.__name__}", (unsharded, sharded), {})
