"""Rows read and written by id, from any rank."""

import os
import random

import pytest
import torch

import shardwright as sw
from support.layouts import on_every_layout
from support.tables import Table
from support.twins import Twins, assert_close, assert_equal, raises_on_all_ranks, refused
from support.world import is_last_rank, rank, world_size


def drawn(table, seed):
    """Each rank's ids, with repeats, and values. Some rank has none."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    counts = rng.sample([0, 9, 20], world_size())
    ids = [[rng.randrange(table.rows) for _ in range(count)] for count in counts]
    return [(own, torch.randn(len(own), table.width, generator=generator)) for own in ids]


@pytest.mark.ranks(3)
@on_every_layout
def test_rows_are_written_read_and_trained_across_a_reshard(layout):
    twins = Twins(layout)
    twins.step()
    for seed in range(2):
        for name in "user", "bias", "item":
            plain = twins.plain_tables[name]
            given = drawn(plain.table, seed)
            twins.model.write_rows(name, *given[rank()])
            for ids, values in given:
                for id_, row in zip(ids, values, strict=True):
                    plain.weight.data[id_] = row
        twins.check()
        for plain in twins.plain_tables.values():
            ids = torch.tensor(drawn(plain.table, seed + 2)[rank()][0], dtype=torch.int32)
            assert_close(twins.model.read_rows(plain.table.name, ids), plain.weight.data[ids])
        twins.reshard(2 * seed + 1)
        twins.train(1)


@pytest.mark.ranks(2)
def test_only_an_fp16_table_rounds_a_row_and_no_traffic_is_counted():
    tables = [Table("full", 9, 6), Table("small", 9, 6, half=True)]
    model = Twins("mixed_devices", tables, wire_dtype=torch.bfloat16).model
    values = torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
    for name, expected in ("full", values), ("small", values.half().float()):
        model.write_rows(name, *((range(9), values) if is_last_rank() else ([], torch.empty(0))))
        assert_equal(model.read_rows(name, range(9)), expected)
    assert not any(map(any, model.stats().ids.values()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dtype", "levels"), [("int8", 255), ("int4", 15)])
def test_quantized_rows_are_read_but_not_written(dtype, levels):
    os.environ["SHARDWRIGHT_EMULATE_CUDA"] = "1"  # The pool restores it.
    twins = Twins("mixed_devices")
    model, ids = sw.quantize(twins.model, dtype), [22, 0, 9, 0][rank() :]
    # The weights span at most 1, and rounding is to the nearest level.
    expected = twins.plain_tables["user"].weight.data[ids]
    assert_close(model.read_rows("user", ids), expected, 0.51 / levels)
    with raises_on_all_ranks(sw.ShardwrightError, '"user" is quantized'):
        model.write_rows("user", ids, expected)


@pytest.mark.ranks(2)
def test_bad_arguments_on_one_rank_raise_on_all_and_write_nothing():
    twins = Twins("mixed", on_bad_id="zero")
    model, good = twins.model, ("tag", [1], torch.ones(1, 6))
    unreadable = [
        (("tag", [11]), 'rank 1 gave id 11, but table "tag" has rows 0..10'),
        (("tag", [-1]), "id -1"),
        (("tags", [1]), 'rank 1, unknown table "tags"'),
        (("tag", [1.5]), "float32"),
        (("tag", [[1]]), r"\(1, 1\)"),
        (("tag", None), "rank 1"),
    ]
    for bad, pattern in unreadable:
        with refused(model, sw.BatchError, pattern):
            model.read_rows(*(bad if is_last_rank() else good[:2]))
    unwritable = [
        (("tag", [11], good[2]), "id 11"),
        (("tag", [1], torch.ones(1, 5)), r"\(1, 6\)"),
        (("tag", [1], [[0] * 6]), "list"),
    ]
    for bad, pattern in unwritable:
        with refused(model, sw.BatchError, pattern):
            model.write_rows(*(bad if is_last_rank() else good))
    twins.train(1)
