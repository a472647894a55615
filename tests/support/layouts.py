"""The layouts that tests run on, and what a layout means for each rank."""

import math
import random
from itertools import pairwise

import pytest
import torch

import shardwright as sw
from support.models import DEFAULT_DEVICE
from support.world import rank, ranks_per_host, world_size

RECIPES = (
    "table_wise",
    "row_wise",
    "column_wise",
    "data_parallel",
    "table_row_wise",
    "grid_shard",
)
LAYOUTS = (*RECIPES, "mixed", "mixed_devices")
on_every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def plan_for(tables, layout):
    """`layout` is a name, the seed of a random plan, or a plan already."""
    if isinstance(layout, str):
        return {table.name: _named(layout, table, index) for index, table in enumerate(tables)}
    if isinstance(layout, int):
        rng = random.Random(layout)
        devices = ("cpu", "ssd", "cuda") if layout % 2 else (DEFAULT_DEVICE,)
        return {table.name: _random(table, rng, devices) for table in tables}
    return layout


def _named(name, table, index):
    hosts = math.ceil(world_size() / ranks_per_host())
    # The first table goes to the last rank, where a stray "rank 0" would show.
    return {
        "table_wise": lambda: sw.table_wise((-1 - index) % world_size()),
        "row_wise": sw.row_wise,
        "column_wise": sw.column_wise,
        "data_parallel": sw.data_parallel,
        "table_row_wise": lambda: sw.table_row_wise((-1 - index) % hosts),
        "grid_shard": lambda: sw.grid_shard(list(range(hosts))),
        "mixed": lambda: _mixed(table, *[DEFAULT_DEVICE] * 3),
        "mixed_devices": lambda: _mixed(table, "cuda", "cpu", "ssd"),
    }[name]()


def _mixed(table, fast, medium, slow):
    """A replicated band, a band with two of its three tiles on one rank, and a plain band."""
    last, every_column = world_size() - 1, range(table.width)
    hot, warm, cold = _thirds(table.rows)
    left, middle, right = _thirds(table.width)
    return sw.Layout(
        [
            sw.Band(hot, [sw.Tile(every_column, sw.REPLICATED, fast)]),
            sw.Band(
                warm,
                [
                    sw.Tile(left, last, fast),
                    sw.Tile(middle, 0, medium),
                    sw.Tile(right, last, slow),
                ],
            ),
            sw.Band(cold, [sw.Tile(every_column, last // 2, slow)]),
        ]
    )


def _thirds(size):
    return [range(size * part // 3, size * (part + 1) // 3) for part in range(3)]


def _random(table, rng, devices):
    def cut(size):
        edges = sorted(rng.randint(0, size) for _ in range(rng.randrange(4)))
        return [range(start, stop) for start, stop in pairwise([0, *edges, size])]

    def tiles():
        if rng.random() < 0.25:
            return [sw.Tile(range(table.width), sw.REPLICATED, rng.choice(devices))]
        return [
            sw.Tile(columns, rng.randrange(world_size()), rng.choice(devices))
            for columns in cut(table.width)
        ]

    return sw.Layout([sw.Band(rows, tiles()) for rows in cut(table.rows)])


def describe(layout):
    """The (rows, columns, rank, device) of each tile of a resolved layout."""
    return [
        (band.rows, tile.columns, tile.rank, tile.device)
        for band in layout.bands
        for tile in band.tiles
    ]


def tiles_of(layout, owner):
    return [
        (rows, columns, device)
        for rows, columns, holder, device in describe(layout)
        if holder in (owner, sw.REPLICATED)
    ]


def rectangle(rows, columns):
    return slice(rows.start, rows.stop), slice(columns.start, columns.stop)


def held(table, layout, owner):
    """Which of a table's elements a rank holds."""
    mask = torch.zeros(table.rows, table.width, dtype=torch.bool)
    for rows, columns, _ in tiles_of(layout, owner):
        mask[rectangle(rows, columns)] = True
    return mask


def assert_tiles_follow_plan(model, name, whole):
    """This rank has the tiles that the plan gives it, no others, and they hold `whole`'s values."""
    tiles = model.local_tiles(name)
    found = [(tile.rows, tile.columns, tile.device) for tile in tiles]
    planned = tiles_of(model.plan[name], rank())
    assert sorted(found, key=str) == sorted(planned, key=str), (name, found, planned)
    for tile in tiles:
        assert torch.equal(tile.weight, whole[rectangle(tile.rows, tile.columns)]), (name, tile)
