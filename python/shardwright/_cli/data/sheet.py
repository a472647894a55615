"""A table of text cells, kept on disk, that is read back a column or a chunk of rows at a time."""

import io
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from shardwright._cli.data.spill import Spill

# A column's cells, a chunk at a time. It can be gone through again and again.
Pieces = Iterable[pl.Series]


@dataclass(frozen=True)
class Chunk:
    """`rows` rows, which follow `rows_above` others in the file `source`."""

    source: str
    rows_above: int
    rows: int
    bounds: "array[int]"


class Sheet:
    """`digest` stands for the bytes of the files, and `notes` tell what was guessed about them."""

    def __init__(self, names: Sequence[str], has_header: bool = True) -> None:
        self.names = list(names)
        self.has_header = has_header
        self.rows = 0
        self.chunks: list[Chunk] = []
        self.digest = ""
        self.notes: list[str] = []
        self._places = {name: at for at, name in enumerate(names)}
        self._spill = Spill()

    def append(self, columns: Iterable[pl.Series], source: str, rows_above: int = 0) -> None:
        bounds = array("q", [self._spill.size])
        for cells in columns:
            cells.to_frame("cells").write_ipc(content := io.BytesIO(), compression="lz4")
            self._spill.append(content.getvalue())
            bounds.append(self._spill.size)
        self.chunks.append(Chunk(source, rows_above, len(cells), bounds))
        self.rows += len(cells)

    def cells(self, chunk: Chunk, name: str) -> pl.Series:
        at = self._places[name]
        content = self._spill.read(chunk.bounds[at], chunk.bounds[at + 1])
        return pl.read_ipc(io.BytesIO(content)).to_series().alias(name)

    def column(self, name: str, rows: int | None = None) -> Pieces:
        """The column's first `rows` cells."""
        return _Column(self, name, self.rows if rows is None else rows)


@dataclass(frozen=True)
class _Column:
    sheet: Sheet
    name: str
    rows: int

    def __iter__(self) -> Iterator[pl.Series]:
        left = self.rows
        for chunk in self.sheet.chunks:
            if left > 0:
                yield self.sheet.cells(chunk, self.name).head(left)
            left -= chunk.rows
