"""One training loop, written once, for a sharded model and for its plain reference."""

from contextlib import nullcontext

import torch

from support.batches import random_batch
from support.twins import Twins, curved_loss
from support.world import rank, world_size


def dense_adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.01, eps=1e-3)


class Ours:
    """A rank's side. `counts` has each rank's number of batches."""

    def __init__(self, twins):
        self.model, self.tables = twins.model, twins.tables
        self.dense, self.fused = dense_adam(twins.model), twins.model.fused_optimizer

    def steps(self, counts):
        return range(counts[rank()])

    def backward(self, step, counts, sync=True, **options):
        with nullcontext() if sync else self.model.no_sync():
            curved_loss(self.model(batch_of(self.tables, step, rank()), **options)).backward()

    def clip(self, max_norm):
        return self.model.clip_grad_norm_(max_norm)

    def step(self):
        self.dense.step()
        self.fused.step()

    def zero_grad(self):
        self.dense.zero_grad()
        self.fused.zero_grad()

    def decay(self):
        for group in self.fused.param_groups + self.dense.param_groups:
            group["lr"] *= 0.75

    def reshard(self, plan):
        self.model.reshard(plan)


class Plain:
    """Plain PyTorch in one process. A rank with no batch left adds nothing to the mean."""

    def __init__(self, twins):
        self.model, self.tables = twins.plain, twins.tables
        self.dense, self._tables = dense_adam(twins.plain), list(twins.plain_tables.values())

    def steps(self, counts):
        return range(max(counts))

    def backward(self, step, counts, sync=True, **options):
        batches = [batch_of(self.tables, step, r) for r, n in enumerate(counts) if step < n]
        losses = [curved_loss(self.model(batch, **options)) for batch in batches]
        (sum(losses) / world_size()).backward()

    def clip(self, max_norm):
        """PyTorch clips only dense gradients, and the tables' must stay sparse."""
        weights = [table.weight for table in self._tables if table.weight.grad is not None]
        twins = [torch.zeros_like(weight) for weight in weights]
        for twin, weight in zip(twins, weights, strict=True):
            twin.grad = weight.grad.to_dense()
        norm = torch.nn.utils.clip_grad_norm_([*self.model.parameters(), *twins], max_norm)
        for twin, weight in zip(twins, weights, strict=True):
            weight.grad = twin.grad.sparse_mask(weight.grad.coalesce())
        return norm

    def step(self):
        self.dense.step()
        for table in self._tables:
            table.step()

    def zero_grad(self):
        self.dense.zero_grad()
        for table in self._tables:
            table.weight.grad = None

    def decay(self):
        for options in [table.options for table in self._tables] + self.dense.param_groups:
            options["lr"] *= 0.75

    def reshard(self, plan):
        pass


def batch_of(tables, step, owner):
    return random_batch(tables, 2 + (step + owner) % 4, 100 * step + owner)


def sides(layout, *args, **options):
    twins = Twins(layout, *args, **options)
    return twins, Ours(twins), Plain(twins)
