"""How good a model's scores are."""

import numpy as np
from numpy.typing import NDArray


def log_loss(logits: NDArray[np.float32], labels: NDArray[np.float32]) -> float:
    wrong_way = np.where(labels == 1, -logits, logits).astype(np.float64)
    return float(np.logaddexp(0, wrong_way).mean())


def auc(logits: NDArray[np.float32], labels: NDArray[np.float32]) -> float | None:
    """The chance that a positive outscores a negative, a tie counting half. None without both."""
    positives, negatives = logits[labels == 1], np.sort(logits[labels == 0])
    if len(positives) == 0 or len(negatives) == 0:
        return None
    below = np.searchsorted(negatives, positives, "left")
    up_to = np.searchsorted(negatives, positives, "right")
    return float((below + up_to).mean() / (2 * len(negatives)))
