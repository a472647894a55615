"""The `cuda` store: rows in PyTorch tensors, and PyTorch's operators.

The Rust engine calls it with plain arrays. Sums go through `embedding_bag`,
which adds each bag in order, so no result depends on the timing of atomic additions.
"""

import json
import os
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shardwright._core import Memory
from shardwright._sharded.buffers import to_array, to_tensor
from shardwright._sharded.torch_rules import descend, round_stochastically
from shardwright._sharded.torch_strip import Interval, Rows, Runs, Strip, upload

StripKey = tuple[int, Interval]
"""A table and some of its columns."""
Bags = tuple[Memory, Memory | None, Memory | None]
"""Ids, where each bag ends, and weights."""
Gradient = tuple[StripKey, int, Memory, Bags, Memory, str]
"""A strip, the row that ids count from, distinct ids, a bag of terms for each, the terms' rows,
and the optimizer's rule as JSON."""


def cuda_store(model_device: torch.device) -> "TorchStore | None":
    """The store for `cuda` tiles, if this rank can have one."""
    if os.environ.get("SHARDWRIGHT_EMULATE_CUDA") == "1":
        return TorchStore(torch.device("cpu"))
    if not torch.cuda.is_available():
        return None
    return TorchStore(model_device if model_device.type == "cuda" else torch.device("cuda"))


def pinned_down(device: torch.device) -> torch.device:
    """With no index, "cuda" means a thread's current GPU, which may change."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


class TorchStore:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: dict[int, dict[Interval, Strip]] = {}

    def hold(
        self, table: int, arrays: str, holdings: list[tuple[Interval, list[Interval]]]
    ) -> None:
        if holdings:  # Not before, since it starts CUDA.
            self._device = pinned_down(self._device)
        old = self._tables.get(table, {})
        strips = self._tables[table] = {
            columns: old.get(columns) or Strip(columns, json.loads(arrays), self._device)
            for columns, _ in holdings
        }
        del old  # Frees the strips that left, before others are resized.
        for columns, ranges in holdings:
            strips[columns].hold(ranges)

    def free_bytes(self) -> int:
        """The room for more tiles. Asking would start CUDA, so an unused store has none."""
        if self._device.type == "cpu":
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return 0 if self._device.index is None else torch.cuda.mem_get_info(self._device)[0]

    def lookup(self, lookups: list[tuple[StripKey, int, Bags]]) -> NDArray[Any]:
        """All their sums, end to end. Each has an id or more."""
        for key, _, _ in lookups:
            self._strip(key).settle()
        return _download(
            [
                self._sum_bags(*self._strip(key).weights_for(_indices(bags[0]) + base), bags)
                for key, base, bags in lookups
            ]
        )

    def reduce(self, gradients: list[Gradient]) -> NDArray[Any]:
        """All their rows' squared norms, end to end."""
        return _download([self._sum_gradient(each)[2].square().sum(1) for each in gradients])

    def update(
        self, gradient: Gradient, norms: Memory | None, rounding_bits: Memory | None
    ) -> None:
        strip, (runs, rule, summed) = self._strip(gradient[0]), self._sum_gradient(gradient)
        arrays = [strip.take(runs, array) for array in range(len(strip.dtypes))]
        descend(rule, summed, None if norms is None else self._upload(norms), *arrays)
        if rounding_bits is not None:
            bits = self._upload(rounding_bits, "int32").view_as(summed)
            arrays[0] = round_stochastically(arrays[0], bits)
        for array, values in enumerate(arrays):
            strip.put(runs, array, values)

    def read_rows(self, key: StripKey, array: int, rows: Interval, cells: Interval) -> NDArray[Any]:
        return _download([view for _, view in self._strip(key).views(array, rows, cells)])

    def write_rows(
        self, key: StripKey, array: int, rows: Interval, cells: Interval, data: Memory
    ) -> None:
        values = to_tensor(data, "uint8").view(self._strip(key).dtypes[array])
        values = values.view(rows[1] - rows[0], -1)
        for first, view in self._strip(key).views(array, rows, cells):
            view.copy_(values[first - rows[0] :][: len(view)])

    def views(
        self, key: StripKey, array: int, rows: Interval, cells: Interval
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """For a user to keep."""
        strip = self._strip(key)
        strip.settle()
        for first, view in strip.views(array, rows, cells):
            yield first, strip.lend(first, view)

    def _strip(self, key: StripKey) -> Strip:
        return self._tables[key[0]][key[1]]

    def _sum_gradient(self, gradient: Gradient) -> tuple[Runs, dict[str, Any], torch.Tensor]:
        """The rows, the rule, and the rows' gradients as the optimizer sees them."""
        key, base, ids, bags, terms, rule_json = gradient
        strip, rule = self._strip(key), json.loads(rule_json)
        runs, addends = strip.runs(_indices(ids) + base), self._upload(terms).view(-1, strip.width)
        summed = self._sum_bags(addends, upload(_indices(bags[0]), self._device), bags)
        summed *= rule["gradient_scale"]
        if rule["weight_decay"]:
            summed += strip.take(runs, 0) * rule["weight_decay"]
        return runs, rule, summed

    def _sum_bags(self, rows: torch.Tensor, places: torch.Tensor, bags: Bags) -> torch.Tensor:
        _, ends, weights = bags
        if ends is None and weights is None:
            return rows.index_select(0, places)
        offsets = np.arange(len(places)) if ends is None else np.append(0, _indices(ends)[:-1])
        return functional.embedding_bag(
            places,
            rows,
            upload(offsets, self._device),
            mode="sum",
            per_sample_weights=None if weights is None else self._upload(weights),
        )

    def _upload(self, memory: Memory, dtype: str = "float32") -> torch.Tensor:
        return upload(np.frombuffer(cast(bytes, memory), dtype), self._device)


def _indices(memory: Memory) -> Rows:
    return np.frombuffer(cast(bytes, memory), np.uint32).astype(np.int64)


def _download(parts: list[torch.Tensor]) -> NDArray[Any]:
    """In one copy, since each waits for the GPU."""
    if len(parts) == 1:
        return to_array(parts[0])
    # With `out`, since autocast refuses to join fp16 tensors where its own type is bf16.
    return to_array(torch.cat([part.flatten() for part in parts], out=parts[0].new_empty(0)))
