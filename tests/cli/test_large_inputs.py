"""A file or a job past a limit is refused before it is read or planned."""

import json
import os
from pathlib import Path

import pytest

TABLE = {"name": "user", "rows": 10, "dim": 4}


@pytest.fixture
def tables(tmp_path):
    def write(count):
        path = tmp_path / "tables.json"
        path.write_text(json.dumps([TABLE] * count))
        return path

    return write


def test_huge_files(complaint, clicks, tables, tmp_path):
    huge = tmp_path / "huge.json"
    huge.touch()
    os.truncate(huge, 2**36)
    for path in (huge, Path("/dev/zero")):
        assert f"{path} is past the limit of 32 MiB" in complaint("plan", path, "--ranks=2")
    cause = f"{huge} is past the limit of 256 MiB"
    assert cause in complaint("plan", tables(1), "--ranks=2", "--current", huge)
    assert cause in complaint("train", clicks, "--label=clicked", f"--reshard=1:{huge}")


def test_too_many_tables_or_ranks(complaint, tables):
    assert "'user' is taken" in complaint("plan", tables(65_536), "--ranks=2")
    assert "65537 tables, past the limit of 65536" in complaint("plan", tables(65_537), "--ranks=2")
    assert "1 to 16384 ranks" in complaint("plan", tables(1), "--ranks", 10**12)
