"""Saving and loading 1 GiB on two ranks, with row-wise Adagrad's state."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.filesystem import FileSystemWriter

import shardwright as sw
from benchmarks import agreement
from benchmarks.experiment import Experiment, Rows, Settings
from benchmarks.result import Result, within_limit
from benchmarks.systems import OURS
from benchmarks.systems.gloo import fresh_pages
from benchmarks.systems.shardwright import Shardwright
from benchmarks.team import Team
from benchmarks.timing import Cost, alternate, cost_of
from benchmarks.workload import SAMPLES, Setup, Traffic, plan_of, table_of

EXTRA_MIB = 128
WARMED_BYTES = 768 << 20  # On each rank: more than any side takes.
PEER = "torch.distributed.checkpoint"
Action = Callable[[Shardwright, Path], Any]


def experiments() -> Iterator[Experiment]:
    yield Experiment("checkpoint", ["save", "load", "cold-load", "memory", "background"], _run)


def _run(settings: Settings, rows: Sequence[str]) -> Rows:
    tables = [table_of(settings, f"t{index}", 128) for index in range(8)]
    setup = Setup(tables, plan=plan_of(tables, "row_wise"), ranks=2)
    traffic = Traffic(settings.size(SAMPLES))
    with Team[Shardwright](OURS, setup) as team, tempfile.TemporaryDirectory() as folder:

        def race(before: Action, *sides: Action) -> list[list[Cost]]:
            def turn(side: int) -> Cost:
                return Cost.worst(team.call(_timed, before, sides[side], Path(folder, str(side))))

            return alternate(settings, [partial(turn, side) for side in range(len(sides))])

        def compared(costs: list[list[Cost]], against: str, **options: Any) -> Result:
            ours, other = ([cost.milliseconds for cost in side] for side in costs)
            return Result("ms", ours, other, against, **options)

        weights = agreement.sampled_weights(team, traffic)  # type: ignore[arg-type]
        saves = race(_empty, _save, _peer_save)
        yield "save", compared(saves, PEER, target=1, note="both sync their files")
        for side, load in enumerate((_load, _peer_load)):
            team.call(_timed, _forget, load, Path(folder, str(side)))
            agreement.check_unchanged(team, traffic, weights, "a save and a load")
        loads = race(_nothing, _load, _peer_load)
        yield "load", compared(loads, PEER, target=1, note="from the page cache")
        extra = [max(s.extra_mib, t.extra_mib) for s, t in zip(saves[0], loads[0], strict=True)]
        theirs = max(cost.extra_mib for cost in saves[1] + loads[1])
        note = f"the peak of a save or a load; {PEER} takes {theirs:.0f} MiB"
        yield "memory", within_limit(extra, EXTRA_MIB, note)
        if "cold-load" in rows:
            yield "cold-load", compared(race(_evict, _load, _peer_load), PEER, target=1)
        if "background" in rows:
            stalls = race(_empty, partial(_save, wait=False), _copy)
            note = "the pause of wait=False, against a clone of each tile"
            yield "background", compared(stalls, "a copy", is_cost=True, target=1.5, note=note)


def _timed(subject: Shardwright, before: Action, action: Action, path: Path) -> Cost:
    before(subject, path)
    dist.barrier()
    fresh_pages(WARMED_BYTES).fill_(1)  # See rows/reshard.py.
    cost, outcome = cost_of(partial(action, subject, path))
    if hasattr(outcome, "result"):
        outcome.result()
    return cost


def _nothing(subject: Shardwright, path: Path) -> None:
    pass


def _empty(subject: Shardwright, path: Path) -> None:
    if subject.rank == 0:
        shutil.rmtree(path, ignore_errors=True)


def _forget(subject: Shardwright, path: Path) -> None:
    for name in subject.setup.names:
        for tile in subject.tiles(name):
            tile.weight.zero_()


def _evict(subject: Shardwright, path: Path) -> None:
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _save(subject: Shardwright, path: Path, wait: Any = True) -> Any:
    return sw.save(subject.model, path, wait=wait)


def _load(subject: Shardwright, path: Path) -> None:
    sw.load(subject.model, path)


def _state(subject: Shardwright) -> dict[str, Any]:
    model = subject.model
    return {"model": model.state_dict(), "tables": model.fused_optimizer.state_dict()}


def _peer_save(subject: Shardwright, path: Path) -> None:
    state_dict_saver.save(_state(subject), storage_writer=FileSystemWriter(path, sync_files=True))


def _peer_load(subject: Shardwright, path: Path) -> None:
    """It loads in place, through the views in the state dict."""
    state_dict_loader.load(_state(subject), checkpoint_id=path)


def _copy(subject: Shardwright, path: Path) -> list[torch.Tensor]:
    state = _state(subject)
    arrays = [*state["model"].values(), *(s["sum"] for s in state["tables"]["state"].values())]
    return [array.clone() for array in arrays]
