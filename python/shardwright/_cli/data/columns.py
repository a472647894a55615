"""What was decided about each column: plain data, fitted once, that encodes any later rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from shardwright._cli.data.cells import (
    parse_dates,
    parse_numbers,
    refuse_first,
    split_ids,
    without_missing,
)

_DAY_SECONDS = 24 * 60 * 60


class Bags(NamedTuple):
    """Example `i` has the table rows `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.int64]
    offsets: NDArray[np.int64]


@dataclass(frozen=True)
class IdColumn:
    """`vocabulary[i]` is row `i` of the column's tables.

    Any other id is left out of its bag. It adds nothing to the score, like an empty cell.
    """

    name: str
    vocabulary: list[str]
    is_list: bool
    separator: str | None

    def describe(self) -> tuple[str, str]:
        split = f", split at {self.separator!r}" if self.separator else ""
        return "list of ids" if self.is_list else "id", f"{len(self.vocabulary):,} distinct{split}"

    def encode(self, cells: pl.Series) -> Bags:
        lists = split_ids(cells, self.separator)
        lengths = lists.list.len()
        ids = lists.filter(lengths > 0).explode().cast(pl.Enum(self.vocabulary), strict=False)
        known_before = _offsets(ids.is_not_null())
        rows = ids.drop_nulls().to_physical().cast(pl.Int64)
        return Bags(rows.to_numpy(), known_before[_offsets(lengths)])


@dataclass(frozen=True)
class NumberColumn:
    """A number becomes its rank among the training rows, so no unit or outlier matters.

    `ranks[i]`, from -1 to 1, is the rank of `quantiles[i]`.
    """

    name: str
    quantiles: list[float]
    ranks: list[float]

    def describe(self) -> tuple[str, str]:
        return "number", f"{self.quantiles[0]:g} to {self.quantiles[-1]:g}"

    def encode(self, cells: pl.Series) -> NDArray[np.float32]:
        numbers = _checked(cells, parse_numbers(cells), "a number such as 1234.5")
        return _with_missing_flag([np.interp(numbers, self.quantiles, self.ranks)], numbers)


@dataclass(frozen=True)
class TimeColumn:
    """A time becomes its place in the training period, in the day and in the week.

    `first` and `last` are seconds since 1970. `ticks_per_second` is None for dates written out.
    """

    name: str
    first: float
    last: float
    ticks_per_second: int | None

    def describe(self) -> tuple[str, str]:
        first, last = (np.datetime64(int(time), "s") for time in (self.first, self.last))
        return "time", f"{first} to {last} UTC"

    def encode(self, cells: pl.Series) -> NDArray[np.float32]:
        if self.ticks_per_second is None:
            seconds = _checked(cells, parse_dates(cells), "a time such as 2024-12-31 23:59:00")
        else:
            seconds = _checked(cells, parse_numbers(cells), "a Unix time") / self.ticks_per_second
            seconds[np.isinf(seconds)] = np.nan
        inputs = [np.interp(seconds, [self.first, self.last], [-1, 1])]
        for period in (_DAY_SECONDS, 7 * _DAY_SECONDS):
            angle = 2 * np.pi * seconds / period
            inputs += [np.sin(angle), np.cos(angle)]
        return _with_missing_flag(inputs, seconds)


@dataclass(frozen=True)
class UnusedColumn:
    name: str
    reason: str

    def describe(self) -> tuple[str, str]:
        return "unused", self.reason


Column = IdColumn | NumberColumn | TimeColumn | UnusedColumn


def _offsets(counts: pl.Series) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(counts.to_numpy(), dtype=np.int64)])


def _checked(cells: pl.Series, parsed: pl.Series, expected: str) -> NDArray[np.float64]:
    """`parsed`, with NaN for missing cells. Any other cell that did not parse is an error."""
    refuse_first(
        cells,
        parsed.is_null() & without_missing(cells).is_not_null(),
        f"where {expected} is expected. Rewrite it, or --ignore the column.",
    )
    return parsed.to_numpy()


def _with_missing_flag(
    inputs: list[NDArray[np.float64]], values: NDArray[np.float64]
) -> NDArray[np.float32]:
    return np.asarray(np.nan_to_num(np.column_stack([*inputs, np.isnan(values)])), np.float32)
