"""Reads a column of text as numbers, times or ids."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from shardwright._errors import ConfigError

# How pandas, R, spreadsheets and databases write a missing number or time.
MISSING = ["na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?"]
MISSING += ["#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]
LABEL_WORDS = dict.fromkeys(["false", "no", "f", "n"], "0")
LABEL_WORDS |= dict.fromkeys(["true", "yes", "t", "y"], "1")
DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")

# Times written as numbers: the ticks in a second, and the second at which the count starts.
CLOCKS = {"s": (1, 0), "ms": (1e3, 0), "us": (1e6, 0), "ns": (1e9, 0)}
CLOCKS["days"] = (1 / 86_400, -2_209_161_600)  # A spreadsheet's.
# From 1995 to 2040. No number lies in this period on two clocks.
_LIKELY_SECONDS = (788_918_400, 2_208_988_800)
_MAX_SECONDS = 253_402_300_800  # The year 10,000.

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
MONTH = rf"((?i:{'|'.join(_MONTHS)}))[A-Za-z]*\.?"
_YEAR = r"(\d{4}|\d\d)\b,?"
_TO_YEAR_FIRST = {
    "dmy": (rf"^(\d\d?)[-/.](\d\d?)[-/.]{_YEAR}", "$3-$2-$1"),
    "mdy": (rf"^(\d\d?)[-/](\d\d?)[-/]{_YEAR}", "$3-$1-$2"),
    "ymd": (r"^(\d\d)[-/.](\d\d?)[-/.](\d\d?)\b", "$1-$2-$3"),
}
_TIMES_OF_DAY = [" %H:%M:%S%.f%#z", " %H:%M:%S%.f", "", " %H:%M%#z", " %H:%M"]
_TIMES_OF_DAY += [" %I:%M:%S %p", " %I:%M %p"]


class CellError(ConfigError):
    """A bad cell, whose place in its file is for the caller to tell."""

    def __init__(self, column: str, cell: str | None, row: int, complaint: str) -> None:
        super().__init__(column, cell, row, complaint)

    def at(self, source: str, rows_above: int) -> ConfigError:
        column, cell, row, complaint = self.args
        shown = "an empty cell" if cell is None else repr(cell[:60])
        place = f"data row {rows_above + row + 1:,} of {source}"
        return ConfigError(f"column {column!r} has {shown} in {place}, {complaint}")


def refuse_first(cells: pl.Series, is_bad: pl.Series, complaint: str) -> None:
    """Raises for the first bad cell, if there is one."""
    if is_bad.any():
        row = is_bad.arg_true()[0]
        raise CellError(cells.name, cells[row], row, complaint)


def without_missing(cells: pl.Series) -> pl.Series:
    return cells.set(cells.str.to_lowercase().is_in(MISSING).fill_null(False), None)


def parse_numbers(cells: pl.Series, decimal: str | None = None, unit: str = "") -> pl.Series:
    """Null where a cell is not a number, or, with no `decimal` mark given, is one like 1,234."""
    plain = cells.cast(pl.Float64, strict=False)
    if decimal != "," and plain.null_count() == cells.null_count():
        return plain.fill_nan(None)
    text = pl.first().str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-", literal=True)
    if unit:
        text = text.str.replace(rf"\s*{pl.escape_regex(unit)}\s*", "")
    tidy = _select(cells, text)
    if decimal is not None:
        return _select(tidy, _number(decimal))
    point, comma = map(_number, DECIMAL_MARKS)
    is_open = pl.first().str.contains(",", literal=True) & (point != comma).fill_null(False)
    return _select(tidy, pl.when(~is_open).then(pl.coalesce(point, comma)))


def _number(decimal: str) -> pl.Expr:
    text, other = pl.first(), "," if decimal == "." else "."
    group = f"[{other} '\N{RIGHT SINGLE QUOTATION MARK}]"
    is_grouped = text.str.contains(rf"^[-+]?[1-9]\d?\d?({group}\d\d\d)+([{decimal}]\d*)?$")
    grouped = pl.when(is_grouped).then(text.str.replace_all(group, ""))
    digits = grouped.when(~text.str.contains(other, literal=True)).then(text)
    return digits.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).fill_nan(None)


def parse_dates(cells: pl.Series, order: str | None = None) -> pl.Series:
    """Seconds since 1970, in UTC unless a cell gives its offset.

    Null where a cell is not a date, or, with no `order` given, is one like 01/02/2024.
    """
    if cells.str.contains(r"^\d{4}[-/]").all():
        return _parse_year_first(cells)
    if order is None:
        each = pl.DataFrame({order: parse_dates(cells, order) for order in DATE_ORDERS})
        earliest, latest = pl.min_horizontal(pl.all()), pl.max_horizontal(pl.all())
        return each.select(pl.when(earliest == latest).then(earliest)).to_series()
    text = (
        pl.first()
        .str.replace(*_TO_YEAR_FIRST[order])
        .str.replace(rf"^(\d\d?)\.?[- ]{MONTH}[- ]{_YEAR}", "$3-$2-$1")
        .str.replace(rf"^{MONTH} (\d\d?),? {_YEAR}", "$3-$1-$2")
        .str.replace_many(_MONTHS, [str(n + 1) for n in range(12)], ascii_case_insensitive=True)
        .str.replace(r"^(\d{4})\.(\d\d?)\.", "$1-$2-")
        .str.replace(r"^([0-6]\d-\d\d?-\d\d?)\b", "20$1")
        .str.replace(r"^(\d\d-\d\d?-\d\d?)\b", "19$1")
    )
    return _parse_year_first(_select(cells, pl.when(text.str.contains(r"^\d{4}")).then(text)))


def _parse_year_first(cells: pl.Series) -> pl.Series:
    text = _select(cells, pl.first().str.replace_many(["/", "T", " UTC"], ["-", " ", ""]))
    seconds = pl.Series(dtype=pl.Float64).extend_constant(None, len(text))

    def parse(cells: pl.Series, time: str) -> pl.Series:
        times = cells.str.to_datetime(f"%Y-%m-%d{time}", strict=False, time_zone="UTC", cache=False)
        return times.dt.epoch("ms") / 1000

    # The form of the first cell is most likely that of all.
    first = text.drop_nulls().head(1)
    for time in sorted(_TIMES_OF_DAY, key=lambda time: parse(first, time).null_count()):
        if seconds.null_count() > text.null_count():
            seconds = seconds.zip_with(seconds.is_not_null(), parse(text, time))
    return seconds


def clock_seconds(numbers: NDArray[np.float64], clock: str) -> NDArray[np.float64]:
    ticks_per_second, start = CLOCKS[clock]
    return numbers / ticks_per_second + start


def is_likely_time(seconds: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (_LIKELY_SECONDS[0] <= seconds) & (seconds <= _LIKELY_SECONDS[1])


def parse_times(
    cells: pl.Series, clock: str | None, decimal: str | None, order: str | None
) -> pl.Series:
    """Seconds since 1970. A number is on `clock`, unless it is a likely time on another."""
    if clock is None and (dates := parse_dates(cells, order)).null_count() == cells.null_count():
        return dates
    numbers = parse_numbers(cells, decimal).to_numpy()
    seconds = clock_seconds(numbers, clock) if clock else np.full(len(cells), np.nan)
    for other in CLOCKS:
        if other != "days" or clock is None:
            likely = clock_seconds(numbers, other)
            seconds = np.where(is_likely_time(likely), likely, seconds)
    seconds[np.isfinite(seconds) & (np.abs(seconds) > _MAX_SECONDS)] = np.nan
    times = pl.Series(seconds, nan_to_null=True)
    if times.null_count() == cells.null_count():
        return times
    return times.zip_with(times.is_not_null(), parse_dates(cells, order))


def split_ids(cells: pl.Series, separator: str | None) -> tuple[pl.Series, NDArray[np.int64]]:
    """The ids of all rows, end to end, and the row of each. An empty cell has none."""
    frame = cells.to_frame("id").with_row_index("row")
    ids = pl.col("id")
    if cells.dtype == pl.List:
        frame = frame.explode("id")
    elif separator is not None:
        # Python and JSON write a list as ['a', 'b'].
        lists = ids.str.replace(r"^\[(.*)\]$", "${1}").str.split(separator)
        frame = frame.with_columns(lists).explode("id").with_columns(ids.str.strip_chars(" '\""))
    frame = frame.filter(ids != "")
    return _respell(frame["id"]), frame["row"].to_numpy().astype(np.int64)


def _respell(ids: pl.Series) -> pl.Series:
    """Undoes what saving a file does to an id: 12.0 for 12, TRUE for true, accents set apart."""
    if not ids.str.contains(r"\.0$|^(TRUE|True|FALSE|False)$|[^\x00-\x7f]").any():
        return ids
    ids = ids.str.normalize("NFC").str.replace(r"^(-?\d+)\.0$", "$1")
    return ids.str.replace("^(TRUE|True)$", "true").str.replace("^(FALSE|False)$", "false")


def _select(cells: pl.Series, expression: pl.Expr) -> pl.Series:
    return cells.to_frame("cells").select(expression).to_series()
