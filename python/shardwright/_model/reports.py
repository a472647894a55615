"""What a model tells of its work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReshardReport:
    """The same on every rank."""

    bytes_moved: int
    """Between ranks: weights and optimizer state."""
    seconds: float
    """For which the slowest rank was paused."""
    tables: list[str]
    """Those whose layout changed."""


@dataclass(frozen=True)
class Stats:
    """One rank's totals, since the model was built or they were last reset."""

    seconds: dict[str, float]
    """In each phase. One that exchanges includes the wait for slower ranks."""
    bytes_sent: int
    bytes_received: int
    ids: dict[str, list[int]]
    """For each table, how many ids of this rank's batches each rank looked up."""
    bad_ids: dict[str, int]
    """For each table, the ids of this rank's batches that were skipped or read as row 0."""
    vector_path: str
    """The kernels in use: `avx512`, `avx2` or `portable`."""
