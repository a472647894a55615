"""What each device costs, against `cpu`."""

import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Literal, NamedTuple, cast

from benchmarks import agreement, page_cache, resident
from benchmarks.experiment import Experiment, Rows, Settings, Skipped
from benchmarks.result import Result, within_limit
from benchmarks.subject import Subject
from benchmarks.systems import EMULATED_CUDA, OURS, SSD, SSD_DIR
from benchmarks.team import Team
from benchmarks.timing import alternate, step_times
from benchmarks.workload import SAMPLES, Setup, Traffic, standard_tables, table_of

BAGS = {"bag1": 1, "bag20": 20}
LARGE_ROWS = ["warm", "dirty", "memory", "cold"]
ANONYMOUS_LIMIT_MIB = 1024
FRESH_STEP = 10_000  # Past those of the warm rounds.


def experiments() -> Iterator[Experiment]:
    yield Experiment("device/ssd/4GiB", LARGE_ROWS, partial(_large, "step"))
    yield Experiment("device/ssd/4GiB/forward", ["warm", "cold"], partial(_large, "forward"))
    yield Experiment("device/ssd/standard", list(BAGS), partial(_standard, SSD))
    yield Experiment("device/cuda_on_cpu/standard", list(BAGS), partial(_standard, EMULATED_CUDA))


def _standard(system: str, settings: Settings, rows: Sequence[str]) -> Rows:
    setup = Setup(standard_tables(settings))
    with Team[Subject](system, setup) as ours, Team[Subject](OURS, setup) as cpu:
        cases = {row: Traffic(settings.size(SAMPLES), BAGS[row], zipf=True) for row in rows}
        # All first, since the two sides take different numbers of timed steps.
        for traffic in cases.values():
            agreement.check(ours, cpu, traffic)
        for row, traffic in cases.items():
            yield row, _against_cpu(step_times(settings, (ours, traffic), (cpu, traffic)))


def _large(work: Literal["step", "forward"], settings: Settings, rows: Sequence[str]) -> Rows:
    setup = Setup([table_of(settings, "t", 4096)], work)
    traffic = Traffic(settings.size(SAMPLES), bag=20, zipf=True)
    with Team[Subject](SSD, setup) as ssd, Team[Subject](OURS, setup) as cpu:
        agreement.check(ssd, cpu, traffic)
        details = {"share_in_page_cache": ssd.call(_resident_share)[0]}
        times = step_times(settings, (ssd, traffic), (cpu, traffic))
        details["page_faults_in_a_step"] = ssd.call(_one_step, traffic, FRESH_STEP)[0].faults
        yield "warm", replace(_against_cpu(times), target=2, details=details)
        if "dirty" in rows:
            turns = [partial(_repeated_step, team, traffic) for team in (ssd, cpu)]
            note = "one batch again and again, so that no write is the first to a clean page"
            yield "dirty", replace(_against_cpu(alternate(settings, turns)), note=note)
        note = "all of the process's anonymous memory, PyTorch's own included"
        yield "memory", within_limit(ssd.call(_anonymous_mib), ANONYMOUS_LIMIT_MIB, note)
        if "cold" in rows:
            numbers = range(FRESH_STEP + 1, FRESH_STEP + 1 + settings.rounds)
            cold = [ssd.call(_cold_step, traffic, number)[0] for number in numbers]
            if None in cold:
                raise Skipped(f"the files in {SSD_DIR} cannot be dropped from memory")
            yield "cold", _against_cpu([cast(list[float], cold), times[1]])


def _against_cpu(times: list[list[float]]) -> Result:
    ours, cpu = times
    return Result("ms", ours, cpu, "cpu", is_cost=True, note="one rank, Zipf ids")


def _resident_share(_: Subject) -> float:
    return page_cache.resident_share(SSD_DIR)


def _anonymous_mib(_: Subject) -> float:
    return resident.now()


class Step(NamedTuple):
    milliseconds: float
    faults: int


def _one_step(subject: Subject, traffic: Traffic, number: int) -> Step:
    step = subject.step_for(traffic, number)
    faults, started = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
    subject.train(step)
    milliseconds = (time.perf_counter() - started) * 1000
    return Step(milliseconds, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults)


def _repeated_step(team: Team[Subject], traffic: Traffic) -> float:
    return median(team.call(_one_step, traffic, FRESH_STEP)[0].milliseconds for _ in range(9))


def _cold_step(subject: Subject, traffic: Traffic, number: int) -> float | None:
    """One step with none of the table in memory, if that can be brought about."""
    page_cache.evict(SSD_DIR)
    is_cold = page_cache.resident_share(SSD_DIR) < 0.001
    return _one_step(subject, traffic, number).milliseconds if is_cold else None
