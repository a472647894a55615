"""Both state dicts go through `torch.distributed.checkpoint`, across layouts and world sizes."""

import threading
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardwright as sw
from support.batches import random_batch
from support.layouts import LAYOUTS, on_every_layout, plan_for
from support.models import shard, unsharded
from support.tables import EVERY_KIND, ROW_WISE_ADAGRAD, SGD, Table, altered
from support.twins import Twins, assert_close, assert_equal, curved_loss, refused, snapshot


def blank(layout, tables=EVERY_KIND):
    return shard(unsharded(tables, "meta"), plan_for(tables, layout))


def trained(layout, tables=EVERY_KIND):
    twins = Twins(layout, tables)
    twins.step()
    return twins.model


def stateful(model):
    return {"model": model, "tables": model.fused_optimizer}


@pytest.mark.ranks(2)
@on_every_layout
def test_across_layouts(layout, tmp_path):
    """Some tables are not on rank 0 at all, and replicated ones load as sharded."""
    source = trained(layout)
    source.fused_optimizer.param_groups[1]["lr"] = 0.125
    expected = snapshot(source)
    dcp.save(stateful(source), checkpoint_id=tmp_path)
    for target in ("row_wise", "data_parallel", "mixed_devices", 11):
        model = blank(target)
        dcp.load(stateful(model), checkpoint_id=tmp_path)
        assert_equal(snapshot(model), expected)
        assert model.fused_optimizer.param_groups[1]["lr"] == 0.125
    module = unsharded(EVERY_KIND)
    dcp.load({"model": module}, checkpoint_id=tmp_path)
    assert_equal(module.state_dict(), expected["weights"])


@pytest.mark.ranks(2)
def test_what_the_unsharded_module_saved(tmp_path):
    module, model = unsharded(EVERY_KIND), blank("mixed")
    dcp.save(module.state_dict(), checkpoint_id=tmp_path)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_equal(model.full_state_dict(), module.state_dict())


@pytest.mark.ranks(3)
def test_optimizer_state_has_the_same_names_and_shapes_under_every_layout(tmp_path):
    expected = {}
    for table in EVERY_KIND:
        whole = (table.rows, table.width)
        shapes = {
            "SGD": {},
            "Adagrad": {"sum": whole},
            "RowWiseAdagrad": {"sum": (table.rows,)},
            "Adam": {"exp_avg": whole, "exp_avg_sq": whole},
        }[table.optimizer.name] | {"step": ()}
        expected |= {f"state.{table.key}.{name}": shape for name, shape in shapes.items()}
    for layout in LAYOUTS:
        dcp.save(blank(layout).fused_optimizer.state_dict(), checkpoint_id=tmp_path / layout)
        saved = dcp.FileSystemReader(tmp_path / layout).read_metadata().state_dict_metadata
        found = {key: entry.size for key, entry in saved.items() if key.startswith("state.")}
        assert found == expected, layout


@pytest.mark.ranks(1, 2)
def test_per_row_state_of_tiles_that_are_cut_into_unlike_blocks(tmp_path):
    tables = (Table("long", 200, 7, ROW_WISE_ADAGRAD),)
    with mock.patch("shardwright._sharded.torch_strip.BLOCK_BYTES", 128):
        source, model = trained("mixed_devices", tables), blank("mixed_devices", tables)
        dcp.save(stateful(source), checkpoint_id=tmp_path)
        dcp.load(stateful(model), checkpoint_id=tmp_path)
    assert_equal(snapshot(model), snapshot(source))


class Job:
    """The recipe of the docs."""

    def __init__(self, layout):
        self.model = blank(layout)
        self.dense = torch.optim.Adam(self.model.parameters(), lr=0.01, eps=1e-3)

    def state_dict(self):
        weights, dense = get_state_dict(self.model, self.dense)
        return {"model": weights, "dense": dense, "tables": self.model.fused_optimizer.state_dict()}

    def load_state_dict(self, state):
        model = self.model
        set_state_dict(
            model, self.dense, model_state_dict=state["model"], optim_state_dict=state["dense"]
        )
        model.fused_optimizer.load_state_dict(state["tables"])

    def step(self, seed):
        # Every rank has the same batch, so the mean of their losses is that of any world.
        curved_loss(self.model(random_batch(EVERY_KIND, 5, seed, torch.int64))).backward()
        self.dense.step()
        self.dense.zero_grad()
        return snapshot(self.model)


