"""Chosen rows of a table, read and written by id."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from shardwright._errors import BatchError, attempt
from shardwright._sharded.buffers import to_array, to_tensor
from shardwright._sharded.engine import Engine

Ids = torch.Tensor | Sequence[int]


def read_rows(engine: Engine, table: str, ids: Ids) -> torch.Tensor:
    wanted = attempt(lambda: (engine.declarations.find(table), _id_array(ids)))
    with engine.cue("read_rows"):
        memory, columns = engine.control.read_rows(_blamed(wanted, "read_rows", engine))
    return to_tensor(memory, "float32", (-1, columns)).to(engine.device)


def write_rows(engine: Engine, table: str, ids: Ids, values: torch.Tensor) -> None:
    def prepare() -> tuple[int, NDArray[Any], NDArray[Any]]:
        index, array = engine.declarations.find(table), _id_array(ids)
        shape = (len(array), engine.declarations.tables[index].spec["columns"])
        if not isinstance(values, torch.Tensor):
            raise BatchError(f"the values are a {type(values).__name__}. Pass a tensor.")
        if values.is_complex() or (values.shape != shape and (len(array) or values.numel())):
            raise BatchError(
                f"the values are {values.dtype} of shape {tuple(values.shape)}. Pass a real row "
                f"for each id, of shape {shape} in all."
            )
        return index, array, to_array(values, torch.float32)

    with engine.cue("write_rows"):
        engine.control.write_rows(_blamed(attempt(prepare), "write_rows", engine))


def _id_array(ids: Ids) -> NDArray[Any]:
    tensor = torch.as_tensor(ids, device="cpu")
    # torch.tensor([]) is a float, and says nothing wrong.
    if tensor.ndim != 1 or (len(tensor) and tensor.dtype not in (torch.int32, torch.int64)):
        raise BatchError(
            f"the ids are {tensor.dtype} of shape {tuple(tensor.shape)}. Pass a list, or a flat "
            "tensor of int32 or int64."
        )
    return to_array(tensor, torch.int64)


def _blamed(outcome: Any, call: str, engine: Engine) -> Any:
    return f"in {call} on rank {engine.rank}, {outcome}" if isinstance(outcome, str) else outcome
