"""The errors that users catch."""

from collections.abc import Callable
from typing import TypeVar

from shardwright._core import BatchError, CheckpointError, PlanError, ReshardError, ShardwrightError

__all__ = [
    "BatchError",
    "CheckpointError",
    "ConfigError",
    "PlanError",
    "ReshardError",
    "ShardwrightError",
    "attempt",
]

T = TypeVar("T")


class ConfigError(ShardwrightError, ValueError):
    """An argument that cannot be honoured. Users catch it by either base."""


def attempt(work: Callable[[], T]) -> T | str:
    """The work's result, or why it failed, for a collective to raise on every rank."""
    try:
        return work()
    except ShardwrightError as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).rstrip('.')}."
