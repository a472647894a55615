"""A table in a state dict: a tensor of the whole table's shape that holds one rank's tiles."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

from shardwright._errors import ShardwrightError

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem

aten = torch.ops.aten

_PICKLE_VERSION = 1
# Operators whose result on a table is the same operator's on each of its shards.
_SHARD_BY_SHARD = {aten.alias, aten.clone, aten.detach, aten._to_copy, aten.zeros_like}


@dataclass(frozen=True)
class ShardMetadata:
    """Where a shard lies in its table, with an entry for each dimension."""

    shard_offsets: list[int]
    shard_sizes: list[int]


@dataclass(frozen=True, eq=False)
class Shard:
    tensor: torch.Tensor
    metadata: ShardMetadata


class ShardedTable(torch.Tensor):
    """A tensor of a table's global shape that aliases the tiles of this rank.

    It can be copied, moved, pickled, and saved or loaded with `torch.distributed.checkpoint`.
    It cannot be computed on: use `local_shards()`, or the model's `full_state_dict()`.

    `shards` has a `(row_offset, column_offset, tensor)` for each tile. State with one value for
    each row has the shape `(rows,)`, and every tile of a band has a copy of it.
    """

    _shards: list[tuple[int, int, torch.Tensor]]

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        shards: Iterable[tuple[int, int, torch.Tensor]],
    ) -> Self:
        shards = list(shards)
        # With tiles on several devices the table is not on the CPU, or `cpu()` would do nothing.
        elsewhere = (tensor.device for *_, tensor in shards if not tensor.is_cpu)
        device = next(elsewhere, torch.device("cpu"))
        table = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        table._shards = shards
        return table

    def local_shards(self) -> list[Shard]:
        """This rank's tiles, each with `tensor`, `metadata.shard_offsets` and `.shard_sizes`."""
        return [
            Shard(tensor, ShardMetadata([row, column][: self.ndim], list(tensor.shape)))
            for row, column, tensor in self._shards
        ]

    def __repr__(self) -> str:  # type: ignore[override]  # Tensor's has a private keyword.
        def ranges(place: ShardMetadata) -> str:
            sides = zip(place.shard_offsets, place.shard_sizes, strict=True)
            return "[" + ", ".join(f"{start}:{start + size}" for start, size in sides) + "]"

        held = ", ".join(ranges(place) for place in self._places())
        return f"ShardedTable(shape={tuple(self.shape)}, dtype={self.dtype}, local_shards=[{held}])"

    def _places(self) -> list[ShardMetadata]:
        return [shard.metadata for shard in self.local_shards()]

    def _distinct_shards(self) -> list[tuple[list[int], torch.Tensor]]:
        """Offsets and values, with each row's state once. Tiles may cut it in different places."""
        if self.ndim == 2:
            return [([row, column], tensor) for row, column, tensor in self._shards]
        distinct, covered = [], 0
        for row, _, tensor in sorted(self._shards, key=lambda shard: shard[0]):
            if (start := max(row, covered)) < row + len(tensor):
                distinct.append(([start], tensor[start - row :]))
                covered = row + len(tensor)
        return distinct

    def _map(
        self, convert: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype | None = None
    ) -> "ShardedTable":
        shards = [(row, column, convert(tensor)) for row, column, tensor in self._shards]
        return ShardedTable(self.shape, dtype or self.dtype, shards)

    # Operators

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]  # Tensor declares it as a C function.
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator, options, (table, *rest) = func.overloadpacket, kwargs or {}, args
        if isinstance(table, ShardedTable):
            dtype = options.get("dtype")
            if operator in _SHARD_BY_SHARD:
                return table._map(lambda tensor: func(tensor, *rest, **options), dtype)
            if operator is aten.to:  # Arrives in one piece under inference_mode.
                return func.decompose(*args, **options)
            # With zeros_like, these two are how async_save takes its snapshot.
            if operator is aten.new_empty and tuple(rest[0]) == table.shape:
                return table._map(lambda tensor: func(tensor, tensor.shape, **options), dtype)
            if operator is aten.copy_ and table._has_same_tiles(rest[0]):
                for (*_, target), (*_, source) in zip(table._shards, rest[0]._shards, strict=True):
                    func(target, source, *rest[1:], **options)
                return table
        _refuse(str(operator))

    # These two never reach __torch_dispatch__.
    def numpy(self, *, force: bool = False) -> NoReturn:
        _refuse("numpy()")

    def tolist(self) -> NoReturn:
        _refuse("tolist()")

    def _has_same_tiles(self, other: object) -> bool:
        if not isinstance(other, ShardedTable):
            return False
        return self.shape == other.shape and self._places() == other._places()

    # copy and pickle

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTable":
        return self._map(torch.clone)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        def compact(tensor: torch.Tensor) -> torch.Tensor:
            # A pickled view takes all of its storage along.
            return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()

        shards = self._map(compact)._shards
        return _unpickle, (_PICKLE_VERSION, tuple(self.shape), self.dtype, shards)

    # The hooks of torch.distributed.checkpoint, which is slow to import and so loads on first use.

    def __create_chunk_list__(self) -> list["ChunkStorageMetadata"]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(torch.Size(place.shard_offsets), torch.Size(place.shard_sizes))
            for place in self._places()
        ]

    def __create_write_items__(self, fqn: str, value: object) -> list["WriteItem"]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        # A band's first tile writes its per-row state. PyTorch drops only copies that are cut
        # alike and on different ranks.
        listed = zip(self.__create_chunk_list__(), self._shards, strict=True)
        chunks = {c.offsets: c for c, (_, column, _) in listed if self.ndim == 2 or column == 0}
        return [
            WriteItem(
                index=MetadataIndex(fqn, offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(dtype=self.dtype), self.shape),
            )
            for offsets, chunk in chunks.items()
        ]

    def __get_tensor_shard__(self, index: "MetadataIndex") -> torch.Tensor:
        # A load names the chunk by its position too, which tells copies apart.
        hinted = [] if index.index is None else self._shards[index.index : index.index + 1]
        leftmost_first = sorted(self._shards, key=lambda shard: shard[1])
        for row, column, tensor in hinted + leftmost_first:
            if (row, column)[: self.ndim] == index.offset:
                return tensor
        raise ShardwrightError(f'"{index.fqn}" has no shard at {index.offset} on this rank: {self}')


def _refuse(operator: str) -> NoReturn:
    raise ShardwrightError(
        f"{operator} needs a whole table, but a ShardedTable holds only this rank's tiles. "
        "Get whole tensors from the model's full_state_dict(), or tiles from local_shards()."
    )


def _unpickle(version: int, *arguments: Any) -> ShardedTable:
    """Saved files refer to this function by its module and name, so neither may change."""
    if version != _PICKLE_VERSION:
        raise ShardwrightError(
            f"this ShardedTable was saved in format {version}, but this release reads format "
            f"{_PICKLE_VERSION}. Upgrade shardwright."
        )
    return ShardedTable(*arguments)


torch.serialization.add_safe_globals([_unpickle])
