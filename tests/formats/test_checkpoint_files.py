"""Each stored file was written by the release that introduced its format. Never rewrite one."""

import json
import math
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from xxhash import xxh3_64_hexdigest

import shardwright as sw
from quantized.naive import rounded, stored
from support.checkpoints import Job, files_of
from support.models import shard, unsharded
from support.tables import ADAGRAD, ADAM, ROW_WISE_ADAGRAD, SGD, Table
from support.twins import assert_equal

HERE = Path(__file__).parent
TABLES = (
    Table("user", 6, 5, ROW_WISE_ADAGRAD),
    Table("tag", 3, 3, ADAM, mean=True, half=True),
    Table("word", 4, 3, ADAGRAD, module="weighted"),
    Table("item", 5, 2, SGD, module="sequences"),
)
EXTRA = {"step": 2, "best": (math.inf, {1: None})}


def expected():
    """What the job held when it saved, as a plain file."""
    return load_file(HERE / "checkpoint-v1-values.safetensors")


def flat(state):
    tensors = dict(state["weights"])
    for key, arrays in (state["state"] | state["dense"]).items():
        tensors |= {f"{key}/{name}": tensor for name, tensor in arrays.items()}
    return tensors


@pytest.mark.ranks(1, 3)
def test_a_checkpoint_of_version_1_loads_whole():
    job = Job("row_wise", TABLES, device="meta")
    assert job.load(HERE / "checkpoint-v1") == EXTRA
    state, groups = job.state()
    assert_equal(flat(state), expected())
    rates = [0.05, 0.01, 0.05, 0.1, 0.01]
    assert [group["lr"] for group in groups] == [lr * 0.75 * 0.75 for lr in rates]


def test_an_export_of_version_1_loads_whole():
    job = Job("column_wise", TABLES, device="meta")
    assert sw.load(job.model, HERE / "export-v1.safetensors") == EXTRA
    assert_equal(job.model.full_state_dict(), {k: v for k, v in expected().items() if "/" not in k})


def own_checksum(text):
    start = text.index(b'"checksum":"') + len(b'"checksum":"')
    return xxh3_64_hexdigest(text[:start] + b"0" * 16 + text[start + 16 :])


def test_the_checksums_are_those_that_the_specification_gives(tmp_path):
    Job("table_wise", (Table("user", 3000, 7, ROW_WISE_ADAGRAD),)).save(tmp_path)
    text, data = (tmp_path / "manifest.json").read_bytes(), files_of(tmp_path)[0].read_bytes()
    manifest, start = json.loads(text), 8 + struct.unpack("<Q", data[:8])[0]
    tensors = json.loads(data[8:start])
    metadata, blocks = tensors.pop("__metadata__"), []
    assert manifest["checksum"] == own_checksum(text)
    assert manifest["files"][0]["checksum"] == metadata["checksum"] == own_checksum(data[8:start])
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor["data_offsets"]):
        row = torch.float32.itemsize * (tensor["shape"][-1] if len(tensor["shape"]) > 1 else 1)
        values = data[start:][slice(*tensor["data_offsets"])]
        step = int(metadata["block_bytes"]) // row * row
        blocks += [values[first : first + step] for first in range(0, len(values), step)]
    assert len(blocks) > len(tensors)
    assert metadata["block_checksums"] == "".join(map(xxh3_64_hexdigest, blocks))


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_quantized_export_of_version_1_loads_whole_and_serves(dtype):
    path = HERE / f"export-v1-{dtype}.safetensors"
    model = shard(sw.quantize(unsharded(TABLES, "meta"), dtype))
    assert sw.load(model, path) == EXTRA
    for table in TABLES:
        weight = expected()[table.key].float()
        assert_equal(model.full_state_dict()[table.key], stored(weight, dtype)[""])
        rows = sw.open_tables(path)[table.name].sequence(range(table.rows))
        assert_equal(rows, rounded(weight, dtype))
