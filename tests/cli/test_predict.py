"""`predict`, `inspect` and `export`."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch

import shardwright as sw
from shardwright._cli.data import delimited


@pytest.fixture
def predict(command, saved_run, tmp_path):
    def run(text, *flags, model=saved_run.model):
        (tmp_path / "rows").write_bytes(text.encode())
        code, out, err = command("predict", model, tmp_path / "rows", *flags)
        assert code == 0, err
        return list(csv.DictReader(io.StringIO(out))), err

    return run


@pytest.fixture
def scores(predict):
    return lambda *given, **model: [float(row["score"]) for row in predict(*given, **model)[0]]


@pytest.fixture
def frame(clicks):
    return pl.read_csv(clicks, infer_schema=False)


def test_the_scores_give_the_loss_that_training_reported(scores, saved_run, frame, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS_PER_COLUMN", 1)
    monkeypatch.setattr("shardwright._cli.batches._EVALUATION_BATCH_SIZE", 100)
    chances = np.array(scores(frame.write_csv()))
    assert len(chances) == 451
    likelihoods = np.where(frame["clicked"] == "1", chances, 1 - chances)[-45:]
    assert -np.log(likelihoods).mean() == pytest.approx(saved_run.result["loss"], abs=1e-6)


FORMS = {
    "no label": lambda f: f.drop("clicked").write_csv(),
    "no header": lambda f: f.write_csv(include_header=False, separator="\t"),
    "neither": lambda f: f.drop("clicked").write_csv(include_header=False),
    "other order": lambda f: f.select(f.columns[::-1]).with_columns(more=1).write_csv(),
    "other names": lambda f: f.rename(lambda name: name.replace(".", " ").title()).write_csv(),
    "decimal commas": lambda f: f.with_columns(
        pl.col("price").str.replace(".", ",", literal=True)
    ).write_csv(separator=";"),
    "dates": lambda f: f.with_columns(
        pl.from_epoch(pl.col("seen").cast(int)).dt.strftime("%d.%m.%Y %H:%M:%S")
    ).write_csv(),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_other_forms_of_a_file_get_the_same_scores(scores, frame, form):
    assert scores(form(frame)) == scores(frame.write_csv())


HEADER = "user.id,type,tags,price,seen\n"


def test_an_unseen_id_counts_as_an_empty_cell(predict):
    rows, log = predict(HEADER + "999,new,a|z,1,\n,new,a,1,\n001,new,a,1,\n")
    unseen, empty, known = (float(row["score"]) for row in rows)
    assert unseen == pytest.approx(empty, abs=1e-7)
    assert unseen != pytest.approx(known, abs=0.01)
    assert "user.id: left out 1 id that training never saw" in log


def test_training_settles_how_a_lone_number_is_written(scores):
    assert scores(HEADER + '001,,,"1,234",') == scores(HEADER + "001,,,1234,")
    assert scores(HEADER + '001,,,"1,234",', "--decimal=comma") == scores(HEADER + "001,,,1.234,")


def test_no_rows_give_no_scores(scores):
    assert scores(HEADER) == []


def test_kept_text_stays_text_in_a_spreadsheet(predict):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\N{FULLWIDTH EQUALS SIGN}1"]
    harmless = ["-1.5", "007", 'a,"b"\nc', "é", ""]
    csv.writer(text := io.StringIO()).writerows([cell, "001"] for cell in formulas + harmless)
    rows, _ = predict("=note," + HEADER + text.getvalue(), "--keep==note", "--keep=2")
    assert list(rows[0]) == ["'=note", "user.id", "score"]
    assert [row["'=note"] for row in rows] == ["'" + cell for cell in formulas] + harmless


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("user.id,type,tags,cost,seen\n1,a,b,1,2\n", "", "needs a column 'price'"),
        ("user.id,type,seen\n1,a,2\n", "", "Its columns are 'user.id', 'type', 'seen'."),
        ("001,new,a\n002,new,b\n", "", "needs the 6 that training had"),
        (HEADER + "001,,,1,\n001,,,free,\n", "", "'free' in data row 2"),
        (HEADER + "001,,,1,\n", "--keep=nope", "--keep 'nope' is not a column"),
        ("score," + HEADER + "1,001,,,1,\n", "--keep=score", "has a column of that name"),
    ],
)
def test_mistakes_print_no_scores(complaint, saved_run, tmp_path, text, flags, cause):
    (tmp_path / "rows").write_text(text)
    assert cause in complaint("predict", saved_run.model, tmp_path / "rows", *flags.split())


def test_other_checkpoints_are_inspected_but_not_scored(command, complaint, clicks, tmp_path):
    tables = sw.EmbeddingBagCollection([sw.EmbeddingBagConfig(5, 2, "user")])
    sw.apply_optimizer_in_backward(torch.optim.Adam, tables.parameters(), {})
    model = sw.DistributedModelParallel(torch.nn.Sequential(tables))
    sw.save(model, tmp_path)
    assert "user   5 x 2" in command("inspect", tmp_path)[1]
    assert "not one that `shardwright train` saved" in complaint("predict", tmp_path, clicks)
    sw.save(model, tmp_path, extra={"format": "shardwright-click-model", "version": 99})
    assert "version 99" in complaint("predict", tmp_path, clicks)
    sw.save(model, tmp_path, extra={"format": "shardwright-click-model", "version": 1})
    assert "damaged" in complaint("predict", tmp_path, clicks)


@pytest.mark.parametrize("out", ["folder", "file.safetensors"])
def test_an_export_gives_the_same_scores(command, scores, saved_run, clicks, tmp_path, out):
    assert command("export", saved_run.model, tmp_path / out)[0] == 0
    assert scores(clicks.read_text(), model=tmp_path / out) == scores(clicks.read_text())
    assert "user_id_deep  20 x 16" in command("inspect", tmp_path / out)[1]


def test_inspect_needs_no_pytorch(saved_run):
    command = [sys.executable, "-X", "importtime", "-m", "shardwright", "inspect", saved_run.model]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, timeout=60)
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    contents = json.loads(done.stdout)
    user = next(table for table in contents["tables"] if table["name"] == "user_id_deep")
    assert (user["rows"], user["columns"], user["step"]) == (20, 16, 30)
    assert [band["rows"] for band in user["bands"]] == [[0, 10], [10, 20]]
    sizes = [(saved_run.model / file["path"]).stat().st_size for file in contents["files"]]
    assert [file["bytes"] for file in contents["files"]] == sizes
    assert contents["verified"]


@pytest.mark.parametrize(("dtype", "error"), [("fp16", 1e-3), ("int8", 3e-3), ("int4", 3e-2)])
def test_a_quantized_export_scores_nearly_the_same(
    command, scores, saved_run, frame, tmp_path, dtype, error
):
    assert command("export", saved_run.model, tmp_path / "out", "--quantize", dtype)[0] == 0
    assert {t.data_type.name for t in sw.open_tables(tmp_path / "out").values()} == {dtype.upper()}
    exact, rounded = scores(frame.write_csv()), scores(frame.write_csv(), model=tmp_path / "out")
    assert 0 < np.abs(np.subtract(exact, rounded)).max() < error
