import logging
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler

import pytest
import torch

import shardwright as sw
from support.checkpoints import Job
from support.layouts import on_every_layout
from support.models import collection, shard
from support.tables import ADAGRAD, ADAM, ROW_WISE_ADAGRAD, Table
from support.twins import assert_equal
from support.world import rank

KEPT, GROWN = Table("kept", 9, 4, ADAM), Table("grown", 7, 5, ROW_WISE_ADAGRAD)
SWITCHED = Table("switched", 6, 3, ADAGRAD)


@contextmanager
def logged(*patterns):
    """Rank 0 logs a line for each pattern, and the others nothing."""
    handler, logger = BufferingHandler(100), logging.getLogger("shardwright")
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    lines = [record.getMessage() for record in handler.buffer]
    for pattern, line in zip(patterns if rank() == 0 else (), lines, strict=True):
        assert pattern in line


@pytest.mark.ranks(3)
@on_every_layout
def test_tables_may_be_added_removed_grown_or_given_another_optimizer(layout, tmp_path):
    old = Job("mixed", (KEPT, Table("removed", 5, 2), GROWN, SWITCHED)).train(range(2))
    old.save(tmp_path)
    added = Table("added", 8, 2, ADAGRAD)
    new = Job(layout, (added, replace(GROWN, rows=12), KEPT, replace(SWITCHED, optimizer=ADAM)))
    (saved, saved_groups), (expected, groups) = old.state(), new.state()
    with logged(
        'no table "added"',
        '"grown" as 7 x 5, but the model\'s is 12 x 5',
        'adagrad state for table "switched"',
        '"removed", which the model lacks',
    ):
        new.load(tmp_path, strict=False)

    for key in ("gain", KEPT.key, SWITCHED.key):
        expected["weights"][key] = saved["weights"][key]
    expected["weights"][GROWN.key][:7] = saved["weights"][GROWN.key]
    expected["state"][KEPT.key], expected["dense"] = saved["state"][KEPT.key], saved["dense"]
    expected["state"][GROWN.key]["sum"][:7] = saved["state"][GROWN.key]["sum"]
    expected["state"][GROWN.key]["step"] += 2
    found, found_groups = new.state()
    assert_equal(found, expected)
    assert found_groups[:4] == [groups[0], saved_groups[2], saved_groups[0], groups[3]]


def tower(inputs, **more):
    layers = {"first": torch.nn.Linear(inputs, 3), "last": torch.nn.Linear(3, 1), **more}
    model = shard(torch.nn.ModuleDict({"bags": collection([KEPT]), **layers}))
    return model, torch.optim.Adam(model.parameters(), lr=inputs / 100)


def test_dense_layers_that_changed_keep_their_values_and_the_rest_load(tmp_path):
    old, old_optimizer = tower(4, removed=torch.nn.Linear(1, 1, bias=False))
    sum(parameter.sum() for parameter in old.parameters()).backward()
    old_optimizer.step()
    sw.save(old, tmp_path, optimizer=old_optimizer)

    new, optimizer = tower(6)
    expected = old.full_state_dict() | {"first.weight": new.first.weight.detach().clone()}
    del expected["removed.weight"]
    with logged(
        '"removed.weight", which the model lacks',
        '"first.weight" as (3, 4), but the model as (3, 6)',
        'no optimizer state for "first.weight"',
        "param groups hold other parameters",
    ):
        sw.load(new, tmp_path, optimizer=optimizer, strict=False)
    assert_equal(new.full_state_dict(), expected)
    assert new.first.weight not in optimizer.state
    assert_equal(optimizer.state[new.last.weight], old_optimizer.state[old.last.weight])
    assert optimizer.param_groups[0]["lr"] == 0.04


def test_a_table_is_found_after_its_module_was_renamed(tmp_path):
    old = Job("table_wise", (KEPT,)).train([0])
    old.save(tmp_path)
    new = shard(torch.nn.ModuleDict({"sparse": collection([KEPT], "meta")}))
    with logged('"gain", which the model lacks'):
        sw.load(new, tmp_path, strict=False)
    assert_equal(new.local_tiles("kept")[0].weight, old.model.local_tiles("kept")[0].weight)
