"""`begin_reshard` moves a slice at each training step, and training cannot tell."""

from itertools import pairwise

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from support.layouts import on_every_layout, plan_for
from support.models import Net, shard, unsharded
from support.tables import ADAM, EVERY_KIND, SGD, Table, altered
from support.twins import Twins, assert_equal, linear_loss, refused, snapshot
from support.world import assert_same_on_all_ranks, gather, is_last_rank, rank

BYTES_PER_STEP = 2000
ROW_BYTES = 3 * 4 * 4
# It takes ten steps from rank 0 to rank 1, at two rows a step.
SMALL = (Table("t", 20, 4, ADAM),)


def begin(twins, layout, bytes_per_step=BYTES_PER_STEP):
    return twins.model.begin_reshard(plan_for(twins.tables, layout), bytes_per_step=bytes_per_step)


def small_move(steps, **options):
    twins = Twins({"t": sw.table_wise(0)}, SMALL, **options)
    move = begin(twins, {"t": sw.table_wise(1)}, 2 * ROW_BYTES)
    for _ in range(steps):
        twins.step()
    return twins, move


def assert_rows_moved(twins, move, rows):
    here = sum(len(tile.rows) for tile in twins.model.local_tiles("t"))
    assert here == (rows if rank() == 1 else 20 - rows), here
    assert (move.progress, move.report.bytes_moved) == (rows / 20, rows * ROW_BYTES)


@pytest.mark.ranks(3)
@on_every_layout
def test_training_follows_pytorch_and_no_slice_exceeds_its_bytes(layout):
    old = {table.name: sw.table_wise(1) for table in EVERY_KIND}
    twins, atomic = Twins(old), shard(unsharded(EVERY_KIND), old)
    expected = atomic.reshard(plan_for(EVERY_KIND, layout))
    move, marks = begin(twins, layout), [(0, 0)]
    while not move.done:
        twins.step()
        marks.append((move.progress, move.report.bytes_moved))
    assert len(marks) > 2
    assert marks[-1] == (1, expected.bytes_moved)
    for (progress, moved), (later_progress, later_moved) in pairwise(marks):
        assert progress < later_progress
        assert later_moved - moved <= BYTES_PER_STEP, marks
    assert_same_on_all_ranks((marks, move.report))
    assert twins.model.plan == atomic.plan
    twins.train(1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["column_wise", "data_parallel", "mixed_devices"])
def test_every_bit_matches_a_run_that_never_moved(layout):
    # Nothing rounds, so the order of additions cannot matter.
    tables = altered(EVERY_KIND, optimizer=SGD.but(lr=0.25), mean=False)
    moved, still = (Twins("row_wise", tables, dense=False, tolerance=0) for _ in range(2))
    move = begin(moved, layout, 1000)
    while not move.done:
        moved.step(loss=linear_loss)
        still.step(loss=linear_loss)
        assert_equal(snapshot(moved.model), snapshot(still.model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bytes_per_step", [None, 3 << 20])
def test_the_wire_carries_no_more_than_a_slice_at_each_step(bytes_per_step):
    tables = [Table("t", 100_000, 64)]
    model = shard(unsharded(tables, "meta"), plan_for(tables, "table_wise"))
    batch = Twins("row_wise", SMALL).batches()[rank()]
    move = model.begin_reshard({"t": sw.table_wise(0)}, bytes_per_step=bytes_per_step)
    limit, headers_and_batch = bytes_per_step or 2 * (4 << 20), 8192
    while not move.done:
        model.stats(reset=True)
        linear_loss(model(batch)).backward()
        assert limit / 2 < sum(gather(model.stats().bytes_sent)) <= limit + headers_and_batch


@pytest.mark.ranks(2)
def test_one_slice_at_each_step_and_none_before():
    twins, move = small_move(0)
    for step in range(10):
        assert not move.done
        assert_rows_moved(twins, move, 2 * step)
        twins.train(1)
    twins.train(1)
    assert move.done
    assert_rows_moved(twins, move, 20)
    assert move.report.tables == ["t"]
    assert move.finish() == move.cancel() == move.report


@pytest.mark.ranks(2)
def test_evaluation_and_state_dicts_in_the_middle_move_nothing():
    twins, move = small_move(3)
    with torch.no_grad():
        twins.forward()
    twins.model.eval()
    twins.forward()
    twins.model.train()
    twins.check()
    fresh = shard(unsharded(SMALL, "meta"), twins.model.plan)
    fresh.load_state_dict(twins.model.state_dict())
    assert_equal(fresh.full_state_dict(), twins.model.full_state_dict())
    assert_rows_moved(twins, move, 6)


@pytest.mark.ranks(2)
def test_state_loaded_in_the_middle_arrives():
    twins, move = small_move(1)
    saved = snapshot(twins.model)
    twins.train(3)
    twins.model.load_state_dict(saved["weights"])
    twins.model.load_full_optimizer_state_dict(saved["state"])
    move.finish()
    assert_equal(snapshot(twins.model), saved)


@pytest.mark.ranks(2)
def test_several_forwards_of_one_step_share_its_slice():
    twins, move = small_move(1)
    twins.accumulate()
    twins.accumulate()
    twins.backward(twins.forward() + twins.forward())
    assert_rows_moved(twins, move, 4)
    twins.train(1)


class Checkpointed(Net):
    def forward(self, batch):
        return checkpoint(super().forward, batch, use_reentrant=False)


@pytest.mark.ranks(2)
def test_a_forward_repeated_by_activation_checkpointing_moves_nothing():
    twins, move = small_move(3, net=Checkpointed)
    assert_rows_moved(twins, move, 6)
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [0, 3])
def test_finish_moves_the_rest_even_before_a_backward(steps):
    twins, move = small_move(steps)
    loss = twins.forward() if steps else None
    report = move.finish()
    assert move.done
    assert_rows_moved(twins, move, 20)
    assert_same_on_all_ranks(report)
    if loss:
        twins.backward(loss)
    twins.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [0, 3])
