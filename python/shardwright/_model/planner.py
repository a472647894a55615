"""`EmbeddingShardingPlanner`: finds a model's tables, and asks the core's planner about them."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch.distributed as dist
from torch import nn

from shardwright import _core
from shardwright._errors import ConfigError, PlanError, attempt
from shardwright._layout import ShardingPlan, decode_report
from shardwright._model.parallel import DistributedModelParallel, uncompiled
from shardwright._model.replanning import Replan, replan
from shardwright._model.survey import Survey
from shardwright._planning.question import demand, question
from shardwright._planning.settings import (
    ParameterConstraints,
    Reservation,
    Topology,
    amount,
    whole_number,
)
from shardwright._report.estimate import Json
from shardwright._sharded.declarations import Declarations
from shardwright._sharded.sharders import Sharder

# A dense parameter, its gradient, DDP's bucket, and Adam's two moments.
_COPIES_OF_DENSE = 5


class EmbeddingShardingPlanner:
    """Makes the slowest rank's step as short as it can, within each rank's memory.

    Args:
        topology: By default, the job's ranks, with no caps.
        batch_size: The samples of one rank in one step.
        constraints: By table, with the keys of a plan.
        reserve: Bytes of a rank's cap to leave for the dense part. By default a tenth of the cap,
            and five times the dense parameters.
        storage_reservation: TorchRec's way to say that, in place of `reserve`.
        horizon: The steps within which a move must win back its pause.
        min_gain: The least part of a step that a move must save.
    """

    _default_sharders: Callable[[], Sequence[Sharder]]
    """Set by the public subclass, in `_compat`."""

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int = 512,
        *,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        reserve: int | None = None,
        storage_reservation: object = None,
        horizon: int = 1000,
        min_gain: float = 0.05,
    ) -> None:
        if not isinstance(topology, Topology | None):
            raise ConfigError(f"topology={topology!r} must be a Topology.")
        if not isinstance(constraints, Mapping | None) or not all(
            isinstance(each, ParameterConstraints) for each in (constraints or {}).values()
        ):
            raise ConfigError("constraints must be a dict from table to ParameterConstraints.")
        if amount("min_gain", min_gain) >= 1:
            raise ConfigError(f"min_gain={min_gain!r} is a part of a step, so must be below 1.")
        if storage_reservation is not None and reserve is not None:
            raise ConfigError("reserve and storage_reservation say the same thing. Give one.")
        self._reservation = Reservation.of(storage_reservation)
        self._topology, self._constraints = topology, dict(constraints or {})
        self._batch_size = whole_number("batch_size", batch_size, least=1)
        self._horizon = whole_number("horizon", horizon, least=1)
        self._settings = {
            "reserve": None if reserve is None else amount("reserve", reserve),
            "horizon": self._horizon,
            "min_gain": float(min_gain),
        }

    def plan(
        self,
        module: nn.Module,
        sharders: Iterable[Sharder] | None = None,
        *,
        current: Mapping[str, Any] | None = None,
    ) -> ShardingPlan:
        """A plan, with its `estimate`. It needs no process group, and changes nothing.

        Given `current`, it weighs the move against the time saved, and leaves a good plan alone.

        For a sharded model the call is collective. It starts from the plan in force, and goes by
        the measured traffic rather than by `batch_size` and `pooling_factors`.
        """
        if (model := _if_sharded(module)) is not None:
            return replan(model._engine, lambda: self._replan(model, current))
        return self._answer(module, sharders, current)

    def collective_plan(
        self,
        module: nn.Module,
        sharders: Iterable[Sharder] | None = None,
        pg: dist.ProcessGroup | None = None,
    ) -> ShardingPlan:
        """Collective. Rank 0's plan, for ranks whose calibrations may differ."""
        if _if_sharded(module) is not None or not dist.is_initialized():
            return self.plan(module, sharders)
        told: list[Any] = [None]
        if dist.get_rank(pg) == 0:
            told = [attempt(lambda: self._answer(module, sharders, None, pg))]
        dist.broadcast_object_list(told, group=pg, group_src=0)
        if isinstance(told[0], str):
            raise PlanError(told[0])
        return cast(ShardingPlan, told[0])

    def _answer(
        self,
        module: nn.Module,
        sharders: Iterable[Sharder] | None,
        current: Mapping[str, Any] | None,
        group: dist.ProcessGroup | None = None,
    ) -> ShardingPlan:
        survey = Survey(module, list(self._default_sharders() if sharders is None else sharders))
        declarations, weights = survey.declarations, set(map(id, survey.weights))
        constraints = self._constraints_by_table(declarations)
        dense = (parameter for parameter in module.parameters() if id(parameter) not in weights)
        asked = question(
            [table.spec for table in declarations.tables],
            self._demands(declarations, constraints),
            self._topology or _topology_of_job(group),
            self._wishes(declarations, constraints, dense),
            None if current is None else declarations.recipes(current),
        )
        return decode_report(_core.plan(json.dumps(asked)))._placed(declarations.places)

    def _replan(self, model: DistributedModelParallel, current: object = None) -> Replan:
        if current is not None:
            raise ConfigError("a sharded model has a plan in force, so takes no `current`.")
        declarations = model._engine.declarations
        constraints = self._constraints_by_table(declarations)
        wishes = self._wishes(declarations, constraints, model.parameters())
        if (topology := self._topology) is not None:
            given = (topology.world_size, topology.compute_device)
            if given != (job := (model._world.size, model._engine.device.type)):
                raise ConfigError(
                    "the topology has {} ranks on {}, but the model {} on {}.".format(*given, *job)
                )
            wishes["caps"] = topology._caps()
        return Replan(wishes)

    def _constraints_by_table(self, declarations: Declarations) -> list[ParameterConstraints]:
        found = [ParameterConstraints()] * len(declarations.tables)
        for key, constraints in self._constraints.items():
            found[declarations.find(key)] = constraints
        return found

    def _wishes(
        self,
        declarations: Declarations,
        constraints: list[ParameterConstraints],
        dense: Iterable[nn.Parameter],
    ) -> Json:
        tables = zip(declarations.tables, constraints, strict=True)
        known = (p for p in dense if not isinstance(p, nn.UninitializedParameter))
        dense_bytes = sum(p.numel() * p.element_size() for p in known)
        wishes = {
            "constraints": [each._encode(table.key) for table, each in tables],
            "dense_bytes": _COPIES_OF_DENSE * dense_bytes,
            **self._settings,
        }
        if self._reservation is not None and self._topology is not None:
            wishes["reserve"] = self._reservation.bytes(self._topology, dense_bytes)
        return wishes

    def _demands(
        self, declarations: Declarations, constraints: list[ParameterConstraints]
    ) -> list[Json]:
        poolings: list[list[str]] = [[] for _ in declarations.tables]
        for collection in declarations.collection_specs:
            for feature in collection["features"]:
                poolings[feature["table"]].append(feature["pooling"])
        demands = []
        for table, features, each in zip(declarations.tables, poolings, constraints, strict=True):
            factors = each._factors()
            if len(factors) == 1:
                factors *= len(features)
            if len(factors) != len(features):
                raise PlanError(
                    f'table "{table.key}" has {len(factors)} pooling_factors for its '
                    f"{len(features)} features. Give one for each, or one for all."
                )
            pooled, trains = "sequence" not in features, table.handle.requires_grad
            demands.append(demand(self._batch_size, factors, pooled=pooled, trains=trains))
        return demands


def _if_sharded(module: object) -> DistributedModelParallel | None:
    module = uncompiled(module)
    return module if isinstance(module, DistributedModelParallel) else None


def _topology_of_job(group: dist.ProcessGroup | None) -> Topology:
    size = dist.get_world_size(group) if dist.is_initialized() else 1
    return Topology(size, local_world_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)))
