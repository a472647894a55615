"""`AutoRebalancer`: measures, plans and moves while a job trains."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

from shardwright._errors import ConfigError, PlanError
from shardwright._layout import ShardingPlan
from shardwright._model.moves import ReshardHandle
from shardwright._model.parallel import DistributedModelParallel, sharded_model
from shardwright._model.planner import EmbeddingShardingPlanner
from shardwright._planning.settings import whole_number
from shardwright._report import words
from shardwright._report.estimate import Estimate, MoveEstimate

logger = logging.getLogger("shardwright")

# Above the planner's own default, since nobody is there to judge each move.
_MIN_GAIN = 0.1
# A burst that lasts for one check is not worth a move.
_CHECKS_IN_A_ROW = 2
_TABLES_LOGGED = 5


@dataclass
class RebalancerCounts:
    """They must be the same on every rank, so one that was idle under `join()` takes another's."""

    steps: int = 0
    checks_in_a_row: int = 0
    patience: int = _CHECKS_IN_A_ROW
    last_move: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class AutoRebalancer:
    """Starts a gradual move when the measured traffic makes another plan clearly faster.

    The gain must show at two checks in a row. That number doubles with each move that comes within
    the planner's horizon of the one before, so traffic that swings to and fro is left alone.

    Args:
        model: The sharded model.
        every: The steps between checks.
        planner: For constraints, caps, and what a move must gain. By default, 10% of a step.
        bytes_per_step: As for `begin_reshard`.
    """

    def __init__(
        self,
        model: DistributedModelParallel,
        every: int = 100,
        *,
        planner: EmbeddingShardingPlanner | None = None,
        bytes_per_step: int | None = None,
    ) -> None:
        model = sharded_model(model, "AutoRebalancer", ConfigError)
        if not isinstance(planner, EmbeddingShardingPlanner | None):
            raise ConfigError(f"planner={planner!r} must be an EmbeddingShardingPlanner.")
        if bytes_per_step is not None:
            whole_number("bytes_per_step", bytes_per_step, least=1)
        self._model, self._bytes_per_step = model, bytes_per_step
        self._every = whole_number("every", every, least=1)
        self._planner = planner or EmbeddingShardingPlanner(min_gain=_MIN_GAIN)
        # A planner that does not suit the model fails now, not at the first check.
        self._planner._replan(model)
        self._counts = RebalancerCounts()
        model._counts.append(self._counts)

    def step(self) -> ReshardHandle | None:
        """Collective. Call it after each training step. Returns the move, if it starts one."""
        self._counts.steps += 1
        if self._counts.steps % self._every or self._model._engine.core.is_moving():
            return None
        try:
            plan = self._planner.plan(self._model)
        except PlanError as error:
            if not str(error).startswith("the tables do not fit"):
                raise
            self._counts.checks_in_a_row = 0
            self._log(logging.WARNING, f"no plan was found, so nothing moves: {error}")
            return None
        return self._consider(plan)

    def _consider(self, plan: ShardingPlan) -> ReshardHandle | None:
        estimate, counts = plan.estimate, self._counts
        if estimate is None or estimate.move is None or not estimate.move.tables:
            counts.checks_in_a_row = 0
            self._log(logging.DEBUG, "the plan stays: no move would pay.")
            return None
        since = None if counts.last_move is None else counts.steps - counts.last_move
        is_soon = (
            since is not None and since < self._planner._horizon + counts.patience * self._every
        )
        if not is_soon:
            counts.patience = _CHECKS_IN_A_ROW
        counts.checks_in_a_row += 1
        if counts.checks_in_a_row < counts.patience:
            self._log(logging.DEBUG, "a move would pay, if this traffic lasts.")
            return None
        counts.patience *= 2 if is_soon else 1
        counts.checks_in_a_row, counts.last_move = 0, counts.steps
        self._log(logging.INFO, _why(estimate, estimate.move))
        return self._model.begin_reshard(plan, bytes_per_step=self._bytes_per_step)

    def _log(self, level: int, message: str) -> None:
        if self._model._engine.rank == 0:
            logger.log(level, "Rebalancer, step %d: %s", self._counts.steps, message)


def _why(estimate: Estimate, move: MoveEstimate) -> str:
    times = [rank.step_ms for rank in move.ranks_before]
    tables = sorted((estimate.tables[name] for name in move.tables), key=lambda t: -t.step_ms)
    changes = [f"{t.name!r} becomes {t.layout}: {t.why}." for t in tables[:_TABLES_LOGGED]]
    return (
        f"rank {times.index(max(times))} takes {words.milliseconds(max(times))} for a step, and "
        f"the idlest {words.milliseconds(min(times))}. {words.move_summary(estimate, move)} "
        + " ".join(changes)
    )
