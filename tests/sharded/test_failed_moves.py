"""Whatever fails in a move, every rank raises the same error, and no bit is lost."""

import os
import re
import resource
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import product
from pathlib import Path
from unittest import mock

import pytest

import shardwright as sw
from shardwright._sharded.torch_store import TorchStore
from support.layouts import plan_for
from support.models import about_the_cpu_store, shard, unsharded
from support.tables import ADAM, EVERY_KIND, ROW_WISE_ADAGRAD, Table
from support.twins import Twins, assert_equal, raises_on_all_ranks, refused, snapshot
from support.world import is_last_rank, rank, world_size

MIB = 1 << 20
FREE_MEMORY = "SHARDWRIGHT_FREE_MEMORY"
SLICES = 3
# In every slice from OLD to NEW, each of three ranks reads and writes cuda rows of the first two
# tables, and takes in cpu rows of the third.
TABLES = (
    Table("rows", 18, 4, ADAM),
    Table("columns", 9, 6, ROW_WISE_ADAGRAD),
    Table("clicks", 27, 2, ADAM, module="sequences"),
)
OLD, NEW = (
    {
        "rows": sw.row_wise(ranks=ranks, devices="cuda"),
        "columns": sw.column_wise(ranks, devices="cuda"),
        "clicks": sw.row_wise(ranks=ranks, devices="cpu"),
    }
    for ranks in ([0, 1, 2], [1, 2, 0])
)
BYTES_SENT = 18 * 4 * 12 + 9 * 6 * 4 + 27 * 2 * 12
# Each rank has the rows' sums already, and copies them to its new column tile.
BYTES_COPIED = BYTES_SENT + 3 * 9 * 4
CAUSES = {
    "free_memory": "not enough memory",
    "hold": "injected into hold",
    "read_rows": "injected into read_rows",
    "write_rows": "injected into write_rows",
}


class Saboteur:
    """Makes one phase of one slice fail on this rank, once part of that phase has succeeded."""

    def __init__(self, phase, doomed_slice):
        self._phase, self._doomed_slice = phase, doomed_slice
        self._holds = self._calls = 0

    @contextmanager
    def at_work(self):
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ))
            for name in ("hold", "read_rows", "write_rows"):
                stack.enter_context(mock.patch.object(TorchStore, name, self._wrap(name)))
            self._take_memory()
            yield

    def _in_doomed_slice(self):
        # A slice holds each table twice: to take rows, and then to give others back.
        return self._holds // (2 * len(TABLES)) + 1 == self._doomed_slice

    def _take_memory(self):
        if self._phase == "free_memory" and self._in_doomed_slice():
            os.environ[FREE_MEMORY] = "0"

    def _wrap(self, name):
        original = getattr(TorchStore, name)

        def method(*args):
            if name == self._phase and self._in_doomed_slice():
                self._calls += 1
                if self._calls == 2:
                    raise MemoryError(f"injected into {name}")
            self._holds += name == "hold"
            self._take_memory()
            return original(*args)

        return method


def sabotaged(phase, doomed_slice, culprit):
    return Saboteur(phase, doomed_slice).at_work() if rank() == culprit else nullcontext()


def assert_moved(plan, old, new, slices_done, slices):
    """That share of each table's rows has its new tiles, and the others their old ones."""
    for table in TABLES:
        reached, before, after = (
            [band.tiles for band in layouts[table.name].bands for _ in band.rows]
            for layouts in (plan, old, new)
        )
        assert all(tiles in ends for tiles, *ends in zip(reached, before, after, strict=True)), plan
        moved = sum(tiles == end for tiles, end in zip(reached, after, strict=True))
        assert moved == table.rows * slices_done // slices, plan


def twins_and_plans():
    twins = Twins(NEW, TABLES)
    new = twins.model.plan
    twins.step()
    twins.reshard(OLD)
    return twins, twins.model.plan, new


@pytest.mark.ranks(3)
@pytest.mark.parametrize("phase", CAUSES)
@pytest.mark.parametrize("slices", [1, SLICES])
def test_a_failure_in_every_phase_of_every_slice_on_each_rank(phase, slices):
    twins, old, new = twins_and_plans()
    model = twins.model
    for culprit, done in product(range(world_size()), range(slices)):
        before = snapshot(model)
        outcome = f"stopped after {done} of {slices}" if done else "plan has not changed"
        with (
            raises_on_all_ranks(sw.ReshardError, f"on rank {culprit}", CAUSES[phase], outcome),
            sabotaged(phase, done + 1, culprit),
        ):
            twins.reshard(NEW, slices)
        assert_moved(model.plan, old, new, done, slices)
        assert done or model.plan == old
        assert_equal(snapshot(model), before)
        twins.step()

        assert twins.reshard(NEW, slices).bytes_moved == BYTES_SENT * (slices - done) // slices
        assert model.plan == new
        twins.reshard(OLD)
    twins.check()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("phase", CAUSES)
