"""What a row found, and whether that meets its target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median


@dataclass(frozen=True)
class Result:
    """Our figure and the other side's in each round. Less is better in every unit."""

    unit: str
    ours: Sequence[float]
    other: Sequence[float] = ()
    against: str = ""
    # Whether the ratio is ours / other, to stay under `target`, or other / ours, to reach it.
    is_cost: bool = False
    target: float | None = None
    note: str = ""
    details: Mapping[str, object] = field(default_factory=dict)

    def _divide(self, ours: float, other: float) -> float | None:
        top, bottom = (ours, other) if self.is_cost else (other, ours)
        return top / bottom if bottom > 0 else None

    @property
    def ratio(self) -> float | None:
        return self._divide(median(self.ours), median(self.other)) if self.other else None

    @property
    def spread(self) -> tuple[float, float] | None:
        """The least and the greatest ratio of a single round."""
        ratios = [ratio for ratio in map(self._divide, self.ours, self.other) if ratio is not None]
        return (min(ratios), max(ratios)) if len(ratios) > 1 else None

    @property
    def holds(self) -> bool | None:
        if self.target is None or self.ratio is None:
            return None
        return self.ratio <= self.target if self.is_cost else self.ratio >= self.target


@dataclass(frozen=True)
class Missing:
    """A row that was skipped or failed."""

    reason: str
    failed: bool


def within_limit(mib: Sequence[float], limit: float, note: str) -> Result:
    return Result("MiB", mib, [limit] * len(mib), "limit", is_cost=True, target=1, note=note)
