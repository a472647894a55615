"""A rank dies, sticks or is cut off. The others raise in time, and keep their tiles."""

import re
import time
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

import shardwright as sw
from faults.job import die, freeze, run_job
from faults.network import linked_namespaces
from shardwright._model.progress_bar import LateProgressBar
from support.layouts import assert_tiles_follow_plan, plan_for
from support.tables import ADAM, EVERY_KIND, Table
from support.twins import Twins, curved_loss, snapshot
from support.world import is_last_rank, rank

TIMEOUT_SECONDS = 3
# For a busy machine. It is far below the process group's time-out.
MARGIN_SECONDS = 5
# Each slice of its move takes several rounds of messages.
TABLES = (*EVERY_KIND, Table("big", 30_000, 32, ADAM))
BUDGET = 2 << 20


def in_a_move(twins, fault):
    faults = [fault]

    def halfway(_bar, fraction):
        if fraction > 0.4 and faults:
            faults.pop()()

    with mock.patch.object(LateProgressBar, "show", halfway):
        twins.model.reshard(plan_for(TABLES, "column_wise"), max_extra_bytes=BUDGET)


def in_a_forward(twins, fault):
    """After one collection's look-up, and before the next one's."""
    with twins.model.module.bags.register_forward_hook(lambda *_: fault()):
        twins.forward()


def in_a_backward(twins, fault):
    loss = twins.forward()
    fault()
    loss.ours.backward()


UNDER_WAY = {
    in_a_move: (sw.ReshardError, r"during slice \d+ of \d+ of a reshard"),
    in_a_forward: (sw.ShardwrightError, r'during a forward of module "weighted"'),
    in_a_backward: (sw.ShardwrightError, r"during a backward pass"),
}


def assert_own_state_is(model, whole):
    for key, arrays in model.fused_optimizer.state_dict()["state"].items():
        for name in arrays.keys() - {"step"}:
            for piece in arrays[name].local_shards():
                spans = zip(piece.metadata.shard_offsets, piece.tensor.shape, strict=True)
                place = tuple(slice(start, start + size) for start, size in spans)
                assert piece.tensor.equal(whole[key][name][place]), (key, name)


def suffer(moment, fault, steps_before):
    """The last rank has the fault. Returns the seconds from then to the error, and its message."""
    twins = Twins("row_wise", TABLES, timeout=TIMEOUT_SECONDS)
    model, old = twins.model, twins.model.plan
    for _ in range(steps_before):
        twins.step()
    (weights, state), batch = snapshot(model).values(), twins.batches()[rank()]
    # A rank may hear of the fault before it gets as far. Then its time counts from here.
    struck = [time.monotonic()]

    def strike():
        struck.append(time.monotonic())
        if is_last_rank():
            fault()

    dist.barrier()
    error, under_way = UNDER_WAY[moment]
    with pytest.raises(error, match=f"rank {rank()} lost contact.*{under_way}") as caught:
        moment(twins, strike)
    seconds = time.monotonic() - struck[-1]

    assert (model.plan != old) == (moment is in_a_move)
    for table in TABLES:
        assert_tiles_follow_plan(model, table.name, weights[table.key])
    assert_own_state_is(model, state)
    for later_call in (
        lambda: curved_loss(model(batch)).backward(),
        lambda: model.reshard(old),
        lambda: model.begin_reshard(old),
        model.full_state_dict,
    ):
        started = time.monotonic()
        with pytest.raises(sw.ShardwrightError, match=re.escape(str(caught.value))):
            later_call()
        assert time.monotonic() - started < TIMEOUT_SECONDS / 2
    return seconds, str(caught.value)


def assert_in_time(outcomes):
    for survivor, (seconds, message) in outcomes.items():
        print(f"rank {survivor} raised after {seconds:.2f} s: {message}")
        assert seconds < TIMEOUT_SECONDS + MARGIN_SECONDS


@pytest.mark.parametrize("fault", [die, freeze])
@pytest.mark.parametrize("moment", UNDER_WAY)
def test_a_rank_dies_or_sticks(moment, fault, tmp_path):
    assert_in_time(run_job(tmp_path, 3, partial(suffer, moment, fault, 2), survivors=[0, 1]))


def test_a_rank_dies_in_the_first_backward_pass(tmp_path):
    """DDP has yet to settle its buckets, and takes another path in the next forward."""
    assert_in_time(run_job(tmp_path, 2, partial(suffer, in_a_backward, die, 0), survivors=[0]))


def test_the_link_between_two_network_namespaces_is_cut_in_a_move(tmp_path):
    with linked_namespaces() as link:
        work = partial(suffer, in_a_move, link.cut, 2)
        assert_in_time(run_job(tmp_path, 2, work, survivors=[0, 1], connect=link.enter))
