"""Decides what a column is from its name and its training rows, and fits it to them."""

import re
from collections.abc import Iterator
from math import inf

import numpy as np
import polars as pl

from shardwright._cli.data.cells import (
    CLOCKS,
    MONTH,
    clock_seconds,
    is_likely_time,
    parse_numbers,
    parse_times,
    split_ids,
    without_missing,
)
from shardwright._cli.data.columns import Column, IdColumn, NumberColumn, TimeColumn, UnusedColumn
from shardwright._cli.data.notation import MOST_CELLS, Notation, find_unit
from shardwright._cli.data.sheet import Pieces
from shardwright._cli.data.summaries import by_frequency, count_distinct, sample
from shardwright._errors import ConfigError

# Beyond this share of distinct ids, a table could only learn the training labels by heart.
_MAX_DISTINCT_SHARE = 0.95
# The same, with room for an estimate's error.
_SURELY_TOO_DISTINCT_SHARE = 0.97
_QUANTILE_COUNT = 65
# Fewer whole numbers than this that fill a range are more likely ages or counts than ids.
_MIN_NUMBERED_IDS = 200
# The share of cells that must hold a separator. Plain text has commas too, but seldom a bar.
_LIST_SEPARATORS = {"|": 0.01, ";": 0.25, ",": 0.25}

_ID_NAME = re.compile(
    r"(^|[^a-z])(ids?|[ug]?uid|key|code|hash|sku|zip|category"
    r"|(user|item|movie|product|customer|session|ad)(id)?)$"
)
_RATE_NAME = re.compile(r"[^a-z]per[^a-z]")
_TIME_NAME = re.compile(r"(^|[^a-z])(date|day|time|timestamp|datetime|at|on)($|[^a-z])")
# Leading zeros, or more digits than a float keeps.
_ID_DIGITS = r"^(0\d+|\d{16,})$"
# Wider than what can be read, so that (1,234) or 31/31/2024 is refused rather than taken for an id.
_NUMBER_FORM = r"^[-+−($€£\s]*(\d+|\d{1,3}([,.'’\s]\d{3})+)([.,]\d+)?[-)%$€£\s]*$"  # noqa: RUF001
_DATE_FORM = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?/\d\d?/\d\d|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|\d\d?[- ]{MONTH}[- ]\d\d(\d\d)?|{MONTH} \d\d?, \d{{4}})($|[ T,])"
)


def guess_column(column: Pieces, notation: Notation) -> Column:
    first = next(iter(column))
    name = first.name
    if first.dtype not in (pl.String, pl.List(pl.String)):
        return UnusedColumn(name, f"{first.dtype.base_type()} values of this kind are not read")
    if all(pl.concat([first.head(1), piece]).n_unique() == 1 for piece in column):
        return UnusedColumn(name, "constant")
    if first.dtype == pl.List:
        return _ids_that_repeat(name, column)

    present = without_missing(sample(column)).drop_nulls()
    if present.is_empty():
        return UnusedColumn(name, "empty")
    if _counts_up(column):
        return UnusedColumn(name, "a row index")
    if _ID_NAME.search(_words(name)) and not _RATE_NAME.search(_words(name)):
        return _ids_that_repeat(name, column, _list_separator(present))
    if _share(present.str.contains(_DATE_FORM)) >= MOST_CELLS:
        return _fit_time(name, column, None, notation)
    unit = find_unit(present)
    numbers = parse_numbers(present, notation.decimal, unit)
    if _share(numbers.is_not_null() | present.str.contains(_NUMBER_FORM)) < MOST_CELLS:
        return _ids_that_repeat(name, column, _list_separator(present))
    if unit:
        return _fit_number(name, numbers, unit)

    clock = _clock(numbers)
    # Many a price or count is as large as a spreadsheet's number for a day.
    if clock and (clock != "days" or _TIME_NAME.search(_words(name))):
        return _fit_time(name, column, clock, notation)
    if present.str.contains(_ID_DIGITS).any() or _are_numbered_ids(present, column):
        return _ids_that_repeat(name, column)
    return _fit_number(name, numbers, unit)


def fit_column(column: Pieces, kind: str, notation: Notation) -> Column:
    """For a `kind` that the user gave: id, list, list:SEPARATOR, number or time."""
    first = next(iter(column))
    name, (kind, _, separator) = first.name, kind.partition(":")
    if first.dtype == pl.List(pl.String) and kind in ("id", "list"):
        return _fit_ids(name, column, None)
    if first.dtype != pl.String:
        raise ConfigError(f"--column {name}={kind}: the column holds {first.dtype}.")
    present = without_missing(sample(column)).drop_nulls()
    if present.is_empty():
        return UnusedColumn(name, "empty")
    if kind == "id":
        return _fit_ids(name, column, None)
    if kind == "list":
        found = (
            each for each in [*_LIST_SEPARATORS, " "] if present.str.contains_any([each]).any()
        )
        return _fit_ids(name, column, separator or next(found, "|"))
    unit = find_unit(present)
    numbers = parse_numbers(present, notation.decimal, unit)
    if kind == "number":
        return _fit_number(name, numbers, unit)
    return _fit_time(name, column, _clock(numbers) or ("s" if numbers.count() else None), notation)


