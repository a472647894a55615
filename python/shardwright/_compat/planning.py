"""TorchRec's ways to write a plan by hand, and to keep memory from the planner."""

from collections.abc import Mapping

import torch
from torch import nn

from shardwright._compat.defaults import EmbeddingShardingPlanner
from shardwright._compat.env import get_local_size, job_size
from shardwright._compat.sharders import (
    EmbeddingBagSharder,
    EmbeddingSharder,
    ModuleSharder,
    get_default_sharders,
)
from shardwright._errors import PlanError
from shardwright._layout import Layout, Recipe
from shardwright._planning.settings import ParameterConstraints, Topology


class FixedPercentageStorageReservation:
    """Keeps a part, from 0 to 1, of the compute device's cap from the tables."""

    def __init__(self, percentage: float) -> None:
        self._percentage = percentage


class HeuristicalStorageReservation:
    """The same, and `dense_tensor_estimate` or else a multiple of the dense parameters' bytes."""

    def __init__(
        self,
        percentage: float,
        parameter_multiplier: float = 6.0,
        dense_tensor_estimate: int | None = None,
    ) -> None:
        self._percentage, self._parameter_multiplier = percentage, parameter_multiplier
        self._dense_tensor_estimate = dense_tensor_estimate


def construct_module_sharding_plan(
    module: nn.Module,
    per_param_sharding: Mapping[str, Layout | Recipe],
    sharder: ModuleSharder | None = None,
    local_size: int | None = None,
    world_size: int | None = None,
    device_type: str | None = None,
) -> dict[str, Layout]:
    """The `Layout` of each of a module's tables, for `ShardingPlan({path: ...})`.

    By default it is for the job's ranks, and for `cuda` if there is a GPU.
    """
    size = job_size() if world_size is None else world_size
    topology = Topology(
        size,
        device_type or ("cuda" if torch.cuda.is_available() else "cpu"),
        local_world_size=local_size or get_local_size(size),
    )
    pins = {name: ParameterConstraints(layout=each) for name, each in per_param_sharding.items()}
    known = [*get_default_sharders(), EmbeddingSharder(), EmbeddingBagSharder()]
    plan = EmbeddingShardingPlanner(topology, constraints=pins).plan(
        module, known if sharder is None else [sharder]
    )
    if missing := [name for name in plan if name not in pins]:
        raise PlanError(f'per_param_sharding has no layout for table "{missing[0]}".')
    return dict(plan)
