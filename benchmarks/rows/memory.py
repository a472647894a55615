"""Our memory against what a rank has to hold."""

from collections.abc import Iterator, Sequence

from benchmarks.experiment import Experiment, Rows, Settings
from benchmarks.result import within_limit
from benchmarks.subject import Subject
from benchmarks.systems import OURS
from benchmarks.team import Team
from benchmarks.workload import MIB, SAMPLES, Layout, Setup, Traffic, standard_tables

# For Python's objects, DDP, and each array's rounding up to huge pages.
FIXED_MIB = 32
# The batch, its output and their gradients, each as sent, received and sorted.
BATCH_COPIES = 12
# What the allocator may drift by. A leak of 3 KiB a step exceeds it.
DRIFT_MIB = 4


def experiments() -> Iterator[Experiment]:
    yield Experiment("memory", ["construction", "training", "flat"], _run)


def _run(settings: Settings, rows: Sequence[str]) -> Rows:
    tables = standard_tables(settings)
    kinds = ["table_wise"] * 4 + ["row_wise"] * 2 + ["column_wise"] * 2
    plan = {table.name: Layout(kinds[index], index % 2) for index, table in enumerate(tables)}
    with Team[Subject](OURS, Setup(tables, plan=plan, ranks=2)) as team:
        held = max(team.call(Subject.tiles_and_state_mib))
        note = f"the limit is {held:.0f} MiB of tiles and state, plus {FIXED_MIB} MiB"
        peak = max(team.call(Subject.peak_mib))
        yield "construction", within_limit([peak], held + FIXED_MIB, note)

        traffic = Traffic(settings.size(SAMPLES), bag=20)
        batch = traffic.samples * sum(8 * traffic.bag + 4 * table.width for table in tables) / MIB
        note += f", plus {BATCH_COPIES} times a batch's {batch:.1f} MiB of ids and output"
        team.call(_train, traffic, range(20))
        peak = max(team.call(Subject.peak_mib))
        yield "training", within_limit([peak], held + FIXED_MIB + BATCH_COPIES * batch, note)

        if "flat" in rows:
            traffic, steps = Traffic(settings.size(256), bag=5), settings.size(2000)
            warm = 20 + steps // 20
            before = team.call(_train, traffic, range(20, warm))
            after = team.call(_train, traffic, range(warm, warm + steps))
            start, end = max(zip(before, after, strict=True), key=lambda pair: pair[1] - pair[0])
            note = (
                f"after {steps} steps of {traffic.samples} samples; "
                f"the limit is the {start:.1f} MiB before them, plus {DRIFT_MIB} MiB"
            )
            yield "flat", within_limit([end], start + DRIFT_MIB, note)


def _train(subject: Subject, traffic: Traffic, steps: range) -> float:
    for number in steps:
        subject.train(subject.step_for(traffic, number))
    return subject.resident_mib()
