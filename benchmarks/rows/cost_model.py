"""The planner's estimates against the clock, and what counting traffic costs."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from statistics import median
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from unittest import mock

import shardwright as sw
from benchmarks.experiment import Experiment, Failed, Rows, Settings
from benchmarks.result import Result
from benchmarks.systems import OURS
from benchmarks.systems.shardwright import planned
from benchmarks.team import Team
from benchmarks.timing import alternate, median_step_ms
from benchmarks.workload import SAMPLES, Setup, Table, Traffic, standard_tables

if TYPE_CHECKING:
    from benchmarks.systems.shardwright import Shardwright

# None of them is among the calibration's probes.
TABLES = (
    Table("history", 800_000, 32, bag=20),
    Table("item", 200_000, 96, bag=6),
    Table("user", 100_000, 128),
    Table("word", 30_000, 48, bag=4),
    Table("place", 500, 32, bag=2),
    Table("hour", 24, 16),
)
CHOSEN = "planned"
STEPS = 8


def _plans(tables: Sequence[Table]) -> dict[str, list[Any]]:
    """A layout for each of `tables`."""
    first, second, rows, columns = (
        sw.table_wise(0),
        sw.table_wise(1),
        sw.row_wise(),
        sw.column_wise(),
    )
    everywhere = sw.data_parallel()

    def lopsided(table: Table) -> Any:
        return sw.row_wise(sizes=[table.rows - table.rows // 5, table.rows // 5])

    def mixed(table: Table) -> sw.Layout:
        edge, half, width = table.rows // 10, table.width // 2, table.width
        tiles = [sw.Tile(range(half), 1), sw.Tile(range(half, width), 0)]
        replicas = sw.Band(range(edge), [sw.Tile(range(width), sw.REPLICATED)])
        return sw.Layout([replicas, sw.Band(range(edge, table.rows), tiles)])

    return {
        "one_rank": [first] * 6,
        "alternate": [first, second] * 3,
        "busiest_alone": [first, *[second] * 5],
        "two_busiest_together": [first, first, *[second] * 4],
        "row_wise": [rows] * 6,
        "row_wise_80_20": [*map(lopsided, tables)],
        "column_wise": [columns] * 6,
        "data_parallel": [everywhere] * 6,
        "rows_and_replicas": [rows] * 3 + [everywhere] * 3,
        "one_of_each": [columns, rows, first, second, everywhere, everywhere],
        "mixed_bands": [*map(mixed, tables)],
    }


def experiments() -> Iterator[Experiment]:
    yield Experiment("planner/clock", [*_plans(TABLES), CHOSEN, "choice"], _against_the_clock)
    yield Experiment("planner/counting", ["8x2048x1", "8x2048x20", "200x80x1"], _counting)


def _against_the_clock(settings: Settings, rows: Sequence[str]) -> Rows:
    tables = [table._replace(rows=max(settings.size(table.rows), 10)) for table in TABLES]
    setup = Setup(tables, "update", ranks=2, samples=settings.size(SAMPLES))
    pins = {
        name: dict(zip(setup.names, each, strict=True)) for name, each in _plans(tables).items()
    }
    with TemporaryDirectory() as folder, Team[Any](OURS, setup) as team:
        variable = {"SHARDWRIGHT_CALIBRATION": f"{folder}/calibration.json"}
        with mock.patch.dict(os.environ, variable):
            _calibrate()
            plans = {name: planned(setup, each) for name, each in pins.items()}
            plans[CHOSEN] = planned(setup, {})
        numbers = count(0, 2 * STEPS)

        def turns(plan: sw.ShardingPlan) -> Callable[[], float]:
            traffic = Traffic(setup.samples)
            return lambda: max(team.call(_time_plan, plan, traffic, next(numbers)))

        measured = dict(zip(plans, alternate(settings, [*map(turns, plans.values())]), strict=True))
    for name, plan in plans.items():
        assert plan.estimate is not None
        estimate, clock = plan.estimate.step_ms, median(measured[name])
        details = {"estimated_ms": estimate, "measured_ms": measured[name]}
        note = "the estimate's error after a calibration, and the measured step"
        yield (
            name,
            Result("ms", [abs(estimate - clock)], [clock], "measured", True, 0.25, note, details),
        )
    fastest = min(measured, key=lambda name: median(measured[name]))
    yield "choice", Result("ms", measured[CHOSEN], measured[fastest], fastest[:15], True, 1.1)


def _calibrate() -> None:
    command = [sys.executable, "-m", "shardwright", "calibrate"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise Failed(f"shardwright calibrate failed: {done.stderr}")


def _time_plan(
    subject: "Shardwright", plan: sw.ShardingPlan, traffic: Traffic, first: int
) -> float:
    subject.model.reshard(plan)
    return median_step_ms(subject, [subject.step_for(traffic, first + n) for n in range(STEPS)])


def _counting(settings: Settings, rows: Sequence[str]) -> Rows:
    for row in rows:
        tables, samples, bag = map(int, row.split("x"))
        traffic = Traffic(settings.size(samples), bag)
        with Team[Any](OURS, Setup(standard_tables(settings, tables), "update")) as team:
            (rounds,) = alternate(settings, [lambda: team.call(_time_counting, traffic)[0]])  # noqa: B023
        counting, steps = zip(*rounds, strict=True)
        note = "on one rank with no dense part, where a step is shortest"
        yield row, Result("us", counting, steps, "whole step", True, 0.02, note)


def _time_counting(subject: "Shardwright", traffic: Traffic) -> tuple[float, float]:
    steps = [subject.step_for(traffic, number) for number in range(STEPS)]
    subject.model.stats(reset=True)
    step_ms = median_step_ms(subject, steps)
    return subject.model.stats().seconds["count_ids"] / STEPS * 1e6, step_ms * 1000
