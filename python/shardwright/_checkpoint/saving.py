"""`save`."""

import json
import os
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, overload

from torch.optim import Optimizer

from shardwright._checkpoint import background
from shardwright._checkpoint.dense import (
    dense_optimizer,
    dense_weights,
    optimizer_state,
    stored_key,
)
from shardwright._checkpoint.objects import Encoder
from shardwright._errors import CheckpointError, attempt
from shardwright._model.parallel import DistributedModelParallel, sharded_model
from shardwright._sharded.declarations import Declarations

if TYPE_CHECKING:
    from shardwright._core import _Contents

Path = str | os.PathLike[str]


@overload
def save(
    model: DistributedModelParallel,
    path: Path,
    *,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    wait: Literal[True] = True,
) -> None: ...
@overload
def save(
    model: DistributedModelParallel,
    path: Path,
    *,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    wait: Literal[False],
) -> "Future[None]": ...
def save(
    model: DistributedModelParallel,
    path: Path,
    *,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    wait: bool = True,
) -> "Future[None] | None":
    """Collective. Writes a checkpoint to the folder `path`, in place of any that is there.

    It holds the tables with their optimizer's state and settings, and rank 0's dense weights,
    dense `optimizer` and `extra`. `extra` may hold JSON values, tuples and tensors.

    With `wait=False` it copies all of that in memory, and returns a future while a thread writes.
    The next `save` or `load` waits for that thread.
    """
    model = sharded_model(model, "save", CheckpointError)
    background.wait()
    contents = attempt(lambda: _contents(model, path, optimizer, extra))
    core = model._engine.core
    if wait:
        core.save(contents)
        return None
    # Making a process group would wait in vain for a rank that is in another call.
    core.agree("a save in the background", 0)
    return background.start(core.snapshot(contents, model._world.open_wire("saves")))


def _contents(
    model: DistributedModelParallel, path: Path, optimizer: object, extra: object
) -> "_Contents":
    encoder, engine, optimizer = Encoder(), model._engine, dense_optimizer(optimizer)
    if engine.rank == 0:
        encoder.add("dense", dense_weights(model.module), keys_name_tensors=True)
        encoder.add("settings", [_settings(group) for group in engine.optimizer.param_groups])
        if optimizer is not None:
            encoder.add("optimizer", optimizer_state(model.module, optimizer))
        if extra is not None:
            encoder.add("extra", extra)
    description = [_usages(engine.declarations), encoder.objects, encoder.specs]
    return os.fspath(path), json.dumps(description, separators=(",", ":")), encoder.arrays


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "name")}


def _usages(declarations: Declarations) -> list[dict[str, Any]]:
    usages: list[dict[str, Any]] = [
        {"key": stored_key(table.weight_key), "features": list(table.config.feature_names)}
        for table in declarations.tables
    ]
    for collection in declarations.collection_specs:
        for feature in collection["features"]:
            usages[feature["table"]].update(
                pooling=feature["pooling"], weighted=collection["weighted"]
            )
    return usages
