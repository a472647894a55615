"""Shows the engine's phases in `torch.profiler`."""

from contextlib import ExitStack

from torch.profiler import record_function


class PhaseMarker:
    """The engine calls it with each phase's name as that starts, and with None when it is done."""

    def __init__(self) -> None:
        self._open = ExitStack()

    def __call__(self, phase: str | None) -> None:
        self._open.close()
        if phase is not None:
            self._open.enter_context(record_function(f"shardwright::{phase}"))
