"""A bad file raises on every rank, names the cause, and leaves the module as it was."""

import json
import os
import random
from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import Partial, Shard

import shardwright as sw
from interop.files import INDEX, in_turn, write, write_indexed
from interop.meshes import meshes
from shardwright._interop.weight_files import WeightFiles
from support.layouts import plan_for
from support.models import shard, unsharded
from support.tables import EVERY_KIND
from support.twins import assert_equal, raises_on_all_ranks, refused
from support.world import is_last_rank

LAST = EVERY_KIND[-1]
FILE = "part-1.safetensors"


def edit(file, change):
    return lambda folder, _: (folder / file).write_bytes(change((folder / file).read_bytes()))


def header(tensor):
    text = json.dumps({"x": tensor}).encode()
    return edit(FILE, lambda _: len(text).to_bytes(8, "little") + text + bytes(4))


def point_to(place):
    return edit(INDEX, lambda text: text.replace(FILE.encode(), place.encode()))


def last_table(value):
    def rewrite(folder, whole):
        others = {key: tensor for key, tensor in whole.items() if key != LAST.key}
        save_file(others | value, folder / "model.safetensors")

    return rewrite


def pipe(folder, _):
    (folder / FILE).unlink()
    os.mkfifo(folder / FILE)


FAULTS = [
    (lambda folder, _: (folder / FILE).unlink(), f"{FILE}.*No such file"),
    (lambda folder, _: (folder / INDEX).unlink(), "no model.safetensors.* 2 other"),
    (edit(FILE, lambda data: data[:-1]), f"{FILE}.* is cut"),
    (edit(FILE, lambda data: data[:20]), f"{FILE}.* is cut"),
    (edit(FILE, lambda data: b""), f"{FILE}.* is cut"),
    (edit(FILE, lambda data: data + b"\0"), f"{FILE}.* too long"),
    (edit(FILE, lambda data: b"\xff" * 8 + data[8:]), "claims a header of 18446744073709551615"),
    (edit(FILE, lambda data: data[:8] + b"[" + data[9:]), "bad header"),
    (edit(FILE, lambda data: b"version https://git-lfs"), "Git LFS"),
    (header({"dtype": "F32", "shape": [2**40, 2**40], "data_offsets": [0, 4]}), "bad header"),
    (header({"dtype": "F32", "shape": [2**50], "data_offsets": [0, 2**52]}), "is cut"),
    (header({"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}), "bad header"),
    (header({"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}), f"{FILE}.*lacks it"),
    (edit(INDEX, lambda text: text[:-9]), "index.json.*JSON"),
    (lambda folder, _: os.truncate(folder / INDEX, 10**8 + 1), "at most 100000000 bytes"),
    (edit(INDEX, lambda text: b"[" * 100_000), "index.json.*JSON"),
    (edit(INDEX, lambda text: b'{"weight_map": {"a": 1}}'), "weight_map"),
    (point_to(f"../0/{FILE}"), "outside its folder"),
    (lambda folder, _: point_to(str(folder / FILE))(folder, _), "outside its folder"),
    (last_table({}), f"lacks.*{LAST.key}"),
    (last_table({LAST.key: torch.zeros(5, 7)}), r"\(5, 7\).*brand.*\(7, 5\)"),
    (last_table({LAST.key: torch.zeros(7, 5).char()}), "int8.*brand.*float32"),
    (last_table({LAST.key: torch.zeros(7, 5).to(torch.float8_e5m2)}), "float8.*brand"),
    (pipe, "not a regular file"),
]


def model_and_weights():
    whole = {key: value + 1 for key, value in unsharded(EVERY_KIND).state_dict().items()}
    return shard(unsharded(EVERY_KIND), plan_for(EVERY_KIND, "mixed")), whole


@pytest.mark.ranks(2)
def test_each_fault(tmp_path):
    model, whole = model_and_weights()
    for number, (damage, cause) in enumerate(FAULTS):
        (folder := tmp_path / str(number)).mkdir(exist_ok=True)
        write_indexed(whole, folder)
        with in_turn() as writes:
            if writes:
                damage(folder, whole)
        with refused(model, sw.CheckpointError, cause):
            sw.load_safetensors(model, folder)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["tables", "dtensors"])
def test_a_file_that_one_rank_lacks(kind, tmp_path):
    module, whole = model_and_weights()
    if kind == "dtensors":
        module, whole = nn.Module(), {"weight": torch.ones(4, 4)}
        blank = sw.shard_full_tensor(torch.zeros(4, 4), [Shard(0), Shard(1)], meshes()[2])
        module.weight = nn.Parameter(blank)
    read = module.full_state_dict if kind == "tables" else lambda: module.weight.full_tensor()
    path, before = write(whole, tmp_path / "w"), read()
    with raises_on_all_ranks(sw.CheckpointError, '^on rank 3, ".*absent" does not exist'):
        sw.load_safetensors(module, tmp_path / "absent" if is_last_rank() else path)
    assert_equal(read(), before)


@pytest.mark.ranks(2)
def test_tensors_that_cannot_be_filled(tmp_path):
    module, path = nn.Module(), write({"weight": torch.ones(2)}, tmp_path / "w")
    module.weight = nn.Parameter(sw.shard_full_tensor(torch.zeros(2), [Partial()], meshes()[0]))
    with raises_on_all_ranks(sw.CheckpointError, '"weight".*Partial'):
        sw.load_safetensors(module, path)
    module.register_state_dict_post_hook(lambda _, state, *__: state.update(weight=torch.ones(2)))
    with raises_on_all_ranks(sw.CheckpointError, '"weight".*not a parameter'):
        sw.load_safetensors(module, path)


def test_a_file_cut_while_it_is_open(tmp_path):
    save_file({"x": torch.ones(100)}, path := tmp_path / "w")
    stored = WeightFiles(path).tensors["x"]
    os.truncate(path, 200)
    with pytest.raises(sw.CheckpointError, match="cut while it was open"):
        stored.read((range(100),), torch.empty(100))


def test_a_damaged_header_is_refused_or_harmless(tmp_path):
    rng, source, path, refusals = random.Random(0), nn.Linear(3, 2), tmp_path / "w", 0
    save_file(source.state_dict(), path)
    good = path.read_bytes()
    for _ in range(500):
        data, module = bytearray(good), nn.Linear(3, 2)
        data[rng.randrange(len(good) - 8 * 4)] = rng.choice(b'0123456789,[]" -\xff')
        path.write_bytes(data)
        expected = deepcopy(module.state_dict())
        try:
            sw.load_safetensors(module, path)
            expected = source.state_dict()
        except sw.CheckpointError:
            refusals += 1
        assert_equal(module.state_dict(), expected)
    assert refusals > 400
