"""Training and look-ups against a peer."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import agreement
from benchmarks.experiment import Experiment, Rows, Settings, Skipped
from benchmarks.result import Result
from benchmarks.subject import Subject
from benchmarks.systems import FBGEMM, OURS, PYTORCH, TORCHREC
from benchmarks.team import Team
from benchmarks.timing import step_times
from benchmarks.workload import SAMPLES, Optimizer, Setup, Table, Traffic, plan_of, standard_tables

REAL_SHAPE = Path("../shared/data/tables/mlperf_dlrm_dcnv2.json")  # From the repository's root.
REAL_ROW_CAP = 400_000
STANDARD = {
    f"{'zipf' if zipf else 'uniform'}-{bag}": Traffic(SAMPLES, bag, zipf)
    for zipf in (False, True)
    for bag in (1, 20)
}
UNIFORM = {row: traffic for row, traffic in STANDARD.items() if not traffic.zipf}
REAL = {"uniform": Traffic(SAMPLES), "zipf": Traffic(SAMPLES, zipf=True)}


@dataclass(frozen=True)
class Race:
    peer: str
    label: str
    setup: Callable[[Settings], Setup]
    traffic: Mapping[str, Traffic]
    targets: Sequence[float] = ()  # For the rows of `UNIFORM`. Zipf is reported without one.
    note: str = ""

    def named(self, name: str) -> Experiment:
        memory = ["memory"] if self.peer == TORCHREC else []
        return Experiment(name, [*memory, *self.traffic], self._run)

    def _run(self, settings: Settings, rows: Sequence[str]) -> Rows:
        setup, targets = self.setup(settings), dict(zip(UNIFORM, self.targets, strict=False))
        traffic = {
            row: each._replace(samples=settings.size(each.samples))
            for row, each in self.traffic.items()
            if row in rows or "memory" in rows
        }
        with Team[Subject](OURS, setup) as ours, Team[Subject](self.peer, setup) as peer:
            # Every check comes first: the sides take unequal numbers of timed steps.
            errors = {row: agreement.check(ours, peer, each) for row, each in traffic.items()}
            # The fuller rank's peak, over construction and the checked steps.
            peaks = [[max(team.call(Subject.peak_mib))] for team in (ours, peer)]
            yield "memory", Result("MiB", peaks[0], peaks[1], self.label)
            planned = setup.ranks > 1 and setup.plan is None
            plans = {"plans": [team.call(_plan)[0] for team in (ours, peer)]} if planned else {}
            for row in (row for row in traffic if row in rows):
                mine, theirs = step_times(settings, (ours, traffic[row]), (peer, traffic[row]))
                details = {"relative_error": errors[row], **plans}
                result = Result("ms", mine, theirs, self.label, note=self.note, details=details)
                yield row, replace(result, target=targets.get(row))


def experiments() -> Iterator[Experiment]:
    def alone(**options: Any) -> Callable[[Settings], Setup]:
        return lambda settings: Setup(standard_tables(settings), **options)

    note = (
        "PyTorch's Adagrad keeps a sum for each element and ours for each row, "
        "so the check uses gradients on which the two agree"
    )
    setup = alone(work="update", equal_magnitudes=True)
    yield Race(PYTORCH, "nn.EmbeddingBag", setup, UNIFORM, (3, 3), note).named("pytorch")

    step_targets: dict[Optimizer, tuple[float, float]] = {"adagrad": (3, 4), "sgd": (2, 1.5)}
    halves = (
        "TorchRec keeps a sum for each column shard and ours for the whole row, "
        "so the check uses gradients on which the two agree"
    )
    for optimizer, targets in step_targets.items():
        for kind in ("table_wise", "row_wise", "column_wise"):
            note = halves if (optimizer, kind) == ("adagrad", "column_wise") else ""
            setup = partial(_step, optimizer, kind)
            race = Race(TORCHREC, "TorchRec", setup, STANDARD, targets, note)
            yield race.named(f"step/{optimizer}/{kind}")

    for name, setup, targets in (
        ("update/adagrad", alone(work="update"), (4, 5)),
        ("update/sgd", alone(work="update", optimizer="sgd"), (1.3, 1.5)),
        ("sequence", alone(work="sequence"), (4, 4)),
    ):
        yield Race(FBGEMM, "FBGEMM", setup, STANDARD, targets).named(name)
    yield Race(PYTORCH, "F.embedding_bag", alone(work="forward"), STANDARD, (1, 1)).named("forward")
    yield Race(TORCHREC, "TorchRec", _real, REAL, note="each under its own planner").named("real")


def _step(optimizer: Optimizer, kind: str, settings: Settings) -> Setup:
    tables = standard_tables(settings)
    return Setup(tables, "step", optimizer, plan_of(tables, kind), ranks=2)


def _real(settings: Settings) -> Setup:
    path = Path(__file__).resolve().parents[2] / REAL_SHAPE
    if not path.exists():
        raise Skipped(f"the table sizes are read from {REAL_SHAPE}, which is absent")
    cap = settings.size(REAL_ROW_CAP)
    tables = [
        Table(table["name"], min(table["rows"], cap), table["dim"], table["pooling"])
        for table in json.loads(path.read_text())["tables"]
    ]
    return Setup(tables, ranks=2, samples=settings.size(SAMPLES))


def _plan(subject: Subject) -> dict[str, str]:
    return subject.describe_plan()
