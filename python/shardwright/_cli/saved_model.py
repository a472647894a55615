"""What `train` keeps in a checkpoint's `extra`: the schema, with its vocabularies, and the run."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwright._checkpoint.reading import read_extra
from shardwright._cli.data.columns import Column, IdColumn, NumberColumn, TimeColumn, UnusedColumn
from shardwright._cli.data.labels import Label
from shardwright._cli.data.notation import Notation
from shardwright._cli.data.schema import Schema
from shardwright._cli.job import Origin, Progress, ReshardResult
from shardwright._errors import CheckpointError

_FORMAT = "shardwright-click-model"
# The names of the fields of what is stored, and the order of the rows, are part of a version.
_VERSION = 1
_KINDS: dict[str, type[Column]] = {
    "id": IdColumn,
    "number": NumberColumn,
    "time": TimeColumn,
    "unused": UnusedColumn,
}


class SavedModel(NamedTuple):
    schema: Schema
    origin: Origin
    progress: Progress


def lasting_extra(schema: Schema, origin: Origin) -> dict[str, Any]:
    """All but the progress, which is the only part that changes from save to save."""
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "columns": [_store_column(column) for column in schema.columns],
        "label": asdict(schema.label),
        "label_place": schema.label_place,
        "has_header": schema.has_header,
        "notation": schema.notation._asdict(),
        "origin": asdict(origin),
    }


def with_progress(extra: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
    return {**extra, "progress": asdict(progress)}


def read_saved_model(path: Path) -> SavedModel:
    extra = read_extra(path)
    if not isinstance(extra, dict) or extra.get("format") != _FORMAT:
        raise CheckpointError(
            f"{path} is a checkpoint, but not one that `shardwright train` saved."
        )
    if extra.get("version") != _VERSION:
        raise CheckpointError(
            f"{path} holds a click model of version {extra.get('version')!r}, but this release "
            f"reads version {_VERSION}. Upgrade Shardwright."
        )
    try:
        schema = Schema(
            [_restore_column(**column) for column in extra["columns"]],
            Label(**extra["label"]),
            extra["label_place"],
            extra["has_header"],
            Notation(**extra["notation"]),
        )
        reshards = [ReshardResult(**reshard) for reshard in extra["progress"]["reshards"]]
        progress = Progress(extra["progress"]["step"], reshards)
        return SavedModel(schema, Origin(**extra["origin"]), progress)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"the columns saved in {path} are damaged: {error!r}.") from error


def _store_column(column: Column) -> dict[str, Any]:
    kind = next(kind for kind, cls in _KINDS.items() if isinstance(column, cls))
    stored = {"kind": kind} | {field.name: getattr(column, field.name) for field in fields(column)}
    if isinstance(column, IdColumn):
        # As tensors, because a manifest is no place for millions of ids.
        text = np.frombuffer(bytearray("".join(column.vocabulary).encode()), np.uint8)
        ends = np.cumsum([len(each.encode()) for each in column.vocabulary], dtype=np.int64)
        stored["vocabulary"] = {"text": torch.from_numpy(text), "ends": torch.from_numpy(ends)}
    return stored


def _restore_column(kind: str, **stored: Any) -> Column:
    if kind == "id":
        text, ends = stored["vocabulary"]["text"].numpy().tobytes(), stored["vocabulary"]["ends"]
        stored["vocabulary"] = [text[a:b].decode() for a, b in pairwise([0, *ends.tolist()])]
    return _KINDS[kind](**stored)
