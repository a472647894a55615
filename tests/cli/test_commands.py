"""`shardwright train` and `shardwright demo`, end to end."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from cli.running import DATA, ON_LOOPBACK, needs_data, shardwright, train
from shardwright._cli.demo import compare
from shardwright._cli.failure import RunError
from shardwright._cli.job import Result

CALIBRATION = Path(__file__).parents[1] / "formats" / "calibration-v1.json"


@pytest.fixture(scope="module")
def small_run(clicks):
    # An epoch's last batch is a single row, which leaves the other workers with none.
    return [clicks, "--label=clicked", "--batch-size=45", "--epochs=3"]


@pytest.fixture(scope="module")
def alone(small_run):
    return train(*small_run, "--workers=1")[0]


def test_it_learns(alone):
    assert alone.keys() == {"rows", "steps", "loss", "auc", "reshards"}
    assert (alone["rows"], alone["steps"], alone["reshards"]) == (451, 30, [])
    assert alone["auc"] > 0.8


def test_the_names_of_the_columns_do_not_change_the_result(small_run, alone, clicks, tmp_path):
    (tmp_path / "rows").write_text(clicks.read_text().partition("\n")[2])
    assert train(tmp_path / "rows", *small_run[1:], "--label=6", "--workers=1")[0] == alone


def test_workers_and_layouts_do_not_change_the_result(small_run, alone, plan_file):
    layouts = {
        30: "table_wise",
        0: "column_wise",  # From whatever the planner chose.
        2: "data_parallel",
        5: "row_wise",
        10: "column_wise",
        20: plan_file(),
    }
    flags = [f"--reshard={step}:{layout}" for step, layout in layouts.items()]
    result, log = train(*small_run, "--workers=3", *flags)
    assert result["loss"] == pytest.approx(alone["loss"], abs=1e-5)
    assert [reshard["step"] for reshard in result["reshards"]] == sorted(layouts)
    # Leaving a replicated layout moves nothing, as each rank has all of the rows.
    assert [r["bytes_moved"] > 0 for r in result["reshards"][1:]] == [True, False, True, True, True]
    assert log.count("Before:") == log.count("After:") == 6


def test_auto_leaves_a_poor_layout_and_keeps_a_good_one(small_run, alone, tmp_path, monkeypatch):
    # The tables are so small that a step's fixed costs would hide any gain.
    calibration = json.loads(CALIBRATION.read_text())
    calibration["nanoseconds"] |= {"step": 0, "peer": 0}
    (tmp_path / "costs.json").write_text(json.dumps(calibration))
    monkeypatch.setenv("SHARDWRIGHT_CALIBRATION", str(tmp_path / "costs.json"))
    flags = ["--reshard=0:column_wise", "--reshard=15:auto", "--reshard=25:auto"]
    result, log = train(*small_run, *flags)
    assert result["loss"] == pytest.approx(alone["loss"], abs=1e-5)
    assert [r["bytes_moved"] > 0 for r in result["reshards"][1:]] == [True, False]
    assert "After step 25, the planner kept the plan" in log


def test_a_plan_with_a_gap_is_refused_before_training(small_run, plan_file):
    done = shardwright("train", *small_run, f"--reshard=30:{plan_file(rows=19)}", code=2)
    [line] = done.stderr.splitlines()
    assert "plan.json" in line
    assert "gap" in line


def test_spawned_workers_read_the_rows_too(small_run, alone):
    """Off Linux, workers are not forked."""
    script = "from shardwright._cli import launch, main; launch._START_METHOD = 'spawn'; main()"
    command = [sys.executable, "-c", script, "train", *small_run, "--workers=1", "--json"]
    done = subprocess.run(command, capture_output=True, timeout=240, check=True)
    assert json.loads(done.stdout)["loss"] == pytest.approx(alone["loss"], abs=1e-6)


def test_under_torchrun(small_run, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    result, log = train(*small_run, "--reshard=5:row_wise", launcher=torchrun)
    assert result["loss"] == pytest.approx(alone["loss"], abs=1e-5)
    assert log.count("on 2 workers") == 1


def set_variables(variables):
    os.environ.update(variables)


def test_workers_that_read_different_files_are_refused(small_run, clicks, tmp_path):
    (tmp_path / "stale").write_text(clicks.read_text().replace(",1\n", ",0\n", 1))
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}

    def worker(rank, file):
        variables = place | ON_LOOPBACK | {"WORLD_SIZE": "2", "RANK": str(rank)}
        prepare = partial(set_variables, variables)
        return shardwright("train", file, *small_run[1:], prepare=prepare, code=2).stderr

    with ThreadPoolExecutor() as threads:
        for log in threads.map(worker, range(2), [clicks, tmp_path / "stale"]):
            assert "workers 0 and 1 differ in the bytes of their files" in log


@needs_data
def test_movietweetings():
    csv, parquet = (
        DATA / "movietweetings" / f"movietweetings-100k.{suffix}"
        for suffix in ("csv.gz", "parquet")
    )
    flags = ["--label=liked", "--ignore=rating"]
    reshards = ["--reshard=20:column_wise", "--reshard=40:row_wise"]
    resharded, _ = train(csv, *flags, "--workers=2", *reshards)
    steady, _ = train(parquet, *flags, "--workers=1")
    assert resharded["auc"] >= 0.76
    assert steady["loss"] == pytest.approx(0.57489413, abs=1e-5)
    assert resharded["loss"] == pytest.approx(steady["loss"], abs=1e-3)
    assert [(r["step"], r["bytes_moved"] > 0) for r in resharded["reshards"]] == [
        (20, True),
        (40, True),
    ]


@needs_data
def test_a_rare_label_that_is_absent_from_the_held_out_rows():
    result, log = train(DATA / "as-saved" / "obd_men.csv", "--label=click")
    assert result["auc"] is None
    assert result["loss"] < 0.02
    assert "all held-out rows have the same label" in log


@needs_data
def test_a_file_with_no_header_and_a_rule_for_its_label():
    result, log = train(DATA / "as-saved" / "movietweetings_ratings.dat", "--label=3>=8")
    assert result["rows"] == 10_000
    assert result["auc"] > 0.6
    assert re.findall(r"column \d\S*  +(\w+)", log) == ["id", "id", "time", "label"]


def test_demo():
    out = shardwright("demo").stdout
    for part in ("generated", "on 2 workers", "resharded to column_wise", "The losses match"):
        assert part in out


@pytest.mark.parametrize(
    "change", [{"loss": 0.501}, {"step_losses": [0.7, 0.601]}, {"loss": float("nan")}]
)
def test_demo_fails_when_the_losses_differ(change):
    steady = Result(loss=0.5, auc=0.8, step_losses=[0.7, 0.6], reshards=[])
    with pytest.raises(RunError, match="do not match"):
        compare(replace(steady, **change), steady)
