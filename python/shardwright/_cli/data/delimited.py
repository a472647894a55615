"""Cuts a text file into cells, a chunk of rows at a time."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import IO

import polars as pl

from shardwright._cli.data.dialect import (
    UNIT_SEPARATOR,
    Dialect,
    TextFlags,
    guess_dialect,
    split_records,
)

# Room for a list of 200,000 ids. A file with no line ends is refused before it fills the memory.
MAX_LINE_CHARACTERS = 1 << 22
_CHUNK_CHARACTERS = 1 << 21
# A chunk has a cost for each column, so a wide file needs larger ones.
_CHUNK_CHARACTERS_PER_COLUMN = 1 << 13
_LINES_TO_GUESS_FROM = 200


class DelimitedText:
    def __init__(self, text: IO[str], flags: TextFlags, expected: Collection[str]) -> None:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        self._text = text
        self._lines_done = sum(1 for _ in islice(self._lines(), flags.skip_lines or 0))
        self._head: list[str] = []
        room = 2 * MAX_LINE_CHARACTERS
        for line in islice(self._lines(), _LINES_TO_GUESS_FROM):
            self._head.append(line.lstrip("\N{BYTE ORDER MARK}"))
            if (room := room - len(line)) < 0:
                break
        self.dialect = guess_dialect(self._head, flags, expected)

    def chunks(self, dialect: Dialect) -> Iterator[pl.DataFrame]:
        size = max(_CHUNK_CHARACTERS, _CHUNK_CHARACTERS_PER_COLUMN * dialect.width)
        self._lines_done += dialect.lines_above
        left = "".join(self._head[dialect.lines_above :])
        while chunk := left + self._text.read(size) + next(self._lines(), ""):
            left = ""
            yield self._cut(chunk.removesuffix("\n"), dialect)

    def _lines(self) -> Iterator[str]:
        while line := self._text.readline(MAX_LINE_CHARACTERS + 2):
            _check_length(len(line.removesuffix("\n")))
            yield line

    def _cut(self, chunk: str, dialect: Dialect) -> pl.DataFrame:
        rows = pl.Series(chunk.split("\n"))
        _check_length(rows.str.len_chars().to_numpy().max())
        separator, starts = dialect.separator, list(range(len(rows) + 1))
        has_quotes = '"' in chunk
        if has_quotes and _has_a_row_in_each_line(rows, dialect):
            cells = rows.str.splitn(separator, dialect.width).struct.unnest()
            self._lines_done += len(rows)
            text = pl.all().str.strip_chars()
            inside = text.str.extract(r'^"((?:[^"]|"")*)"$').str.replace_all('""', '"')
            return cells.select(inside.fill_null(text))
        # Polars' own reader loses its place at a quote inside a cell, as in 5" disk.
        if has_quotes or separator == " ":
            rows, starts = self._unquote((rows + "\n").to_list(), separator)
            separator = UNIT_SEPARATOR
        cells = rows.str.splitn(separator, dialect.width + 1).struct.unnest()
        surplus = cells.drop_in_place(cells.columns[-1]).str.strip_chars(separator + " \t") != ""
        if surplus.any():
            raise OSError(
                f"line {self._lines_done + starts[surplus.arg_true()[0]] + 1:,} has more cells "
                f"than the {dialect.width} that {dialect.separator!r} cuts the first row into. "
                "Quote a cell that holds a separator, or pass --separator or --skip-lines"
            )
        self._lines_done += starts[-1]
        return cells

    def _unquote(self, lines: list[str], separator: str) -> tuple[pl.Series, list[int]]:
        """The rows, and the line at which each starts. The last may go on past the chunk."""

        def further_lines() -> Iterator[str]:
            for line in self._lines():
                lines.append(line)
                yield line

        rows, starts = [], [0]
        try:
            for cells, start, stop in split_records(chain(lines[:], further_lines()), separator):
                if stop > start + 1:  # Else a stray quote would swallow the rows below it.
                    list(split_records(lines[start:stop], separator, strict=True))
                rows.append(UNIT_SEPARATOR.join(cells))
                starts.append(stop)
                if stop == len(lines):
                    break
        except csv.Error as error:
            line = self._lines_done + starts[-1] + 1
            raise OSError(f"a quote that opens in line {line:,} is not closed") from error
        return pl.Series(rows, dtype=pl.String), starts


def _has_a_row_in_each_line(lines: pl.Series, dialect: Dialect) -> bool:
    """Programs that use a separator which no text has often leave quotes as they are."""
    if dialect.separator not in ("\t", "\x01", "::") or lines[-1].count('"') % 2:
        return False
    counts = lines.filter(lines != "").str.count_matches(dialect.separator, literal=True)
    return dialect.width > 1 and (counts == dialect.width - 1).all()


def _check_length(characters: int) -> None:
    if characters > MAX_LINE_CHARACTERS:
        raise OSError(f"a line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
