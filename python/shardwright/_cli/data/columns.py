"""What was decided about each column: plain data, fitted once, that encodes any later rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from shardwright._cli.data.cells import (
    parse_dates,
    parse_numbers,
    parse_times,
    refuse_first,
    split_ids,
    without_missing,
)
from shardwright._cli.data.notation import Notation
from shardwright._errors import ConfigError

_DAY_SECONDS = 24 * 60 * 60


class Bags(NamedTuple):
    """Each example's table rows, end to end, and how many it has. `unseen` ids were left out."""

    ids: NDArray[np.int32]
    lengths: NDArray[np.int32]
    unseen: int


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
        if cells.dtype not in (pl.String, pl.List(pl.String)):
            raise ConfigError(f"column {cells.name!r} holds {cells.dtype}, not ids.")
        # A column that was a Parquet list in training has no separator of its own.
        separator = self.separator
        if self.is_list and separator is None and cells.dtype == pl.String:
            separator = "," if cells.str.starts_with("[").any() else "|"
        ids, examples = split_ids(cells, separator)
        in_order, table_rows = self._lookup
        places = np.minimum(in_order.search_sorted(ids).to_numpy(), len(in_order) - 1)
        is_known = (in_order.gather(places) == ids).to_numpy()
        lengths = np.bincount(examples[is_known], minlength=len(cells)).astype(np.int32)
        return Bags(table_rows[places[is_known]], lengths, int((~is_known).sum()))

    @cached_property
    def _lookup(self) -> tuple[pl.Series, NDArray[np.int32]]:
        """The sorted ids and their rows. A join or an Enum would hash them all for each chunk."""
        vocabulary = pl.Series(self.vocabulary)
        rows = vocabulary.arg_sort()
        return vocabulary.gather(rows).set_sorted(), rows.to_numpy().astype(np.int32)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_lookup"}


@dataclass(frozen=True)
class NumberColumn:
    """A number becomes its rank among the training rows, so no unit or outlier matters.

    `ranks[i]`, from -1 to 1, is the rank of `quantiles[i]`. `unit` may stand beside a number.
    """

    name: str
    quantiles: list[float]
    ranks: list[float]
    unit: str = ""

    width: ClassVar[int] = 2

    def describe(self) -> tuple[str, str]:
        return "number", f"{self.quantiles[0]:g} to {self.quantiles[-1]:g} {self.unit}".rstrip()

    def encode(self, cells: pl.Series, notation: Notation) -> NDArray[np.float32]:
        parsed = parse_numbers(_text(cells), notation.decimal, self.unit)
        if notation.decimal is None and parsed.null_count() > cells.null_count():
            is_open = parse_numbers(cells, ".", self.unit).is_not_null()
            _refuse_open(cells, parsed, is_open, "Pass --decimal point or comma to settle it.")
        numbers = _checked(cells, parsed, "a number such as 1234.5")
        return _with_missing_flag([np.interp(numbers, self.quantiles, self.ranks)], numbers)


@dataclass(frozen=True)
class TimeColumn:
    """A time becomes its place in the training period, in the day and in the week.

    `first` and `last` are seconds since 1970. `clock` is None for dates written out.
    """

    name: str
    first: float
    last: float
    clock: str | None

    width: ClassVar[int] = 6

    def describe(self) -> tuple[str, str]:
        first, last = (np.datetime64(int(time), "s") for time in (self.first, self.last))
        return "time", f"{first} to {last} UTC"

    def encode(self, cells: pl.Series, notation: Notation) -> NDArray[np.float32]:
        parsed = parse_times(_text(cells), self.clock, *notation)
        if notation.date_order is None and parsed.null_count() > cells.null_count():
            is_open = parse_dates(cells, "dmy").is_not_null()
            _refuse_open(cells, parsed, is_open, "Pass --date-order dmy, mdy or ymd to settle it.")
        seconds = _checked(cells, parsed, "a time such as 2024-12-31 23:59:00")
        seconds = np.where(np.isinf(seconds), np.nan, seconds)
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


def _text(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String:
        raise ConfigError(f"column {cells.name!r} holds {cells.dtype}, not numbers or times.")
    return cells


def _refuse_open(cells: pl.Series, parsed: pl.Series, has_a_reading: pl.Series, fix: str) -> None:
    refuse_first(cells, parsed.is_null() & has_a_reading, f"which can be read in two ways. {fix}")


def _checked(cells: pl.Series, parsed: pl.Series, expected: str) -> NDArray[np.float64]:
    """`parsed`, with NaN for missing cells. Any other cell that did not parse is an error."""
    if parsed.null_count() > cells.null_count():
        refuse_first(
            cells,
            parsed.is_null() & without_missing(cells).is_not_null(),
            f"where {expected} is expected. Rewrite it, or train with --ignore or --column.",
        )
    return parsed.to_numpy()


def _with_missing_flag(
    inputs: list[NDArray[np.float64]], values: NDArray[np.float64]
) -> NDArray[np.float32]:
    return np.asarray(np.nan_to_num(np.column_stack([*inputs, np.isnan(values)])), np.float32)
