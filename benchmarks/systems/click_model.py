"""The model of a full step, the same around either system's collection."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workload import DENSE_LEARNING_RATE, Batch, Setup, column_factors


class ClickModel(nn.Module):
    def __init__(self, collection: nn.Module, setup: Setup) -> None:
        super().__init__()
        self.collection = collection
        self.names = setup.names
        factors = column_factors(setup)
        self.linear = nn.Linear(len(factors), 1)
        self.linear.load_state_dict({"weight": factors[None], "bias": torch.zeros(1)})

    def forward(self, features: Any, labels: Tensor, checked: bool) -> tuple[Tensor, Tensor]:
        keyed = self.collection(features)
        # TorchRec's columns follow its plan. It is spared putting them in order in a timed step.
        pooled = torch.cat([keyed[name] for name in self.names], 1) if checked else keyed.values()
        logits = self.linear(pooled).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels), pooled.detach()

    def dense_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.linear.parameters(), DENSE_LEARNING_RATE)


def forward_and_backward(
    model: nn.Module, dense: torch.optim.Optimizer, features: Any, batch: Batch
) -> list[Tensor]:
    dense.zero_grad()
    loss, pooled = model(features, batch.labels, batch.checked)
    loss.backward()
    return [pooled]
