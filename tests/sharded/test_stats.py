"""`model.stats()` counts what happened, and the profiler shows the same phases."""

import time

import pytest
import torch

import shardwright as sw
from support.batches import bags
from support.layouts import held, on_every_layout
from support.models import shard, unsharded
from support.tables import Table, altered
from support.twins import Twins, linear_loss
from support.world import gather, rank, world_size

FORWARD = {"route", "exchange_ids", "look_up", "exchange_rows", "assemble", "count_ids"}
BACKWARD = {"pack_gradients", "exchange_gradients", "reduce", "update"}
# Only row-wise Adagrad on column tiles has it.
NORMS = {"exchange_norms"}
# An allowance for the headers of one call.
HEADER_BYTES = 512


def phases_timed(model):
    return {phase for phase, seconds in model.stats(reset=True).seconds.items() if seconds > 0}


@pytest.mark.ranks(2)
def test_each_call_takes_time_in_its_own_phases():
    twins = Twins("column_wise")
    assert phases_timed(twins.model) == set()
    loss = twins.forward()
    assert phases_timed(twins.model) == FORWARD
    twins.backward(loss)
    assert phases_timed(twins.model) == BACKWARD | NORMS
    twins.reshard("row_wise")
    assert phases_timed(twins.model) == {"reshard"}


@pytest.mark.ranks(2)
def test_the_clock_stops_between_calls_even_after_an_error():
    twins = Twins("row_wise")
    started = time.perf_counter()
    twins.step()
    with pytest.raises(sw.BatchError):
        twins.model({"viewer": bags([5000])})
    elapsed, seconds = time.perf_counter() - started, twins.model.stats().seconds
    assert 0 < sum(seconds.values()) < elapsed
    time.sleep(0.05)
    twins.reshard("column_wise")
    assert twins.model.stats().seconds | {"reshard": 0} == seconds


@pytest.mark.ranks(1, 3)
@on_every_layout
def test_ids_are_counted_for_each_table_and_the_rank_that_looks_them_up(layout):
    twins = Twins(layout)
    steps = [twins.batches() for _ in range(2)]
    for batches in steps:
        twins.step(batches)
    expected = {}
    for table in twins.tables:
        ids = torch.cat([step[rank()][name].ids for step in steps for name in table.features])
        layout = twins.model.plan[table.name]
        # A rank reads a replicated row from its own copy.
        replicated = torch.zeros(table.rows, dtype=torch.bool)
        for band in layout.bands:
            replicated[band.rows] = band.tiles[0].rank is sw.REPLICATED
        expected[table.name] = [
            int((held(table, layout, owner).any(1) & (~replicated | (owner == rank())))[ids].sum())
            for owner in range(world_size())
        ]
    assert twins.model.stats().ids == expected


@pytest.mark.ranks(2)
@pytest.mark.parametrize("policy", ["skip", "zero"])
def test_bad_ids_are_counted_on_the_rank_that_had_them(policy):
    model = shard(unsharded([Table("a", 5, 2), Table("b", 9, 2)]), on_bad_id=policy)
    model({"a": bags([1, 5], [-1, 7] * rank()), "b": bags([1, 5], [7])})
    assert model.stats().bad_ids == {"a": 1 + 2 * rank(), "b": 0}


@pytest.mark.ranks(1, 3)
@on_every_layout
def test_every_byte_sent_is_received(layout, world):
    twins = Twins(layout)
    twins.train()
    twins.reshard(5)
    stats = twins.model.stats()
    sent, received = map(sum, zip(*gather((stats.bytes_sent, stats.bytes_received)), strict=True))
    assert sent == received
    assert (sent > 0) == (world > 1)


def assert_traffic(model, to_owner, from_owner):
    """Between rank 0 and rank 1, which owns the table."""
    stats = model.stats(reset=True)
    counted = (stats.bytes_sent, stats.bytes_received)[:: -1 if rank() else 1]
    for actual, payload in zip(counted, (to_owner, from_owner), strict=True):
        assert payload <= actual <= payload + HEADER_BYTES, (counted, to_owner, from_owner)


@pytest.mark.ranks(2)
def test_the_bytes_of_a_pooled_step_and_of_a_move():
    table, samples = Table("t", 1000, 64), 500
    model = shard(unsharded([table], dense=False), {"t": sw.table_wise(1)})
    model.stats(reset=True)
    # An id and a bag's end take four bytes each.
    ids, rows = samples * (3 + 1) * 4, samples * table.width * 4
    loss = linear_loss(model({"t": bags(*([n, n + 1, n + 2] for n in range(samples)))}))
    assert_traffic(model, ids, rows)
    loss.backward()
    assert_traffic(model, ids + rows, 0)
    model.reshard({"t": sw.table_wise(0)})
    assert_traffic(model, 0, table.rows * table.width * 4)


@pytest.mark.ranks(2)
def test_a_sequence_sends_each_distinct_id_once():
    tables = altered([Table("t", 1000, 64)], module="sequences")
    model = shard(unsharded(tables, dense=False), {"t": sw.table_wise(1)})
    model.stats(reset=True)
    model({"t": bags(*[range(200)] * 10)})
    assert_traffic(model, 200 * 4, 200 * 64 * 4)


@pytest.mark.ranks(2)
def test_only_a_reset_forgets():
    twins = Twins("row_wise")
    twins.step()
    stats = twins.model.stats()
    assert stats.bytes_sent > 0
    assert twins.model.stats(reset=True) == stats
    cleared = twins.model.stats()
    assert (cleared.bytes_sent, cleared.bytes_received) == (0, 0)
    assert cleared.ids == {table.name: [0, 0] for table in twins.tables}
    assert cleared.seconds == dict.fromkeys(stats.seconds, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reset", [False, True])
def test_phases_show_by_name_in_the_profiler(reset):
    twins = Twins("column_wise")
    twins.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        twins.model.stats(reset=reset)
        twins.step()
        twins.reshard("row_wise")
    twins.train()
    names = {event.name for event in profile.events() if event.name.startswith("shardwright")}
    assert names == {f"shardwright::{name}" for name in (*FORWARD, *BACKWARD, *NORMS, "reshard")}
