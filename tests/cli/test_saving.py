"""`train --out` and `--resume`."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cli.running import ON_LOOPBACK, shardwright, train
from shardwright._cli import launch, saver

EXAMPLE = Path(__file__).parents[2] / "examples" / "killed_worker.py"

# The first attempt fails. In the second, rank 1 comes late.
LATE_AFTER_A_RESTART = """
import os, time, torch.distributed as dist
from shardwright._cli.launch import run_on_workers

is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
if not is_first and os.environ["RANK"] == "1":
    time.sleep(2)

def work():
    dist.barrier()
    if is_first:
        os._exit(1)

run_on_workers(work, 2)
"""


def die_after_the_first_save():
    """The workers are forked, and so inherit this."""
    save = saver.Saver.save

    def save_and_die(self, progress):
        save(self, progress)
        os.kill(os.getpid(), signal.SIGKILL)

    launch._START_METHOD, saver.Saver.save = "fork", save_and_die


def test_a_resumed_run_ends_where_an_unbroken_one_does(saved_run, plan_file, tmp_path):
    flags = [*saved_run.flags, f"--out={tmp_path / 'model'}", "--resume"]
    flags += [f"--reshard=5:{plan_file()}", "--reshard=13:auto", "--reshard=20:row_wise"]
    first = shardwright(
        "train", *flags, "--save-every=13", "--workers=3", prepare=die_after_the_first_save, code=1
    )
    assert "starts afresh" in first.stdout

    # The plan file names rank 1, which is gone.
    result, log = train(*flags, "--workers=1")
    assert result["resumed_from"] == 13
    assert result["loss"] == pytest.approx(saved_run.result["loss"], abs=1e-6)
    assert [reshard["step"] for reshard in result["reshards"]] == [5, 13, 20]
    assert re.findall(r"After step (\d+)", log) == ["20"]
    assert re.findall(r"Saved step (\d+)", log) == ["30"]
    assert "Leaving out --reshard 5:" in log


def test_more_epochs_on_more_workers_keep_the_layout(saved_run, tmp_path, command):
    flags = [*saved_run.flags, f"--out={tmp_path}", "--reshard=3:column_wise"]
    train(*flags, "--epochs=1", "--workers=1")
    result, _ = train(*flags, "--resume", "--workers=3")
    assert result["loss"] == pytest.approx(saved_run.result["loss"], abs=1e-6)
    assert re.search(r"user_id_deep .* columns 0:6 on rank 0, ", command("inspect", tmp_path)[1])


def test_a_finished_run_is_only_evaluated(saved_run):
    result, log = train(*saved_run.flags, f"--out={saved_run.model}", "--resume", "--workers=1")
    assert result["loss"] == pytest.approx(saved_run.result["loss"], abs=1e-6)
    assert result["resumed_from"] == 30
    assert "Saved" not in log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "already holds a checkpoint. Pass --resume"),
        ("--resume --seed=1", "had --seed 0, and this one has --seed 1"),
        ("--resume --epochs=2", "had --epochs 3, and this one has --epochs 2"),
        ("--resume --batch-size=46", "had --batch-size 45"),
        ("--resume --ignore=price", "had no --ignore, and this one has --ignore 'price'"),
        ("--resume --column=price=id", "had no --column"),
        ("--resume --holdout=0.2", "had --holdout 0.1"),
    ],
)
def test_a_checkpoint_is_not_lost_to_other_flags(saved_run, complaint, flags, cause):
    before = (saved_run.model / "manifest.json").read_bytes()
    assert cause in complaint("train", *saved_run.flags, f"--out={saved_run.model}", *flags.split())
    assert (saved_run.model / "manifest.json").read_bytes() == before


def test_a_changed_file_is_refused(saved_run, complaint, clicks, tmp_path):
    content = clicks.read_text()
    (tmp_path / "clicks.csv").write_text(content.replace(",1\n", ",0\n", 1))
    flags = [*saved_run.flags[1:], f"--out={saved_run.model}", "--resume"]
    assert "the data has changed" in complaint("train", tmp_path / "clicks.csv", *flags)


def test_an_export_is_not_trained_on_or_hidden(saved_run, command, complaint, tmp_path):
    command("export", saved_run.model, tmp_path)
    assert "holds an export" in complaint(
        "train", *saved_run.flags, f"--out={tmp_path}", "--resume"
    )


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def alter(path):
    content = path.read_bytes()
    header = 8 + int.from_bytes(content[:8], "little") if path.suffix == ".safetensors" else 90
    path.write_bytes(content[:header] + bytes(byte ^ 1 for byte in content[header:]))


@pytest.mark.parametrize("file", ["manifest.json", "*/rank-00000.*", "*/rank-00001.*"])
@pytest.mark.parametrize("damage", [cut, alter, Path.unlink])
def test_a_damaged_checkpoint_is_one_line(saved_run, complaint, clicks, tmp_path, file, damage):
    model = shutil.copytree(saved_run.model, tmp_path / "model")
    damage(path := next(model.glob(file)))
    assert path.name in complaint("inspect", model)
    assert path.name in complaint("predict", model, clicks)
    assert path.name in complaint("export", model, tmp_path / "out.safetensors")
    assert [each.name for each in tmp_path.iterdir()] == ["model"]
    # Only the workers read rank 1's file. With no manifest, the first save was never finished.
    if file != "*/rank-00001.*" and (file, damage) != ("manifest.json", Path.unlink):
        assert path.name in complaint("train", *saved_run.flags, f"--out={model}", "--resume")


def test_workers_report_a_damaged_checkpoint_in_one_line(saved_run, tmp_path):
    model = shutil.copytree(saved_run.model, tmp_path / "model")
    alter(next(model.glob("*/rank-00001.*")))
    done = shardwright("train", *saved_run.flags, f"--out={model}", "--resume", code=2)
    [line] = done.stderr.splitlines()
    assert "rank-00001" in line


def test_restarted_workers_do_not_call_the_dead(tmp_path):
    (tmp_path / "late.py").write_text(LATE_AFTER_A_RESTART)
    torchrun = "--standalone --local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=1"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *torchrun.split(),
        tmp_path / "late.py",
    ]
    subprocess.run(command, env=os.environ | ON_LOOPBACK, timeout=240, check=True)


def test_torchrun_restarts_a_job_that_lost_a_worker(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLE],
        env=os.environ | ON_LOOPBACK,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    story = r"starts afresh.*Killing.*Resuming from step [1-9].*(Held-out loss \S+ AUC \S+)"
    runpy.run_path(str(EXAMPLE))["write_clicks"](tmp_path / "clicks.csv")
    _, unbroken = train(tmp_path / "clicks.csv", "--label=clicked", "--workers=1")
    assert re.search(story, done.stdout, re.DOTALL)[1] in unbroken
