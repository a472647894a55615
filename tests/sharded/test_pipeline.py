"""The pipeline gives the plain loop's bits, whatever comes between its steps."""

import traceback
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

import shardwright as sw
from support.batches import bags, keyed, random_batch
from support.layouts import on_every_layout, plan_for
from support.models import Net, shard, unsharded
from support.tables import EVERY_KIND, Table
from support.twins import DENSE_LR, assert_equal, curved_loss, raises_on_all_ranks, snapshot
from support.world import is_last_rank, rank

MODULES = ("bags", "weighted", "sequences")


@dataclass(frozen=True)
class Fields:
    bags: object
    weighted: object
    sequences: object


class NamedFields(NamedTuple):
    bags: object
    weighted: object
    sequences: object


# How to put one input for each module into a batch, and how to get them out again.
CONTAINERS = {
    "tuple": (tuple, tuple),
    "dict": (lambda ids: dict(zip(MODULES, ids, strict=True)), dict.values),
    "dataclass": (lambda ids: Fields(*ids), lambda batch: vars(batch).values()),
    "named_tuple": (NamedFields._make, tuple),
    "nested": (
        lambda ids: [torch.ones(2), {"sparse": Fields(*ids), "note": None}],
        lambda batch: vars(batch[1]["sparse"]).values(),
    ),
}


class Learner(Net):
    """Returns `(loss, output)`. `unpack` gives each module's input from a batch."""

    unpack = tuple

    def forward(self, batch):
        outputs = {}
        for name, ids in zip(self.names, self.unpack(batch), strict=False):
            outputs |= self.look_up(name, ids)
        outputs = {key: self.dense(value, self.gain) for key, value in outputs.items()}
        return curved_loss(outputs), outputs


class PlainLoop:
    def __init__(self, model, optimizer, _device):
        self.model, self.optimizer = model, optimizer

    def progress(self, iterator):
        batch = next(iterator)
        if not self.model.training:
            with torch.no_grad():
                return self.model(batch)[1]
        self.optimizer.zero_grad()
        loss, output = self.model(batch)
        loss.backward()
        self.optimizer.step()
        return output


class Run:
    """A model in a loop of either kind, and every output so far."""

    def __init__(self, kind, layout="mixed", unpack=tuple, tables=EVERY_KIND):
        module = unsharded(tables, net=Learner)
        module.unpack = unpack
        self.kind, self.model = kind, shard(module, plan_for(tables, layout))
        self.loop = kind(self.model, torch.optim.SGD(self.model.parameters(), DENSE_LR), "cpu")
        self.outputs = []

    def take(self, iterator, steps, loop=None):
        self.outputs += [(loop or self.loop).progress(iterator) for _ in range(steps)]

    def drain(self, iterator, steps, loop=None):
        self.take(iterator, steps, loop)
        with pytest.raises(StopIteration):
            self.take(iterator, 1, loop)


def assert_as_the_plain_loop(script, *args, **kwargs):
    ours, plain = (Run(kind, *args, **kwargs) for kind in (sw.TrainPipelineSparseDist, PlainLoop))
    script(ours)
    script(plain)
    assert_equal(ours.outputs, plain.outputs)
    assert_equal(snapshot(ours.model), snapshot(plain.model))


def inputs(batch):
    return tuple(keyed(batch, weighted=module == "weighted") for module in MODULES)


def batches(count, seed=0):
    """This rank's own, of differing sizes."""
    return [
        inputs(random_batch(EVERY_KIND, 2 + (step + rank()) % 4, f"{seed} {step} {rank()}"))
        for step in range(count)
    ]


@pytest.mark.ranks(1, 3)
@on_every_layout
def test_every_layout(layout):
    assert_as_the_plain_loop(lambda run: run.drain(iter(batches(4)), 4), layout)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("container", CONTAINERS)
