"""A file's rows as the arrays that a model trains on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np
import polars as pl
from numpy.typing import NDArray

from shardwright._cli.data.cells import read_labels
from shardwright._cli.data.columns import (
    Bags,
    Column,
    IdColumn,
    NumberColumn,
    TimeColumn,
    UnusedColumn,
)
from shardwright._cli.data.guessing import guess_column
from shardwright._errors import ConfigError

_MIN_TRAINING_ROWS = 10
_MAX_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Examples:
    """One entry of `bags` for each id column, and the numbers and times side by side in `dense`."""

    bags: list[Bags]
    dense: NDArray[np.float32]
    labels: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    """The first `training_rows` examples train the model, and the others are held out."""

    label: str
    columns: list[Column]
    examples: Examples
    training_rows: int

    @property
    def id_columns(self) -> list[IdColumn]:
        return [column for column in self.columns if isinstance(column, IdColumn)]

    @property
    def training_labels(self) -> NDArray[np.float32]:
        return self.examples.labels[: self.training_rows]

    @property
    def held_out_labels(self) -> NDArray[np.float32]:
        return self.examples.labels[self.training_rows :]


def prepare_dataset(
    cells: pl.DataFrame, label: str, ignored: Collection[str], holdout: float
) -> Dataset:
    """Fits the columns to the training rows alone, and encodes every row."""
    _require_column(cells, label, "--label")
    for name in ignored:
        _require_column(cells, name, "--ignore")
    if label in ignored:
        raise ConfigError(f"{label!r} is both the --label and a column to --ignore.")

    training_rows = cells.height - max(1, round(cells.height * holdout))
    if training_rows < _MIN_TRAINING_ROWS:
        raise ConfigError(
            f"too few rows: the file has {cells.height}, and training needs {_MIN_TRAINING_ROWS} "
            f"besides those that --holdout {holdout:g} keeps back."
        )
    labels = read_labels(cells[label])
    if np.ptp(labels[:training_rows]) == 0:
        raise ConfigError(
            f"the label {label!r} is {labels[0]:g} in all {training_rows:,} training rows, so "
            "there is nothing to learn. Shuffle the file if it is sorted by label."
        )

    columns = [
        UnusedColumn(column.name, "--ignore") if column.name in ignored else guess_column(column)
        for column in cells.head(training_rows)
        if column.name != label
    ]
    dataset = Dataset(label, columns, _encode(cells, columns, labels), training_rows)
    if not dataset.id_columns:
        raise ConfigError(
            "no column holds ids that repeat, so there is no table to train. To have whole "
            "numbers read as ids, end their column's name with _id."
        )
    return dataset


def _encode(
    cells: pl.DataFrame, columns: Sequence[Column], labels: NDArray[np.float32]
) -> Examples:
    bags, dense = [], [np.empty((cells.height, 0), np.float32)]
    for column in columns:
        if isinstance(column, IdColumn):
            bags.append(column.encode(cells[column.name]))
        elif isinstance(column, NumberColumn | TimeColumn):
            dense.append(column.encode(cells[column.name]))
    return Examples(bags, np.hstack(dense), labels)


def _require_column(cells: pl.DataFrame, name: str, flag: str) -> None:
    if name in cells.columns:
        return
    by_lower_case = {column.lower(): column for column in cells.columns}
    if close := get_close_matches(name.lower(), by_lower_case, n=1):
        hint = f"Did you mean {by_lower_case[close[0]]!r}?"
    else:
        shown = ", ".join(repr(column[:40]) for column in cells.columns[:_MAX_NAMES_SHOWN])
        hint = f"Its columns are {shown}{', ...' if cells.width > _MAX_NAMES_SHOWN else '.'}"
    raise ConfigError(f"{flag} {name!r} is not a column of the file. {hint}")