def save_and_go_on(layout, path):
    job = Job(layout)
    saved = job.step(0)
    dcp.save({"job": job}, checkpoint_id=path)
    return saved, job.step(1)


def resume(layout, path):
    job = Job(layout)
    dcp.load({"job": job}, checkpoint_id=path)
    return snapshot(job.model), job.step(1)


def test_a_job_resumes_on_another_number_of_ranks(pool, tmp_path):
    # In this order, each change of world serves both a load and a save.
    for before, after in pairwise([1, 3, 2, 4, 1]):
        path = tmp_path / str(before)
        saved, expected = pool.run(before, save_and_go_on, before, path)[0]
        for loaded, then in pool.run(after, resume, 10 + after, path):
            assert_equal(loaded, saved)
            assert_close(then, expected)


class WaitingWriter(dcp.FileSystemWriter):
    def __init__(self, path):
        super().__init__(path)
        self.may_write = threading.Event()

    def write_data(self, *arguments):
        assert self.may_write.wait(60)
        return super().write_data(*arguments)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stager", ["writer's", "default", "shared"])
def test_async_save_keeps_the_state_of_its_call(stager, tmp_path):
    twins, model = Twins("mixed_devices"), blank("row_wise")
    twins.step()
    expected, writer, group = snapshot(twins.model), WaitingWriter(tmp_path), dist.new_group()
    options = StagingOptions(False, stager == "shared", False, False)
    saving = dcp.async_save(
        stateful(twins.model),
        storage_writer=writer,
        process_group=group,
        async_stager=None if stager == "writer's" else DefaultStager(options),
    )
    twins.step()
    twins.reshard("column_wise")
    writer.may_write.set()
    saving.result()
    dcp.load(stateful(model), checkpoint_id=tmp_path)
    assert_equal(snapshot(model), expected)


@pytest.mark.ranks(2)
def test_in_the_middle_of_a_gradual_move(tmp_path):
    twins, model = Twins("row_wise"), blank("table_wise")
    move = twins.model.begin_reshard(plan_for(EVERY_KIND, "column_wise"), bytes_per_step=1000)
    twins.step()
    assert 0 < move.progress < 1
    dcp.save(stateful(twins.model), checkpoint_id=tmp_path)
    dcp.load(stateful(model), checkpoint_id=tmp_path)
    assert_equal(snapshot(model), snapshot(twins.model))


@pytest.mark.ranks(2)
def test_the_state_of_another_optimizer_is_refused(tmp_path):
    dcp.save({"tables": trained("row_wise").fused_optimizer}, checkpoint_id=tmp_path)
    model = blank("row_wise", altered(EVERY_KIND, optimizer=SGD))
    with refused(model, sw.ShardwrightError, "user.*sgd.*rowwise_adagrad"):
        dcp.load({"tables": model.fused_optimizer}, checkpoint_id=tmp_path)


@pytest.mark.ranks(2)
def test_pytorchs_helpers_are_told_how_to_save_the_fused_optimizer():
    twins = Twins("row_wise")
    model, optimizer = twins.model, twins.model.fused_optimizer
    state = {"model_state_dict": model.state_dict(), "optim_state_dict": optimizer.state_dict()}
    with refused(model, sw.ShardwrightError, r"fused_optimizer\.state_dict\(\)"):
        get_state_dict(model, optimizer)
    with refused(model, sw.ShardwrightError, r"fused_optimizer\.state_dict\(\)"):
        set_state_dict(model, optimizer, **state)
    optimizer.zero_grad()
    twins.train(1)
