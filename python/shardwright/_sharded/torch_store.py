"""The `cuda` store: fixed blocks of rows in PyTorch tensors, and PyTorch's operators.

The Rust engine calls it with plain arrays. Sums go through `embedding_bag`, which adds each bag in
order, so no result depends on the timing of atomic additions.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch.nn import functional

from shardwright._core import Memory
from shardwright._sharded.buffers import to_array, to_tensor
from shardwright._sharded.torch_rules import descend, round_stochastically

BLOCK_BYTES = 64 << 20

Interval = tuple[int, int]
StripKey = tuple[int, Interval]
"""A table and some of its columns."""
Bags = tuple[Memory, Memory | None, Memory | None]
"""Ids, where each bag ends, and weights."""
Gradient = tuple[Memory, Bags, Memory, str]
"""Distinct ids, a bag of terms for each, the terms' rows, and the optimizer's rule as JSON."""


def cuda_store(model_device: torch.device) -> "TorchStore | None":
    """The store for `cuda` tiles, if this rank can have one."""
    if os.environ.get("SHARDWRIGHT_EMULATE_CUDA") == "1":
        return TorchStore(torch.device("cpu"))
    if not torch.cuda.is_available():
        return None
    return TorchStore(model_device if model_device.type == "cuda" else torch.device("cuda"))


class _Strip:
    """Some columns of a table. Block `b` has the rows from `b * block_rows`, in every array."""

    def __init__(self, rows: int, columns: Interval, arrays: list[dict[str, str]]) -> None:
        self.rows, self.first_column, self.width = rows, columns[0], columns[1] - columns[0]
        self.per_row = [array["extent"] == "row" for array in arrays]
        self.dtypes = [getattr(torch, array["element_type"]) for array in arrays]
        self.block_rows = max(1, BLOCK_BYTES // (self.width * torch.float32.itemsize))
        self.blocks: dict[int, list[torch.Tensor]] = {}

    def hold(self, ranges: list[Interval], device: torch.device) -> None:
        wanted = {block for rows in ranges for block in self._blocks_of(rows)}
        for block in self.blocks.keys() - wanted:
            del self.blocks[block]
        for block in wanted - self.blocks.keys():
            rows = min(self.block_rows, self.rows - block * self.block_rows)
            self.blocks[block] = [
                torch.empty(rows, 1 if per_row else self.width, dtype=dtype, device=device)
                for per_row, dtype in zip(self.per_row, self.dtypes, strict=True)
            ]

    def views(
        self, array: int, rows: Interval, columns: Interval
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """A rectangle as a view in each block that it touches, with the view's first row."""
        across = slice(columns[0] - self.first_column, columns[1] - self.first_column)
        for block in self._blocks_of(rows):
            top = block * self.block_rows
            view = self.blocks[block][array][max(rows[0] - top, 0) : rows[1] - top]
            yield max(rows[0], top), view if self.per_row[array] else view[:, across]

    def take(self, rows: torch.Tensor, arrays: int) -> list[torch.Tensor]:
        """Some rows of the first few arrays, in fp32. The rows must ascend."""
        runs = [[array[within] for array in block[:arrays]] for block, within in self._runs(rows)]
        return [torch.cat(parts).float() for parts in zip(*runs, strict=True)]

    def put(self, rows: torch.Tensor, values: list[torch.Tensor]) -> None:
        start = 0
        for block, within in self._runs(rows):
            for array, new in zip(block, values, strict=True):
                array[within] = new[start : start + len(within)].to(array.dtype)
            start += len(within)

    def _runs(self, rows: torch.Tensor) -> Iterator[tuple[list[torch.Tensor], torch.Tensor]]:
        blocks, counts = (rows // self.block_rows).unique_consecutive(return_counts=True)
        runs = (rows % self.block_rows).split(counts.tolist())
        return zip((self.blocks[block] for block in blocks.tolist()), runs, strict=True)

    def _blocks_of(self, rows: Interval) -> range:
        return range(rows[0] // self.block_rows, (rows[1] - 1) // self.block_rows + 1)


class TorchStore:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: dict[int, dict[Interval, _Strip]] = {}

    # A block made during a reshard under inference_mode must still take updates afterwards.
    @torch.inference_mode(False)
    def hold(
        self, table: int, rows: int, arrays: str, holdings: list[tuple[Interval, list[Interval]]]
    ) -> None:
        old = self._tables.get(table, {})
        self._tables[table] = {
            columns: old.get(columns) or _Strip(rows, columns, json.loads(arrays))
            for columns, _ in holdings
        }
        for columns, ranges in holdings:
            self._tables[table][columns].hold(ranges, self._device)

    def lookup(self, key: StripKey, base: int, bags: Bags) -> NDArray[Any]:
        rows, places = (self._indices(bags[0]) + base).unique(return_inverse=True)
        (weights,) = self._strip(key).take(rows, 1)
        return to_array(self._sum_bags(weights, places, bags))

    def reduce(self, key: StripKey, base: int, gradient: Gradient) -> NDArray[Any]:
        _, _, summed, _ = self._sum_gradient(key, base, gradient)
        return to_array(summed.square().sum(1))

    def update(
        self,
        key: StripKey,
        base: int,
        gradient: Gradient,
        norms: Memory | None,
        rounding_bits: Memory | None,
    ) -> None:
        rows, arrays, summed, rule = self._sum_gradient(key, base, gradient)
        descend(rule, summed, None if norms is None else self._floats(norms), *arrays)
        if rounding_bits is not None:
            bits = self._indices(rounding_bits).view_as(summed)
            arrays[0] = round_stochastically(arrays[0], bits)
        self._strip(key).put(rows, arrays)

    def read_rows(
        self, key: StripKey, array: int, rows: Interval, columns: Interval
    ) -> NDArray[Any]:
        return to_array(torch.cat([view for _, view in self.views(key, array, rows, columns)]))

    def write_rows(
        self, key: StripKey, array: int, rows: Interval, columns: Interval, data: Memory
    ) -> None:
        values = to_tensor(data, "uint8").view(self._strip(key).dtypes[array])
        values = values.view(rows[1] - rows[0], -1)
        for first, view in self.views(key, array, rows, columns):
            view.copy_(values[first - rows[0] :][: len(view)])

    def views(
        self, key: StripKey, array: int, rows: Interval, columns: Interval
    ) -> Iterator[tuple[int, torch.Tensor]]:
        return self._strip(key).views(array, rows, columns)

    def _strip(self, key: StripKey) -> _Strip:
        return self._tables[key[0]][key[1]]

    def _sum_gradient(
        self, key: StripKey, base: int, gradient: Gradient
    ) -> tuple[torch.Tensor, list[torch.Tensor], torch.Tensor, dict[str, Any]]:
        """The rows, their values in each array, their gradients, and the rule."""
        ids, bags, terms, rule_json = gradient
        strip, rows, rule = self._strip(key), self._indices(ids) + base, json.loads(rule_json)
        arrays = strip.take(rows, len(strip.dtypes))
        addends = self._floats(terms).view(-1, strip.width)
        summed = self._sum_bags(addends, self._indices(bags[0]), bags) * rule["gradient_scale"]
        if rule["weight_decay"]:
            summed += arrays[0] * rule["weight_decay"]
        return rows, arrays, summed, rule

    def _sum_bags(self, rows: torch.Tensor, places: torch.Tensor, bags: Bags) -> torch.Tensor:
        _, ends, weights = bags
        if ends is None:
            offsets = torch.arange(len(places) + 1, device=self._device)
        else:
            offsets = functional.pad(self._indices(ends), (1, 0))
        return functional.embedding_bag(
            places,
            rows,
            offsets,
            mode="sum",
            per_sample_weights=None if weights is None else self._floats(weights),
            include_last_offset=True,
        )

    def _indices(self, memory: Memory) -> torch.Tensor:
        return to_tensor(memory, "uint32").long().to(self._device)

    def _floats(self, memory: Memory) -> torch.Tensor:
        return to_tensor(memory, "float32").to(self._device)
