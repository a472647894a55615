"""Quantizing as the manual describes it, in plain PyTorch, and tables to try it on."""

import zlib
from dataclasses import replace

import torch

from support.batches import random_batch
from support.models import Net, by_module
from support.reference import PlainCollection, PlainTable
from support.tables import EVERY_KIND, Table
from support.twins import assert_close, assert_equal
from support.world import rank

TYPES = ("int8", "int4", "fp16")
TOP_CODE = {"int8": 255, "int4": 15}


def _rough(table):
    """Rows of unlike ranges and signs, and one that is constant."""
    generator = torch.Generator().manual_seed(zlib.crc32(table.name.encode()))
    spread, centre = torch.rand(2, table.rows, 1, generator=generator)
    weight = torch.randn(table.rows, table.width, generator=generator) * spread + centre - 0.5
    weight[2] = -0.3
    return replace(table, initial=weight.half().float() if table.half else weight)


TABLES = tuple(map(_rough, (*EVERY_KIND, Table("short", 9, 7, half=True), Table("wide", 6, 150))))


def codes_and_scales(weight, dtype):
    least, greatest = weight.aminmax(dim=1, keepdim=True)
    scale = (greatest - least) / torch.tensor(float(TOP_CODE[dtype]))
    codes = ((weight - least) / scale).nan_to_num().round()
    return codes, scale, least


def stored(weight, dtype):
    """What a state dict has, by the ends of its keys."""
    if dtype == "fp16":
        return {"": weight.half()}
    codes, scale, offset = codes_and_scales(weight, dtype)
    if dtype == "int4":
        codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
        codes = codes[:, 0::2] + 16 * codes[:, 1::2]
    return {"": codes.to(torch.uint8), "_scale": torch.cat([scale, offset], dim=1)}


def rounded(weight, dtype):
    if dtype == "fp16":
        return weight.half().float()
    codes, scale, offset = codes_and_scales(weight, dtype)
    return codes * scale + offset


def stored_tables(dtype, tables=TABLES):
    return {t.key + end: v for t in tables for end, v in stored(t.weight(), dtype).items()}


def assert_holds(state, dtype, tables=TABLES):
    assert_equal({k: v for k, v in state.items() if k != "gain"}, stored_tables(dtype, tables))


def assert_answers(model, dtype, tables=TABLES, seed=0):
    """Sequences are exact. Sums may be added up in another order."""
    plain = [replace(t, initial=rounded(t.weight(), dtype), half=False) for t in tables]
    collections = {
        name: PlainCollection(list(map(PlainTable, own))) for name, own in by_module(plain).items()
    }
    batch = random_batch(tables, 5 + rank(), seed + rank())
    found, expected = model(batch), Net(collections)(batch)
    assert list(found) == list(expected)
    assert_close(found, expected)
    for key in (key for key in found if key.startswith("sequences")):
        assert_equal(found[key], expected[key])
