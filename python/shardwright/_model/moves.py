"""Drives a reshard, which the engine carries out one slice at a time."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import NamedTuple

import torch

from shardwright import _core
from shardwright._errors import ConfigError, ReshardError, ShardwrightError, attempt
from shardwright._model.progress_bar import LateProgressBar
from shardwright._model.reports import ReshardReport
from shardwright._sharded.backward import in_backward
from shardwright._sharded.engine import Engine


class Pace(NamedTuple):
    """How a move is cut into slices."""

    argument: str
    """`slices`, `max_extra_bytes` or `bytes_per_step`."""
    amount: object


class ReshardHandle:
    """A move under way. Its properties are the same on every rank."""

    def __init__(
        self,
        engine: Engine,
        plan: object,
        module_path: str | None,
        pace: Pace,
        tell_sharders: Callable[[list[int]], None],
    ) -> None:
        started = time.perf_counter_ns()
        self._engine, self._tell_sharders = engine, tell_sharders
        request = attempt(lambda: _request(engine, plan, module_path, pace))
        with lost_contact_fails_the_move():
            progress = engine.core.begin_move(request)
        self._slices_done, self._slices, self._bytes, self._tables = progress
        self._over = False
        self._last_step: int | None = None
        self._nanoseconds = 0
        self._own_nanoseconds = time.perf_counter_ns() - started

    @property
    def done(self) -> bool:
        """Whether the move is over: complete, cancelled, or stopped by an error."""
        return self._over

    @property
    def progress(self) -> float:
        """The fraction that has moved, from 0 to 1."""
        return self._slices_done / self._slices

    @property
    def report(self) -> ReshardReport:
        """What has moved so far."""
        tables = self._tables if self._slices_done else []
        keys = [self._engine.declarations.tables[table].key for table in tables]
        return ReshardReport(self._bytes, self._nanoseconds / 1e9, keys)

    def finish(self) -> ReshardReport:
        """Collective. Moves all that is left, now."""
        if not self._over:
            with LateProgressBar("reshard", shown=self._engine.rank == 0) as bar:
                self._advance(self._slices, bar.show)
        return self.report

    def cancel(self) -> ReshardReport:
        """Collective. Stops at the layout reached, which `model.plan` shows."""
        if not self._over:
            with self._engine.cue("cancel_move"):
                self._agree("cancelling a reshard", 0)
            self._engine.core.end_move()
            self._over = True
        return self.report

    def _before_forward(self, training: bool) -> None:
        """Collective. Moves one slice, if a step starts. Without training, every forward is one."""
        trains = training and torch.is_grad_enabled() and not in_backward()
        starts_a_step = trains and self._last_step != self._engine.steps
        if not self._over and (starts_a_step or self._engine.declarations.for_inference):
            self._advance(self._slices_done + 1, lambda _: None)

    def _advance(self, until: int, show: Callable[[float], None]) -> None:
        def show_slice(fraction: float) -> None:
            show((self._slices_done + fraction) / self._slices)

        tell_sharders = partial(self._tell_sharders, self._tables)
        started, before = time.perf_counter_ns(), self._slices_done
        try:
            while self._slices_done < until:
                with self._engine.cue("advance_move", until):
                    progress = self._engine.core.advance_move(show_slice)
                self._slices_done, _, self._bytes, _ = progress
                self._last_step = self._engine.steps
        except BaseException as error:
            if not isinstance(error, ShardwrightError):  # Such as Ctrl-C, which cancels.
                self._engine.core.end_move()
            self._over = not self._engine.core.is_moving()
            # The move's error is the one that every rank has, so it must be the one raised.
            if self._slices_done > before and (problem := attempt(tell_sharders)):
                error.add_note(f"A sharder's reshard then failed on this rank: {problem}")
            raise
        self._over = not self._engine.core.is_moving()
        problem = attempt(tell_sharders)
        if problem is not None:
            problem = f"the tables moved, but a sharder's reshard failed: {problem}"
        self._own_nanoseconds += time.perf_counter_ns() - started
        self._nanoseconds = max(self._agree("the end of a slice", problem or self._own_nanoseconds))

    def _agree(self, name: str, number: int | str) -> list[int]:
        with lost_contact_fails_the_move():
            return self._engine.core.agree(name, number, ReshardError)


@contextmanager
def lost_contact_fails_the_move() -> Iterator[None]:
    try:
        yield
    except _core.ContactLost as error:
        raise ReshardError(str(error)) from None


def _request(engine: Engine, plan: object, module_path: str | None, pace: Pace) -> bytes:
    if in_backward():
        raise ConfigError("a reshard cannot start within a backward pass.")
    argument, amount = pace
    if isinstance(amount, float) and amount.is_integer():  # Such as 1e9.
        amount = int(amount)
    if isinstance(amount, bool) or not isinstance(amount, Integral) or int(amount) < 0:
        raise ConfigError(f"{argument}={amount!r} must be a whole number, and not negative.")
    recipes = engine.declarations.recipes(plan, module_path)
    return json.dumps([recipes, {argument: min(int(amount), 2**63)}]).encode()