def test_cancel_stays_at_the_layout_reached_and_a_new_move_goes_on(steps):
    twins, move = small_move(steps)
    assert move.cancel().tables == (["t"] if steps else [])
    assert move.done
    twins.train()
    move.finish()
    assert_rows_moved(twins, move, 2 * steps)
    assert twins.reshard({"t": sw.table_wise(1)}).bytes_moved == (20 - 2 * steps) * ROW_BYTES
    twins.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["reshard", "begin_reshard"])
def test_a_second_move_is_refused_and_the_first_goes_on(call):
    twins, move = small_move(2)
    with refused(twins.model, sw.ReshardError, "another move", r"finish\(\)"):
        getattr(twins.model, call)({"t": sw.row_wise()})
    twins.train(1)
    assert_rows_moved(twins, move, 6)


@pytest.mark.ranks(2)
def test_the_handle_of_an_earlier_move_cannot_stop_a_later_one():
    twins, earlier = small_move(2)
    earlier.cancel()
    later = begin(twins, {"t": sw.table_wise(1)}, 2 * ROW_BYTES)
    earlier.cancel()
    earlier.finish()
    twins.train(2)
    assert later.progress == 0.25


@pytest.mark.ranks(2)
def test_ranks_that_finish_and_cancel_at_once_are_told_and_the_move_goes_on():
    twins, move = small_move(2)
    with refused(twins.model, sw.ShardwrightError, "different calls"):
        move.cancel() if is_last_rank() else move.finish()
    twins.train(1)
    assert_rows_moved(twins, move, 6)


@pytest.mark.ranks(2)
def test_a_bad_batch_does_not_stop_the_move():
    twins, move = small_move(2)
    with pytest.raises(sw.BatchError):
        twins.model({"t": twins.batches()[0]["t"]._replace(ids=torch.tensor([5000]))})
    twins.train(8)
    assert_rows_moved(twins, move, 20)


@pytest.mark.ranks(2)
def test_a_move_to_the_present_plan_ends():
    twins = Twins("row_wise")
    move = begin(twins, "row_wise")
    twins.train(1)
    assert move.done
    assert (move.report.bytes_moved, move.report.tables) == (0, [])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("amount", "message"), [(ROW_BYTES - 1, "too small"), (-1, "=-1")])
def test_a_step_too_small_for_one_row_is_refused(amount, message):
    twins = Twins({"t": sw.table_wise(0)}, SMALL)
    with refused(twins.model, sw.ShardwrightError, message):
        begin(twins, {"t": sw.table_wise(1)}, amount)
    assert begin(twins, {"t": sw.table_wise(1)}, ROW_BYTES).finish().tables == ["t"]


@pytest.mark.ranks(2)
def test_a_sharder_hears_of_every_slice():
    heard = []

    class Listening(sw.EmbeddingBagCollectionSharder):
        def reshard(self, module, plan):
            heard.append(plan["t"])

    twins, _ = small_move(0, sharders=[Listening()])
    for step in range(3):
        twins.step()
        assert heard[step:] == [twins.model.plan["t"]]
