"""A training run and its result, as plain data that passes between processes."""

from dataclasses import dataclass, field
from math import ceil
from pathlib import Path

from shardwright._cli.data.dataset import Dataset
from shardwright._cli.order import WINDOW_BYTES, Order
from shardwright._cli.reshards import Reshard
from shardwright._cli.tables import Tables, tables_of


@dataclass(frozen=True)
class ReshardResult:
    step: int
    bytes_moved: int
    seconds: float


@dataclass(frozen=True)
class Progress:
    """`step` steps are done, and so are the reshards up to that step."""

    step: int = 0
    reshards: list[ReshardResult] = field(default_factory=list)


@dataclass(frozen=True)
class Origin:
    """What a resumed run must share with the one that saved. `digest` is of the files' bytes."""

    flags: dict[str, object]
    digest: str
    rows: int


@dataclass(frozen=True)
class Saving:
    """`every` is in steps. With None, the clock decides."""

    folder: Path
    every: int | None
    origin: Origin


@dataclass(frozen=True)
class Job:
    """`batch_size` is over all workers. `reshards` are in the order of their steps."""

    dataset: Dataset
    batch_size: int
    epochs: int
    seed: int
    reshards: list[Reshard] = field(default_factory=list)
    saving: Saving | None = None
    start: Progress = field(default_factory=Progress)

    @property
    def steps(self) -> int:
        return self.epochs * ceil(self.dataset.training_rows / self.batch_size)

    @property
    def tables(self) -> Tables:
        return tables_of(self.dataset.schema)

    @property
    def order(self) -> Order:
        rows, window_rows = self.dataset.training_rows, self.dataset.examples.rows_in(WINDOW_BYTES)
        return Order(rows, window_rows, self.batch_size, self.epochs, self.seed)


@dataclass(frozen=True)
class Result:
    """`loss` and `auc` are on the held-out rows; `step_losses` are on the last batches."""

    loss: float
    auc: float | None
    step_losses: list[float]
    reshards: list[ReshardResult]


def default_batch_size(training_rows: int) -> int:
    """512, or less where that would leave an epoch with under 100 steps."""
    return min(512, max(16, training_rows // 100))
