"""A rank with no batches left, which makes each call that the busy ranks cue."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardwright import _core
from shardwright._errors import BatchError, ShardwrightError
from shardwright._model.join.reductions import Carried, Reductions
from shardwright._model.moves import ReshardHandle
from shardwright._model.replanning import Replan, replan
from shardwright._sharded.engine import Engine
from shardwright._sharded.rows import read_rows, write_rows


def forward_of_the_model(records_gradients: bool) -> str:
    return f"a forward of the model (gradients {'on' if records_gradients else 'off'})"


class IdleRank:
    """Each public method is a cue."""

    def __init__(
        self,
        engine: Engine,
        reductions: Reductions | None,
        move: ReshardHandle | None,
        begin_move: Callable[..., ReshardHandle],
    ) -> None:
        self._engine, self._reductions = engine, reductions
        self._move, self._begin_move = move, begin_move
        self.reduction: Carried | None = None
        """The one that DDP has begun on the busy ranks."""

    def refuse(self, why: str) -> None:
        """Raises on every rank, since no busy one is in this call."""
        self._engine.core.agree(f"join(), and cannot be sent this call ({why.rstrip('.')})", 0)

    def forward(self, records_gradients: bool) -> None:
        self._engine.core.agree(forward_of_the_model(records_gradients), 0)
        if self._reductions is not None and records_gradients:
            self._reductions.follow_forward()

    def look_up(self, mode: Any) -> None:
        features = self._engine.declarations.collection_specs[mode[0]]["features"]
        keys = list({feature["name"] for feature in features})
        nothing, no_weights = np.empty(0, np.int64), np.empty(0, np.float32)
        self._engine.core.forward(mode, (keys, nothing, nothing, None, no_weights, None), None)

    def prefetch(self, mode: Any) -> None:
        self._engine.core.prefetch(mode, "this rank has no batches left.")

    def backward(self) -> None:
        if self._reductions is not None and self.reduction is not None:
            self._reductions.follow_zeroing(self.reduction)
        try:
            self._engine.recorder.step([])
        except (BatchError, _core.ContactLost):
            raise
        except ShardwrightError:
            pass  # The busy ranks raise it, once DDP is done.
        if self._reductions is not None and self.reduction is not None:
            self._reductions.follow_reduction()

    def step(self) -> None:
        self._engine.optimizer.step()

    def read_rows(self) -> None:
        read_rows(self._engine, self._engine.declarations.tables[0].key, [])

    def write_rows(self) -> None:
        write_rows(self._engine, self._engine.declarations.tables[0].key, [], torch.empty(0))

    def replan(self, request: Replan | str) -> None:
        replan(self._engine, lambda: Replan({}) if isinstance(request, str) else request)

    def begin_move(self, *arguments: Any) -> None:
        self._move = self._begin_move(*arguments)

    def advance_move(self, until: int) -> None:
        if self._move is not None:
            self._move._advance(until, lambda _: None)

    def cancel_move(self) -> None:
        if self._move is not None:
            self._move.cancel()
