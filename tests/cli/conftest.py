import signal
from types import SimpleNamespace

import numpy as np
import pytest

import shardwright as sw
from cli.running import train
from shardwright._cli import main


@pytest.fixture
def command(capsys):
    """Runs a command that starts no workers in this process: its exit code, output and log."""

    def run(*arguments):
        handler = signal.getsignal(signal.SIGTERM)
        code = main([str(argument) for argument in arguments])
        signal.signal(signal.SIGTERM, handler)
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def complaint(command):
    def run(*arguments):
        code, out, err = command(*arguments)
        assert (code, out, err.count("\n")) == (2, "", 1)
        return err

    return run


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """A small file with each kind of column, empty cells, and names that no module may have."""
    generator = np.random.default_rng(0)
    lines = ["user.id,type,tags,price,seen,clicked"]
    for row in range(451):
        user, kind = generator.integers(20), generator.choice(["new", "used", ""])
        tags = "|".join(generator.choice(list("abcde"), generator.integers(4), replace=False))
        price = "" if row % 9 == 0 else f"{generator.lognormal():.2f}"
        clicked = int(generator.random() < (0.9 if user % 2 else 0.1))
        lines.append(f"{user:03},{kind},{tags},{price},{1_700_000_000 + 977 * row},{clicked}")
    path = tmp_path_factory.mktemp("data") / "clicks.csv"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def plan_file(tmp_path):
    """Writes a plan that replicates the first 5 users of `clicks`, and cuts the others in two."""

    def write(table="user_id_deep", rows=20):
        hot = sw.Band(range(5), [sw.Tile(range(16), sw.REPLICATED)])
        cold = sw.Band(range(5, rows), [sw.Tile(range(3), 1), sw.Tile(range(3, 16), 0)])
        path = tmp_path / "plan.json"
        path.write_text(sw.ShardingPlan({table: sw.Layout([hot, cold])}).to_json())
        return path

    return write


@pytest.fixture(scope="session")
def saved_run(clicks, tmp_path_factory):
    """A run on 2 workers, whose last batch in each epoch is a single row."""
    model = tmp_path_factory.mktemp("saved") / "model"
    flags = [str(clicks), "--label=clicked", "--batch-size=45", "--epochs=3"]
    result, _ = train(*flags, f"--out={model}", "--reshard=9:row_wise")
    return SimpleNamespace(model=model, flags=flags, result=result)
