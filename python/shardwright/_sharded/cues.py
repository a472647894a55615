"""Which collective call this rank is in, for ranks that are idle under `join()` to make too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Cue:
    def __init__(self) -> None:
        self.current: tuple[str, tuple[Any, ...]] | None = None

    @contextmanager
    def __call__(self, name: str, *arguments: Any) -> Iterator[None]:
        """`name` is that of a method of `IdleRank`, which gets the arguments."""
        before, self.current = self.current, (name, arguments)
        try:
            yield
        finally:
            self.current = before
