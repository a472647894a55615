"""A sharded model and its plain reference, trained in lockstep and compared as they go."""

import random
import re
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

import pytest
import torch

from support.batches import random_batch
from support.layouts import assert_tiles_follow_plan, plan_for
from support.models import Net, by_module, shard, unsharded
from support.reference import PlainCollection, PlainTable
from support.tables import EVERY_KIND
from support.world import assert_same_on_all_ranks, rank, world_size

TOLERANCE = 1e-5
DENSE_LR = 0.01


def assert_close(actual, expected, tolerance=TOLERANCE):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_equal(actual, expected):
    assert_close(actual, expected, tolerance=0)


def linear_loss(outputs, _rank=None):
    """Its gradients differ from element to element, and are exact in binary."""
    rows = [value.flatten() for value in outputs.values() if value.is_floating_point()]
    flat = torch.cat(rows)
    return (flat * ((torch.arange(len(flat)) % 7 - 2) / 8)).sum()


def curved_loss(outputs, _rank=None):
    return linear_loss({key: v.tanh() for key, v in outputs.items() if v.is_floating_point()})


def snapshot(model):
    """Copies of all weights and optimizer state. Every rank calls it."""
    return deepcopy(
        {"weights": model.full_state_dict(), "state": model.full_optimizer_state_dict()}
    )


@contextmanager
def raises_on_all_ranks(error, *patterns):
    """The block raises one and the same message on every rank, which matches every pattern."""
    with pytest.raises(error) as caught:
        yield
    message = str(caught.value)
    assert all(re.search(pattern, message) for pattern in patterns), (message, patterns)
    assert_same_on_all_ranks(message)


@contextmanager
def refused(model, error, *patterns):
    """The same, and the block leaves the plan, the weights and the optimizer state alone."""
    plan, before = model.plan, snapshot(model)
    with raises_on_all_ranks(error, *patterns):
        yield
    assert model.plan == plan
    assert_equal(snapshot(model), before)


@dataclass
class Loss:
    ours: torch.Tensor  # this rank's
    plain: torch.Tensor  # the mean over all ranks

    def __add__(self, other):
        return Loss(self.ours + other.ours, self.plain + other.plain)


class Twins:
    """Every rank draws every rank's batches, so each can run the whole reference by itself."""

    def __init__(
        self, layout, tables=EVERY_KIND, *, dense=True, net=Net, tolerance=TOLERANCE, **options
    ):
        self.tables, self.tolerance = tables, tolerance
        module = unsharded(tables, dense=dense, net=net)
        self.model = shard(module, plan_for(tables, layout), **options)
        self.plain_tables = {table.name: PlainTable(table) for table in tables}
        collections = {
            name: PlainCollection([self.plain_tables[table.name] for table in own])
            for name, own in by_module(tables).items()
        }
        self.plain = net(collections, dense)
        parameters = [*self.model.parameters(), *self.plain.parameters()]
        self._dense_optimizer = torch.optim.SGD(parameters, lr=DENSE_LR) if parameters else None
        self._rng = random.Random(0)

    def batches(self, sizes=None, dtype=torch.int64):
        """The next batch of each rank. Their sizes differ."""
        sizes = sizes or self._rng.sample(range(1, 7), world_size())
        return [random_batch(self.tables, size, self._rng.random(), dtype) for size in sizes]

    def forward(self, batches=None, loss=curved_loss, *, plain_batches=None, **options):
        """Compares the outputs, their order included. `loss` takes the outputs and the rank."""
        batches = batches or self.batches()
        ours = self.model(batches[rank()], **options)
        plain = [self.plain(batch, **options) for batch in plain_batches or batches]
        assert list(ours) == list(plain[rank()]), list(ours)
        assert_close(ours, plain[rank()], self.tolerance)
        losses = [loss(outputs, owner) for owner, outputs in enumerate(plain)]
        return Loss(loss(ours, rank()), sum(losses) / world_size())

    def backward(self, loss, *, step=True, retain_graph=False):
        loss.ours.backward(retain_graph=retain_graph)
        loss.plain.backward(retain_graph=retain_graph)
        if not step:
            return
        for table in self.plain_tables.values():
            table.step()
        if self._dense_optimizer:
            self._dense_optimizer.step()
            self._dense_optimizer.zero_grad()

    def accumulate(self, *args, **kwargs):
        with self.model.no_sync():
            self.backward(self.forward(*args, **kwargs), step=False)

    def step(self, *args, **kwargs):
        self.backward(self.forward(*args, **kwargs))

    def train(self, steps=2, **kwargs):
        """Takes steps on fresh batches, and then checks."""
        for _ in range(steps):
            self.step(**kwargs)
        self.check()

    def reshard(self, layout, slices=1):
        plan = plan_for(self.tables, layout)
        return self.model.reshard(plan) if slices == 1 else self.model._reshard(plan, slices=slices)

    def check(self):
        """Compares all weights, all optimizer state, and this rank's tiles. Returns a snapshot."""
        found = snapshot(self.model)
        weights, state = deepcopy(found).values()
        expected = dict(self.plain.state_dict())
        for plain in self.plain_tables.values():
            key = plain.table.key
            expected[key] = plain.weight.detach()
            assert_tiles_follow_plan(self.model, plain.table.name, weights[key])
            if not plain.table.frozen:
                steps = int(state[key].pop("step"))
                assert steps == plain.steps, (key, steps, plain.steps)
                assert_close({key: state[key]}, {key: plain.state}, self.tolerance)
        assert_close(
            {key: value.float() for key, value in weights.items()}, expected, self.tolerance
        )
        return found
