"""Imports the state of TorchRec's fused optimizer from a `torch.distributed.checkpoint` folder."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load

from shardwright._errors import CheckpointError, ConfigError
from shardwright._interop.verdicts import on_all_ranks
from shardwright._model.parallel import DistributedModelParallel
from shardwright._sharded.arrays import TableArray

# TorchRec calls each optimizer's first array "momentum1", and later ones by FBGEMM's names.
_FIRST_NAME = "momentum1"
_LEAVE_OUT = "Leave the table out of `tables`, and its state starts afresh."


def load_torchrec_optimizer_state(
    model: DistributedModelParallel,
    path: str | os.PathLike[str],
    *,
    tables: Iterable[str] | None = None,
    step: int | None = None,
) -> None:
    """Collective. Loads what TorchRec saved of its `fused_optimizer.state_dict()`, under any key.

    Args:
        model: Its tables have the keys and optimizers that TorchRec's had, in any layout.
        path: The folder of `torch.distributed.checkpoint.save`. Its metadata is a pickle.
        tables: The tables to load, named as in a plan. By default, all.
        step: How many updates the tables have taken, which TorchRec does not save. Adam and
            `lr_decay` need it.
    """
    if not isinstance(model, DistributedModelParallel):
        raise ConfigError(f"model must be a DistributedModelParallel, not {type(model).__name__}.")
    engine = model._engine

    def check() -> tuple[list[int], dict[str, TableArray]]:
        if step is not None and not (isinstance(step, int) and 0 <= step < 2**63):
            raise CheckpointError(f"step={step!r} must be a count.")
        names = [tables] if isinstance(tables, str) else tables
        every = range(len(engine.arrays))
        chosen = list(every if names is None else map(engine.declarations.find, names))
        saved = _saved_shapes(path)
        arrays: dict[str, TableArray] = {}
        for index in chosen:
            arrays |= _match(model, index, saved, path)
            group = engine.optimizer.param_groups[index]
            if step is None and (group["optimizer"] == "adam" or group.get("lr_decay")):
                raise CheckpointError(
                    f'the updates of table "{group["name"]}" depend on its step count, which '
                    "TorchRec does not save. Pass step=, the number of steps trained."
                )
        return chosen, arrays

    chosen, arrays = on_all_ranks(model, "importing TorchRec's optimizer state", check)
    state, group = {key: array.sharded() for key, array in arrays.items()}, model._world.group
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load(state, checkpoint_id=path, process_group=group, no_dist=group is None)
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f'on rank {rank}, "{path}" cannot be read: {cause}') from error
    if step is not None:
        for index in chosen:
            engine.core.set_step(index, step)


def _saved_shapes(path: str | os.PathLike[str]) -> dict[str, tuple[int, ...]]:
    try:
        entries: dict[str, Any] = FileSystemReader(path).read_metadata().state_dict_metadata
    except Exception as error:
        raise CheckpointError(f'"{path}" is not a readable checkpoint: {error}.') from None
    return {key: tuple(entry.size) for key, entry in entries.items() if hasattr(entry, "size")}


def _match(
    model: DistributedModelParallel, index: int, saved: Mapping[str, tuple[int, ...]], path: object
) -> dict[str, TableArray]:
    """One table's arrays of state, by their keys in the checkpoint."""
    table, (weights, *arrays) = (
        model._engine.declarations.tables[index],
        model._engine.arrays[index],
    )
    optimizer, stem = table.options["optimizer"], f"state.{table.weight_key}.{table.config.name}"
    keys = [key for key in saved if f".{key}".rpartition(".")[0].endswith(f".{stem}")]
    names = [_FIRST_NAME if place == 0 else array.name for place, array in enumerate(arrays)]
    found = {key.rpartition(".")[2]: key for key in keys}
    if len(found) < len(keys):
        raise CheckpointError(f'"{path}" has several states of table "{table.key}": {keys}.')
    if arrays and not keys:
        raise CheckpointError(
            f'"{path}" has no "{stem}.{_FIRST_NAME}". TorchRec keeps no fused state for SGD, or '
            f"for a data-parallel table. {_LEAVE_OUT}"
        )
    if sorted(found) != sorted(names):
        raise CheckpointError(
            f'"{path}" has {sorted(found)} for table "{table.key}", but {optimizer} needs '
            f"{names}. Choose the optimizer that TorchRec ran."
        )
    for name, array in zip(names, arrays, strict=True):
        shape, rows = saved[found[name]], weights.shape[0]
        if shape == array.shape:
            continue
        if len(shape) == len(array.shape) == 1 and shape[0] > rows and shape[0] % rows == 0:
            raise CheckpointError(
                f'"{found[name]}" in "{path}" has {shape[0] // rows} values for each row of table '
                f'"{table.key}". TorchRec keeps one for each column shard, so this state depends '
                f"on its layout, and gives no value for the whole row. {_LEAVE_OUT}"
            )
        raise CheckpointError(
            f'"{found[name]}" in "{path}" has the shape {shape}, but {optimizer} needs '
            f'{array.shape} for table "{table.key}".'
        )
    return {found[name]: array for name, array in zip(names, arrays, strict=True)}
