"""A sharded table's arrays as tensors: views of this rank's tiles, and whole copies."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.weak import WeakIdKeyDictionary

from shardwright import _core
from shardwright._errors import ShardwrightError, attempt
from shardwright._modules.configs import cell_dtype
from shardwright._modules.quantized import check_kind
from shardwright._sharded.buffers import to_array, to_tensor
from shardwright._sharded.torch_store import TorchStore
from shardwright._sharded.torch_strip import array_cells
from shardwright._tensors.sharded_table import ShardedTable

_sources = WeakIdKeyDictionary()


@dataclass(frozen=True, eq=False)
class LocalTile:
    """A tile of this rank. `weight` is a view: writing to it changes the table."""

    rows: range
    columns: range
    device: str
    weight: torch.Tensor


class TableArray:
    """One array of a table: its weights, their scales, or optimizer state. It holds no view."""

    def __init__(
        self,
        core: _core.Engine,
        cuda_store: TorchStore | None,
        index: tuple[int, int],
        table_shape: tuple[int, int],
        spec: dict[str, str],
    ) -> None:
        self._core, self._cuda_store, self._index = core, cuda_store, index
        self._spec, self._table_columns = spec, table_shape[1]
        self.name = spec["name"]
        self.is_state = self.name not in ("weight", "scale")
        self.dtype = cell_dtype(spec["element_type"])
        cells = array_cells(spec, (0, table_shape[1]))[1]
        self.shape = table_shape[:1] if spec["extent"] == "row" else (table_shape[0], cells)

    def local_tiles(self) -> list[LocalTile]:
        """A `cuda` tile comes as a piece for each block of rows that it touches."""
        (table, array), tiles = self._index, []
        for device, rows, columns, cells, memory in self._core.views(table, array):
            if memory is not None:
                dtype = str(self.dtype).removeprefix("torch.")
                views = [(rows[0], to_tensor(memory, dtype, (rows[1] - rows[0], -1)))]
            elif self._cuda_store is not None:
                views = list(self._cuda_store.views((table, columns), array, rows, cells))
            for first, view in views:
                values = view if len(self.shape) == 2 else view[:, 0]
                span = range(first, first + len(view))
                tiles.append(LocalTile(span, range(*columns), device, values))
        return tiles

    def shards(self) -> list[tuple[int, int, torch.Tensor]]:
        return [shard for tile in self.local_tiles() for shard in self._shards_of(tile)]

    def _shards_of(self, tile: LocalTile) -> list[tuple[int, int, torch.Tensor]]:
        row, columns = tile.rows.start, tile.columns
        if len(self.shape) == 1:
            return [(row, columns.start, tile.weight)]
        first, end = array_cells(self._spec, (columns.start, columns.stop))
        edges = {first, end}
        if self._spec["element_type"] == "int4":
            # A byte that two tiles share is a shard of its own: shards may repeat, but not overlap.
            is_cut = columns.stop < self._table_columns
            edges |= {first + columns.start % 2, end - columns.stop % 2 * is_cut}
        return [(row, a, tile.weight[:, a - first : b - first]) for a, b in pairwise(sorted(edges))]

    def sharded(self) -> ShardedTable:
        table = ShardedTable(self.shape, self.dtype, self.shards())
        _sources[table] = self
        return table

    @staticmethod
    def behind(value: object) -> "TableArray | None":
        """The array whose `sharded()` gave a value, whatever its key in a state dict."""
        return _sources.get(value) if isinstance(value, ShardedTable) else None

    def check(self, values: object, key: str) -> None:
        if not isinstance(values, torch.Tensor) or values.shape != self.shape:
            found = tuple(values.shape) if isinstance(values, torch.Tensor) else type(values)
            raise ShardwrightError(f'"{key}" must be a tensor of shape {self.shape}, not {found}.')
        check_kind(key, values, self.dtype)

    def load(self, values: torch.Tensor) -> None:
        """Copies this rank's part of a whole or a sharded tensor that passed `check`."""
        shards = values._distinct_shards() if isinstance(values, ShardedTable) else [([0], values)]
        pieces = []
        for offsets, tensor in shards:
            (row, column, *_), (rows, columns, *_) = [*offsets, 0], [*tensor.shape, 1]
            array = to_array(tensor, self.dtype)
            pieces.append(((row, row + rows), (column, column + columns), array))
        self._core.load(*self._index, pieces)

    def gather(self, receives: bool, rank0_only: bool) -> torch.Tensor | None:
        """Collective. The whole array, on the ranks that receive it."""

        def allocate() -> NDArray[Any] | None:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu").numpy()

        whole = attempt(allocate) if receives else None
        self._core.gather(self._index, rank0_only, whole)
        return None if whole is None else torch.from_numpy(whole)

    def scatter(self, whole: torch.Tensor | None) -> None:
        """Collective. Fills every tile from the whole array, which only rank 0 gives."""
        source = None if whole is None else attempt(lambda: to_array(whole, self.dtype))
        self._core.scatter(self._index, source)
