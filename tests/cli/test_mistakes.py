"""A user's mistake is one line and exit code 2, before any worker starts."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--label clickd", "Did you mean 'clicked'?"),
        ("--label 7", "--label '7' is not a column"),
        ("--label price>=cheap", "is not a rule"),
        ("--label price=>3", "is not a rule"),
        ("--label type>=3", "needs a number"),
        ("--column price=float", "is not COLUMN=id"),
        ("--column clicked=id", "--label or --ignore names too"),
        ("--column type=number", "where a number"),
        ("--encoding klingon", "not an encoding"),
        ("--encoding utf-16", "Pass the right --encoding"),
        ("--separator ;", "single cell, so check --separator"),
        ("--no-header", "columns go by number"),
        ("--resume", "--resume needs --out"),
        ("--save-every 5", "--save-every needs --out"),
        ("--label type", "a label is 0 or 1"),
        ("--ignore zzz", "--ignore 'zzz' is not a column"),
        ("--ignore clicked", "both the --label and a column to --ignore"),
        ("--holdout 0.99", "too few rows"),
        ("--holdout nan", "--holdout: 'nan'"),
        ("--workers 0", "--workers: '0'"),
        ("--workers 100000", "over the limit"),
        ("--batch-size -1", "--batch-size: '-1'"),
        ("--epochs 1.5", "--epochs: '1.5'"),
        ("--ou here", "unrecognized arguments: --ou"),
        ("--reshard row_wise", "STEP:LAYOUT"),
        ("--reshard x:row_wise", "STEP:LAYOUT"),
        ("--reshard 3:rowwise", "'rowwise' is not a layout"),
        ("--batch-size 100 --reshard 11:row_wise", "only 10 steps"),
    ],
)
def test_bad_flags(complaint, clicks, flags, cause):
    assert cause in complaint("train", clicks, "--label", "clicked", "--json", *flags.split())


def test_missing_arguments_and_files(complaint, clicks, tmp_path):
    assert "required" in complaint()
    assert "--label" in complaint("train", clicks)
    assert "No such file" in complaint("train", clicks.parent / "absent.csv", "--label", "x")
    assert "has no data files" in complaint("train", tmp_path, "--label", "x")
    assert "Not a directory" in complaint("train", clicks, "--label=clicked", f"--out={clicks}/m")


def test_bad_plan_files(complaint, clicks, plan_file):
    def about(path):
        return complaint("train", clicks, "--label=clicked", f"--reshard=1:{path}")

    assert "no table 'user'. The tables are user_id_deep, " in about(plan_file(table="user"))
    assert "not a plan's JSON" in about(clicks)
    assert "cannot read the plan file" in about(clicks.parent)


def test_workers_must_agree_with_torchrun(complaint, clicks, monkeypatch):
    world = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in world.items():
        monkeypatch.setenv(name, value)
    assert "torchrun started 3" in complaint("train", clicks, "--label", "clicked", "--workers", 2)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("--help", 0), ("train --help", 0), ("train {} --label clicked --reshard 999:row_wise", 2)],
)
def test_help_and_mistakes_do_not_import_pytorch(clicks, arguments, code):
    command = [sys.executable, "-X", "importtime", "-m", "shardwright"]
    command += [argument.format(clicks) for argument in arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == code
    assert "shardwright._cli" in imported
    assert "torch" not in imported
