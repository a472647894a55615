"""The `ssd` store's folder, files and disk space. Every layout's tests cover what it computes."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch

import shardwright as sw
from support.files import files_limited_to
from support.models import shard, unsharded
from support.tables import ADAM, Table
from support.twins import Twins, raises_on_all_ranks, refused
from support.world import is_last_rank, rank

MIB = 1 << 20
SMALL = [Table("t", 10, 4, ADAM)]
ON_SSD = {"t": sw.row_wise(devices="ssd")}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def table_of(name, mebibytes):
    return Table(name, mebibytes * MIB // 256, 64)


def open_files(folder):
    """The status of each file in a folder that this process has open."""
    files = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().is_relative_to(folder):
                files.append(link.stat())
    return files


def mebibytes_on_disk(folder):
    return sum(status.st_blocks * 512 for status in open_files(folder)) // MIB


def free_mebibytes(folder):
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize // MIB


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 8 MiB."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.ranks(2)
def test_a_folder_that_cannot_be_used_on_one_rank(tmp_path):
    (tmp_path / "file").touch()
    causes = {
        tmp_path / "missing": "missing.*No such file",
        tmp_path / "file": "file.*Not a directory",
        "": "ssd_dir=''",
        7: "ssd_dir=7",
        None: '"t".*"ssd".*Pass ssd_dir',
    }
    if sys.platform == "linux":
        causes["/proc"] = "can be written to"  # Not even by root.
    module = unsharded(SMALL)
    for folder, cause in causes.items():
        with raises_on_all_ranks(sw.PlanError, "rank 1", cause):
            shard(module, ON_SSD, ssd_dir=folder if is_last_rank() else tmp_path)
    assert isinstance(module.bags.embedding_bags["t"].weight, torch.nn.Parameter)


@pytest.mark.ranks(2)
def test_only_a_rank_with_ssd_tiles_needs_a_folder(tmp_path):
    folder = None if is_last_rank() else tmp_path
    twins = Twins({"t": sw.row_wise(devices=["ssd", "cpu"])}, SMALL, ssd_dir=folder)
    with refused(twins.model, sw.PlanError, "rank 1", "Pass ssd_dir"):
        twins.reshard(ON_SSD)
    twins.train()


def test_a_relative_folder_is_still_found_after_a_change_of_directory(tmp_path, monkeypatch):
    (tmp_path / "rows").mkdir()
    monkeypatch.chdir(tmp_path)
    twins = Twins("row_wise", SMALL, ssd_dir="rows")
    monkeypatch.chdir("/")
    twins.reshard(ON_SSD)
    twins.train()


@pytest.mark.ranks(2)
def test_two_models_share_a_folder_and_put_no_name_in_it(tmp_path):
    first, second = (Twins(ON_SSD, SMALL, ssd_dir=tmp_path) for _ in range(2))
    first.train()
    second.train(1)
    assert not os.listdir(tmp_path)
    del second
    gc.collect()
    first.train()


@on_linux
def test_space_follows_the_rows_that_are_held_or_viewed(tmp_path):
    table = table_of("t", 12)
    model = shard(unsharded([table]), {"t": sw.table_wise(0, "ssd")}, ssd_dir=tmp_path)
    assert mebibytes_on_disk(tmp_path) == 12
    thirds = sw.row_wise(ranks=[0, 0, 0], devices=["cpu", "ssd", "cpu"])
    model.reshard({"t": thirds}, max_extra_bytes=MIB)
    assert mebibytes_on_disk(tmp_path) == 4

    view = model.local_tiles("t")[1].weight
    model.reshard({"t": sw.column_wise([0, 0], devices="ssd")})
    assert mebibytes_on_disk(tmp_path) == 4 + 12
    assert torch.equal(view, table.weight().chunk(3)[1])
    del view
    assert mebibytes_on_disk(tmp_path) == 12
    # Longer than the parts in which the store copies.
    model.reshard({"t": sw.table_wise(0, "ssd")})
    model.load_state_dict({table.key: -table.weight()}, strict=False)
    assert torch.equal(model.full_state_dict()[table.key], -table.weight())
    del model
    gc.collect()
    assert not open_files(tmp_path)


@on_linux
def test_many_tables_take_one_file(tmp_path):
    tables = [Table(f"t{index}", 3, 2, ADAM) for index in range(20)]
    twins = Twins({t.name: sw.table_wise(0, "ssd") for t in tables}, tables, ssd_dir=tmp_path)
    assert len(open_files(tmp_path)) == 1
    twins.train(1)


@pytest.mark.ranks(2)
def test_rows_on_ssd_need_no_free_memory(tmp_path):
    os.environ["SHARDWRIGHT_FREE_MEMORY"] = str(MIB)
    model = shard(unsharded([table_of("t", 4)], "meta"), ON_SSD, ssd_dir=tmp_path)
    moved = model.reshard({"t": sw.table_wise(0)}, max_extra_bytes=MIB)
    assert moved.bytes_moved == 2 * MIB
    with refused(model, sw.ReshardError, "not enough memory"):
        model.reshard({"t": sw.table_wise(0, "cpu")}, max_extra_bytes=MIB)


@pytest.mark.ranks(2)
def test_a_full_disk_counts_every_rank_and_the_whole_move(small_disk):
    tables = [table_of("t", 6), table_of("u", 4)]
    both = {"t": sw.row_wise(devices="ssd"), "u": sw.row_wise(devices="ssd")}
    with raises_on_all_ranks(sw.PlanError, r"disk space.*\[0, 1\] need 10\.0 MiB.*8\.0 MiB free"):
        shard(unsharded(tables), both, ssd_dir=small_disk)
    twins = Twins(ON_SSD | {"u": sw.row_wise()}, tables, ssd_dir=small_disk)
    for budget in (None, MIB // 2):
        with refused(twins.model, sw.ReshardError, "disk space", "plan has not changed"):
            twins.model.reshard(both, max_extra_bytes=budget)

    swapped = {"t": sw.row_wise(ranks=[1, 0])}
    with refused(twins.model, sw.ReshardError, "disk space.*max_extra_bytes"):
        twins.model.reshard(swapped)
    twins.model.reshard(swapped, max_extra_bytes=MIB // 2)
    twins.train(1)


def test_training_goes_on_when_something_else_fills_the_disk(small_disk):
    twins = Twins({"t": sw.table_wise(0, "ssd")}, [Table("t", 4000, 50, ADAM)], ssd_dir=small_disk)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "other").write_bytes(bytes(8 * MIB))
    twins.train()


@on_linux
@pytest.mark.ranks(2)
def test_space_that_is_refused_part_way_is_given_back(tmp_path):
    # The limit lets the weights in, and not the optimizer's state.
    tables = [Table("t", 2 * MIB // 256, 64, ADAM)]
    limited = lambda: files_limited_to(3 * MIB) if rank() == 1 else nullcontext()  # noqa: E731
    cause = 'rank 1.*"t" got no disk space in ssd_dir.*File too large'
    with raises_on_all_ranks(sw.PlanError, cause), limited():
        shard(unsharded(tables), ON_SSD, ssd_dir=tmp_path)
    twins = Twins("row_wise", tables, ssd_dir=tmp_path)
    with refused(twins.model, sw.ReshardError, cause, "plan has not changed"), limited():
        twins.reshard(ON_SSD)
    assert not open_files(tmp_path)
    twins.reshard(ON_SSD)
    twins.train(1)


def _hold_a_table(folder, pipe):
    model = shard(unsharded([table_of("t", 6)], "meta"), ON_SSD, ssd_dir=folder)
    pipe.send(len(model.local_tiles("t")))
    pipe.recv()


def test_a_killed_job_leaves_no_file_and_no_space_taken(small_disk):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    job = context.Process(target=_single_threaded, args=(_hold_a_table, small_disk, theirs))
    job.start()
    try:
        assert ours.poll(60) and ours.recv() == 1
        assert free_mebibytes(small_disk) == 2
    finally:
        job.kill()
        job.join()
    assert (os.listdir(small_disk), free_mebibytes(small_disk)) == ([], 8)


def _single_threaded(function, *args):
    torch.set_num_threads(1)  # A forked child has none of OpenMP's threads.
    function(*args)


@pytest.mark.parametrize("viewed", [False, True])
def test_a_forked_child_that_drops_the_model_leaves_its_parents_rows(viewed):
    twins = Twins(ON_SSD, SMALL)
    twins.step()
    views = twins.model.local_tiles("t") if viewed else []
    expected = [view.weight.tolist() for view in views]
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            found = [view.weight.tolist() for view in views]
            del twins, views
            gc.collect()
            os._exit(found != expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    twins.train()
