"""What a system must offer to be measured. An instance lives in each worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import resident
from benchmarks.workload import (
    MIB,
    Batch,
    Plan,
    Setup,
    Traffic,
    fill_weights,
    make_batch,
    output_gradient,
)

# Runs one batch. It returns the outputs, as parts to be joined along the columns if pooled and
# along the rows if not; the join is not timed.
Step = Callable[[], Sequence[Tensor]]


class Tile(NamedTuple):
    rows: range
    columns: range
    weight: Tensor  # A view.

    @classmethod
    def whole(cls, weight: Tensor) -> "Tile":
        return cls(range(weight.shape[0]), range(weight.shape[1]), weight)


class Subject(ABC):
    dense: torch.optim.Optimizer | None = None

    def __init__(self, setup: Setup, rank: int) -> None:
        self.setup = setup
        self.rank = rank
        self._gradients: dict[Traffic, Tensor] = {}
        self._baseline_mib = resident.restart_peak()
        self.build()
        for seed, table in enumerate(setup.tables):
            for tile in self.tiles(table.name):
                fill_weights(seed, table, *tile)

    @abstractmethod
    def build(self) -> None: ...

    @abstractmethod
    def tiles(self, table: str) -> list[Tile]:
        """The parts of `table` that this rank holds."""

    @abstractmethod
    def prepare(self, batch: Batch, traffic: Traffic) -> Step:
        """Converts `batch` to the system's own types, which is not timed."""

    def reshard(self, changes: Plan) -> int | None:
        """Moves tables. Returns the bytes moved, if the system counts them."""
        raise NotImplementedError(f"{type(self).__name__} cannot reshard")

    def describe_plan(self) -> dict[str, str]:
        return {}

    def gradient(self, traffic: Traffic) -> Tensor:
        if traffic not in self._gradients:
            self._gradients[traffic] = output_gradient(self.setup, traffic)
        return self._gradients[traffic]

    def step_for(self, traffic: Traffic, number: int, *, checked: bool = False) -> Step:
        batch = make_batch(self.setup.tables, traffic, self.rank, number)
        return self.prepare(batch._replace(checked=checked), traffic)

    def train(self, step: Step) -> None:
        step()
        if self.dense:
            self.dense.step()

    def tiles_and_state_mib(self) -> float:
        """What this rank has to hold, with row-wise Adagrad."""
        tiles = [tile for name in self.setup.names for tile in self.tiles(name)]
        return sum(len(tile.rows) * (len(tile.columns) + 1) * 4 for tile in tiles) / MIB

    def peak_mib(self) -> float:
        """The most memory that this rank has held, above what it held before construction."""
        return resident.peak() - self._baseline_mib

    def resident_mib(self) -> float:
        return resident.now() - self._baseline_mib
