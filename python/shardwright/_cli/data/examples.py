"""Encoded rows: some in memory, and all of them on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardwright._cli.data.columns import Bags
from shardwright._cli.data.spill import Spill

_ID = np.dtype(np.int32)


@dataclass(frozen=True)
class Examples:
    """`lengths[i, c]` is the size of example `i`'s bag in id column `c`. `ids` has the bags in that
    order, and `dense` has the numbers and times side by side.
    """

    ids: NDArray[np.int32]
    lengths: NDArray[np.int32]
    dense: NDArray[np.float32]
    labels: NDArray[np.float32]

    @classmethod
    def of(
        cls, bags: Sequence[Bags], dense: NDArray[np.float32], labels: NDArray[np.float32]
    ) -> "Examples":
        lengths = np.stack([column.lengths for column in bags])
        ids = np.concatenate([column.ids for column in bags])
        return cls(_gather(ids, _starts(lengths).T, lengths.T), lengths.T, dense, labels)

    def __len__(self) -> int:
        return len(self.labels)

    def bags_by_column(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int32], ...]:
        """The ids and lengths of these examples' bags, one id column after the other."""
        lengths = self.lengths[rows]
        starts = self._first_ids[rows, None] + np.cumsum(lengths, axis=1) - lengths
        return _gather(self.ids, starts.T, lengths.T), lengths.T.ravel()

    @cached_property
    def _first_ids(self) -> NDArray[np.int64]:
        return _starts(self.lengths.sum(axis=1))


class StoredExamples:
    """A record of one size for each example, and beside them the ids, whose number varies."""

    def __init__(self, id_columns: int, dense_width: int) -> None:
        self._record = np.dtype(
            [
                ("first_id", np.int64),
                ("lengths", np.int32, (id_columns,)),
                ("dense", np.float32, (dense_width,)),
                ("label", np.float32),
            ]
        )
        self._records, self._ids = Spill(), Spill()

    def __len__(self) -> int:
        return self._records.size // self._record.itemsize

    def rows_in(self, size: int) -> int:
        """How many examples take up `size` bytes, on average. At least one."""
        return max(1, size * len(self) // max(1, self._records.size + self._ids.size))

    def append(self, examples: Examples) -> None:
        records = np.empty(len(examples), self._record)
        records["first_id"] = self._ids.size // _ID.itemsize + examples._first_ids
        records["lengths"], records["dense"] = examples.lengths, examples.dense
        records["label"] = examples.labels
        self._records.append(records.tobytes())
        self._ids.append(examples.ids.tobytes())

    def read(self, rows: NDArray[np.int64]) -> Examples:
        """Each run of consecutive rows costs two reads."""
        records, ids = np.empty(len(rows), self._record), bytearray()
        breaks = (np.flatnonzero(np.diff(rows) != 1) + 1).tolist()
        for start, stop in zip([0, *breaks], [*breaks, len(rows)], strict=True):
            run, size = records[start:stop], self._record.itemsize
            content = self._records.read(rows[start] * size, (rows[stop - 1] + 1) * size)
            run.view(np.uint8)[:] = np.frombuffer(content, np.uint8)
            end = run["first_id"][-1] + run["lengths"][-1].sum()
            ids += self._ids.read(run["first_id"][0] * _ID.itemsize, end * _ID.itemsize)
        fields = records["lengths"], records["dense"], records["label"]
        return Examples(np.frombuffer(ids, _ID), *fields)


def _starts(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.asarray(np.cumsum(lengths, dtype=np.int64).reshape(lengths.shape) - lengths)


def _gather(
    ids: NDArray[np.int32], starts: NDArray[np.int64], lengths: NDArray[np.int32]
) -> NDArray[np.int32]:
    """The slices of `ids` with these starts and lengths, end to end."""
    shifts = np.repeat((starts - _starts(lengths)).ravel(), lengths.ravel())
    return ids[shifts + np.arange(len(shifts))]
