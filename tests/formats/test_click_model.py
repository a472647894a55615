"""The files beside this one are what users have on disk. Never edit one: add the next version.

click-model-v1 is step 4 of `shardwright train click-model-v1.csv FLAGS` on 2 workers.
"""

import shutil
from pathlib import Path

import pytest

from cli.running import train
from shardwright._cli import predict
from shardwright._cli.arguments import parse_arguments
from shardwright._cli.data.columns import IdColumn, NumberColumn, TimeColumn, UnusedColumn
from shardwright._cli.data.labels import Label
from shardwright._cli.data.notation import Notation
from shardwright._cli.data.schema import Schema
from shardwright._cli.saved_model import read_saved_model

MODEL = Path(__file__).parent / "click-model-v1"
ROWS = MODEL.with_suffix(".csv")
FLAGS = ["--label=stars>=4", "--batch-size=5", "--epochs=1", "--reshard=2:row_wise"]


def test_version_1_opens():
    schema, _, progress = read_saved_model(MODEL)
    columns = [
        IdColumn("tags", ["Köln", "007"], True, "|"),
        NumberColumn("price", [1.5, 20], [-0.5, 0.5], "€"),
        TimeColumn("day", 1706659200, 1706745600, None),
        UnusedColumn("shop", "constant"),
    ]
    assert schema == Schema(columns, Label("stars", ">=", "4"), 1, True, Notation(",", "dmy"))
    assert (progress.step, [reshard.step for reshard in progress.reshards]) == (4, [2])


def test_version_1_scores_as_it_did(capsys):
    predict.run(parse_arguments(["predict", str(MODEL), str(ROWS)]))
    scores = capsys.readouterr().out.split()[1:3]
    assert list(map(float, scores)) == pytest.approx([0.54367507, 0.3985787], abs=1e-6)


def test_version_1_resumes(tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model")
    result, _ = train(ROWS, *FLAGS, "--epochs=2", f"--out={model}", "--resume", "--workers=1")
    assert result["resumed_from"] == 4
    assert result["loss"] == pytest.approx(0.4816434, abs=1e-6)  # That of an unbroken run.
