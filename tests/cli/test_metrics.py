import numpy as np
import pytest
import torch

from shardwright._cli.metrics import Tally


def tally_of(logits, labels, batch_size=50):
    tally = Tally(len(labels))
    for start in range(0, len(labels), batch_size):
        tally.add(logits[start : start + batch_size], labels[start : start + batch_size])
    return tally


def test_metrics_match_their_definitions():
    generator = np.random.default_rng(0)
    logits = np.append(generator.integers(-3, 4, 200), [-500, 500]).astype(np.float32)
    labels = (generator.random(202) < 0.3).astype(np.float32)
    pairs = [(p > n) + (p == n) / 2 for p in logits[labels == 1] for n in logits[labels == 0]]
    loss = torch.nn.BCEWithLogitsLoss()(torch.tensor(logits), torch.tensor(labels))
    assert tally_of(logits, labels).auc() == pytest.approx(np.mean(pairs))
    assert tally_of(logits, labels).log_loss() == pytest.approx(loss.item())


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_has_no_auc(label):
    assert tally_of(np.arange(3, dtype=np.float32), np.full(3, label, np.float32)).auc() is None


def test_rounding_the_logits_of_many_rows_hardly_moves_the_auc():
    generator = np.random.default_rng(0)
    logits = generator.normal(-4, 0.5, 400_000).astype(np.float32)
    labels = (generator.logistic(size=len(logits)) < logits).astype(np.float32)
    negatives = np.sort(logits[labels == 0])
    exact = np.searchsorted(negatives, logits[labels == 1]).mean() / len(negatives)
    assert tally_of(logits, labels, 8192).auc() == pytest.approx(exact, abs=1e-4)
