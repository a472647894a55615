"""Times real training steps of a few small models on two workers, for `shardwright calibrate`."""

import time
from collections.abc import Iterator
from itertools import groupby
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import shardwright as sw
from shardwright._layout import encode
from shardwright._planning.question import demand, question, table
from shardwright._report.estimate import Json

WORKERS = 2
_WARM_STEPS = 2
_PROBE_SECONDS = 0.1
_STEPS = range(5, 41)


class Model(NamedTuple):
    tables: int
    rows: int
    width: int
    optimizer: str = "rowwise_adagrad"
    ranks: int = WORKERS


class Probe(NamedTuple):
    model: Model
    layout: str
    samples: int
    bag: int

    def __str__(self) -> str:
        tables, rows, width, optimizer, ranks = self.model
        layout = self.layout if ranks > 1 else "one rank"
        return f"{tables} of {rows:,} x {width}, {optimizer}, {layout}, {self.samples} x {self.bag}"


# The large ones are beyond any cache. Between them, they pay each cost in other proportions.
_WIDE, _NARROW = Model(4, 300_000, 64), Model(4, 1_000_000, 8, "sgd")
_SMALL, _MANY = Model(4, 1000, 128), Model(100, 1000, 16)
_THIN = Model(2, 500_000, 16)
_ALONE = Model(2, 100_000, 128, "adam", ranks=1)
PROBES = (
    Probe(_WIDE, "table_wise", 8, 1),
    Probe(_WIDE, "table_wise", 4096, 1),
    Probe(_WIDE, "table_wise", 1024, 24),
    Probe(_WIDE, "row_wise", 2048, 8),
    Probe(_WIDE, "column_wise", 1024, 16),
    Probe(_NARROW, "table_wise", 1024, 48),
    Probe(_NARROW, "row_wise", 1024, 48),
    Probe(_THIN, "table_wise", 1024, 32),
    Probe(_THIN, "column_wise", 1024, 32),
    Probe(_SMALL, "table_wise", 4096, 1),
    Probe(_SMALL, "table_wise", 512, 64),
    Probe(_SMALL, "data_parallel", 4096, 1),
    Probe(_SMALL, "data_parallel", 512, 64),
    Probe(_MANY, "table_wise", 8, 1),
    Probe(_MANY, "row_wise", 256, 2),
    Probe(_ALONE, "table_wise", 8, 1),
    Probe(_ALONE, "table_wise", 8192, 1),
    Probe(_ALONE, "table_wise", 1024, 16),
)


class Timings(NamedTuple):
    seconds: list[float]
    """For a step of each probe."""
    move_ns_per_byte: float


def question_of(probe: Probe) -> Json:
    count, rows, width, optimizer, ranks = probe.model
    plan = _plan(probe)
    return question(
        [table(name, rows, width, optimizer) for name in plan],
        [demand(probe.samples, [probe.bag])] * count,
        sw.Topology(ranks),
        current=[encode(name, layout) for name, layout in plan.items()],
    )


def time_probes() -> Timings:
    """Collective."""
    torch.set_num_threads(1)
    torch.manual_seed(dist.get_rank())
    alone, _ = dist.new_subgroups(1)
    seconds, move = [], 0.0
    for shape, group in groupby(PROBES, lambda probe: probe.model):
        probes = list(group)
        model = _build(probes[0], alone if shape.ranks == 1 else None)
        if shape == _WIDE:
            move = median(_time_moves(model))
        for probe in probes:
            model.reshard(_plan(probe))
            seconds.append(_time_steps(model, probe))
        del model
    return Timings(seconds, move)


def _plan(probe: Probe) -> dict[str, Any]:
    def layout(index: int) -> Any:
        is_whole = probe.layout == "table_wise"
        return sw.table_wise(index % probe.model.ranks) if is_whole else getattr(sw, probe.layout)()

    return {f"t{index}": layout(index) for index in range(probe.model.tables)}


def _build(probe: Probe, group: dist.ProcessGroup | None) -> sw.DistributedModelParallel:
    plan, (_, rows, width, optimizer, _) = _plan(probe), probe.model
    configs = [sw.EmbeddingBagConfig(rows, width, name) for name in plan]
    tables = sw.EmbeddingBagCollection(configs, device="meta")
    classes: dict[str, Any] = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}
    chosen = classes.get(optimizer, sw.RowWiseAdagrad)
    sw.apply_optimizer_in_backward(chosen, tables.parameters(), {"lr": 0.01})
    return sw.DistributedModelParallel(tables, group, plan=plan)


def _time_moves(model: sw.DistributedModelParallel) -> Iterator[float]:
    for rank in (1, 0, 1, 0):
        report = model.reshard({"t0": sw.table_wise(rank)})
        yield report.seconds * 1e9 / report.bytes_moved


def _time_steps(model: sw.DistributedModelParallel, probe: Probe) -> float:
    count, rows, width, _, _ = probe.model
    keys, lengths = list(_plan(probe)), torch.full((count * probe.samples,), probe.bag)
    gradient = torch.rand(probe.samples, count * width)

    def run(steps: int) -> float:
        ids = torch.randint(rows, (steps, len(lengths) * probe.bag))
        batches = [sw.KeyedJaggedTensor(keys, values, lengths=lengths) for values in ids]
        dist.barrier()
        times = []
        for batch in batches:
            started = time.perf_counter()
            model(batch).values().backward(gradient)
            times.append(time.perf_counter() - started)
        slowest = torch.tensor(median(times))
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest)

    wanted = round(_PROBE_SECONDS / run(_WARM_STEPS))
    return run(min(max(wanted, _STEPS[0]), _STEPS[-1]))
