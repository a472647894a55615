"""`load`."""

import json
import logging
import os
from typing import Any, cast

from torch.optim import Optimizer

from shardwright import _core
from shardwright._checkpoint import background
from shardwright._checkpoint.dense import dense_optimizer, fit_dense, fit_optimizer, stored_key
from shardwright._checkpoint.reading import read_object
from shardwright._errors import CheckpointError, attempt
from shardwright._model.parallel import DistributedModelParallel, sharded_model


def load(
    model: DistributedModelParallel,
    path: str | os.PathLike[str],
    *,
    optimizer: Optimizer | None = None,
    strict: bool = True,
) -> Any:
    """Collective. Loads a checkpoint or an export under the model's plan, and returns `extra`.

    Everything is checked before anything changes. With `strict=False`, what only the model has
    keeps its values, what only the checkpoint has is skipped, and a grown table gets its leading
    rows. Rank 0 logs each such case.
    """
    model = sharded_model(model, "load", CheckpointError)
    background.wait()
    engine, strict = model._engine, bool(strict)
    keys = [stored_key(table.weight_key) for table in engine.declarations.tables]
    opened = attempt(lambda: _core.Checkpoint(path))
    checked = engine.core.check_load(opened if isinstance(opened, str) else (opened, keys, strict))

    rest = _Rest(model, cast(_core.Checkpoint, opened), strict, json.loads(checked.describe()))
    problem = attempt(lambda: rest.read(optimizer))
    engine.core.restore(problem or checked)
    if problem := attempt(rest.apply):  # In a hook or an optimizer of the user's.
        problem += " The model is partly loaded."
    engine.core.agree("the end of a load", problem or 0, CheckpointError)
    if engine.rank == 0:
        for note in rest.notes:
            logging.getLogger("shardwright").warning("%s", note)
    return rest.extra


class _Rest:
    """All of a checkpoint but its tables' arrays."""

    def __init__(
        self,
        model: DistributedModelParallel,
        checkpoint: _core.Checkpoint,
        strict: bool,
        matching: dict[str, Any],
    ) -> None:
        self._model, self._checkpoint, self._strict = model, checkpoint, strict
        self._sources: list[dict[str, Any] | None] = matching["sources"]
        self.notes: list[str] = matching["notes"]

    def read(self, optimizer: object) -> None:
        module, checkpoint = self._model.module, self._checkpoint
        self._dense = fit_dense(module, read_object(checkpoint, "dense") or {}, self._tolerate)
        self._optimizer, self._optimizer_state = dense_optimizer(optimizer), None
        if self._optimizer is not None:
            saved = read_object(checkpoint, "optimizer")
            self._optimizer_state = fit_optimizer(module, self._optimizer, saved, self._tolerate)
        settings = read_object(checkpoint, "settings")
        self._settings: list[dict[str, Any]] = [
            settings[source["table"]] if source and source["with_state"] else {}
            for source in self._sources
        ]
        self.extra = read_object(checkpoint, "extra")

    def apply(self) -> None:
        self._model.module.load_state_dict(self._dense, strict=False)
        if self._optimizer is not None and self._optimizer_state is not None:
            self._optimizer.load_state_dict(self._optimizer_state)
        groups = self._model.fused_optimizer.param_groups
        for group, settings in zip(groups, self._settings, strict=True):
            group.update(settings, params=group["params"], name=group["name"])

    def _tolerate(self, difference: str, outcome: str) -> None:
        found = f'"{self._checkpoint.path}" {difference}'
        if self._strict:
            raise CheckpointError(f"{found}. With strict=False, {outcome}.")
        self.notes.append(f"{found}: {outcome}.")