def test_batches_of_every_shape(container):
    pack, unpack = CONTAINERS[container]
    assert_as_the_plain_loop(lambda run: run.drain(map(pack, batches(4)), 4), unpack=unpack)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("container", CONTAINERS)
def test_ids_are_sent_once_and_before_their_forward(container):
    pack, unpack = CONTAINERS[container]
    # One long bag of narrow rows, so that nearly all bytes are ids.
    tables, id_bytes = [Table("t", 10_000, 1)], 4 * 10_000
    batch = keyed({"t": bags(range(10_000))})

    def batches_of_ids_sent(kind):
        """Before and within each forward."""
        run, counts = Run(kind, "table_wise", unpack, tables), []

        def count(*_):
            counts.append(run.model.stats(reset=True).bytes_sent // id_bytes)

        run.model.eval().stats(reset=True)
        run.model.register_forward_pre_hook(count)
        run.model.register_forward_hook(count)
        run.drain(iter([pack([batch, None, None]) for _ in range(3)]), 3)
        return counts

    plain, ours = batches_of_ids_sent(PlainLoop), batches_of_ids_sent(sw.TrainPipelineSparseDist)
    if not is_last_rank():  # That one holds the table.
        assert plain == [0, 1, 0, 1, 0, 1]
        assert ours == [0, 1, 1, 0, 1, 0]


def reshard(run):
    run.model.reshard(plan_for(EVERY_KIND, "column_wise"))


def reshard_there_and_back(run):
    old = run.model.plan
    reshard(run)
    run.model.reshard(old, max_extra_bytes=2000)


def gradual_move(run):
    run.model.begin_reshard(plan_for(EVERY_KIND, "row_wise"), bytes_per_step=2000)


def eval_pipeline(run):
    run.drain(iter(batches(2, "eval")), 2, run.kind(run.model.eval(), None, "cpu"))
    run.model.train()


def abandoned_eval_pipeline(run):
    run.take(iter(batches(3, "eval")), 1, run.kind(run.model.eval(), None, "cpu"))
    run.model.train()


def second_iterator(run):
    run.take(iter(batches(3, "second")), 2)


def step_outside_the_loop(run):
    run.model(batches(1, "outside")[0])[0].backward()


def state_dicts(run):
    run.outputs.append(snapshot(run.model))


def new_weights(run):
    run.model.load_state_dict({k: -value for k, value in run.model.full_state_dict().items()})


def eval_mode_from_now_on(run):
    run.model.eval()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "interruption",
    [
        reshard,
        reshard_there_and_back,
        gradual_move,
        eval_pipeline,
        abandoned_eval_pipeline,
        second_iterator,
        step_outside_the_loop,
        state_dicts,
        new_weights,
        eval_mode_from_now_on,
    ],
)
def test_something_comes_between_two_steps(interruption):
    def script(run):
        iterator = iter(batches(6))
        run.take(iterator, 2)
        interruption(run)
        run.drain(iterator, 4)

    assert_as_the_plain_loop(script)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("module", range(len(MODULES)), ids=MODULES)
def test_a_bad_batch_raises_in_its_own_turn(module):
    def script(run):
        items = batches(5)
        if is_last_rank():
            items[2][module].values().fill_(5000)
        iterator = iter(items)
        run.take(iterator, 2)
        with raises_on_all_ranks(sw.BatchError, "rank 1", "5000"):
            run.take(iterator, 1)
        run.drain(iterator, 2)

    assert_as_the_plain_loop(script)


def loaded(batch):
    if batch is None:
        raise OSError("the disk is on fire")
    return batch


@pytest.mark.ranks(2)
def test_an_iterator_raises_in_its_own_turn():
    def script(run):
        iterator = map(loaded, [*batches(2), None, *batches(2, "later")])
        run.take(iterator, 2)
        with pytest.raises(OSError, match="on fire"):
            run.take(iterator, 1)
        run.drain(iterator, 2)

    assert_as_the_plain_loop(script)


