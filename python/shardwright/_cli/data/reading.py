"""Reads text and Parquet files into one sheet.

Every cell stays text, or a list of texts, until its column's role is known. So the id 0444778
keeps its zero, and the same rows give the same model in either format.
"""

import hashlib
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, NamedTuple

import polars as pl
from polars.datatypes import DataTypeClass
from polars.exceptions import PanicException, PolarsError

from shardwright._cli.data.delimited import DelimitedText
from shardwright._cli.data.dialect import TextFlags
from shardwright._cli.data.encoding import as_text
from shardwright._cli.data.names import column_names, match_name
from shardwright._cli.data.sheet import Sheet
from shardwright._cli.data.sources import READ_ERRORS, copy_on_disk, list_files, open_content, peek
from shardwright._errors import ConfigError

# The magic number, and the first byte of a page's or the footer's header.
_PARQUET_START = b"PAR1\x15"
_PARQUET_CHUNK_CELLS = 1 << 19
_MAX_NOTES = 10
# What a spreadsheet, a SQL shell, a chat or DOS puts below the rows.
_FOOTER = re.compile(r"((grand )?totals?|sum):?|\(\d+ rows?( affected)?\)|```|\x1a", re.I)


class _File(NamedTuple):
    names: list[str]
    has_header: bool
    chunks: Iterator[pl.DataFrame]


def read_sheet(paths: Sequence[Path], flags: TextFlags, expected: Collection[str] = ()) -> Sheet:
    """The files' rows, less the blank ones. Cells are trimmed, and an empty one is null.

    `expected` are names that the header probably has, which helps to find it.
    """
    sheet, digest = None, hashlib.sha256()
    notes: list[str] = []
    for path in list_files(paths):
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(open_content(path, digest.update))
                if peek(stream, len(_PARQUET_START)) == _PARQUET_START:
                    file = _open_parquet(stream, stack)
                else:
                    text = stack.enter_context(as_text(stream, flags.encoding))
                    file = _open_text(text, flags, expected, notes, path)
                if file is not None:
                    sheet = sheet or Sheet(file.names, file.has_header)
                    _append(sheet, file, path)
        except (*READ_ERRORS, UnicodeError, PolarsError, PanicException) as error:
            raise ConfigError(f"cannot read {path}: {_cause(error)}.") from error
    if sheet is None:
        raise ConfigError(f"cannot read {', '.join(map(str, paths))}: it is empty.")
    if (more := len(notes) - _MAX_NOTES) > 1:
        notes[_MAX_NOTES:] = [f"There are {more:,} more such notes."]
    sheet.digest, sheet.notes = digest.hexdigest(), notes
    return sheet


def _open_parquet(stream: IO[bytes], stack: ExitStack) -> _File | None:
    if not isinstance(stream, io.BufferedReader | io.BufferedRandom):
        stream = stack.enter_context(copy_on_disk(stream))
    # Given a path, Polars would take it for a pattern or a URL.
    frame = pl.scan_parquet(stream)
    if not (names := column_names(frame.collect_schema().names())):
        return None

    def chunks() -> Iterator[pl.DataFrame]:
        rows = frame.select(pl.len()).collect().item()
        for chunk in frame.collect_batches(
            chunk_size=max(1024, _PARQUET_CHUNK_CELLS // len(names))
        ):
            rows -= chunk.height
            yield _tidy(chunk)
        if rows:  # Before 2.2, Polars ends its batches in silence where it panics.
            raise PolarsError("its rows do not match their count")

    return _File(names, True, chunks())


def _open_text(
    stream: IO[str], flags: TextFlags, expected: Collection[str], notes: list[str], path: Path
) -> _File | None:
    text = DelimitedText(stream, flags, expected)
    if (dialect := text.dialect) is None:
        return None
    names = column_names(dialect.header or [""] * dialect.width)
    is_known = flags.header or any(match_name(names, name) for name in expected)
    if dialect.header is None or dialect.lines_above > 1 or not is_known:
        header = "below its header" if dialect.header else "with no header"
        line = (flags.skip_lines or 0) + dialect.lines_above + 1
        notes.append(f"{path}: the rows start at line {line}, {header}.")

    def chunks() -> Iterator[pl.DataFrame]:
        tidy = (_tidy(chunk, dialect.header) for chunk in text.chunks(dialect))
        filled = (chunk for chunk in tidy if chunk.height)
        for chunk, following in pairwise(chain(filled, [None])):
            assert chunk is not None
            if following is None and (footer := _footer(chunk)):
                notes.append(f"{path}: the last row, {footer!r}, is not data and is left out.")
                chunk = chunk.head(-1)
            yield chunk

    return _File(names, dialect.header is not None, chunks())


def _append(sheet: Sheet, file: _File, path: Path) -> None:
    places = list(range(len(file.names)))
    if file.has_header and sheet.has_header and file.names != sheet.names:
        matches = [match_name(file.names, name) for name in sheet.names]
        if None in matches:
            raise OSError(f"it lacks the first file's column {sheet.names[matches.index(None)]!r}")
        places = [file.names.index(name) for name in matches if name]
    if len(file.names) != len(sheet.names):
        raise OSError(f"it has {len(file.names)} columns, and the first file {len(sheet.names)}")
    rows = 0
    for chunk in file.chunks:
        if not chunk.height:
            continue
        columns = [chunk.to_series(at) for at in places]
        if rows == 0 and sheet.chunks:
            for name, cells in zip(sheet.names, columns, strict=True):
                if cells.dtype != (first := sheet.cells(sheet.chunks[0], name).dtype):
                    raise OSError(f"its {name!r} holds {cells.dtype}, and the first file's {first}")
        sheet.append(columns, str(path), rows)
        rows += chunk.height


def _tidy(chunk: pl.DataFrame, header: Sequence[str] | None = None) -> pl.DataFrame:
    """Drops blank rows, and the copies of the header that joining files leaves."""
    cells = pl.DataFrame([_as_text(column).alias(str(at)) for at, column in enumerate(chunk)])
    is_data = pl.any_horizontal(pl.all().is_not_null())
    if header and len(header) > 1:
        is_data &= pl.any_horizontal(
            pl.nth(at).ne_missing(name) for at, name in enumerate(header) if name
        )
    return cells.filter(is_data)


def _footer(chunk: pl.DataFrame) -> str | None:
    word = chunk[-1, 0]
    is_footer = word and _FOOTER.fullmatch(word) and (chunk.to_series() == word).sum() == 1
    return str(word) if is_footer else None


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
    text = pl.first().cast(pl.String)
    text = text.str.replace_many(["\N{NO-BREAK SPACE}", "\N{BYTE ORDER MARK}", "\0"], [" ", "", ""])
    return column.to_frame("cells").select(text.str.strip_chars().replace("", None)).to_series()


def _has_text_form(dtype: pl.DataType | DataTypeClass) -> bool:
    return not dtype.is_nested() and dtype != pl.Binary


def _cause(error: BaseException) -> str:
    if isinstance(error, UnicodeError):
        return f"{error}. Pass the right --encoding"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return f"it is damaged or cut short ({str(error).splitlines()[0][:100]})"
