"""Drives a reshard, which the engine carries out one slice at a time."""

import json
import time
from collections.abc import Callable
from numbers import Integral

from shardwright import _core
from shardwright._errors import ConfigError, ReshardError, ShardwrightError, attempt
from shardwright._model.reports import ReshardReport
from shardwright._sharded.backward import in_backward
from shardwright._sharded.engine import Engine


class Move:
    """A reshard under way."""

    def __init__(
        self,
        engine: Engine,
        plan: object,
        module_path: str | None,
        pace: tuple[str, object],
        tell_sharders: Callable[[list[int]], None],
    ) -> None:
        def request() -> bytes:
            if in_backward():
                raise ConfigError("a reshard cannot start within a backward pass.")
            name, amount = pace
            if isinstance(amount, bool) or not isinstance(amount, Integral) or int(amount) < 0:
                raise ConfigError(f"{name}={amount!r} must be a whole number, and not negative.")
            recipes = engine.declarations.recipes(plan, module_path)
            return json.dumps([recipes, {name: min(int(amount), 2**63)}]).encode()

        started = time.perf_counter_ns()
        self._engine, self._tell_sharders = engine, tell_sharders
        self._slices_done, self._slices, self._bytes, self._tables = engine.core.begin_move(
            attempt(request)
        )
        self._nanoseconds = time.perf_counter_ns() - started

    def finish(self) -> ReshardReport:
        """Collective. Moves all that is left."""
        started, before = time.perf_counter_ns(), self._slices_done
        try:
            while self._slices_done < self._slices:
                self._slices_done, _, self._bytes, _ = self._engine.core.advance_move(None)
        except ReshardError:
            if self._slices_done > before:
                self._tell_sharders(self._tables)
            raise
        problem = attempt(lambda: self._tell_sharders(self._tables))
        elapsed = self._nanoseconds + time.perf_counter_ns() - started
        try:
            pauses = self._engine.core.agree("the end of a reshard", problem or elapsed)
        except _core.ContactLost as error:
            raise ReshardError(str(error)) from None
        except ShardwrightError as error:
            raise ReshardError(
                f"the tables moved, but a sharder's reshard failed: {error}"
            ) from None
        keys = [self._engine.declarations.tables[table].key for table in self._tables]
        return ReshardReport(self._bytes, max(pauses) / 1e9, keys)
