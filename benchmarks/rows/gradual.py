"""Training steps during a gradual move with default settings, against the steps before it."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice, pairwise
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.experiment import Experiment, Rows, Settings
from benchmarks.result import Result
from benchmarks.systems import OURS
from benchmarks.team import Team
from benchmarks.timing import MAX_STEPS_IN_TURN, start_together
from benchmarks.workload import (
    SAMPLES,
    Layout,
    Setup,
    Traffic,
    plan_of,
    standard_tables,
    table_of,
)

if TYPE_CHECKING:
    from benchmarks.systems.shardwright import Shardwright

TABLE = "moved"
HOME = Layout("table_wise", 0)
CASES = {
    f"{layout.kind}/bag{bag}": (layout, bag)
    for layout in (Layout("table_wise", 1), Layout("column_wise"))
    for bag in (1, 20)
}
WARM_STEPS = 5
STEPS_BEFORE = 30
MAX_ROUNDS = 2  # A round is a whole move, of up to 130 steps.


def experiments() -> Iterator[Experiment]:
    for size, mib in (("1GiB", 1024), ("256MiB", 256)):
        yield Experiment(f"move/gradual/{size}", list(CASES), partial(_run, mib))


def _run(mib: int, settings: Settings, rows: Sequence[str]) -> Rows:
    tables = standard_tables(settings)
    plan = plan_of(tables, "table_wise") | {TABLE: HOME}
    setup = Setup([*tables, table_of(settings, TABLE, mib)], plan=plan, ranks=2)
    with Team[Any](OURS, setup) as team:
        for row in rows:
            layout, bag = CASES[row]
            traffic, count = Traffic(settings.size(SAMPLES), bag), settings.size(STEPS_BEFORE)
            before, during = [], []
            for _ in range(min(settings.rounds, MAX_ROUNDS)):
                by_rank = team.call(_train_through_move, traffic, count, layout)
                slowest = list(map(max, zip(*by_rank, strict=True)))
                before.append(slowest[:count])
                during.append(slowest[count:])
            result = Result(
                "ms",
                [float(np.percentile(steps, 95)) for steps in during],
                [median(steps) for steps in before],
                "median before",
                is_cost=True,
                target=3,
                note="the 95th-percentile step while a ninth table leaves rank 0",
                details={"ms_before": before, "ms_during": during},
            )
            yield row, result


def _train_through_move(
    subject: "Shardwright", traffic: Traffic, steps_before: int, layout: Layout
) -> list[float]:
    """Milliseconds for each step. Starting the move counts towards its first step."""
    subject.reshard({TABLE: HOME})
    steps = cycle([subject.step_for(traffic, number) for number in range(MAX_STEPS_IN_TURN)])
    for step in islice(steps, WARM_STEPS):
        subject.train(step)
    marks = [start_together()]
    for step in islice(steps, steps_before):
        subject.train(step)
        marks.append(time.perf_counter())
    is_over = subject.begin_reshard({TABLE: layout})
    while not is_over():
        subject.train(next(steps))
        marks.append(time.perf_counter())
    return [(end - start) * 1000 for start, end in pairwise(marks)]
