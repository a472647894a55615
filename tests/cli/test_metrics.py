import numpy as np
import pytest
import torch

from shardwright._cli.metrics import auc, log_loss


def test_metrics_match_their_definitions():
    generator = np.random.default_rng(0)
    logits = np.append(generator.integers(-3, 4, 200), [-500, 500]).astype(np.float32)
    labels = (generator.random(202) < 0.3).astype(np.float32)
    pairs = [(p > n) + (p == n) / 2 for p in logits[labels == 1] for n in logits[labels == 0]]
    loss = torch.nn.BCEWithLogitsLoss()(torch.tensor(logits), torch.tensor(labels))
    assert auc(logits, labels) == pytest.approx(np.mean(pairs))
    assert log_loss(logits, labels) == pytest.approx(loss.item())


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_has_no_auc(label):
    assert auc(np.arange(3, dtype=np.float32), np.full(3, label, np.float32)) is None