@pytest.mark.ranks(2)
def test_an_iterator_that_raises_on_one_rank_stops_all_and_shows_its_error():
    run = Run(sw.TrainPipelineSparseDist)
    iterator = map(loaded, [*batches(2), None if is_last_rank() else batches(1)[0]])
    run.take(iterator, 2)
    with pytest.raises((sw.ShardwrightError, OSError)) as caught:
        run.take(iterator, 1)
    run.drain(iter(batches(2)), 2)
    shown = "".join(traceback.format_exception(caught.value))
    assert ("on fire" if is_last_rank() else "rank 1") in shown, shown


@pytest.mark.ranks(3)
@pytest.mark.parametrize("steps", [0, 1, 2, 3])
@pytest.mark.parametrize("surplus", [-1, 1])
def test_iterators_of_unequal_lengths_raise_on_all_ranks(steps, surplus):
    def script(run):
        longer = run.kind is not PlainLoop and is_last_rank() == (surplus > 0)
        iterator = iter(batches(steps + longer))
        run.take(iterator, steps)
        if run.kind is not PlainLoop:
            with raises_on_all_ranks(sw.BatchError, "rank 2", "end of its batches"):
                run.take(iterator, 1)
        run.drain(iter(batches(2, "next epoch")), 2)

    assert_as_the_plain_loop(script)


def halve_ids_in_place(batch):
    for ids in batch:
        ids.values().floor_divide_(2)
    return batch


def halve_ids_on_one_rank(batch):
    return halve_ids_in_place(batch) if is_last_rank() else batch


def double_weights_in_place(batch):
    batch[1].weights().mul_(2)
    return batch


def rebuild(batch):
    return [
        sw.KeyedJaggedTensor(ids.keys(), ids.values() // 2, ids.weights_or_none(), ids.lengths())
        for ids in batch
    ]


def rebuild_on_one_rank(batch):
    return rebuild(batch) if is_last_rank() else batch


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "change",
    [
        halve_ids_in_place,
        halve_ids_on_one_rank,
        double_weights_in_place,
        rebuild,
        rebuild_on_one_rank,
    ],
)
def test_a_model_that_changes_its_batch_before_the_look_up(change):
    assert_as_the_plain_loop(lambda run: run.drain(iter(batches(4)), 4), unpack=change)


@pytest.mark.ranks(2)
def test_a_model_that_takes_its_ids_from_another_place_at_each_step():
    def script(run):
        pairs = zip(batches(4), batches(4, "other"), strict=True)
        run.drain(((step % 2, pair) for step, pair in enumerate(pairs)), 4)

    assert_as_the_plain_loop(script, unpack=lambda batch: batch[1][batch[0]])


@pytest.mark.ranks(2)
def test_eval_mode_updates_nothing_and_builds_no_graph():
    run = Run(sw.TrainPipelineSparseDist)
    run.drain(iter(batches(2)), 2)
    before = snapshot(run.model.eval())
    run.drain(iter(batches(3)), 3)
    assert_equal(snapshot(run.model), before)
    assert not any(value.requires_grad for value in run.outputs[-1].values())


@pytest.mark.ranks(2)
def test_a_drained_iterator_stays_drained_and_a_new_epoch_starts():
    def script(run):
        for length in (0, 1, 3):
            iterator = iter(batches(length, length))
            run.drain(iterator, length)
            run.drain(iterator, 0)

    assert_as_the_plain_loop(script)


def test_a_model_that_is_not_sharded_is_refused():
    with pytest.raises(sw.ShardwrightError, match="DistributedModelParallel"):
        sw.TrainPipelineSparseDist(unsharded(EVERY_KIND), None, "cpu")


def test_a_model_that_returns_no_loss_is_refused():
    pipeline = sw.TrainPipelineSparseDist(shard(unsharded(EVERY_KIND)), None, "cpu")
    with pytest.raises(sw.ShardwrightError, match=r"\(loss, output\)"):
        pipeline.progress(iter([random_batch(EVERY_KIND, 2, seed=0)]))
