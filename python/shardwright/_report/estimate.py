"""What the planner expects of a plan. Times are of the tables alone, without the dense part."""

from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class RankEstimate:
    bytes: int
    """Weights, optimizer state and buffers."""
    step_ms: float
    devices: dict[str, int]
    """The same bytes, by device."""
    capacity: dict[str, int]
    """What it may use of each device that has a limit."""


@dataclass(frozen=True)
class TableEstimate:
    name: str
    layout: str
    """`table_wise`, `row_wise`, `column_wise`, `data_parallel` or `mixed`."""
    why: str
    bytes: int
    """One copy of its weights and optimizer state."""
    step_ms: float
    """What it adds to the average rank's step."""


@dataclass(frozen=True)
class MoveEstimate:
    bytes: int
    """Between ranks."""
    seconds: float
    tables: list[str]
    """Those whose layout changes."""
    step_ms_before: float
    ranks_before: list[RankEstimate] = field(repr=False)
    _plan_before: Json = field(repr=False)

    @classmethod
    def from_report(cls, move: Json) -> Self:
        ranks = [RankEstimate(**rank) for rank in move["ranks_before"]]
        before = (move["step_ms_before"], ranks, move["plan_before"])
        return cls(move["bytes"], move["seconds"], move["tables"], *before)


@dataclass(frozen=True)
class Estimate:
    step_ms: float
    """On the slowest rank."""
    lower_bound_ms: float
    """No plan is faster, by the same costs."""
    seconds: float
    """Spent planning."""
    move: MoveEstimate | None
    """From the current plan, if there was one."""
    ranks: list[RankEstimate] = field(repr=False)
    tables: dict[str, TableEstimate] = field(repr=False)

    @classmethod
    def from_report(cls, report: Json) -> Self:
        move = report["move"] and MoveEstimate.from_report(report["move"])
        ranks = [RankEstimate(**rank) for rank in report["ranks"]]
        tables = {table["name"]: TableEstimate(**table) for table in report["tables"]}
        return cls(
            report["step_ms"], report["lower_bound_ms"], report["seconds"], move, ranks, tables
        )
