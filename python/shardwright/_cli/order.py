"""The order of the training rows. It depends on neither the workers nor where a run resumes."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

# Of encoded rows, in each worker's memory. Changing either changes the order of a resumed run.
WINDOW_BYTES = 32 << 20
_BLOCKS_IN_A_WINDOW = 512


@dataclass(frozen=True)
class Order:
    """An epoch deals blocks of consecutive rows at random into windows, and shuffles each window.

    So the disk is read in long runs, and rows that all fit in one window get a plain shuffle.
    """

    rows: int
    window_rows: int
    batch_size: int
    epochs: int
    seed: int

    def windows(self, steps_done: int) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """Each window's rows, ascending, and the places among them still to be trained, in turn."""
        size = ceil(self.window_rows / self.batch_size) * self.batch_size
        block = ceil(size / _BLOCKS_IN_A_WINDOW)
        first_epoch, steps = divmod(steps_done, ceil(self.rows / self.batch_size))
        first_window, rows_done = divmod(steps * self.batch_size, size)
        for epoch in range(first_epoch, self.epochs):
            dealer = np.random.default_rng([epoch, self.seed, 0, 1])
            # The last block is short, and stays last.
            blocks = np.append(dealer.permutation(self.rows // block), self.rows // block)
            for window in range(first_window, ceil(self.rows / size)):
                dealt = np.arange(window * size, min((window + 1) * size, self.rows))
                rows = np.sort(blocks[dealt // block] * block + dealt % block)
                shuffler = np.random.default_rng([self.seed, epoch, window])
                yield rows, shuffler.permutation(len(rows))[rows_done:]
                rows_done = 0
            first_window = 0
