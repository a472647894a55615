"""`shardwright plan` and `shardwright calibrate`."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

import shardwright as sw
from shardwright._cli import main

DATA = next(
    (path for parent in Path(__file__).parents if (path := parent / "shared/data/tables").exists()),
    None,
)
TABLES = [
    {"name": "user", "rows": 10_000_000, "dim": 64, "pooling": [1, 50]},
    {"name": "item\x1b[2J", "rows": 100_000, "dim": 64},
    {"name": "hour", "rows": 24, "dim": 16, "pooling": 1},
]


@pytest.fixture
def run(tmp_path, capsys):
    def plan(*flags, tables=TABLES):
        path = tmp_path / "tables.json"
        path.write_text(tables if isinstance(tables, str) else json.dumps({"tables": tables}))
        status = main(["plan", str(path), *map(str, flags)])
        printed = capsys.readouterr()
        assert status in (0, 2) and len(printed.err.splitlines()) == status // 2
        return printed.err if status else printed.out

    return plan


def real_tables(model):
    if DATA is None:
        pytest.skip("the table sizes are read from ../shared/data/tables, which is absent")
    if model == "mlperf":
        return json.loads((DATA / "mlperf_dlrm_dcnv2.json").read_text())["tables"]
    lines = csv.DictReader((DATA / "nvidia_synthetic_models.csv").read_text().splitlines())
    each = [
        line for line in lines if line["model"] == model for _ in range(int(line["num_tables"]))
    ]
    return [
        {"name": f"t{index}", "rows": int(line["rows"]), "dim": int(line["dim"])}
        | {"pooling": [*map(int, line["pooling_per_feature"].split("|"))]}
        for index, line in enumerate(each)
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("hosts", [(), ("--ranks-per-host", 8)], ids=["one_host", "hosts_of_8"])
@pytest.mark.parametrize(
    ("model", "ranks"),
    [("mlperf", 8), ("medium", 16), ("large", 32), ("jumbo", 128), ("colossal", 512)],
)
def test_real_models_fit_and_come_within_5_percent_of_the_bound(run, model, ranks, hosts, device):
    tables = real_tables(model)
    flags = ("--ranks", ranks, "--memory", "80GiB", "--device", device, *hosts)
    found = json.loads(run(*flags, "--json", tables=tables))
    assert found["lower_bound_ms"] <= found["step_ms"] <= 1.05 * found["lower_bound_ms"]
    assert found["step_ms"] == max(rank["step_ms"] for rank in found["ranks"])

    held, plan = [0] * ranks, sw.ShardingPlan.from_json(json.dumps(found["plan"]))
    for table in tables:
        tiles = [(band, tile) for band in plan[table["name"]].bands for tile in band.tiles]
        assert sum(len(b.rows) * len(t.columns) for b, t in tiles) == table["rows"] * table["dim"]
        for band, tile in tiles:
            for rank in range(ranks) if tile.rank is sw.REPLICATED else [tile.rank]:
                held[rank] += len(band.rows) * (len(tile.columns) + 1) * 4
    assert all(
        ours <= rank["bytes"] <= 80 << 30 for ours, rank in zip(held, found["ranks"], strict=True)
    )


def test_the_text_gives_each_layout_why_and_bars(run):
    lines = run("--ranks", 4, "--memory", "2GiB").splitlines()
    assert "row_wise" in lines[1] and "too large for one rank" in lines[1]
    assert lines[2].startswith(r"'item\x1b[2J'")
    assert "data_parallel" in lines[3] and "replicas cost" in lines[3]
    assert sum("█" in line for line in lines) == 4 and "lower bound" in lines[-1]


def test_its_own_output_serves_as_the_current_plan(run, tmp_path):
    (tmp_path / "one.json").write_text(run("--ranks", 1, "--json"))
    flags = ("--ranks", 2, "--current", tmp_path / "one.json", "--html", tmp_path / "page.html")
    assert "Moving" in run(*flags).splitlines()[-1]
    assert "Step time, before" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_current_plan_of_another_job_is_refused_by_its_name(run, tmp_path):
    path = tmp_path / "old.json"
    on_4_ranks = run("--ranks", 4, "--json")
    for content, tables, cause in [
        (on_4_ranks, TABLES, "does not exist"),
        (run("--ranks", 2, "--json"), [TABLES[0] | {"rows": 5}, *TABLES[1:]], "outside the table"),
        (run("--ranks", 2, "--device", "cuda", "--json"), TABLES, "--device cuda"),
        (json.dumps(TABLES), TABLES, "is not a plan"),
        (json.dumps({"tables": TABLES}), TABLES, "not a plan"),
    ]:
        path.write_text(content)
        said = run("--ranks", 2, "--current", path, tables=tables)
        assert str(path) in said and cause in said


def test_it_says_why_a_current_plan_that_lacks_a_table_shows_no_move(run, tmp_path, capsys):
    old, listed = tmp_path / "old.json", tmp_path / "all.json"
    old.write_text(run("--ranks", 2, "--json", tables=TABLES[:2]))
    listed.write_text(json.dumps(TABLES))
    assert main(["plan", str(listed), "--ranks", "2", "--current", str(old), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["move"] is None and "no table 'hour'" in printed.err


def test_the_page_is_not_written_over_an_input(run, tmp_path):
    old = tmp_path / "old.json"
    old.write_text(run("--ranks", 2, "--json"))
    for path in (old, tmp_path / "tables.json"):
        assert "would write over" in run("--ranks", 2, "--current", old, "--html", path)
        assert json.loads(path.read_text())["tables"]


def test_what_does_not_fit_may_go_to_slower_devices(run):
    flags = ("--ranks", 2, "--device", "cuda", "--memory", "500MB")
    assert "--host-memory or --ssd" in run(*flags)
    found = json.loads(run(*flags, "--host-memory", "0.5GB", "--ssd", "1TB", "--json"))
    assert set(found["ranks"][0]["devices"]) == {"cuda", "cpu", "ssd"}


@pytest.mark.parametrize(
    ("flags", "tables", "cause"),
    [
        ((), "{", "is not JSON"),
        ((), [], "lists no tables"),
        ((), [3], "table 1 of"),
        ((), [{"name": "a", "rows": 5}], 'no "dim"'),
        ((), [{"name": "a", "rows": 0, "dim": 4}], "rows=0"),
        ((), [{"name": "a", "rows": 10**15, "dim": 4}], "past the limit"),
        ((), [{"name": "a", "rows": 5, "dim": 4, "pooling": -1}], "pooling is -1"),
        ((), [{"name": "a", "rows": 5, "dim": 4}] * 2, "'a' is taken"),
        ((), [{"name": "a\ud800", "rows": 5, "dim": 4}], "must be some text"),
        ((), [{"name": "a", "rows": 5, "dim": 4, "pooling_factor": 9}], "'pooling_factor'"),
        ((), [{"name": "a", "rows": 5, "dim": 4, "Poling": 9}], "'Poling'"),
        (("--memory", "999999PiB"), TABLES, "--memory: '999999PiB' is past the limit"),
        (("--memory", "lots"), TABLES, "not a size"),
        (("--memory", "1MiB"), TABLES, "do not fit"),
        (("--memory", "0"), TABLES, "do not fit"),
        (("--ssd", "1TB"), TABLES, "--memory"),
        (("--html", "/"), TABLES, "cannot write"),
        (("--current", "/"), TABLES, "cannot read"),
    ],
)
def test_a_mistake_is_one_line(run, flags, tables, cause):
    assert cause in run("--ranks", 2, *flags, tables=tables)


def test_plan_does_not_import_pytorch(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps(TABLES))
    program = (
        "import sys; from shardwright._cli import main\n"
        "assert main(['plan', 't.json', '--ranks', '2', '--html', 't.html']) == 0\n"
        "assert not {'torch', 'numpy', 'polars'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)


def test_calibrate_writes_the_costs_that_the_planner_then_uses(run, tmp_path, monkeypatch):
    built_in = json.loads(run("--ranks", 2, "--json"))["step_ms"]
    monkeypatch.setenv("SHARDWRIGHT_CALIBRATION", str(tmp_path / "new" / "costs.json"))
    command = [sys.executable, "-m", "shardwright", "calibrate"]
    subprocess.run(command, check=True, capture_output=True, timeout=200)
    assert json.loads((tmp_path / "new" / "costs.json").read_text())["version"] == 1
    assert json.loads(run("--ranks", 2, "--json"))["step_ms"] != built_in
    assert main(["calibrate", "--out", str(tmp_path)]) == 2
