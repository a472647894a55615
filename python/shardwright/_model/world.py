"""The ranks that share a model."""

import math
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardwright._errors import ConfigError
from shardwright._sharded.wire import Wire


class World:
    """Collective. `env` is a process group, or has one as `process_group`; None is the default."""

    def __init__(self, env: Any, timeout: float | timedelta | None) -> None:
        self.env = env
        group = getattr(env, "process_group", env)
        if env is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"env={env!r} must be a process group that this rank is in, or None.")
        self.group: dist.ProcessGroup | None = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

        self.problem: str | None = None
        """A bad argument, kept until it can be raised on every rank."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not (
            isinstance(seconds, int | float) and 0 < seconds < math.inf
        ):
            self.problem = f"timeout={timeout!r} must be a positive number of seconds."
            seconds = None
        # Gloo counts whole milliseconds, and takes 0 to mean no time-out of ours.
        self._timeout = None if seconds is None else timedelta(seconds=min(max(seconds, 1e-3), 1e9))
        self.wire = self.open_wire("the engine")

    def open_wire(self, purpose: str) -> Wire | None:
        """Collective. One rank needs none."""
        if self.group is None or self.size == 1:
            return None
        return Wire(self.group, self._timeout, purpose)
