"""Where this process stands among the workers, going by the variables that launchers set."""

import os

from shardwright._errors import ConfigError

_DEFAULT_WORKERS = 2


def is_under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def worker_count(requested: int | None) -> int:
    if not is_under_torchrun():
        return requested or _DEFAULT_WORKERS
    started = int(os.environ["WORLD_SIZE"])
    if requested not in (None, started):
        raise ConfigError(
            f"{requested} workers are asked for, but torchrun started {started}. "
            "Leave out --workers, or make the two agree."
        )
    return started
