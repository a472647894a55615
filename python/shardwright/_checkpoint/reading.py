"""What a checkpoint or an export holds beside its tables. None of it needs a model."""

import json
from os import PathLike
from typing import Any

import torch

from shardwright import _core
from shardwright._checkpoint.objects import DTYPES, bytes_of, decode
from shardwright._errors import CheckpointError


def read_object(checkpoint: _core.Checkpoint, name: str) -> Any:
    """None if there is no such object."""
    if (found := checkpoint.object(name)) is None:
        return None
    text, specs = found[0], json.loads(found[1])
    try:
        tensors = [torch.empty(s["shape"], dtype=DTYPES[s["dtype"]], device="cpu") for s in specs]
        for spec, tensor in zip(specs, tensors, strict=True):
            checkpoint.read_tensor(spec["name"], bytes_of(tensor))
        return decode(text, tensors)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f'"{checkpoint.path}" has an unreadable {name}: {error!r}.') from None


def read_extra(path: str | PathLike[str]) -> Any:
    return read_object(_core.Checkpoint(path), "extra")
