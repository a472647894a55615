"""A bad batch or a mismatched call raises on every rank, changes nothing, and training goes on."""

import pytest
import torch

import shardwright as sw
from support.batches import Bags, bags, keyed
from support.layouts import on_every_layout, plan_for
from support.models import shard, unsharded
from support.tables import ADAM, EVERY_KIND, Table
from support.twins import Twins, refused
from support.world import is_last_rank, rank


@pytest.mark.ranks(2)
@on_every_layout
def test_an_id_outside_its_table(layout):
    twins = Twins(layout)
    twins.step()
    # "author" also feeds a longer table, and the last two come after a look-up that went well.
    faults = [("tag", 11), ("tag", -1), ("author", 13), ("word", 2**32), ("bought", -(2**63))]
    for index, (feature, id_) in enumerate(faults):
        culprit = index % 2
        batches = twins.batches([2, 2])
        batches[culprit][feature] = bags([0], [1, id_, 2])
        with refused(twins.model, sw.BatchError, f'"{feature}"', f"id {id_}", f"rank {culprit}"):
            twins.model(batches[rank()])
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_bad_ids_on_two_ranks_give_one_error():
    twins = Twins("row_wise")
    batch = twins.batches([1, 1])[rank()] | {"tag": bags([100 + rank()])}
    with refused(twins.model, sw.BatchError, '"tag"'), torch.no_grad():
        twins.model(batch)
    twins.train()


@pytest.mark.ranks(2)
def test_a_bad_batch_keeps_the_gradients_held_so_far():
    twins = Twins("mixed")
    twins.accumulate()
    with refused(twins.model, sw.BatchError, '"brand"'):
        twins.model(twins.batches([1, 1])[rank()] | {"brand": bags([7])})
    twins.train()


def batch_of(keys=("f", "g"), values=(0, 1, 2, 3), **parts):
    parts = {name: torch.tensor(part) for name, part in parts.items()}
    parts.setdefault("weights", torch.ones(len(values)))
    return sw.KeyedJaggedTensor(list(keys), torch.tensor(values), **parts)


# Each with a word that its error must contain.
MALFORMED = [
    ({"offsets": [0, 1, 2, 3, 3]}, "offsets|lengths"),
    ({"offsets": [0, 1, 2, 3, 5]}, "offsets|lengths"),
    ({"offsets": [1, 1, 2, 3, 4]}, "offsets|lengths"),
    ({"offsets": [0, 3, 2, 3, 4]}, "offsets|length"),
    ({"lengths": [1, 1, 1, 1, 0]}, "5 lengths"),
    ({"lengths": [1, 1, 1, 0]}, "lengths"),
    ({"lengths": [1, 1, 1, 2]}, "lengths"),
    ({"lengths": [3, -1, 1, 1]}, "length"),
    ({"lengths": [2**63 - 1, 2**63 - 1, 3, 3]}, "length"),
    ({"lengths": [1.0, 1.0, 1.0, 1.0]}, "float|int"),
    ({"lengths": [2, 2], "values": [0.0, 1.0, 2.0, 3.0]}, "float|int"),
    ({"lengths": [2, 2], "keys": ["f", "h"]}, '"g"'),
    ({"lengths": [2, 1, 1], "keys": ["f", "g", "f"]}, '"f"'),
]


@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("module", ["bags", "sequences"])
def test_a_malformed_batch_on_one_rank(layout, module):
    twins = Twins(layout, [Table(name, 6, 3, ADAM, module) for name in "fg"])
    for parts, cause in MALFORMED:
        batch = batch_of(**parts) if is_last_rank() else batch_of(lengths=[2, 2])
        with refused(twins.model, sw.BatchError, cause, "rank 1"):
            twins.model(batch)
    twins.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["no weights", "too few weights", "not a batch"])
def test_a_batch_that_a_weighted_collection_cannot_take(fault):
    twins = Twins("mixed", [Table(name, 6, 3, ADAM, "weighted") for name in "fg"])
    batch, cause = {
        "no weights": (keyed({"f": bags([0]), "g": bags([1])}), "weights"),
        "too few weights": (batch_of(lengths=[2, 2], weights=[1.0]), "weights"),
        "not a batch": (torch.zeros(3), "KeyedJaggedTensor"),
    }[fault]
    with refused(twins.model, sw.BatchError, cause, "rank 1"):
        twins.model(batch if is_last_rank() else keyed({"f": bags([0]), "g": bags([1])}, True))
    twins.train()


def cleaned(feature, rows, policy):
    ids, lengths, weights = feature
    good = (ids >= 0) & (ids < rows)
    if policy == "zero":
        return Bags(ids * good, lengths, weights)
    kept = torch.tensor([int(bag.sum()) for bag in good.split(lengths.tolist())])
    return Bags(ids[good], kept, weights[good])


@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("policy", ["skip", "zero"])
def test_bad_ids_can_be_skipped_or_read_as_row_zero(layout, policy):
    tables = [table for table in EVERY_KIND if table.name != "bias"]
    rows = {feature: table.rows for table in tables for feature in table.features}
    twins = Twins(layout, tables, on_bad_id=policy)
    for culprit in (0, 1):
        dirty, clean = twins.batches([3, 3]), []
        dirty[culprit] = {name: bags([1, n, 5], [-1], [2**40, n - 1]) for name, n in rows.items()}
        for batch in dirty:
            clean.append({name: cleaned(batch[name], n, policy) for name, n in rows.items()})
        twins.step(dirty, plain_batches=clean)
    twins.check()


def test_an_unknown_policy_for_bad_ids_is_refused():
    with pytest.raises(sw.ShardwrightError, match="on_bad_id"):
        shard(unsharded(EVERY_KIND), on_bad_id="ignore")


def other_module(model, batch):
    model(batch, only=["sequences"])


def no_grad(model, batch):
    with torch.no_grad():
        model(batch)


def eval_mode(model, batch):
    try:
        model.eval()(batch)
    finally:
        model.train()


def no_sync(model, batch):
    with model.no_sync():
        model(batch)


def reshard(model, _batch):
    model.reshard(plan_for(EVERY_KIND, "column_wise"))


def full_state_dict(model, _batch):
    model.full_state_dict()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "call", [other_module, no_grad, eval_mode, no_sync, reshard, full_state_dict]
)
# DDP makes collectives of its own at the start of its second step.
@pytest.mark.parametrize("steps_before", [0, 1])
def test_one_rank_makes_another_call_than_a_forward(call, steps_before):
    twins = Twins("mixed")
    twins.train(steps_before)
    batch = twins.batches()[rank()]
    in_forward = not is_last_rank() or call not in (reshard, full_state_dict)
    with refused(twins.model, sw.BatchError if in_forward else sw.ShardwrightError, "rank"):
        call(twins.model, batch) if is_last_rank() else twins.model(batch)
    twins.train()
