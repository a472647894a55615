"""How good a model's scores are."""

import numpy as np
from numpy.typing import NDArray

_MOST_ROWS_RANKED_EXACTLY = 1 << 18


class Tally:
    """Takes logits a batch at a time. Of very many rows, the AUC ranks them rounded to 16 bits,
    so that memory stays bounded.
    """

    def __init__(self, rows: int) -> None:
        self._type = np.float32 if rows <= _MOST_ROWS_RANKED_EXACTLY else np.float16
        self._summed_loss = 0.0
        self._logits = np.empty(0, np.float32)
        # The negatives and the positives that have each of the logits, which ascend.
        self._counts = np.empty((2, 0))

    def add(self, logits: NDArray[np.float32], labels: NDArray[np.float32]) -> None:
        wrong_way = np.where(labels == 1, -logits, logits).astype(np.float64)
        self._summed_loss += float(np.logaddexp(0, wrong_way).sum())
        joined = np.concatenate([self._logits, logits.astype(self._type)], dtype=np.float32)
        self._logits, places = np.unique(joined, return_inverse=True)
        counts = np.hstack([self._counts, [labels == 0, labels == 1]])
        self._counts = np.stack([np.bincount(places, of_label) for of_label in counts])

    def log_loss(self) -> float:
        return self._summed_loss / float(self._counts.sum())

    def auc(self) -> float | None:
        """The chance that a positive outscores a negative, a tie being half. None without both."""
        negatives, positives = self._counts
        if not (pairs := negatives.sum() * positives.sum()):
            return None
        return float((positives * (np.cumsum(negatives) - negatives / 2)).sum() / pairs)
