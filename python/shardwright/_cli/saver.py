"""Saves a run now and then while it trains."""

import time

import torch
import torch.distributed as dist

import shardwright as sw
from shardwright._cli.console import say
from shardwright._cli.data.schema import Schema
from shardwright._cli.job import Progress, Saving
from shardwright._cli.saved_model import lasting_extra, with_progress

_SECONDS_BETWEEN_SAVES = 60
# Large tables are saved less often, so that saving takes a tenth of the time at most.
_TRAINING_PER_SAVING = 10
_STEPS_BETWEEN_LOOKS_AT_THE_CLOCK = 20


class Saver:
    def __init__(
        self,
        saving: Saving,
        schema: Schema,
        model: sw.DistributedModelParallel,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self._saving, self._model, self._optimizer = saving, model, optimizer
        # Only rank 0's is saved.
        self._extra = lasting_extra(schema, saving.origin) if dist.get_rank() == 0 else {}
        self._next_time = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def is_due(self, step: int) -> bool:
        """Collective. Rank 0's clock decides for all."""
        if self._saving.every is not None:
            return step % self._saving.every == 0
        if step % _STEPS_BETWEEN_LOOKS_AT_THE_CLOCK:
            return False
        is_due = torch.tensor(int(time.monotonic() >= self._next_time))
        dist.broadcast(is_due, 0)
        return bool(is_due)

    def save(self, progress: Progress) -> None:
        """Collective."""
        start, extra = time.monotonic(), with_progress(self._extra, progress)
        sw.save(self._model, self._saving.folder, optimizer=self._optimizer, extra=extra)
        end = time.monotonic()
        self._next_time = end + max(_SECONDS_BETWEEN_SAVES, _TRAINING_PER_SAVING * (end - start))
        say(f"Saved step {progress.step} to {self._saving.folder}.")
