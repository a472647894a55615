import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from shardwright import _core
from support.checkpoints import TABLES, Job, assert_same_state, files_of, on_rank_zero, tensors_of
from support.layouts import on_every_layout, plan_for
from support.models import shard, unsharded
from support.tables import ADAGRAD, Table
from support.twins import assert_close, assert_equal
from support.world import rank, world_size

WORLDS = (1, 2, 3, 4)


def train_and_save(folder):
    job = Job(10 + world_size()).train(range(3))
    job.save(folder / str(world_size()), extra={"step": 3})
    return job.state(), job.train(range(3, 6)).state()


def resume_each(folder, expected):
    for saved_by, (at_save, at_end) in expected.items():
        job = Job(10 * saved_by + world_size(), device="meta")
        assert job.load(folder / str(saved_by)) == {"step": 3}
        assert_same_state(job.state(), at_save)
        found, wanted = job.train(range(3, 6)).state()[0], at_end[0]
        # Another order of additions may round an fp16 weight the other way.
        half = TABLES[-1].key
        assert_close(found["weights"].pop(half), wanted["weights"].pop(half), 1e-3)
        assert_close(found, wanted)


def test_any_number_of_ranks_resumes_what_any_number_saved(pool, tmp_path):
    expected = {world: pool.run(world, train_and_save, tmp_path)[0] for world in WORLDS}
    for world in reversed(WORLDS):
        pool.run(world, resume_each, tmp_path, expected)


@pytest.mark.ranks(3)
@on_every_layout
def test_a_resumed_run_keeps_every_bit_under_the_same_plan(layout, tmp_path):
    unbroken, resumed = Job(layout).train(range(2)), Job(layout, device="meta")
    unbroken.save(tmp_path)
    assert resumed.load(tmp_path) is None
    assert_same_state(resumed.train(range(2, 4)).state(), unbroken.train(range(2, 4)).state())


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("wait", [True, False])
def test_a_save_and_a_load_work_in_the_middle_of_a_gradual_move(wait, tmp_path):
    job, other = Job("row_wise"), Job("table_wise")
    moves = [
        each.model.begin_reshard(plan_for(TABLES, "column_wise"), bytes_per_step=1500)
        for each in (job, other)
    ]
    before = job.train(range(2)).state()
    other.train([7])
    assert all(0 < move.progress < 1 for move in moves)
    job.save(tmp_path, wait=wait)
    job.train(range(2, 4))
    other.load(tmp_path)
    assert_same_state(other.state(), before)
    moves[1].finish()
    assert_same_state(other.state(), before)


@pytest.mark.ranks(1, 2)
def test_a_save_in_the_background_holds_the_state_at_its_call(tmp_path):
    job, extra = Job("mixed_devices").train([0]), {"seen": torch.zeros(3)}
    before, future = job.state(), job.save(tmp_path, extra=extra, wait=False)
    assert not future.cancel()
    extra["seen"] += 1
    job.train(range(1, 4))
    assert future.result(30) is None
    assert_equal(job.load(tmp_path), {"seen": torch.zeros(3)})
    assert_same_state(job.state(), before)


@pytest.mark.ranks(2)
def test_saves_in_a_row_leave_only_the_last_and_spare_other_files(tmp_path):
    on_rank_zero(lambda: (tmp_path / "save-mine").mkdir())
    job = Job("row_wise")
    for step in range(4):
        job.train([step]).save(tmp_path, extra=step, wait=step % 2 == 0)
    assert job.load(tmp_path) == 3
    kept = {"manifest.json", ".lock", "save-mine", files_of(tmp_path)[0].parent.name}
    assert set(os.listdir(tmp_path)) == kept


@pytest.mark.ranks(3)
@on_every_layout
def test_each_value_is_written_once_by_a_rank_that_holds_it(layout, tmp_path):
    job = Job(layout).train([0])
    job.save(tmp_path)
    state, files = job.state()[0], tensors_of(tmp_path)
    for table in TABLES:
        whole = [state["weights"][table.key], *state["state"][table.key].values()]
        saved = [t for file in files for name, t in file.items() if name.startswith(table.key)]
        assert sum(t.numel() for t in saved) == sum(t.numel() for t in whole if t.ndim)
        own = [t for name, t in files[rank()].items() if name.split("[")[0] == table.key]
        tiles = [tile.weight for tile in job.model.local_tiles(table.name)]
        assert all(any(torch.equal(tensor, tile) for tile in tiles) for tensor in own)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("saved", [sw.table_wise(1), sw.data_parallel()], ids=repr)
def test_case_16_a_table_that_rank_0_lacks_or_all_have_loads_whole(saved, tmp_path):
    tables = (Table("item", 10, 4, ADAGRAD),)
    job = Job({"item": saved}, tables).train([0])
    job.save(tmp_path)
    for layout in ("row_wise", "column_wise", "data_parallel"):
        other = Job(layout, tables, device="meta")
        other.load(tmp_path)
        assert_same_state(other.state(), job.state())


