"""Traffic shifts in mid-run so that one rank gets nearly all ids, and the rebalancer answers."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from statistics import median
from typing import TYPE_CHECKING, Any

import torch

import shardwright as sw
from benchmarks.experiment import Experiment, Failed, Rows, Settings
from benchmarks.result import Result
from benchmarks.subject import Step
from benchmarks.systems import OURS
from benchmarks.team import Team
from benchmarks.timing import alternate, median_step_ms
from benchmarks.workload import Setup, Table, Traffic, make_batch, plan_of

if TYPE_CHECKING:
    from benchmarks.systems.shardwright import Shardwright

# One table, so that even bands are the right plan until the traffic shifts.
ROWS, SAMPLES, BAG = 1_000_000, 512, 80
# After the shift, this share of the ids falls in this part of the rows, all of them on rank 0.
HOT_SHARE, HOT_PART = 0.98, 0.4
EVERY = 20
STEPS_BEFORE, STEPS_AFTER, STEADY_STEPS = 60, 120, 1000
BATCHES, TIMED_STEPS = 40, 15
TOLERANCE = 1e-5


def experiments() -> Iterator[Experiment]:
    yield Experiment("planner/rebalance", ["weights", "won_back", "steady"], _run)


def _run(settings: Settings, rows: Sequence[str]) -> Rows:
    tables = [Table("history", settings.size(ROWS), bag=BAG)]
    setup = Setup(tables, plan=plan_of(tables, "row_wise"), ranks=2, samples=settings.size(SAMPLES))
    with Team[Any](OURS, setup) as ours, Team[Any](OURS, setup) as fixed:
        for team in (ours, fixed):
            team.call(_prepare, rebalances=team is ours)
            if team.call(_train, STEPS_BEFORE, shifted=False)[0]:
                raise Failed("the rebalancer moved before the traffic shifted")
        moves = ours.call(_train, STEPS_AFTER, shifted=True)[0]
        fixed.call(_train, STEPS_AFTER, shifted=True)
        if not moves and not settings.smoke:
            raise Failed("the rebalancer did not answer the shift")

        errors = [(a - b).abs().max() for a, b in zip(*map(_weights, (ours, fixed)), strict=True)]
        worst, note = float(max(errors)), "the largest difference from a run that never moved"
        yield "weights", Result("1e-6", [worst * 1e6], [TOLERANCE * 1e6], "limit", True, 1, note)

        def turns(team: Team[Any], layout: Any) -> Callable[[], float]:
            return lambda: max(team.call(_time, layout))

        layouts = _fixed_layouts(tables)
        sides = [turns(ours, None), *(turns(fixed, layout) for layout in layouts.values())]
        rebalanced, *others = alternate(settings, sides)
        times = dict(zip(layouts, others, strict=True))
        best = min(times, key=lambda name: median(times[name]))
        stuck = 1000 / median(times["unmoved"])
        won, possible = ([1000 / median(ms) - stuck] for ms in (rebalanced, times[best]))
        note = "steps a second won back by the best fixed plan, and by the rebalancer"
        details = {"step_ms": {"rebalanced": rebalanced, **times}, "moves_at_steps": moves}
        yield "won_back", Result("1/s", possible, won, "rebalancer", False, 0.8, note, details)

        if "steady" in rows:
            later = ours.call(_train, settings.size(STEADY_STEPS), shifted=True)[0]
            note = "moves in all, after 1,000 more steps and before them"
            yield (
                "steady",
                Result("move", [len(moves + later)], [len(moves)], "before", True, 1, note),
            )


def _fixed_layouts(tables: Sequence[Table]) -> dict[str, list[Any]]:
    """What someone who knew of the shift might choose."""
    rows = tables[0].rows
    half = round(rows * HOT_PART / 2 / HOT_SHARE)
    return {
        "unmoved": [sw.row_wise()] * len(tables),
        "even_ids": [sw.row_wise(sizes=[half, rows - half])] * len(tables),
        "column_wise": [sw.column_wise()] * len(tables),
        "table_wise": [sw.table_wise(0)] * len(tables),
    }


class _Run:
    """What a worker keeps between calls."""

    def __init__(self, subject: "Shardwright", rebalances: bool) -> None:
        self.rebalancer = sw.AutoRebalancer(subject.model, EVERY) if rebalances else None
        self.steps = {
            shifted: cycle([_step(subject, number, shifted) for number in range(BATCHES)])
            for shifted in (False, True)
        }


_runs: list[_Run] = []


def _prepare(subject: "Shardwright", rebalances: bool) -> None:
    _runs[:] = [_Run(subject, rebalances)]


def _step(subject: "Shardwright", number: int, shifted: bool) -> Step:
    traffic = Traffic(subject.setup.samples)
    batch = make_batch(subject.setup.tables, traffic, subject.rank, number + BATCHES * shifted)
    if shifted:
        random = torch.Generator().manual_seed(number)
        is_hot = torch.rand(len(batch.ids), generator=random) < HOT_SHARE
        batch = batch._replace(ids=torch.where(is_hot, (batch.ids * HOT_PART).long(), batch.ids))
    return subject.prepare(batch, traffic)


def _train(subject: "Shardwright", count: int, shifted: bool) -> list[int]:
    """The steps after which a move started."""
    (run,), moves = _runs, []
    for number, step in enumerate(islice(run.steps[shifted], count), 1):
        subject.train(step)
        if run.rebalancer is not None and run.rebalancer.step() is not None:
            moves.append(number)
    return moves


def _time(subject: "Shardwright", layouts: list[Any] | None) -> float:
    if layouts is not None:
        subject.model.reshard(dict(zip(subject.setup.names, layouts, strict=True)))
    return median_step_ms(subject, list(islice(_runs[0].steps[True], TIMED_STEPS)))


def _weights(team: Team[Any]) -> list[torch.Tensor]:
    return [torch.from_numpy(array) for array in team.call(_whole_arrays)[0]]


def _whole_arrays(subject: "Shardwright") -> list[Any]:
    return [tensor.numpy() for tensor in subject.model.full_state_dict(rank0_only=True).values()]