def _share(matches: pl.Series) -> float:
    return float(matches.sum()) / len(matches)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _counts_up(column: Pieces) -> bool:
    last, rows = np.empty(0), 0
    for piece in column:
        numbers = np.concatenate([last, piece.cast(pl.Float64, strict=False).to_numpy()])
        if not np.isfinite(numbers).all() or (np.diff(numbers) != 1).any():
            return False
        last, rows = numbers[-1:], rows + len(piece)
    return rows > 2


def _clock(numbers: pl.Series) -> str | None:
    values = numbers.filter(numbers.is_finite()).to_numpy()
    fitting = (clock for clock in CLOCKS if is_likely_time(clock_seconds(values, clock)).all())
    return next(fitting, None) if len(values) else None


def _are_numbered_ids(present: pl.Series, column: Pieces) -> bool:
    """Whether these are many whole numbers that start near 0 and leave few gaps."""

    def finite(cells: pl.Series) -> pl.Series:
        numbers = cells.cast(pl.Float64, strict=False)
        return numbers.filter(numbers.is_finite())

    some = finite(present).unique().to_numpy()
    if len(some) < _MIN_NUMBERED_IDS or (some % 1 != 0).any() or some.min() < 0:
        return False
    if present.str.contains(r"\d[, ]\d|\.\d\d\d$").any():  # Nobody writes an id as 1,234.
        return False
    distinct, _ = count_distinct(map(finite, column))
    return bool(distinct >= 0.75 * some.max())


def _list_separator(present: pl.Series) -> str | None:
    if present.str.contains(r"^\[.*\]$").all():
        return ","
    for separator, least_share in _LIST_SEPARATORS.items():
        if _share(present.str.contains(separator, literal=True)) >= least_share:
            return separator
    return None


def _ids(column: Pieces, separator: str | None) -> Iterator[pl.Series]:
    return (split_ids(piece, separator)[0] for piece in column)


def _ids_that_repeat(name: str, column: Pieces, separator: str | None = None) -> Column:
    # An estimate first, so that a column of request ids never has to fit in memory.
    first = next(_ids(column, separator))
    if 2 * first.n_unique() >= len(first):
        distinct, total = count_distinct(_ids(column, separator))
        if distinct >= _SURELY_TOO_DISTINCT_SHARE * total:
            return UnusedColumn(name, "its values hardly repeat")
    return _fit_ids(name, column, separator, _MAX_DISTINCT_SHARE)


def _fit_ids(name: str, column: Pieces, separator: str | None, max_share: float = inf) -> Column:
    # With the commonest ids first, the hot rows of a table are one band.
    counts = by_frequency(_ids(column, separator))
    if counts.is_empty():
        return UnusedColumn(name, "empty")
    if counts.height >= max_share * float(counts["count"].sum()):
        return UnusedColumn(name, "its values hardly repeat")
    is_list = separator is not None or next(iter(column)).dtype == pl.List
    return IdColumn(name, counts["id"].to_list(), is_list, separator)


def _fit_number(name: str, numbers: pl.Series, unit: str) -> NumberColumn:
    numbers = numbers.filter(numbers.is_finite())
    # If no cell parsed, encoding names the first one.
    values = np.sort(numbers.to_numpy()) if len(numbers) else np.zeros(1)
    quantiles = np.unique(np.quantile(values, np.linspace(0, 1, _QUANTILE_COUNT), method="nearest"))
    below = np.searchsorted(values, quantiles, "left")
    up_to = np.searchsorted(values, quantiles, "right")
    ranks = (below + up_to) / len(values) - 1
    return NumberColumn(name, quantiles.tolist(), ranks.tolist(), unit)


def _fit_time(name: str, column: Pieces, clock: str | None, notation: Notation) -> TimeColumn:
    ends: list[float] = []
    for piece in column:
        seconds = parse_times(piece, clock, *notation).to_numpy()
        if len(seconds := seconds[np.isfinite(seconds)]):
            ends += [float(seconds.min()), float(seconds.max())]
    return TimeColumn(name, min(ends, default=0.0), max(ends, default=0.0), clock)
