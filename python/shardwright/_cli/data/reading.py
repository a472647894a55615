"""Reads a CSV or Parquet file as text.

Every cell stays text, or a list of texts, until its column's role is known. So the id 0444778
keeps its zero, and the same rows give the same model in either format.
"""

import bz2
import gzip
import lzma
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import polars as pl
from polars.datatypes import DataTypeClass

from shardwright._errors import ConfigError

_SEPARATORS = ",;\t|"
_PARQUET_MAGIC = b"PAR1"
# Polars undoes zstd itself.
_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}


def read_cells(path: Path) -> pl.DataFrame:
    """The file's rows, less the blank ones. Cells are trimmed, and an empty one is null."""
    try:
        # Given a path, Polars would take it for a pattern or a URL.
        content = _decompressed(path.read_bytes())
        is_parquet = content.startswith(_PARQUET_MAGIC) and content.endswith(_PARQUET_MAGIC)
        frame = pl.read_parquet(content) if is_parquet else _read_csv(content)
    except (OSError, EOFError, lzma.LZMAError, zlib.error, pl.exceptions.PolarsError) as error:
        raise ConfigError(f"cannot read {path}: {_cause(error)}") from error
    cells = pl.DataFrame([_as_text(column) for column in frame])
    return cells.filter(pl.any_horizontal(pl.all().is_not_null()))


def _decompressed(content: bytes) -> bytes:
    for magic, decompress in _DECOMPRESSORS.items():
        if content.startswith(magic):
            return decompress(content)
    return content


def _read_csv(content: bytes) -> pl.DataFrame:
    # Excel for the Mac ends lines with a bare carriage return.
    line_end = "\r" if b"\n" not in content and b"\r" in content else "\n"

    def read(separator: str, rows: int | None = None) -> pl.DataFrame:
        # The header is read as a row, because Polars would rename repeated names silently.
        return pl.read_csv(
            content.lstrip(b"\r\n"),
            has_header=False,
            separator=separator,
            eol_char=line_end,
            infer_schema=False,
            n_rows=rows,
            truncate_ragged_lines=rows is not None,
        )

    def header_width(separator: str) -> int:
        try:
            return read(separator, rows=1).width
        except pl.exceptions.ComputeError:
            return 0

    rows = read(max(_SEPARATORS, key=header_width))
    names = [(name or "").strip() or f"column {at + 1}" for at, name in enumerate(rows.row(0))]
    if len(names) == 1:
        raise pl.exceptions.ComputeError("the first line is not a list of column names")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"{count} columns are called {name!r}. Give each a name of its own.")
    rows.columns = names
    return rows.slice(1)


def _as_text(column: pl.Series) -> pl.Series:
    """Types that have no text form stay as they are, and are left out of the model."""
    if isinstance(column.dtype, pl.List):
        if not _has_text_form(column.dtype.inner) or column.dtype.inner.is_float():
            return column
        return column.cast(pl.List(pl.String))
    if not _has_text_form(column.dtype):
        return column
    if isinstance(column.dtype, pl.Duration):
        column = column.dt.total_milliseconds() / 1000
    text = column.cast(pl.String).str.replace_all("\N{NO-BREAK SPACE}", " ", literal=True)
    return text.str.strip_chars().replace("", None)


def _has_text_form(dtype: pl.DataType | DataTypeClass) -> bool:
    return not dtype.is_nested() and dtype != pl.Binary


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    if isinstance(error, pl.exceptions.NoDataError):
        return "it is empty."
    detail = str(error).splitlines()[0][:100]
    if "more fields" in detail:
        detail = "a row has more cells than the first line has names"
    return f"{detail}. Give a Parquet file, or a UTF-8 CSV file whose first line names the columns."
