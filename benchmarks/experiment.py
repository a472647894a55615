"""An experiment: rows that share their workers and tables."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks.result import Missing, Result

Rows = Iterator[tuple[str, Result]]


class Skipped(Exception):
    """This machine lacks something that the experiment needs."""


class Failed(Exception):
    """A worker failed, or the systems computed different values."""


@dataclass(frozen=True)
class Settings:
    smoke: bool
    rounds: int

    def size(self, full: int) -> int:
        """A count of rows, samples or steps, cut down in a smoke run."""
        return max(full // 50, min(full, 4)) if self.smoke else full

    @property
    def turn_seconds(self) -> float:
        return 0.01 if self.smoke else 0.3


@dataclass(frozen=True)
class Experiment:
    """`run(settings, chosen rows)` yields each row's result. Rows not chosen are dropped."""

    name: str
    rows: Sequence[str]
    run: Callable[[Settings, Sequence[str]], Rows]

    def choose(self, patterns: Sequence[str]) -> list[str]:
        globs = [glob for pattern in patterns for glob in (pattern, f"{pattern.rstrip('/')}/*")]
        return [r for r in self.rows if any(fnmatchcase(f"{self.name}/{r}", g) for g in globs)]

    def results(
        self, settings: Settings, rows: Sequence[str]
    ) -> Iterator[tuple[str, Result | Missing]]:
        """A result for each of `rows`, or why there is none, so that the run goes on."""
        waiting = list(rows)
        try:
            for row, result in self.run(settings, rows):
                if row in waiting:
                    waiting.remove(row)
                    yield f"{self.name}/{row}", result
        except (Skipped, Failed) as error:
            print(f"{self.name}: {error}", file=sys.stderr)
            missing = Missing(str(error).splitlines()[0], failed=isinstance(error, Failed))
            for row in waiting:
                yield f"{self.name}/{row}", missing
