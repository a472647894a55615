"""Quantized look-ups against the faster of two peers, and the cost of opening an export."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal

import torch

import shardwright as sw
from benchmarks.experiment import Experiment, Failed, Rows, Settings
from benchmarks.result import Result
from benchmarks.rows.speed import STANDARD, UNIFORM
from benchmarks.subject import Subject
from benchmarks.systems import OURS, SSD_DIR
from benchmarks.systems.shardwright import Shardwright
from benchmarks.team import Team
from benchmarks.timing import alternate, step_times
from benchmarks.workload import Setup, Traffic, standard_tables, table_of
from shardwright._core import Checkpoint

SIDES = {"": "quantized:Quantized", "mapped/": "quantized:Served"}
PEERS = {"torch.ops.quantized": "quantized:TorchOps", "FBGEMM": "quantized:FbgemmInference"}
TARGET = 1.2
# Of the norm of the outputs. The peers round scales to fp16, and so pick some other codes.
TOLERANCE = {8: 0.01, 4: 0.02}
OPENS_IN_TURN = 200


def experiments() -> Iterator[Experiment]:
    rows = [side + row for side in SIDES for row in STANDARD]
    yield Experiment("quantized/int8", rows, partial(_look_ups, 8))
    yield Experiment("quantized/int4", rows, partial(_look_ups, 4))
    yield Experiment("export", ["open"], _opening)


def _look_ups(bits: Literal[8, 4], settings: Settings, rows: Sequence[str]) -> Rows:
    setup = Setup(standard_tables(settings), "forward", bits=bits)
    with ExitStack() as stack:
        systems = [*SIDES.values(), *PEERS.values()]
        teams = [stack.enter_context(Team[Subject](system, setup)) for system in systems]
        for row, full in STANDARD.items():
            if not any(side + row in rows for side in SIDES):
                continue
            traffic = full._replace(samples=settings.size(full.samples))
            outputs = [torch.tensor(team.call(_output, traffic)[0]) for team in teams]
            for team, output in zip(teams, outputs, strict=True):
                error = (output - outputs[0]).norm() / outputs[0].norm()
                if not error <= TOLERANCE[bits]:
                    raise Failed(f"{team.system} disagrees: a relative error of {error:.2g}")
            times = step_times(settings, *((team, traffic) for team in teams))
            peers = dict(zip(PEERS, times[len(SIDES) :], strict=True))
            faster = min(peers, key=lambda name: median(peers[name]))
            details = {name: median(each) for name, each in peers.items()}
            for side, ours in zip(SIDES, times, strict=False):
                result = Result("ms", ours, peers[faster], faster, details=details)
                has_target = not side and row in UNIFORM
                yield side + row, replace(result, target=TARGET if has_target else None)


def _output(subject: Subject, traffic: Traffic) -> object:
    return torch.cat(list(subject.step_for(traffic, 0)()), dim=1)[::16].numpy()


def _opening(settings: Settings, rows: Sequence[str]) -> Rows:
    SSD_DIR.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SSD_DIR) as folder:
        paths = [Path(folder, f"{mib}.safetensors") for mib in (4096, 40)]
        for path in paths:
            setup = Setup([table_of(settings, "t", int(path.stem))], "forward", "sgd")
            with Team[Shardwright](OURS, setup) as team:
                team.call(_export, path)
        large, small = alternate(settings, [partial(_time_opens, path) for path in paths])
    note = "4 GiB; open_tables and one look-up, with the header in the page cache"
    yield "open", Result("ms", large, small, "40 MiB", is_cost=True, target=2, note=note)


def _export(subject: Shardwright, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as checkpoint:
        sw.save(subject.model, checkpoint)
        Checkpoint(checkpoint).export(path)


def _time_opens(path: Path) -> float:
    started = time.perf_counter()
    for _ in range(OPENS_IN_TURN):
        sw.open_tables(path)["t"].sequence([0])
    return (time.perf_counter() - started) * 1000 / OPENS_IN_TURN
