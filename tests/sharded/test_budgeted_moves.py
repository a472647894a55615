"""`reshard(plan, max_extra_bytes=...)`: the same result in little memory."""

import gc
import io
import re
import sys
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardwright as sw
from shardwright._model import progress_bar
from support.layouts import assert_tiles_follow_plan, on_every_layout, plan_for, rectangle
from support.models import about_the_cpu_store, shard, unsharded
from support.tables import ADAM, EVERY_KIND, Table
from support.twins import Twins, assert_equal, refused, snapshot
from support.world import assert_same_on_all_ranks, is_last_rank, rank

MIB = 1 << 20
# What a move may take beyond its budget: pages come and go 2 MiB at a time.
SLACK = 32 * MIB
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")


def table_of(name, mebibytes):
    return Table(name, mebibytes * MIB // 256, 64)


def resident(field="VmRSS"):
    """In bytes, without mapped files such as libraries."""
    kib = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return (int(kib[field]) - int(kib["RssFile"])) * 1024


def memory_of_move(model, plan, **options):
    """The peak above the larger of before and after, and the growth."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = resident()
    model.reshard(plan, **options)
    after = resident()
    return resident("VmHWM") - max(before, after), after - before


@pytest.mark.ranks(3)
@on_every_layout
@pytest.mark.parametrize("budget", [2000, 1e9])
def test_the_result_is_that_of_an_atomic_move(layout, budget):
    twins, atomic = Twins(2), shard(unsharded(EVERY_KIND), plan_for(EVERY_KIND, 2))
    twins.step()
    before, plan = snapshot(twins.model), plan_for(EVERY_KIND, layout)
    report, expected = twins.model.reshard(plan, max_extra_bytes=budget), atomic.reshard(plan)
    assert (report.bytes_moved, report.tables) == (expected.bytes_moved, expected.tables)
    assert_same_on_all_ranks(report)
    assert twins.model.plan == atomic.plan
    assert_equal(snapshot(twins.model), before)
    twins.train(1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (0, "too small"),
        (3 * 8 * 4 - 1, "too small"),  # Less than one row with its state.
        (-1, "max_extra_bytes=-1"),
        (1000.5, "max_extra_bytes=1000.5"),
        ("64MiB", "max_extra_bytes='64MiB'"),
        (True, "max_extra_bytes=True"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(budget, message):
    twins = Twins({"t": sw.table_wise(0)}, [Table("t", 10, 8, ADAM)])
    with refused(twins.model, sw.ShardwrightError, message):
        twins.model.reshard({"t": sw.table_wise(1)}, max_extra_bytes=budget)
    assert twins.model.reshard({"t": sw.table_wise(1)}, max_extra_bytes=200).tables == ["t"]
    twins.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("other", [None, 5000])
def test_ranks_that_pass_different_budgets(other):
    twins = Twins("row_wise")
    plan = plan_for(EVERY_KIND, "column_wise")
    with refused(twins.model, sw.ReshardError, "rank 1", "budget"):
        twins.model.reshard(plan, max_extra_bytes=other if is_last_rank() else 4000)
    twins.train()


@about_the_cpu_store
@on_linux
@pytest.mark.ranks(2)
def test_two_ranks_swap_tables_within_the_budget():
    size, budget = 96, 8 * MIB
    plan = {"a": sw.table_wise(0), "b": sw.table_wise(1)}
    model = shard(unsharded([table_of(name, size) for name in plan], "meta"), plan)
    extra, _ = memory_of_move(model, {"a": plan["b"], "b": plan["a"]}, max_extra_bytes=budget)
    assert extra <= budget + SLACK, extra / MIB
    # Without a budget the same measurement sees the second copy.
    extra, growth = memory_of_move(model, plan)
    assert size - 8 <= extra / MIB <= size + 64, extra / MIB
    assert growth <= 8 * MIB, growth / MIB


@about_the_cpu_store
@on_linux
@pytest.mark.ranks(2)
def test_each_kind_of_layout_is_reached_within_the_budget_and_memory_follows_the_tiles():
    tables, budget = [table_of("t", 128)], 8 * MIB
    model = shard(unsharded(tables, "meta"), plan_for(tables, "table_wise"))

    def tile_bytes():
        return sum(tile.weight.nbytes for tile in model.local_tiles("t"))

    for layout in ("row_wise", "column_wise", "data_parallel", "column_wise", "table_wise"):
        before = tile_bytes()
        extra, growth = memory_of_move(model, plan_for(tables, layout), max_extra_bytes=budget)
        assert extra <= budget + SLACK, (layout, extra / MIB)
        assert growth <= tile_bytes() - before + 8 * MIB, (layout, growth / MIB)


@about_the_cpu_store
@on_linux
@pytest.mark.ranks(2)
def test_two_hundred_reshards_leak_nothing():
    model = shard(unsharded([table_of("t", 2)], "meta"), {"t": sw.row_wise()})

    def usage_after(moves):
        for _ in range(moves // 2):
            model.reshard({"t": sw.column_wise()}, max_extra_bytes=MIB)
            model.reshard({"t": sw.row_wise()})
        gc.collect()
        return resident(), len(Path("/proc/self/maps").read_text().splitlines())

    (memory, mappings), (later_memory, later_mappings) = usage_after(10), usage_after(200)
    assert later_memory - memory <= 4 * MIB, (later_memory - memory) / MIB
    assert later_mappings - mappings <= 20, (mappings, later_mappings)


@about_the_cpu_store
@on_linux
@pytest.mark.ranks(2)
@pytest.mark.parametrize("source", ["local_tiles", "state_dict"])
@pytest.mark.parametrize("new", [sw.row_wise(ranks=[1, 0]), sw.column_wise()], ids=repr)
def test_a_view_keeps_its_rows_until_it_is_dropped(source, new):
    table = table_of("t", 32)
    model = shard(unsharded([table], "meta"), {"t": sw.row_wise()})
    whole = model.full_state_dict()[table.key]
    (place,) = (rectangle(tile.rows, tile.columns) for tile in model.local_tiles("t"))
    if source == "local_tiles":
        view = model.local_tiles("t")[0].weight
    else:
        view = model.state_dict()[table.key].local_shards()[0].tensor
    model.reshard({"t": new}, max_extra_bytes=3 * MIB)
    assert torch.equal(view, whole[place])

    gc.collect()
    with_view = resident()
    del view
    assert with_view - resident() >= 12 * MIB, (with_view - resident()) / MIB
    assert_tiles_follow_plan(model, "t", whole)


@pytest.mark.ranks(2)
def test_dropping_an_old_view_spares_rows_that_have_come_back():
    table = table_of("t", 16)
    model = shard(unsharded([table], "meta"), {"t": sw.row_wise()})
    whole, views = model.full_state_dict()[table.key], model.local_tiles("t")
    for layout in (sw.row_wise(ranks=[1, 0]), sw.row_wise(ranks=[0, 1, 0, 1])):
        model.reshard({"t": layout}, max_extra_bytes=3 * MIB)
    del views
    assert_tiles_follow_plan(model, "t", whole)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("budget", [None, 2000])
def test_a_long_move_shows_progress_on_rank_zero_and_a_short_one_nothing(budget):
    model = Twins("row_wise").model

    def printed(layout, patience):
        with (
            mock.patch.object(progress_bar, "SECONDS_BEFORE_SHOWING", patience),
            redirect_stderr(io.StringIO()) as stderr,
        ):
            model.reshard(plan_for(EVERY_KIND, layout), max_extra_bytes=budget)
        return stderr.getvalue()

    assert printed("table_wise", patience=3600) == ""
    text = printed("column_wise", patience=0)
    percentages = [int(number) for number in re.findall(r"reshard: +(\d+)%", text)]
    if rank() == 0:
        assert percentages == sorted(percentages), text
        assert percentages[-1] == 100, text
        assert budget is None or percentages[0] < 50, text
        assert text.endswith("\n")
    else:
        assert text == ""


@pytest.mark.ranks(2)
@pytest.mark.parametrize("budget", [None, 2000])
@pytest.mark.parametrize("module", [None, "bags"])
def test_torchrecs_form_of_the_call(module, budget):
    twins = Twins("row_wise")
    old = twins.model.plan
    plan = {"bags": (1.5, {"tag": sw.table_wise(1)}), "sequences": (0, {"item": sw.table_wise(0)})}
    report = twins.model.reshard(plan, module, max_extra_bytes=budget)
    moved = ["tag"] if module else ["tag", "item"]
    assert report.tables == moved
    assert [name for name in old if old[name] != twins.model.plan[name]] == moved
    assert len(twins.model.local_tiles("tag")) == rank()
    with refused(twins.model, sw.PlanError, '"nowhere"'):
        twins.model.reshard(plan, "nowhere")
    with refused(twins.model, sw.PlanError, '"item"'):
        twins.model.reshard({"bags": (0, {"item": sw.row_wise()})}, "bags")
    twins.train()
