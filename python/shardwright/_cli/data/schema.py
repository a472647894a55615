"""All that training decided about a file, which is what it takes to encode another."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwright._cli.data.cells import CellError
from shardwright._cli.data.columns import Column, IdColumn, NumberColumn, TimeColumn
from shardwright._cli.data.examples import Examples, StoredExamples
from shardwright._cli.data.labels import Label
from shardwright._cli.data.names import match_name, suggest
from shardwright._cli.data.notation import Notation
from shardwright._cli.data.sheet import Chunk, Sheet
from shardwright._errors import ConfigError


@dataclass(frozen=True)
class Schema:
    """`columns` are in the file's order, less the label's, which stood at `label_place`."""

    columns: list[Column]
    label: Label
    label_place: int
    has_header: bool
    notation: Notation

    @property
    def id_columns(self) -> list[IdColumn]:
        return [column for column in self.columns if isinstance(column, IdColumn)]

    @property
    def dense_columns(self) -> list[NumberColumn | TimeColumn]:
        return [column for column in self.columns if isinstance(column, NumberColumn | TimeColumn)]

    @property
    def dense_width(self) -> int:
        return sum(column.width for column in self.dense_columns)

    def find_in(self, sheet: Sheet) -> dict[str, str]:
        """The sheet's name for each column that the model reads."""
        used = [column.name for column in self.id_columns + self.dense_columns]
        if self.has_header and sheet.has_header:
            found = {name: match_name(sheet.names, name) for name in used}
            if absent := [name for name in used if found[name] is None]:
                raise ConfigError(
                    f"the model needs a column {absent[0]!r}, which the file lacks. "
                    + suggest(sheet.names, absent[0], taken=set(found.values()))
                )
            return {name: match for name, match in found.items() if match}
        names = list(sheet.names)
        if len(names) == len(self.columns) + 1:
            del names[self.label_place]
        if len(names) != len(self.columns):
            raise ConfigError(
                f"without a header, columns go by their place, so the file needs the "
                f"{len(self.columns) + 1} that training had, or those less the label. "
                f"It has {len(names)}."
            )
        pairs = zip(self.columns, names, strict=True)
        return {column.name: name for column, name in pairs if column.name in used}

    def encode(
        self,
        sheet: Sheet,
        notations: Mapping[str, Notation],
        labels: Callable[[Chunk], NDArray[np.float32]],
    ) -> tuple[StoredExamples, Counter[str]]:
        """Every row of the sheet, and for each id column the number of ids that were unseen."""
        names = self.find_in(sheet)
        stored, unseen = StoredExamples(len(self.id_columns), self.dense_width), Counter[str]()
        for chunk in sheet.chunks:
            with placing_bad_cells(chunk):
                bags = {
                    c.name: c.encode(sheet.cells(chunk, names[c.name])) for c in self.id_columns
                }
                dense = [np.empty((chunk.rows, 0), np.float32)]
                for column in self.dense_columns:
                    name = names[column.name]
                    dense.append(column.encode(sheet.cells(chunk, name), notations[name]))
            stored.append(Examples.of(list(bags.values()), np.hstack(dense), labels(chunk)))
            unseen.update({name: column.unseen for name, column in bags.items()})
        return stored, unseen


@contextmanager
def placing_bad_cells(chunk: Chunk) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        raise error.at(chunk.source, chunk.rows_above) from None
