"""Bytes kept on disk, in a file with no name: however the process ends, nothing is left behind."""

import os
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

from shardwright._errors import ConfigError


class Spill:
    """One process appends. Then it and the workers that it starts may read at the same time."""

    def __init__(self) -> None:
        self.size = 0
        with tempfile.TemporaryFile() as file:
            self._own(os.dup(file.fileno()))

    def append(self, content: bytes) -> None:
        left = memoryview(content)
        try:
            while left:
                left = left[os.write(self.descriptor, left) :]
        except OSError as error:
            raise ConfigError(
                f"cannot keep the rows in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
        self.size += len(content)

    def read(self, start: int, stop: int) -> bytes:
        content = os.pread(self.descriptor, stop - start, start)
        # One call reads 2 GiB at most.
        is_partial = 0 < len(content) < stop - start
        return content + self.read(start + len(content), stop) if is_partial else content

    def _own(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    # Where workers are spawned rather than forked, the descriptor travels with the pickle.
    def __getstate__(self) -> tuple[int, Any]:
        return self.size, DupFd(self.descriptor)

    def __setstate__(self, state: tuple[int, Any]) -> None:
        self.size = state[0]
        self._own(state[1].detach())
