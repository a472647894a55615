"""Reads a column of text as labels, numbers, times or ids."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from shardwright._errors import ConfigError

# How pandas, R, spreadsheets and databases write a missing number or time.
_MISSING = ["na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?"]
_LABEL_WORDS = {"false": "0", "no": "0", "true": "1", "yes": "1"}
_TIME_FORMATS = [
    "%Y-%m-%d %H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y-%m-%d %H:%M%#z",
    "%Y-%m-%d %H:%M",
    "%Y-%m-%d",
]


def without_missing(cells: pl.Series) -> pl.Series:
    return cells.set(cells.str.to_lowercase().is_in(_MISSING).fill_null(False), None)


def parse_numbers(cells: pl.Series) -> pl.Series:
    """Null where a cell is not a number."""
    return cells.cast(pl.Float64, strict=False).fill_nan(None)


def parse_dates(cells: pl.Series) -> pl.Series:
    """Seconds since 1970, in UTC unless a cell gives its offset. Null where it is not a date."""
    text = pl.first().str.replace_many(["/", "T", " UTC"], ["-", " ", ""])
    times = (text.str.to_datetime(form, strict=False, time_zone="UTC") for form in _TIME_FORMATS)
    return cells.to_frame().select(pl.coalesce(times).dt.epoch("ms") / 1000).to_series()


def split_ids(cells: pl.Series, separator: str | None) -> pl.Series:
    """A list of ids for each row. An empty cell is an empty list."""
    if cells.dtype == pl.List:
        lists = pl.first()
    elif separator is None:
        lists = pl.concat_list(pl.first())
    else:
        # Python and JSON write a list as ['a', 'b'].
        parts = pl.first().str.replace(r"^\[(.*)\]$", "${1}").str.split(separator)
        lists = parts.list.eval(pl.element().str.strip_chars(" '\""))
    present = lists.list.eval(pl.element().filter(pl.element() != "")).fill_null([])
    return cells.to_frame().select(present).to_series()


def read_labels(cells: pl.Series) -> NDArray[np.float32]:
    if cells.dtype != pl.String:
        raise ConfigError(f"the label {cells.name!r} holds {cells.dtype}, not 0 or 1.")
    labels = parse_numbers(cells.str.to_lowercase().replace(_LABEL_WORDS))
    refuse_first(
        cells,
        ~labels.is_in([0.0, 1.0]).fill_null(False),
        "but a label is 0 or 1, true or false, or yes or no. Fix the row, or pass another --label.",
    )
    return labels.to_numpy().astype(np.float32)


def refuse_first(cells: pl.Series, is_bad: pl.Series, complaint: str) -> None:
    """Raises for the first bad cell, if there is one."""
    if is_bad.any():
        row = is_bad.arg_true()[0]
        cell = "an empty cell" if cells[row] is None else repr(cells[row][:60])
        raise ConfigError(f"column {cells.name!r} has {cell} in data row {row + 1}, {complaint}")
