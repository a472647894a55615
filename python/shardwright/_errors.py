"""The errors that users catch."""

from shardwright._core import BatchError, PlanError, ReshardError, ShardwrightError

__all__ = ["BatchError", "ConfigError", "PlanError", "ReshardError", "ShardwrightError"]


class ConfigError(ShardwrightError, ValueError):
    """An argument that cannot be honoured. Users catch it by either base."""
