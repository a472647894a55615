"""A training run and its result, as plain data that passes between processes."""

from dataclasses import dataclass, field
from math import ceil

from shardwright._cli.data.examples import Dataset
from shardwright._cli.reshards import Reshard
from shardwright._cli.tables import Tables, tables_for


@dataclass(frozen=True)
class Job:
    """`batch_size` is over all workers. `reshards` are in the order of their steps."""

    dataset: Dataset
    batch_size: int
    epochs: int
    seed: int
    reshards: list[Reshard] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return self.epochs * ceil(self.dataset.training_rows / self.batch_size)

    @property
    def tables(self) -> Tables:
        return tables_for({ids.name: len(ids.vocabulary) for ids in self.dataset.id_columns})


@dataclass(frozen=True)
class ReshardResult:
    step: int
    bytes_moved: int
    seconds: float


@dataclass(frozen=True)
class Result:
    """`loss` and `auc` are on the held-out rows; `step_losses` are on each training batch."""

    loss: float
    auc: float | None
    step_losses: list[float]
    reshards: list[ReshardResult]


def default_batch_size(training_rows: int) -> int:
    """512, or less where that would leave an epoch with under 100 steps."""
    return min(512, max(16, training_rows // 100))
