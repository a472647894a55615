"""A model that does not run, in the terms that the core's planner reads."""

from collections.abc import Sequence
from typing import Any

from shardwright._planning.settings import Topology
from shardwright._report.estimate import Json


def table(name: str, rows: int, columns: int, optimizer: str) -> Json:
    """One in fp32. Its initial values have no bearing on a plan."""
    shape = {"rows": rows, "columns": columns, "element_type": "float32", "optimizer": optimizer}
    return {"name": name, "stream": name, **shape, "initial_range": [0, 0], "initial_state": 0}


def demand(
    batch_size: int, pooling_factors: Sequence[float], *, pooled: bool = True, trains: bool = True
) -> Json:
    """Ids that are uniform over the rows. `pooling_factors` has one for each feature."""
    features = [{"samples": batch_size, "ids": batch_size * each} for each in pooling_factors]
    return {"features": features, "pooled": pooled, "trains": trains}


def question(
    tables: list[Json],
    demands: list[Json],
    topology: Topology,
    wishes: Json | None = None,
    current: list[Any] | None = None,
) -> Json:
    return {
        "tables": tables,
        "demands": demands,
        "ranks": int(topology.world_size),
        "ranks_per_host": int(topology.local_world_size or topology.world_size),
        "device": topology.compute_device,
        "wishes": {"caps": topology._caps(), **(wishes or {})},
        "current": current or [],
    }
