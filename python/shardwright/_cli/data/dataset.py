"""A sheet made ready for training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwright._cli.data.columns import Column, UnusedColumn
from shardwright._cli.data.examples import StoredExamples
from shardwright._cli.data.guessing import fit_column, guess_column
from shardwright._cli.data.labels import parse_label
from shardwright._cli.data.names import find_column
from shardwright._cli.data.notation import Notation, settle_notations
from shardwright._cli.data.schema import Schema, placing_bad_cells
from shardwright._cli.data.sheet import Chunk, Sheet
from shardwright._errors import ConfigError

_MIN_TRAINING_ROWS = 10


@dataclass(frozen=True)
class ColumnFlags:
    """What the user said about the columns. `kinds` maps a column to its kind."""

    label: str
    ignored: Sequence[str] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    notation: Notation = field(default_factory=Notation)


@dataclass(frozen=True)
class Dataset:
    """The first `training_rows` examples train the model, and the others are held out.

    `digest` stands for the bytes of the files.
    """

    schema: Schema
    examples: StoredExamples
    training_rows: int
    positive_share: float
    digest: str

    @property
    def held_out_rows(self) -> int:
        return len(self.examples) - self.training_rows


def prepare_dataset(sheet: Sheet, flags: ColumnFlags, holdout: float) -> Dataset:
    """Fits the columns to the training rows alone, and encodes every row."""
    label = parse_label(flags.label, sheet.names)
    ignored = {find_column(sheet.names, name, "--ignore") for name in flags.ignored}
    kinds = {find_column(sheet.names, name, "--column"): k for name, k in flags.kinds.items()}
    if label.column in ignored and not label.comparison:
        raise ConfigError(f"{label.column!r} is both the --label and a column to --ignore.")
    if twice := kinds.keys() & {label.column, *ignored}:
        raise ConfigError(f"--column names {min(twice)!r}, which --label or --ignore names too.")

    training_rows = sheet.rows - max(1, round(sheet.rows * holdout))
    if training_rows < _MIN_TRAINING_ROWS:
        raise ConfigError(
            f"too few rows: the file has {sheet.rows}, and training needs {_MIN_TRAINING_ROWS} "
            f"besides those that --holdout {holdout:g} keeps back."
        )
    read = {n: sheet.column(n) for n in sheet.names if n not in ignored or n == label.column}
    notations, usual = settle_notations(read, flags.notation, Notation())

    def labels(chunk: Chunk) -> NDArray[np.float32]:
        with placing_bad_cells(chunk):
            return label.encode(sheet.cells(chunk, label.column), notations[label.column])

    positives, left = 0, training_rows
    for chunk in sheet.chunks:
        positives += int(np.count_nonzero(labels(chunk)[: max(0, left)]))
        left -= chunk.rows
    if positives in (0, training_rows):
        raise ConfigError(
            f"the label {str(label)!r} is {min(positives, 1)} in all {training_rows:,} training "
            "rows, so there is nothing to learn. Check --label, or shuffle the file if it is "
            "sorted by label."
        )

    def decide(name: str) -> Column:
        if name in ignored:
            return UnusedColumn(name, "--ignore")
        column = sheet.column(name, training_rows)
        if name in kinds:
            return fit_column(column, kinds[name], notations[name])
        return guess_column(column, notations[name])

    columns = [decide(name) for name in sheet.names if name != label.column]
    schema = Schema(columns, label, sheet.names.index(label.column), sheet.has_header, usual)
    if not schema.id_columns:
        raise ConfigError(
            "no column holds ids that repeat, so there is no table to train. To have a column "
            "read as ids, pass --column NAME=id."
        )
    examples, _ = schema.encode(sheet, notations, labels)
    # In float32, like the labels, on which the model's first bias depends to the last bit.
    positive_share = float(np.float32(positives / training_rows))
    return Dataset(schema, examples, training_rows, positive_share, sheet.digest)
