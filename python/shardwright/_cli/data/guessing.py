"""Decides what a column is from its name and its training rows, and fits it to them."""

import re

import numpy as np
import polars as pl

from shardwright._cli.data.cells import parse_dates, parse_numbers, split_ids, without_missing
from shardwright._cli.data.columns import Column, IdColumn, NumberColumn, TimeColumn, UnusedColumn

# Beyond this share of distinct ids, a table could only learn the training labels by heart.
_MAX_DISTINCT_SHARE = 0.95
# A column of numbers or dates with a few stray cells is a mistake to report, not a column of ids.
_MOST_CELLS = 0.9
_QUANTILE_COUNT = 65
# Fewer whole numbers than this that fill a range are more likely ages or counts than ids.
_MIN_NUMBERED_IDS = 200
# Numbers are taken for Unix times if they all lie between 1995 and 2040.
_UNIX_SECONDS = (788_918_400, 2_208_988_800)
# The share of cells that must hold a separator. Plain text has commas too, but seldom a bar.
_LIST_SEPARATORS = {"|": 0.01, ";": 0.25, ",": 0.25}

_ID_NAME = re.compile(
    r"(^|[^a-z])(ids?|[ug]?uid|key|code|hash|sku|zip|category"
    r"|(user|item|movie|product|customer|session|ad)(id)?)$"
)
# Leading zeros, or more digits than a float keeps.
_ID_DIGITS = r"^(0\d+|\d{16,})$"
# Forms that are recognised only to be refused, rather than be taken for ids: $1,234.50, 1,5 or
# 12%, and 01/02/2024 or 1 Feb 2024.
_NUMBER_FORM = r"^[-+−($€£\s]*(\d+|\d{1,3}([,.'’\s]\d{3})+)([.,]\d+)?[-)%$€£\s]*$"  # noqa: RUF001
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_FORM = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?/\d\d?/\d\d|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?, \d{{4}})($|[ T,])"
)


def guess_column(cells: pl.Series) -> Column:
    name = cells.name
    if cells.dtype not in (pl.String, pl.List(pl.String)):
        return UnusedColumn(name, f"{cells.dtype.base_type()} values of this kind are not read")
    if cells.n_unique() == 1:
        return UnusedColumn(name, "constant")
    if cells.dtype == pl.List:
        return _fit_ids(cells)

    present = without_missing(cells).drop_nulls()
    if present.is_empty():
        return UnusedColumn(name, "empty")
    numbers = parse_numbers(present)
    if numbers.count() == len(cells) > 2 and (numbers.diff().drop_nulls() == 1).all():
        return UnusedColumn(name, "a row index")
    if _is_named_as_id(name):
        return _fit_ids(cells, _list_separator(present))
    if _share(present.str.contains(_DATE_FORM)) >= _MOST_CELLS:
        return _fit_time(name, parse_dates(present), None)
    if _share(numbers.is_not_null() | present.str.contains(_NUMBER_FORM)) < _MOST_CELLS:
        return _fit_ids(cells, _list_separator(present))

    numbers = numbers.filter(numbers.is_finite())
    for ticks_per_second in (1, 10**3, 10**6, 10**9):
        seconds = numbers / ticks_per_second
        if len(seconds) and seconds.is_between(*_UNIX_SECONDS).all():
            return _fit_time(name, seconds, ticks_per_second)
    if present.str.contains(_ID_DIGITS).any() or _are_numbered_ids(numbers):
        return _fit_ids(cells)
    return _fit_number(name, numbers)


def _share(matches: pl.Series) -> float:
    return float(matches.sum()) / len(matches)


def _is_named_as_id(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return _ID_NAME.search(words) is not None


def _are_numbered_ids(numbers: pl.Series) -> bool:
    """Whether these are many whole numbers that start near 0 and leave few gaps."""
    distinct = numbers.unique().to_numpy()
    return bool(
        len(distinct) >= _MIN_NUMBERED_IDS
        and (distinct % 1 == 0).all()
        and distinct.min() >= 0
        and len(distinct) >= 0.75 * distinct.max()
    )


def _list_separator(present: pl.Series) -> str | None:
    if present.str.contains(r"^\[.*\]$").all():
        return ","
    for separator, least_share in _LIST_SEPARATORS.items():
        if _share(present.str.contains(separator, literal=True)) >= least_share:
            return separator
    return None


def _fit_ids(cells: pl.Series, separator: str | None = None) -> Column:
    ids = split_ids(cells, separator).explode().drop_nulls()
    counts = ids.alias("id").value_counts()
    if counts.height >= _MAX_DISTINCT_SHARE * len(ids):
        return UnusedColumn(cells.name, "its values hardly repeat")
    # With the commonest ids first, the hot rows of a table are one band.
    vocabulary = counts.sort("count", "id", descending=[True, False])["id"].to_list()
    is_list = separator is not None or cells.dtype == pl.List
    return IdColumn(cells.name, vocabulary, is_list, separator)


def _fit_number(name: str, numbers: pl.Series) -> NumberColumn:
    # If no cell parsed, encoding names the first one.
    values = np.sort(numbers.to_numpy()) if len(numbers) else np.zeros(1)
    quantiles = np.unique(np.quantile(values, np.linspace(0, 1, _QUANTILE_COUNT), method="nearest"))
    below = np.searchsorted(values, quantiles, "left")
    up_to = np.searchsorted(values, quantiles, "right")
    return NumberColumn(name, quantiles.tolist(), ((below + up_to) / len(values) - 1).tolist())


def _fit_time(name: str, seconds: pl.Series, ticks_per_second: int | None) -> TimeColumn:
    values = seconds.drop_nulls().to_numpy() if seconds.count() else np.zeros(1)
    return TimeColumn(name, float(values.min()), float(values.max()), ticks_per_second)