@pytest.mark.ranks(3)
@on_every_layout
def test_case_15_optimizer_state_has_the_same_names_and_shapes_under_any_layout(layout, tmp_path):
    Job(layout).train([0]).save(tmp_path)
    other = Job("table_wise", device="meta")
    other.load(tmp_path)
    state = other.model.full_optimizer_state_dict()
    shapes = {t.name: {k: tuple(v.shape) for k, v in state[t.key].items()} for t in TABLES}
    assert shapes["user"] == {"step": (), "sum": (23,)}
    assert shapes["word"] == {"step": (), "sum": (17, 8)}
    assert shapes["tag"] == {"step": (), "exp_avg": (11, 6), "exp_avg_sq": (11, 6)}


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="needs Linux's I/O counts")
@pytest.mark.ranks(4)
def test_a_rank_reads_only_the_blocks_of_its_own_rows(tmp_path):
    tables, table_bytes = (Table("item", 50_000, 24),), 50_000 * 24 * 4
    job = Job({"item": sw.row_wise(ranks=[2, 0, 1])}, tables)
    job.save(tmp_path)
    other = Job("row_wise", tables, device="meta")
    other.load(tmp_path)  # Imports what it needs.
    before = bytes_read()
    other.load(tmp_path)
    # Once to check it, and once to keep it.
    assert 2 * table_bytes / 4 <= bytes_read() - before < 2.4 * table_bytes / 4
    assert_same_state(other.state(), job.state())


def test_extra_comes_back_as_it_was(tmp_path):
    tensors = [torch.arange(6).reshape(2, 3).T, torch.tensor(True), torch.empty(0, 3)]
    tensors += [torch.ones(2, dtype=torch.bfloat16), torch.get_rng_state(), torch.ones(4)[::4]]
    plain = {
        "$tuple": [1, (2.5, None), 10**30, -math.inf, '"checksum":"é\ud800'],
        "milestones": {3: 1, (1, "a"): {}},
        "numpy": np.float32(0.5),
    }
    job = Job("table_wise")
    job.save(tmp_path, extra={**plain, "tensors": tensors})
    found = job.load(tmp_path)
    assert_equal(found.pop("tensors"), tensors)
    assert found == plain


def test_a_scheduler_resumes_through_extra(tmp_path):
    def start():
        job = Job("table_wise")
        return job, torch.optim.lr_scheduler.MultiStepLR(job.model.fused_optimizer, [1, 3], 0.5)

    (job, schedule), (resumed, resumed_schedule) = start(), start()
    schedule.step()
    job.save(tmp_path, extra=schedule.state_dict())
    resumed_schedule.load_state_dict(resumed.load(tmp_path))
    for _ in range(2):
        resumed_schedule.step()
    assert resumed.model.fused_optimizer.param_groups[0]["lr"] == 0.05 / 4
    # Within a SequentialLR, it calls a method that only a Counter has.
    assert sorted(resumed_schedule.milestones.elements()) == [1, 3]


@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_job_may_resume_with_or_without_torch_compile(compiled_first, tmp_path):
    def start(compiled):
        inner = unsharded(TABLES)
        inner = torch.compile(inner, backend="eager") if compiled else inner
        model = shard(torch.nn.Sequential(inner))
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), (resumed, resumed_optimizer) = map(
        start, (compiled_first, not compiled_first)
    )
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    sw.save(model, tmp_path, optimizer=optimizer)
    sw.load(resumed, tmp_path, optimizer=resumed_optimizer)
    assert_equal(list(resumed.parameters()), list(model.parameters()))
    assert_equal(resumed_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    assert "_orig_mod" not in (tmp_path / "manifest.json").read_text()


def test_an_optimizer_keeps_the_names_of_its_own_parameters(tmp_path):
    model = shard(torch.nn.Sequential(unsharded(TABLES), torch.nn.Linear(2, 2)))
    named = list(model.named_parameters())
    sw.save(model, tmp_path, optimizer=torch.optim.Adam(named))
    sw.load(model, tmp_path, optimizer=(backwards := torch.optim.Adam(named[::-1])))
    assert backwards.param_groups[0]["param_names"] == [name for name, _ in named[::-1]]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("out", ["tables.safetensors", "new/folder"])
def test_an_export_is_a_plain_file_that_the_unsharded_module_loads(out, tmp_path):
    job, out = Job("mixed_devices").train(range(2)), tmp_path / out
    job.save(tmp_path / "saved", extra={"step": 2})
    on_rank_zero(lambda: _core.Checkpoint(tmp_path / "saved").export(out))
    plain = unsharded(TABLES)
    plain.load_state_dict(load_file(out if out.suffix else out / "model.safetensors"))
    assert_equal(plain.state_dict(), job.model.full_state_dict())

    other = Job("column_wise", device="meta")
    untouched = other.model.full_optimizer_state_dict()
    assert sw.load(other.model, out) == {"step": 2}
    assert_equal(other.model.full_state_dict(), plain.state_dict())
    assert_equal(other.model.full_optimizer_state_dict(), untouched)
