"""Takes turns between sides that are all resident: one runs while the others sleep."""

import time
from collections.abc import Callable, Sequence
from itertools import count, pairwise
from statistics import median
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from benchmarks import agreement, resident
from benchmarks.experiment import Settings
from benchmarks.subject import Step, Subject
from benchmarks.team import Team
from benchmarks.workload import Traffic

# Bounds the memory of the batches that are made before a turn.
MAX_STEPS_IN_TURN = 40
T = TypeVar("T")


def alternate(settings: Settings, turns: Sequence[Callable[[], T]]) -> list[list[T]]:
    """Each side's result in each round, after a round to warm up. The order flips each round."""
    results: list[list[T]] = [[] for _ in turns]
    sides = list(zip(turns, results, strict=True))
    for _ in range(1 + settings.rounds):
        for turn, found in sides:
            found.append(turn())
        sides.reverse()
    return [found[1:] for found in results]


def step_times(settings: Settings, *sides: tuple[Team[Subject], Traffic]) -> list[list[float]]:
    """Milliseconds for a step: the mean over a turn, on the slowest rank."""
    return alternate(settings, [_step_turns(settings, *side) for side in sides])


def _step_turns(settings: Settings, team: Team[Subject], traffic: Traffic) -> Callable[[], float]:
    first_steps = count(agreement.STEPS, MAX_STEPS_IN_TURN)
    steps = 2

    def turn() -> float:
        nonlocal steps
        seconds = max(team.call(_time_steps, traffic, next(first_steps), steps)) / steps
        steps = max(1, min(MAX_STEPS_IN_TURN, round(settings.turn_seconds / seconds)))
        return seconds * 1000

    return turn


def _time_steps(subject: Subject, traffic: Traffic, first: int, steps: int) -> float:
    prepared = [subject.step_for(traffic, first + index) for index in range(steps)]
    started = start_together()
    for step in prepared:
        subject.train(step)
    return time.perf_counter() - started


def median_step_ms(subject: Subject, steps: Sequence[Step]) -> float:
    """Runs prepared steps, in a worker."""
    marks = [start_together()]
    for step in steps:
        subject.train(step)
        marks.append(time.perf_counter())
    return median(end - start for start, end in pairwise(marks)) * 1000


class Cost(NamedTuple):
    milliseconds: float
    extra_mib: float  # The peak, above what the rank held before.

    @classmethod
    def worst(cls, by_rank: Sequence["Cost"]) -> "Cost":
        return cls(*map(max, zip(*by_rank, strict=True)))


def cost_of(action: Callable[[], T]) -> tuple[Cost, T]:
    """Runs `action` once, in a worker."""
    before = resident.restart_peak()
    started = start_together()
    result = action()
    return Cost((time.perf_counter() - started) * 1000, resident.peak() - before), result


def start_together() -> float:
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter()
