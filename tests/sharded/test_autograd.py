"""However forward and backward passes are arranged, the tables step as PyTorch's would."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.batches import keyed
from support.layouts import on_every_layout, plan_for
from support.models import Attentive, Net, collection, shard
from support.tables import EVERY_KIND, SGD, Table, altered
from support.twins import Twins, assert_close, assert_equal, curved_loss, snapshot
from support.world import rank


@pytest.mark.ranks(1, 2, 3, 4)
@on_every_layout
def test_two_forwards_before_one_backward_are_one_step(layout):
    twins = Twins(layout)
    for _ in range(2):
        twins.backward(twins.forward() + twins.forward())
    twins.check()


def loss_without(prefix, ranks):
    """A loss that leaves some outputs unused on some ranks."""

    def loss(outputs, owner):
        used = [key for key in outputs if owner not in ranks or not key.startswith(prefix)]
        return curved_loss({key: outputs[key] for key in used})

    return loss


@pytest.mark.ranks(1, 2, 3, 4)
@on_every_layout
def test_an_output_that_one_rank_leaves_unused(layout, world):
    twins = Twins(layout)
    for index, module in enumerate(["bags", "sequences", "weighted"]):
        twins.step(loss=loss_without(module, ranks=[index % world]))
    twins.check()


@pytest.mark.ranks(2)
@on_every_layout
def test_an_output_that_no_rank_uses_does_not_step_its_tables(layout):
    twins = Twins(layout)
    twins.step()
    twins.train(loss=loss_without("bags", ranks=[0, 1]))
    twins.train(only=["bags"])


@pytest.mark.ranks(2)
@on_every_layout
def test_one_unused_feature_of_an_output(layout):
    twins = Twins(layout, altered(EVERY_KIND, optimizer=SGD))
    twins.train(loss=loss_without(("bags.viewer", "sequences.seen", "sequences.brand"), ranks=[1]))


class DenseOnly(Net):
    def forward(self, batch):
        return super().forward(batch) | {"dense": self.gain[None] * 2}


@pytest.mark.ranks(2)
@on_every_layout
def test_a_rank_whose_loss_uses_no_table_at_all(layout):
    twins = Twins(layout, net=DenseOnly)
    twins.train(loss=loss_without(("bags", "weighted", "sequences"), ranks=[0]))


class Checkpointed(Net):
    """Recomputes the look-ups of two collections in backward, each in a checkpoint of its own."""

    def __init__(self, *args, reentrant):
        super().__init__(*args)
        self.reentrant = reentrant

    def forward(self, batch):
        return (
            self.recomputed("bags", batch)
            | super().forward(batch, only=["weighted"])
            | self.recomputed("sequences", batch)
        )

    def recomputed(self, name, batch):
        keys = []

        def part(gain):
            outputs = self.look_up(name, batch)
            keys[:] = outputs
            return tuple(self.dense(value, gain) for value in outputs.values())

        values = checkpoint(part, self.gain * 1, use_reentrant=self.reentrant)
        return dict(zip(keys, values, strict=True))


@pytest.mark.ranks(1, 2, 3, 4)
@on_every_layout
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_steps_once(layout, reentrant):
    Twins(layout, net=partial(Checkpointed, reentrant=reentrant)).train()


@pytest.mark.ranks(1, 2, 3, 4)
@on_every_layout
def test_a_model_with_no_dense_parameters(layout):
    twins = Twins(layout, dense=False)
    assert list(twins.model.parameters()) == []
    twins.train()


@pytest.mark.ranks(1, 3)
@on_every_layout
def test_gradients_of_per_id_weights_reach_the_dense_part(layout, world):
    twins = Twins(layout, net=Attentive)
    twins.train(3)
    twins.step(twins.batches([4, 0, 2][:world]))
    twins.backward(twins.forward() + twins.forward())
    twins.check()


@pytest.mark.ranks(2)
@on_every_layout
def test_gradients_add_up_under_no_sync(layout):
    twins = Twins(layout)
    for _ in range(2):
        twins.accumulate()
        twins.accumulate()
        twins.check()
        twins.train(1)


@pytest.mark.ranks(2)
@on_every_layout
def test_held_gradients_step_even_if_the_last_pass_skips_their_table(layout):
    twins = Twins(layout)
    twins.accumulate()
    twins.train(1, only=["bags"])
    twins.train(1)


# DDP reduces once for each forward, so the next three tests have no dense part.
@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_forwards_with_a_backward_each_are_two_steps(layout, order):
    twins = Twins(layout, dense=False)
    losses = twins.forward(), twins.forward()
    for index in order:
        twins.backward(losses[index])
        twins.check()


@pytest.mark.ranks(2)
@on_every_layout
def test_a_retained_graph_steps_at_each_backward(layout):
    twins = Twins(layout, dense=False)
    loss = twins.forward()
    twins.backward(loss, retain_graph=True)
    twins.backward(loss)
    twins.train(1)


@pytest.mark.ranks(2)
@on_every_layout
def test_a_backward_that_raises_leaves_nothing_behind(layout):
    twins = Twins(layout, dense=False)
    twins.accumulate()
    before = snapshot(twins.model)
    # Made before the forward, so autograd reaches it after the tables have their gradients.
    trap = torch.zeros((), requires_grad=True) * 1
    trap.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (twins.forward().ours + trap).backward()
    assert_equal(snapshot(twins.model), before)
    twins.train()


@pytest.mark.ranks(2)
@on_every_layout
def test_a_forward_with_no_backward_is_forgotten(layout):
    twins = Twins(layout)
    kept = twins.forward()
    twins.forward()
    twins.train()
    assert kept.ours.requires_grad


@pytest.mark.ranks(1, 2)
@on_every_layout
@pytest.mark.parametrize("module", ["bags", "sequences"])
def test_an_output_may_be_edited_in_place(layout, module):
    tables = [Table(name, 9, 4, SGD.but(lr=1), module) for name in "ab"]
    twins = Twins(layout, tables, dense=False)
    batches = twins.batches()

    def loss(outputs, _rank):
        return sum((outputs[f"{module}.{name}"] * 3).relu().sum() for name in "ab")

    twins.step(batches, loss)
    twins.check()

    model = shard(collection(tables), plan_for(tables, layout))
    output = model(keyed(batches[rank()]))
    parts = [output] if module == "bags" else output.values()
    sum(part.values().mul_(3).relu_().sum() for part in parts).backward()
    assert_close(
        list(model.full_state_dict().values()), list(twins.model.full_state_dict().values())
    )


@pytest.mark.ranks(2)
@on_every_layout
def test_a_batch_buffer_may_be_reused_once_the_forward_returns(layout):
    twins = Twins(layout, dense=False)
    batches = twins.batches()
    ours = keyed(batches[rank()])
    loss = twins.forward([ours] * 2, plain_batches=batches, only=["bags", "sequences"])
    ours.values().fill_(10**6)
    ours.lengths().zero_()
    twins.backward(loss)
    twins.check()
