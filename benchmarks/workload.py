"""Tables, batches and starting weights: pure functions of their seeds, the same for all systems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from benchmarks.experiment import Settings

Optimizer = Literal["adagrad", "sgd"]  # Adagrad is row-wise.
LEARNING_RATE: Mapping[Optimizer, float] = {"adagrad": 0.001, "sgd": 0.25}
DENSE_LEARNING_RATE = 0.01
# Near the size of a gradient, so that the check notices a gradient that is wrongly scaled.
EPS = 1e-6
MIB = 1 << 20
SAMPLES = 2048
ZIPF_EXPONENT = 1.05
_SCATTER_PRIME = 2_654_435_761


class Table(NamedTuple):
    name: str
    rows: int
    width: int = 64
    bag: int = 1  # Ids in a bag, before `Traffic.bag` multiplies them.


class Layout(NamedTuple):
    kind: str  # The name of a constructor that both systems have.
    rank: int = 0  # The owner: a rank if table-wise, a host if table-row-wise.


Plan = Mapping[str, Layout]


@dataclass(frozen=True)
class Setup:
    """What a team builds."""

    tables: Sequence[Table]
    # A step has the dense part and a loss. An update is the collection's forward and backward.
    work: Literal["step", "update", "sequence", "forward"] = "step"
    optimizer: Optimizer = "adagrad"
    plan: Plan | None = None  # None leaves it to the system's planner.
    ranks: int = 1
    hosts: int = 1  # What the systems are told. Every rank runs on this machine.
    threads: int = 1
    samples: int = SAMPLES  # A hint for planners.
    bits: Literal[8, 4] | None = None  # Of quantized tables, whose only work is a forward.
    equal_magnitudes: bool = False  # See `column_factors`.

    @property
    def names(self) -> list[str]:
        return [table.name for table in self.tables]


class Traffic(NamedTuple):
    samples: int
    bag: int = 1
    zipf: bool = False


class Batch(NamedTuple):
    ids: Tensor  # Table by table.
    lengths: Tensor
    ids_per_table: list[int]
    labels: Tensor
    checked: bool = False  # Its step is compared with another system's, and is not timed.


def standard_tables(settings: Settings, count: int = 8) -> list[Table]:
    """4,000,000 rows in all."""
    return [Table(f"t{index}", settings.size(4_000_000 // count)) for index in range(count)]


def table_of(settings: Settings, name: str, mib: int) -> Table:
    """A table with `mib` MiB of weights."""
    return Table(name, settings.size(mib * MIB // (64 * 4)), width=64)


def plan_of(tables: Sequence[Table], kind: str) -> dict[str, Layout]:
    """Every table in one kind of layout, on two ranks."""
    return {table.name: Layout(kind, index % 2) for index, table in enumerate(tables)}


def table_bytes(table: Table) -> int:
    """Weights and row-wise Adagrad's state."""
    return table.rows * (table.width + 1) * 4


def make_batch(tables: Sequence[Table], traffic: Traffic, rank: int, step: int) -> Batch:
    random = _generator(step * 64 + rank)
    bags = [table.bag * traffic.bag for table in tables]
    counts = [bag * traffic.samples for bag in bags]
    ids = torch.empty(sum(counts), dtype=torch.int64)
    for table, part in zip(tables, ids.split(counts), strict=True):
        if traffic.zipf:
            part.copy_(_zipf(table.rows, len(part), random))
        else:
            part.random_(table.rows, generator=random)
    lengths = torch.tensor(bags).repeat_interleave(traffic.samples)
    return Batch(ids, lengths, counts, torch.rand(traffic.samples, generator=random).round())


def _zipf(rows: int, count: int, random: torch.Generator) -> Tensor:
    """Inverts a bounded power law, then scatters the hot rows over the table, as hashing does."""
    power = 1 - ZIPF_EXPONENT
    uniform = torch.rand(count, dtype=torch.float64, generator=random)
    popularity: Tensor = (1 + uniform * ((rows + 1) ** power - 1)).pow(1 / power).long()
    return popularity * _SCATTER_PRIME % rows


def fill_weights(seed: int, table: Table, rows: range, columns: range, out: Tensor) -> None:
    """A row's term plus a column's: each element differs, and no whole table is ever built."""
    terms = (torch.rand(table.rows + table.width, generator=_generator(seed)) - 0.5) / 100
    by_row, by_column = terms.split([table.rows, table.width])
    by_row, by_column = by_row[rows.start : rows.stop], by_column[columns.start : columns.stop]
    torch.add(by_row[:, None], by_column, out=out.detach())


def column_factors(setup: Setup) -> Tensor:
    """The dense layer's weights. Every row's gradient is a multiple of its table's part of them.

    Each table's right half mirrors its left, so that Adagrad with an accumulator for each half
    (TorchRec's, column-wise) equals row-wise Adagrad. With `equal_magnitudes`, so does Adagrad
    with an accumulator for each element (PyTorch's).
    """
    random = _generator(0)
    halves = [torch.rand(table.width // 2, generator=random) - 0.5 for table in setup.tables]
    factors = torch.cat([side for half in halves for side in (half, half.flip(0))]) / 5
    return factors.sign() / 20 if setup.equal_magnitudes else factors


def output_gradient(setup: Setup, traffic: Traffic) -> Tensor:
    """Stands in for the dense part where the collection runs alone."""
    factors, count = column_factors(setup), traffic.samples
    if setup.work == "sequence":
        factors = factors[: setup.tables[0].width]
        count *= traffic.bag * sum(table.bag for table in setup.tables)
    return torch.outer(torch.rand(count, generator=_generator(0)) / traffic.samples, factors)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
