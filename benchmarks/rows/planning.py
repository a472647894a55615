"""How long the planner takes, and how near it comes to its lower bound."""

import csv
import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import shardwright as sw
from benchmarks.experiment import Experiment, Rows, Settings, Skipped
from benchmarks.result import Result
from benchmarks.timing import alternate

DATA = Path("../shared/data/tables")  # From the repository's root.
RANKS = {"mlperf": 8, "medium": 16, "large": 32, "jumbo": 128, "colossal": 512}
RANKS_PER_HOST = 8
MEMORY = 80 << 30
SAMPLES = 512


class Shape(NamedTuple):
    rows: int
    width: int
    bags: list[int]  # For each feature.


def experiments() -> Iterator[Experiment]:
    kinds = ("seconds", "cpu", "cuda")
    yield Experiment("planner/real", [f"{m}/{kind}" for m in RANKS for kind in kinds], _ours)
    yield Experiment("planner/peer", ["mlperf"], _against_peer)


def _ours(settings: Settings, rows: Sequence[str]) -> Rows:
    for model in dict.fromkeys(row.split("/")[0] for row in rows):
        plan = _planner(model, "cpu")
        (seconds,) = alternate(settings, [_timed(plan)])
        note = "the whole call of plan(), from a module on the meta device"
        limit = [1.0] * len(seconds)
        yield f"{model}/seconds", Result("s", seconds, limit, "limit", True, target=1, note=note)
        for device in ("cpu", "cuda"):
            estimate = _planner(model, device)().estimate
            assert estimate is not None
            found, bound = [estimate.step_ms], [estimate.lower_bound_ms]
            details = {"fullest_rank_bytes": max(rank.bytes for rank in estimate.ranks)}
            note = "estimates, not timings"
            result = Result("ms", found, bound, "lower bound", True, 1.05, note, details)
            yield f"{model}/{device}", result


def _against_peer(settings: Settings, rows: Sequence[str]) -> Rows:
    import torchrec
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import (
        EmbeddingShardingPlanner,
        ParameterConstraints,
        Topology,
    )

    from benchmarks.systems.fbgemm import fused_options

    logging.disable(logging.WARNING)
    module, constraints = _module(torchrec, ParameterConstraints, _shapes("mlperf"))
    sharder = EmbeddingBagCollectionSharder(fused_params=fused_options("adagrad"))

    def theirs() -> object:
        topology = Topology(RANKS["mlperf"], "cuda", MEMORY, local_world_size=RANKS_PER_HOST)
        planner = EmbeddingShardingPlanner(topology, SAMPLES, constraints=constraints)
        return planner.plan(module, [sharder])

    ours, other = alternate(settings, [_timed(_planner("mlperf", "cuda")), _timed(theirs)])
    in_ms = ([seconds * 1000 for seconds in side] for side in (ours, other))
    yield "mlperf", Result("ms", next(in_ms), next(in_ms), "TorchRec", note="both plan for 8 GPUs")


def _timed(work: Callable[[], object]) -> Callable[[], float]:
    def turn() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return turn


def _planner(model: str, device: str) -> Callable[[], sw.ShardingPlan]:
    module, constraints = _module(sw, sw.ParameterConstraints, _shapes(model))
    sw.apply_optimizer_in_backward(sw.RowWiseAdagrad, module.parameters(), {"lr": 0.01})
    cap = {"hbm_cap" if device == "cuda" else "ddr_cap": MEMORY}
    topology = sw.Topology(RANKS[model], device, local_world_size=RANKS_PER_HOST, **cap)
    planner = sw.EmbeddingShardingPlanner(topology, SAMPLES, constraints=constraints)
    return lambda: planner.plan(module)


def _module(library: Any, constrain: Any, shapes: list[Shape]) -> tuple[Any, dict[str, Any]]:
    configs, constraints = [], {}
    for index, (rows, width, bags) in enumerate(shapes):
        name, features = f"t{index}", [f"t{index}_{feature}" for feature in range(len(bags))]
        configs.append(library.EmbeddingBagConfig(rows, width, name, feature_names=features))
        constraints[name] = constrain(pooling_factors=bags)
    collection = library.EmbeddingBagCollection(configs, device=torch.device("meta"))
    return torch.nn.Sequential(collection), constraints


def _shapes(model: str) -> list[Shape]:
    folder = Path(__file__).resolve().parents[2] / DATA
    if not folder.exists():
        raise Skipped(f"the table sizes are read from {DATA}, which is absent")
    if model == "mlperf":
        tables = json.loads((folder / "mlperf_dlrm_dcnv2.json").read_text())["tables"]
        return [Shape(table["rows"], table["dim"], [table["pooling"]]) for table in tables]
    lines = csv.DictReader((folder / "nvidia_synthetic_models.csv").read_text().splitlines())
    return [
        Shape(
            int(line["rows"]), int(line["dim"]), [*map(int, line["pooling_per_feature"].split("|"))]
        )
        for line in lines
        if line["model"] == model
        for _ in range(int(line["num_tables"]))
    ]
