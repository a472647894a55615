"""Guesses from a text file's first lines what separates its cells, and where its rows begin."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from shardwright._cli.data.cells import LABEL_WORDS, MISSING
from shardwright._cli.data.names import loose

# Stands in for a separator of several characters, which the csv module does not take.
UNIT_SEPARATOR = "\x1f"
# Of two that fit equally well, the earlier one wins: the later ones also occur inside cells.
_SEPARATORS = ["\t", "\x01", "::", ";", ",", "|"]
# Where a column's words repeat this often, a first cell that is none of them is likely its name.
_REPEATS_OF_A_FEW_WORDS = 5
_NUMBER_OR_DATE = re.compile(r"[-+$€£]?[.,]?\d[\d\s.,:/'+\-eETZ%]*")
_DECIMAL_COMMA = re.compile(r"[^,]*|\W*[\d.\s]+,\d+\W*")


@dataclass(frozen=True)
class TextFlags:
    """What the user said about text files. None is left to be guessed."""

    encoding: str | None = None
    separator: str | None = None
    skip_lines: int | None = None
    header: bool | None = None


class Dialect(NamedTuple):
    """The rows start after `lines_above` lines, which include the header if there is one."""

    separator: str
    lines_above: int
    header: list[str] | None
    width: int


class Record(NamedTuple):
    """A row's cells. It takes up the lines from `start` to before `stop`, counted from 0."""

    cells: list[str]
    start: int
    stop: int


def split_records(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[Record]:
    delimiter = separator if len(separator) == 1 else UNIT_SEPARATOR
    lines = (line.replace(separator, delimiter) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    start = 0
    for cells in reader:
        if delimiter != separator:
            cells = [cell.replace(delimiter, separator) for cell in cells]
        yield Record(cells, start, reader.line_num)
        start = reader.line_num


def guess_dialect(lines: list[str], flags: TextFlags, expected: Collection[str]) -> Dialect | None:
    """`expected` are names that a header would have. None if there are no rows."""
    names = {loose(name) for name in expected if any(map(str.isalpha, name))}
    separator = flags.separator
    if lines and (told := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # A line for Excel.
        separator, lines = separator or told[1], ["\n", *lines[1:]]
    separator = separator or _guess_separator(lines, names)
    records = _records(lines, separator)
    if not records:
        return None

    named = _most_named(records, names)
    top = 0
    if flags.skip_lines is None:
        top = _below_title(records) if named is None else named
    first, *others = records[top:]
    has_header = flags.header
    if has_header is None:
        has_header = _count_named(first, names) > 0 or _is_header(first, others)
    if has_header:
        return Dialect(separator, first.stop, first.cells, len(first.cells))
    width = max(len(first.cells), _usual_width(records[top:])[0])
    # With no header below it, a line of the full width is a row, however many cells are empty.
    rows = (r for r in records[:top] if len(r.cells) == width and sum(map(bool, r.cells)) > 1)
    return Dialect(separator, next(rows, first).start, None, width)


def _records(lines: Sequence[str], separator: str) -> list[Record]:
    records = []
    with suppress(csv.Error):  # Reading the rows reports it, with its line.
        for record in split_records(lines, separator):
            if any(cells := [cell.strip() for cell in record.cells]):
                records.append(record._replace(cells=cells))
    return records


def _guess_separator(lines: Sequence[str], names: Collection[str]) -> str:
    def fit(separator: str) -> tuple[int, int]:
        """How many expected names it finds in a line, and how many lines it cuts alike."""
        records = _records(lines, separator)
        width, count = _usual_width(records)
        named = max((_count_named(r, names) for r in records if len(r.cells) > 1), default=0)
        return named, count if width > 1 else 0

    fits = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    if not fits[best][0]:
        if any(loose(line.strip()) in names for line in lines[:1]):
            return UNIT_SEPARATOR  # There is one column, so nothing in its cells separates them.
        if 2 * fits[best][1] <= len(_records(lines, best)):
            return " " if fit(" ") > fits[best] else best
    if best == ";" and fits[";"] == fits[","]:
        cells = (cell for record in _records(lines, ";")[1:] for cell in record.cells)
        if not all(map(_DECIMAL_COMMA.fullmatch, cells)):
            raise OSError("both ',' and ';' could separate its cells. Pass --separator")
    return best


def _usual_width(records: Sequence[Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many records have it."""
    counts = Counter(len(record.cells) for record in records)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def _count_named(record: Record, names: Collection[str]) -> int:
    return len({loose(cell) for cell in record.cells if cell}.intersection(names)) if names else 0


def _most_named(records: Sequence[Record], names: Collection[str]) -> int | None:
    """A title may mention a name too, but is narrower. So may a row, but it follows other rows."""
    width, _ = _usual_width(records)
    scores = []
    for record in records:
        filled = sum(map(bool, record.cells))
        scores.append(_count_named(record, names) * min(width, filled))
        if filled >= width > 2 and any(map(_is_value, record.cells)):
            break
    return scores.index(max(scores)) if any(scores) else None


def _below_title(records: Sequence[Record]) -> int:
    """A spreadsheet pads a title with empty cells, so only the filled ones count."""
    width, _ = _usual_width(records)
    filled = [sum(map(bool, record.cells)) for record in records]
    usual = sorted(filled)[len(filled) // 2]
    for at, record in enumerate(records):
        is_full = filled[at] >= usual or (len(record.cells) >= width and 2 * filled[at] > usual)
        if is_full or (len(record.cells) > 1 and _is_value(record.cells[0])):
            return at
    return 0


def _is_header(first: Record, others: Sequence[Record]) -> bool:
    names = [cell for cell in first.cells if cell]
    if len(names) > 2 and names == [str(number) for number in range(len(names))]:
        return True  # As pandas writes unnamed columns.
    others = [record for record in others if record.cells != first.cells]
    looks_like_data = stands_out = False
    for at, cell in enumerate(first.cells):
        below = [record.cells[at] for record in others if at < len(record.cells)]
        below = [each for each in below if each and each.lower() not in MISSING]
        if not cell or cell.lower() in MISSING:
            continue
        if _is_value(cell) or cell in below:
            looks_like_data = True
        elif below and all(map(_is_value, below)) and not any(map(str.isdigit, cell[:1])):
            return True
        elif below and len(below) >= _REPEATS_OF_A_FEW_WORDS * len(set(below)):
            stands_out = True
    if not looks_like_data and not stands_out:
        uncut = ". It is a single cell, so check --separator too" * (len(first.cells) == 1)
        raise OSError(f"its first row could be names or data. Pass --header or --no-header{uncut}")
    return not looks_like_data


def _is_value(cell: str) -> bool:
    is_word = len(cell) > 1 and cell.lower() in LABEL_WORDS  # A column may well be called y.
    return is_word or _NUMBER_OR_DATE.fullmatch(cell) is not None
