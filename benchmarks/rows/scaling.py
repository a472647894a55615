"""Ours against itself: more tables, a larger batch, more threads."""

import os
from collections.abc import Iterator, Sequence

from benchmarks import agreement
from benchmarks.experiment import Experiment, Rows, Settings, Skipped
from benchmarks.result import Result
from benchmarks.subject import Subject
from benchmarks.systems import OURS
from benchmarks.team import Team
from benchmarks.timing import step_times
from benchmarks.workload import SAMPLES, Setup, Traffic, plan_of, standard_tables

BAGS = {"uniform-1": 1, "uniform-20": 20}


def experiments() -> Iterator[Experiment]:
    yield Experiment("scaling/tables", list(BAGS), _tables)
    yield Experiment("scaling/batch", list(BAGS), _batch)
    yield Experiment("scaling/threads", list(BAGS), _threads)


def _two_ranks(settings: Settings, count: int) -> Team[Subject]:
    tables = standard_tables(settings, count)
    return Team(OURS, Setup(tables, plan=plan_of(tables, "table_wise"), ranks=2))


def _tables(settings: Settings, rows: Sequence[str]) -> Rows:
    note, samples = "a 2-rank step over 200 tables x 80 samples", settings.size(80)
    with _two_ranks(settings, 200) as many, _two_ranks(settings, 8) as few:
        for row in rows:
            sides = (many, Traffic(samples, BAGS[row])), (few, Traffic(25 * samples, BAGS[row]))
            ours, base = step_times(settings, *sides)
            yield row, Result("ms", ours, base, "8 x 2,000", is_cost=True, target=1.5, note=note)


def _batch(settings: Settings, rows: Sequence[str]) -> Rows:
    note, samples = "a 2-rank step over 20,480 samples a rank", settings.size(SAMPLES)
    with _two_ranks(settings, 8) as large, _two_ranks(settings, 8) as small:
        for row in rows:
            sides = (large, Traffic(10 * samples, BAGS[row])), (small, Traffic(samples, BAGS[row]))
            ours, base = step_times(settings, *sides)
            yield row, Result("ms", ours, base, "2,048 samples", is_cost=True, target=11, note=note)


def _threads(settings: Settings, rows: Sequence[str]) -> Rows:
    if len(os.sched_getaffinity(0)) < 2:
        raise Skipped("this machine has one core")
    note = "the collection's forward and backward on one rank, with two threads"
    teams = [
        Team[Subject](OURS, Setup(standard_tables(settings), "update", threads=n)) for n in (2, 1)
    ]
    traffic = {row: Traffic(settings.size(SAMPLES), BAGS[row]) for row in rows}
    with teams[0] as two, teams[1] as one:
        for each in traffic.values():
            agreement.check(two, one, each)
        for row, each in traffic.items():
            ours, base = step_times(settings, (two, each), (one, each))
            yield row, Result("ms", ours, base, "one thread", target=1.5, note=note)
