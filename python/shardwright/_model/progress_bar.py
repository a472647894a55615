"""A progress bar that costs a short task nothing."""

import time
from typing import Any, Self

SECONDS_BEFORE_SHOWING = 2.0
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


class LateProgressBar:
    """Appears on standard error once the task has run for a while."""

    def __init__(self, label: str, shown: bool) -> None:
        self._label = label
        self._shown_from = time.monotonic() + SECONDS_BEFORE_SHOWING if shown else float("inf")
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, fraction: float) -> None:
        if self._bar is None and time.monotonic() >= self._shown_from:
            from tqdm import tqdm

            self._bar = tqdm(desc=self._label, total=1.0, initial=fraction, bar_format=_FORMAT)
        if self._bar is not None:
            self._bar.update(fraction - self._bar.n)
