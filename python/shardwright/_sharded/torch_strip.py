"""The memory of the `cuda` store: some columns of a table, as blocks of rows in PyTorch tensors.

A block has exactly the rows that are held, so a small tile is small and a move's budget holds.
Ids are sorted into blocks on the host, where they arrive, so that nothing waits for the GPU.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import dlpack

from shardwright._modules.configs import cell_dtype
from shardwright._modules.quantized import cells_of, decode

BLOCK_BYTES = 64 << 20
"""The most that a block takes, over all its arrays. A move copies one at a time to resize it."""

Interval = tuple[int, int]
Rows = NDArray[np.int64]


@dataclass
class Block:
    start: int
    stop: int
    arrays: list[torch.Tensor]

    def part(self, rows: Interval) -> "Block":
        start, stop = max(rows[0], self.start), min(rows[1], self.stop)
        return Block(start, stop, [a[start - self.start : stop - self.start] for a in self.arrays])

    def has_spare_rows(self) -> bool:
        return self.arrays[0].untyped_storage().nbytes() > self.arrays[0].nbytes


Runs = list[tuple[Block, torch.Tensor]]
"""Blocks, each with some of its rows, counted from its start."""


def array_cells(array: dict[str, str], columns: Interval) -> Interval:
    """The cells of each row of an array that a tile with these columns holds."""
    by_row = {"row": (0, 1), "row_pair": (0, 2)}
    return by_row.get(array["extent"]) or cells_of(array["element_type"], columns)


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    # CUDA has read pageable memory by the time that it returns, so there is no need to wait.
    return torch.from_numpy(values).to(device, non_blocking=True)


class Strip:
    def __init__(
        self, columns: Interval, arrays: list[dict[str, str]], device: torch.device
    ) -> None:
        self.width = columns[1] - columns[0]
        self._columns, self._device = columns, device
        self._element_type = arrays[0]["element_type"]
        self.dtypes = [cell_dtype(array["element_type"]) for array in arrays]
        self._cells = [array_cells(array, columns) for array in arrays]
        self._widths = [end - first for first, end in self._cells]
        row_bytes = sum(w * t.itemsize for w, t in zip(self._widths, self.dtypes, strict=True))
        self._block_rows = max(1, BLOCK_BYTES // row_bytes)
        self._blocks: list[Block] = []
        self._starts: Rows = np.empty(0, np.int64)
        self._ranges: list[Interval] = []
        self._pinned = False
        """Whether a user's view kept blocks from being joined or trimmed."""
        self._lent: list[tuple[Interval, weakref.ref[torch.UntypedStorage]]] = []

    # A block made under inference_mode must still take updates afterwards.
    @torch.inference_mode(False)
    def hold(self, ranges: list[Interval]) -> None:
        """Changes nothing if there is no memory for the new rows."""
        groups = [self._cover(rows) for whole in ranges for rows in self._cut(whole)]
        self._ranges, self._pinned = ranges, False
        self._blocks = [block for group in groups for block in group]
        try:
            # One group at a time, so that each is freed before the next is copied.
            end = len(self._blocks)
            while groups:
                start = end - len(groups[-1])
                self._blocks[start:end], end = self._joined(groups.pop()), start
        finally:
            self._starts = np.array([block.start for block in self._blocks], np.int64)

    def settle(self) -> None:
        """Does what views had put off, once they are gone."""
        if self._pinned and all(view() is None for _, view in self._lent):
            self.hold(self._ranges)

    def views(
        self, array: int, rows: Interval, cells: Interval
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """A rectangle as a view in each block that it touches, with the view's first row."""
        first = self._cells[array][0]
        for part in self._parts(rows):
            yield part.start, part.arrays[array][:, cells[0] - first : cells[1] - first]

    def lend(self, first: int, view: torch.Tensor) -> torch.Tensor:
        """A view for a user. Its rows stay where they are while it, or a view of it, lives."""
        # Its memory in a storage of its own, which a weak reference can watch.
        alias = dlpack.from_dlpack(dlpack.to_dlpack(view))  # type: ignore[attr-defined]
        self._lent = [loan for loan in self._lent if loan[1]() is not None]
        self._lent.append(((first, first + len(view)), weakref.ref(alias.untyped_storage())))
        return alias

    def weights_for(self, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        """Weights in fp32 that include the rows, and each row's index among them."""
        low, high = self._block_of(np.array([rows.min(), rows.max()]))
        if low == high and self.dtypes[0] == torch.float32:
            block = self._blocks[low]
            return block.arrays[0], upload(rows - block.start, self._device)
        # NumPy sorts a narrow type by radix.
        order = self._block_of(rows).astype(np.min_scalar_type(high)).argsort(kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        runs = self.runs(rows[order])
        weights = self._select(runs, 0)
        if weights.dtype == torch.uint8:
            weights = decode(self._element_type, weights, self._select(runs, 1), self._columns)
        return weights.float(), upload(places, self._device)

    def runs(self, rows: Rows) -> Runs:
        """The rows must come block by block."""
        blocks = self._block_of(rows)
        within = upload(rows - self._starts[blocks], self._device)
        edges = [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(rows)]
        return [(self._blocks[blocks[a]], within[a:b]) for a, b in pairwise(edges)]

    def take(self, runs: Runs, array: int) -> torch.Tensor:
        """A copy in fp32."""
        return self._select(runs, array).float()

    def _select(self, runs: Runs, array: int) -> torch.Tensor:
        sizes = [len(within) for _, within in runs]
        taken = self._empty(sum(sizes), array)
        for (block, within), part in zip(runs, taken.split(sizes), strict=True):
            torch.index_select(block.arrays[array], 0, within, out=part)
        return taken

    def put(self, runs: Runs, array: int, values: torch.Tensor) -> None:
        parts = values.to(self.dtypes[array]).split([len(within) for _, within in runs])
        for (block, within), part in zip(runs, parts, strict=True):
            block.arrays[array].index_copy_(0, within, part)

    def _block_of(self, rows: Rows) -> Rows:
        return self._starts.searchsorted(rows, "right") - 1

    def _parts(self, rows: Interval) -> list[Block]:
        first, last = self._block_of(np.array([rows[0], rows[1] - 1]))
        near = self._blocks[max(first, 0) : last + 1]
        return [block.part(rows) for block in near if block.stop > rows[0]]

    def _cut(self, rows: Interval) -> Iterator[Interval]:
        """At the same rows every time, so that a move resizes only the blocks at its frontiers."""
        step = self._block_rows
        return pairwise([rows[0], *range((rows[0] // step + 1) * step, rows[1], step), rows[1]])

    def _cover(self, rows: Interval) -> list[Block]:
        """The parts of the present blocks that have some of the rows, and new ones for the rest."""
        blocks = self._parts(rows)
        edges = [rows[0], *(edge for b in blocks for edge in (b.start, b.stop)), rows[1]]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            if start < stop:
                blocks.append(self._new_block(start, stop))
        return sorted(blocks, key=lambda block: block.start)

    def _joined(self, blocks: list[Block]) -> list[Block]:
        """One block with no spare rows, unless a user has a view or there is no room to copy."""
        start, stop = blocks[0].start, blocks[-1].stop
        if len(blocks) == 1 and not blocks[0].has_spare_rows():
            return blocks
        if any(a < stop and start < b and view() is not None for (a, b), view in self._lent):
            self._pinned = True
            return blocks
        try:
            joined = self._new_block(start, stop)
        except RuntimeError:  # What every allocator of PyTorch raises.
            return blocks
        for array, whole in enumerate(joined.arrays):
            torch.cat([block.arrays[array] for block in blocks], out=whole)
        return [joined]

    def _new_block(self, start: int, stop: int) -> Block:
        return Block(start, stop, [self._empty(stop - start, a) for a in range(len(self.dtypes))])

    def _empty(self, rows: int, array: int) -> torch.Tensor:
        return torch.empty(rows, self._widths[array], dtype=self.dtypes[array], device=self._device)
