import json
from pathlib import Path

import pytest

import shardwright as sw

VERSION_1 = Path(__file__).with_name("calibration-v1.json")


def idle_step_ms(ranks):
    """Of a model that is all but empty."""
    tables = sw.EmbeddingBagCollection([sw.EmbeddingBagConfig(1, 1, "t")])
    planner = sw.EmbeddingShardingPlanner(sw.Topology(ranks), batch_size=1)
    return planner.plan(tables).estimate.step_ms


def test_version_1_is_read(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CALIBRATION", str(VERSION_1))
    assert (idle_step_ms(1), idle_step_ms(3)) == pytest.approx((0.25, 2.25), abs=0.01)


def test_the_default_place_is_the_users_cache(monkeypatch, tmp_path):
    built_in = idle_step_ms(1)
    monkeypatch.delenv("SHARDWRIGHT_CALIBRATION")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert idle_step_ms(1) == built_in
    (tmp_path / "shardwright").mkdir()
    (tmp_path / "shardwright" / "calibration.json").write_bytes(VERSION_1.read_bytes())
    assert idle_step_ms(1) == pytest.approx(0.25, abs=0.01) != built_in


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file: file.update(version=2), "format version 2"),
        (lambda file: file["nanoseconds"].pop("peer"), "missing field `peer`"),
        (lambda file: file["nanoseconds"]["ssd"].update(row=-1), "negative"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_file_is_named(monkeypatch, tmp_path, change, cause):
    content, path = json.loads(VERSION_1.read_text()), tmp_path / "costs.json"
    if change is not None:
        change(content)
        path.write_text(json.dumps(content))
    monkeypatch.setenv("SHARDWRIGHT_CALIBRATION", str(path))
    with pytest.raises(sw.PlanError, match=f"costs.json.*{cause}"):
        idle_step_ms(1)
