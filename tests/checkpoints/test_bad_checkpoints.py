import fcntl
import json
import os
import re
import resource
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import shardwright as sw
from shardwright import _core
from support.checkpoints import (
    TABLES,
    Job,
    assert_same_state,
    files_of,
    flip,
    manifest_of,
    on_rank_zero,
)
from support.files import files_limited_to
from support.tables import ADAGRAD, SGD, Table
from support.twins import raises_on_all_ranks
from support.world import is_last_rank, rank

LAST_FILE, MANIFEST = "rank-00001.safetensors", "manifest.json"


@contextmanager
def refused_load(job, *patterns):
    before = job.state()
    with raises_on_all_ranks(sw.CheckpointError, *patterns):
        yield
    assert_same_state(job.state(), before)


def edit(change):
    def damage(folder):
        manifest = manifest_of(folder)
        change(manifest)
        (folder / MANIFEST).write_text(json.dumps(manifest, separators=(",", ":")))

    return damage


def last_file(change):
    return lambda folder: change(files_of(folder)[-1])


def make_pipe(file):
    file.unlink()
    os.mkfifo(file)


def swap_in_another_save(folder):
    shutil.copy(files_of(folder.with_name("other"))[-1], files_of(folder)[-1])


DAMAGE = {
    "no folder": (shutil.rmtree, "saved", "No such file"),
    "no manifest": (lambda folder: (folder / MANIFEST).unlink(), "saved", "holds no checkpoint"),
    "cut manifest": (lambda folder: os.truncate(folder / MANIFEST, 99), MANIFEST, "is damaged"),
    "huge manifest": (lambda folder: os.truncate(folder / MANIFEST, 2**36), MANIFEST, "limit"),
    "altered manifest": (edit(lambda m: m["tables"][0].update(step=9)), MANIFEST, "was altered"),
    "newer": (edit(lambda m: m.update(version=2, tables=0)), MANIFEST, "version 2.*Upgrade"),
    "parent": (edit(lambda m: m["files"][1].update(path="../x")), MANIFEST, "outside"),
    "absolute": (edit(lambda m: m["files"][0].update(path="/x")), MANIFEST, "outside"),
    "absurd": (edit(lambda m: m["tables"][0].update(rows=2**62)), MANIFEST, "past the limit"),
    "gap": (edit(lambda m: m["tables"][0]["bands"].pop()), MANIFEST, "has a gap"),
    "missing file": (last_file(os.unlink), LAST_FILE, "No such file"),
    "cut file": (last_file(lambda f: os.truncate(f, f.stat().st_size - 1)), LAST_FILE, "cut short"),
    "pipe": (last_file(make_pipe), LAST_FILE, "not a regular file"),
    "absurd header": (last_file(lambda file: flip(file, 6)), LAST_FILE, "claims a header"),
    "altered header": (last_file(lambda file: flip(file, 41)), LAST_FILE, "was altered"),
    "altered row": (last_file(lambda file: flip(file, -1)), LAST_FILE, "fail their checksum"),
    "another save's": (swap_in_another_save, LAST_FILE, "another save"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_on_every_rank_and_changes_nothing(damage, tmp_path):
    (spoil, *patterns), job = DAMAGE[damage], Job("row_wise")
    job.train([0]).save(tmp_path / "other")
    job.train([1]).save(tmp_path / "saved")
    on_rank_zero(lambda: spoil(tmp_path / "saved"))
    with refused_load(job.train([2]), *patterns):
        job.load(tmp_path / "saved")
    job.load(tmp_path / "other")


def test_no_altered_byte_of_any_tensor_or_header_gets_through(tmp_path):
    job = Job("mixed").train([0])
    job.save(tmp_path, extra=torch.arange(9))
    (file,), before = files_of(tmp_path), job.train([1]).state()
    for position in range(0, file.stat().st_size, 61):
        flip(file, position)
        with pytest.raises(sw.CheckpointError, match=file.name):
            job.load(tmp_path)
        with pytest.raises(sw.CheckpointError, match=file.name):
            _core.Checkpoint(tmp_path).verify()
        flip(file, position)
    assert_same_state(job.state(), before)


def with_first(**changes):
    return (replace(TABLES[0], **changes), *TABLES[1:])


UNFIT = {
    "wider": (with_first(width=20), False, "23 x 19, but the model's is 23 x 20"),
    "shorter": (with_first(rows=22), False, "23 x 19, but the model's is 22 x 19"),
    "fp16": (with_first(half=True), False, "in float32, but the model's is in float16"),
    "longer": (with_first(rows=24), True, "24 x 19. With strict=False"),
    "optimizer": (with_first(optimizer=ADAGRAD), True, "rowwise_adagrad state .* with adagrad"),
    "added": ((*TABLES, replace(TABLES[0], name="new")), True, 'no table "new"'),
    "removed": (TABLES[1:], True, '"user", which the model lacks'),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", UNFIT)
def test_a_model_that_does_not_fit_is_refused(change, tmp_path):
    Job("row_wise").train([0]).save(tmp_path)
    tables, strict, pattern = UNFIT[change]
    job = Job("column_wise", tables)
    with refused_load(job, MANIFEST, pattern):
        job.load(tmp_path, strict=strict)


@pytest.mark.ranks(2)
def test_a_dense_part_that_does_not_fit_leaves_the_tables_alone(tmp_path):
    job = Job("row_wise")
    job.save(tmp_path / "with")
    sw.save(job.model, tmp_path / "without")
    job.train([0])
    other = torch.optim.SGD(job.model.parameters()) if is_last_rank() else job.optimizer
    with refused_load(job, "on rank 1", "optimizer Adam, but the load was given SGD"):
        sw.load(job.model, tmp_path / "with", optimizer=other)
    with refused_load(job, "no dense optimizer"):
        job.load(tmp_path / "without")
    job.model.register_buffer("mean", torch.zeros(2))
    with refused_load(job, 'has no "mean"'):
        job.load(tmp_path / "with")


@pytest.mark.ranks(2)
def test_ranks_must_name_the_same_checkpoint(tmp_path):
    job = Job("row_wise")
    for step in range(2):
        job.train([step]).save(tmp_path / str(step))
    with refused_load(job, "rank 1 differs from rank 0 in the checkpoint"):
        job.load(tmp_path / str(rank()))
    with refused_load(job, "on rank 1", "TypeError"):
        job.load(None if rank() else tmp_path / "0")
    with raises_on_all_ranks(sw.CheckpointError, "on rank 1", "shared file system"):
        job.save(tmp_path / str(rank()))
    with raises_on_all_ranks(sw.BatchError, "different calls"):
        job.save(tmp_path / "0", wait=rank() == 0)
    job.load(tmp_path / "0")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize(
    ("full", "size", "file"), [(1, 5000, LAST_FILE), (0, 50_000, MANIFEST)], ids=["rows", "commit"]
)
def test_a_save_that_runs_out_of_room_keeps_the_old_checkpoint(wait, full, size, file, tmp_path):
    job = Job("row_wise")
    job.save(tmp_path)
    before, entries = job.state(), set(os.listdir(tmp_path))
    job.train([0])
    with (
        raises_on_all_ranks(sw.CheckpointError, f"on rank {full}", file, "File too large"),
        files_limited_to(size if rank() == full else resource.RLIM_INFINITY),
    ):
        future = job.save(tmp_path, extra="x" * size, wait=wait)
        future.result(30)
    assert set(os.listdir(tmp_path)) == entries
    job.load(tmp_path)
    assert_same_state(job.state(), before)


@pytest.mark.ranks(2)
def test_what_cannot_be_saved_is_refused_on_every_rank(tmp_path):
    job = Job("row_wise")
    with raises_on_all_ranks(sw.CheckpointError, re.escape("extra['a'][0] is a set")):
        job.save(tmp_path, extra={"a": [set()]})
    with raises_on_all_ranks(sw.CheckpointError, "safetensors cannot hold"):
        job.save(tmp_path, extra=torch.eye(2).to_sparse())
    with raises_on_all_ranks(sw.CheckpointError, "is lazy"):
        job.save(tmp_path, extra=torch.nn.LazyLinear(2).state_dict())
    with raises_on_all_ranks(sw.CheckpointError, "one torch.optim.Optimizer, not a list"):
        sw.save(job.model, tmp_path, optimizer=[job.optimizer])
    with raises_on_all_ranks(sw.CheckpointError, "DistributedModelParallel, not a Net"):
        sw.save(job.model.module, tmp_path)
    assert not os.listdir(tmp_path)
    os.environ["SHARDWRIGHT_FREE_MEMORY"] = "1000"
    with raises_on_all_ranks(sw.CheckpointError, "not enough memory", "wait=True"):
        job.save(tmp_path, wait=False)


def test_a_save_does_not_harm_what_is_not_its_own(tmp_path):
    job, manifest = Job("table_wise"), tmp_path / MANIFEST
    manifest.write_text('{"name": "a web page"}')
    with pytest.raises(sw.CheckpointError, match="belongs to something else"):
        job.save(tmp_path)
    with pytest.raises(sw.CheckpointError, match="could not be made a folder"):
        job.save(manifest)
    assert os.listdir(tmp_path) == [MANIFEST]

    manifest.unlink()
    job.save(tmp_path)
    manifest.write_text('{"damaged')
    job.save(tmp_path)
    with open(tmp_path / ".lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(sw.CheckpointError, match="another save"):
            job.save(tmp_path)
    with pytest.raises(sw.CheckpointError, match="would hide the export"):
        _core.Checkpoint(tmp_path).export(tmp_path)
    job.load(tmp_path)


def test_a_plain_safetensors_file_is_told_from_an_export(tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(sw.CheckpointError, match="load_safetensors reads plain files"):
        Job("table_wise").load(tmp_path)


def test_load_safetensors_points_a_checkpoint_to_load(tmp_path):
    (job := Job("table_wise")).save(tmp_path)
    with pytest.raises(sw.CheckpointError, match="Read it with load"):
        sw.load_safetensors(job.model, tmp_path)


def test_an_export_of_a_damaged_checkpoint_leaves_the_old_export(tmp_path):
    Job("table_wise").save(tmp_path / "saved")
    out = _core.Checkpoint(tmp_path / "saved").export(tmp_path / "out")
    before = out.read_bytes()
    file = files_of(tmp_path / "saved")[0]
    flip(file, -1)
    with pytest.raises(sw.CheckpointError, match="fail their checksum"):
        _core.Checkpoint(tmp_path / "saved").export(tmp_path / "out")
    assert [file.read_bytes() for file in out.parent.iterdir()] == [before]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"a": 1}\n{"a": 2}\n', "belongs to something else"),
        ('{"format": "shardwright-checkpoint", "version": 2}', "from a newer release"),
    ],
)
def test_a_save_replaces_no_manifest_that_it_could_not_have_written(tmp_path, text, words):
    (tmp_path / MANIFEST).write_text(text)
    with pytest.raises(sw.CheckpointError, match=words):
        Job("row_wise").save(tmp_path)
    assert (tmp_path / MANIFEST).read_text() == text


def test_a_reader_that_a_save_overtakes_says_so(tmp_path):
    job = Job("row_wise")
    job.save(tmp_path)
    reader = _core.Checkpoint(tmp_path)
    job.save(tmp_path)
    with pytest.raises(sw.CheckpointError, match="replaced by a newer save"):
        reader.verify()


def test_an_export_replaces_only_exports_and_what_killed_ones_left(tmp_path):
    Job("row_wise").save(tmp_path / "saved")
    checkpoint, own = _core.Checkpoint(tmp_path / "saved"), tmp_path / "model.safetensors"
    own.write_text("someone's weights")
    for target in own, tmp_path, files_of(tmp_path / "saved")[0]:
        with pytest.raises(sw.CheckpointError, match="exists, and is no export"):
            checkpoint.export(target)
    assert own.read_text() == "someone's weights"
    own.rename(tmp_path / ".partial-export-0")
    with open(tmp_path / ".partial-export-1", "w") as live:
        print("rows", file=live, flush=True)
        fcntl.flock(live, fcntl.LOCK_EX)
        assert checkpoint.export(tmp_path) == checkpoint.export(tmp_path) == own
    assert sorted(os.listdir(tmp_path)) == [".partial-export-1", own.name, "saved"]


def test_blocks_that_take_several_reads_load_whole_and_are_checked_to_their_ends(tmp_path):
    tables = (Table("t", 300_000, 64, SGD),)  # Its 256 blocks have 300 kB each.
    job, other = Job("table_wise", tables, "meta"), Job("row_wise", tables, "meta")
    job.save(tmp_path)
    other.load(tmp_path)
    assert torch.equal(*(each.model.local_tiles("t")[0].weight for each in (job, other)))
    flip(files_of(tmp_path)[0], 290_000)
    with pytest.raises(sw.CheckpointError, match="fail their checksum") as caught:
        other.load(tmp_path)
    assert "partly" not in str(caught.value)
