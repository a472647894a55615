"""`shardwright predict`: a score for each row, as CSV."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import polars as pl
import torch

from shardwright._cli.batches import Batches
from shardwright._cli.data.examples import StoredExamples
from shardwright._cli.data.names import find_column
from shardwright._cli.data.notation import Notation, settle_notations
from shardwright._cli.data.schema import Schema
from shardwright._cli.data.sheet import Sheet
from shardwright._cli.deepfm import model_to_predict
from shardwright._cli.file_flags import notation_flags, read_files
from shardwright._cli.saved_model import read_saved_model
from shardwright._cli.tables import tables_of
from shardwright._cli.text import printable
from shardwright._errors import ConfigError

_SCORE = "score"
# A spreadsheet runs a cell that starts so, also in full-width characters, unless it is a number.
_FORMULA = r"^\s*[-=+@\u{ff0d}\u{ff1d}\u{ff0b}\u{ff20}]"
_NUMBER = r"^[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?$"


def run(arguments: Namespace) -> None:
    schema = read_saved_model(arguments.model).schema
    model = model_to_predict(schema, arguments.model)
    expected = [schema.label.column, *(column.name for column in schema.columns)]
    sheet = read_files(arguments, [*expected, *arguments.keep])
    kept = _kept_columns(sheet, arguments.keep)
    # Every row is checked before the first score is printed.
    examples = _encode(sheet, schema, notation_flags(arguments))

    _print_rows([_as_inert_text(pl.Series([name])) for name in [*kept, _SCORE]], quote="necessary")
    scores, waiting = _scores(model, Batches(examples, tables_of(schema), 0, 1)), torch.empty(0)
    for chunk in sheet.chunks:
        while len(waiting) < chunk.rows:
            waiting = torch.cat([waiting, next(scores)])
        ready, waiting = waiting[: chunk.rows], waiting[chunk.rows :]
        columns = [_as_inert_text(sheet.cells(chunk, name)) for name in kept]
        # Quoted, so that a spreadsheet that cuts at ; finds no formula inside a cell either.
        _print_rows([*columns, pl.Series(ready.numpy())], quote="non_numeric")


def _kept_columns(sheet: Sheet, wanted: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(find_column(sheet.names, name, "--keep") for name in wanted))
    if _SCORE in names:
        raise ConfigError(f"--keep {_SCORE}: the output has a column of that name already.")
    for chunk in sheet.chunks[:1]:
        for name in names:
            if (dtype := sheet.cells(chunk, name).dtype) not in (pl.String, pl.List(pl.String)):
                raise ConfigError(f"--keep {name}: CSV cannot hold its values, which are {dtype}.")
    return names


def _encode(sheet: Sheet, schema: Schema, flags: Notation) -> StoredExamples:
    names = schema.find_in(sheet)
    dense = {names[c.name]: sheet.column(names[c.name]) for c in schema.dense_columns}
    notations, _ = settle_notations(dense, flags, schema.notation)
    examples, unseen = schema.encode(sheet, notations, lambda c: np.zeros(c.rows, np.float32))
    notes = sheet.notes + [
        f"{printable(name)}: left out {count:,} id{'s' * (count > 1)} that training never saw."
        for name, count in unseen.items()
        if count
    ]
    print(*notes, sep="\n", end="\n" * bool(notes), file=sys.stderr)
    return examples


@torch.no_grad()
def _scores(model: torch.nn.Module, batches: Batches) -> Iterator[torch.Tensor]:
    for batch in batches.in_file_order():
        _, (_, logits) = model(batch)
        yield logits.sigmoid()


def _as_inert_text(cells: pl.Series) -> pl.Series:
    text = cells.list.join("|") if cells.dtype == pl.List else cells
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(is_formula.fill_null(False), text)


def _print_rows(columns: Sequence[pl.Series], quote: Literal["necessary", "non_numeric"]) -> None:
    rows = pl.DataFrame({str(at): column for at, column in enumerate(columns)})
    sys.stdout.buffer.write(rows.write_csv(include_header=False, quote_style=quote).encode())
    sys.stdout.buffer.flush()