@pytest.mark.parametrize("done", range(SLICES))
def test_a_failure_in_a_gradual_move_ends_it_and_training_goes_on(phase, done):
    twins, old, new = twins_and_plans()
    move = twins.model.begin_reshard(NEW, bytes_per_step=BYTES_COPIED // SLICES)
    twins.train(done)
    culprit = done
    with (
        refused(twins.model, sw.ReshardError, f"on rank {culprit}", CAUSES[phase]),
        sabotaged(phase, 1, culprit),
    ):
        twins.forward()
    assert (move.done, move.progress) == (True, done / SLICES)
    twins.train()
    assert_moved(twins.model.plan, old, new, done, SLICES)
    twins.model.begin_reshard(NEW).finish()
    assert twins.model.plan == new
    twins.train(1)


@pytest.mark.ranks(3)
def test_pending_gradients_survive_a_failed_move():
    twins, *_ = twins_and_plans()
    twins.accumulate()
    loss = twins.forward()
    with raises_on_all_ranks(sw.ReshardError, "after 1 of 3"), sabotaged("write_rows", 2, 1):
        twins.reshard(NEW, SLICES)
    twins.backward(loss)
    twins.train(1)


@about_the_cpu_store
@pytest.mark.ranks(2)
def test_a_swap_that_does_not_fit_is_refused_and_a_budget_makes_it_fit():
    plan = {"a": sw.table_wise(0), "b": sw.table_wise(1)}
    swapped = {"a": plan["b"], "b": plan["a"]}
    model = shard(unsharded([Table(name, 4 * MIB // 256, 64) for name in plan], "meta"), plan)
    # Enough for one of the two ranks, but they share the host.
    os.environ[FREE_MEMORY] = str(6 * MIB)
    with pytest.raises(sw.ReshardError, match=r"max_extra_bytes.*\[0, 1\].*6\.0 MiB free"):
        model.reshard(swapped)
    assert model.reshard(swapped, max_extra_bytes=MIB).bytes_moved == 8 * MIB


@about_the_cpu_store
@pytest.mark.ranks(2)
def test_a_move_whose_end_does_not_fit_does_not_start():
    model = shard(unsharded([Table("t", 8 * MIB // 256, 64)], "meta"), {"t": sw.table_wise(0)})
    with (
        refused(model, sw.ReshardError, "not enough memory", "plan has not changed"),
        mock.patch.dict(os.environ, {FREE_MEMORY: str(6 * MIB)}),
    ):
        model.reshard({"t": sw.data_parallel()}, max_extra_bytes=MIB)


@contextmanager
def address_space_limited(spare_bytes):
    in_use = int(re.findall(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + spare_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@about_the_cpu_store
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("budget", [None, 8 * MIB])
def test_an_allocation_that_the_system_refuses(budget):
    table = Table("t", 24 * MIB // 256, 64)
    model = shard(unsharded([table], "meta"), {"t": sw.table_wise(0)})
    old, before = model.plan, model.full_state_dict()[table.key]
    with (
        raises_on_all_ranks(sw.ReshardError, "on rank 1", '"t"', "memory"),
        address_space_limited(12 * MIB) if is_last_rank() else nullcontext(),
    ):
        model.reshard({"t": sw.table_wise(1)}, max_extra_bytes=budget)
    assert model.plan == old
    model.reshard({"t": sw.table_wise(1)}, max_extra_bytes=budget)
    assert model.full_state_dict()[table.key].equal(before)


class Fussy(sw.EmbeddingBagCollectionSharder):
    """Raises once it is told to, and notes the plans that it hears of."""

    def __init__(self, raises):
        self.raises, self.plans = raises, []

    def reshard(self, module, plan):
        self.plans.append(plan)
        if self.raises:
            raise KeyError("no such cache")


def twins_with(sharder, layout, tables):
    twins = Twins(layout, tables, sharders=[sharder, sw.EmbeddingCollectionSharder()])
    twins.step()
    return twins


@pytest.mark.ranks(2)
@pytest.mark.parametrize("slices", [1, SLICES])
def test_a_sharder_that_raises_on_one_rank(slices):
    twins = twins_with(Fussy(raises=is_last_rank()), "row_wise", EVERY_KIND)
    before = snapshot(twins.model)
    with raises_on_all_ranks(sw.ReshardError, "rank 1", "tables moved", "no such cache"):
        twins.reshard("column_wise", slices)
    assert_equal(snapshot(twins.model), before)
    assert twins.reshard("column_wise").tables == []
    twins.train()


@pytest.mark.ranks(2)
def test_a_sharder_that_raises_in_a_gradual_move():
    sharder = Fussy(raises=is_last_rank())
    twins = twins_with(sharder, "row_wise", EVERY_KIND)
    move = twins.model.begin_reshard(plan_for(EVERY_KIND, "column_wise"), bytes_per_step=1500)
    with raises_on_all_ranks(sw.ReshardError, "rank 1", "no such cache"):
        twins.forward()
    sharder.raises = False
    twins.train()
    move.finish()
    twins.reshard("column_wise")
    twins.train(1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("raises", [False, True])
def test_a_sharder_hears_of_the_layout_at_which_a_move_stopped(raises):
    sharder = Fussy(raises and is_last_rank())
    twins = twins_with(sharder, OLD, TABLES)
    with raises_on_all_ranks(sw.ReshardError, "after 1 of 3"), sabotaged("read_rows", 2, 0):
        twins.reshard(NEW, SLICES)
    assert [plan["rows"] for plan in sharder.plans] == [twins.model.plan["rows"]]
    twins.train(1)


@pytest.mark.ranks(2)
def test_a_reshard_within_a_backward_pass_is_refused():
    twins = Twins("row_wise")
    old, loss, attempts = twins.model.plan, twins.forward(), []

    def reshard(_gradient):
        with raises_on_all_ranks(sw.ShardwrightError, "within a backward pass"):
            attempts.append(rank())
            twins.reshard("column_wise")

    loss.ours.register_hook(reshard)
    twins.backward(loss)
    assert (attempts, twins.model.plan) == ([rank()], old)
    twins.train(1)
