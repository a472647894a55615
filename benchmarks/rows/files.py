"""`shardwright train` on a file, and on one with ten times the rows and the same ids."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np
import polars as pl

from benchmarks.experiment import Experiment, Failed, Rows, Settings
from benchmarks.result import Result, within_limit

# Enough to fill every buffer whose size is fixed: a window of examples, a sample of a column.
SHORT_ROWS = 600_000
TIMES = 10
GROWTH_MIB = 32
FLAGS = ["--label=clicked", "--epochs=1", "--batch-size=4096", "--workers=1"]


def experiments() -> Iterator[Experiment]:
    yield Experiment("file", ["time", "memory"], _ten_times)


def _ten_times(settings: Settings, rows: Sequence[str]) -> Rows:
    short = settings.size(SHORT_ROWS)
    with TemporaryDirectory() as folder:
        runs = [_train(_write(Path(folder, "clicks.csv"), n)) for n in (short, TIMES * short)]
    (short_seconds, short_mib), (long_seconds, long_mib) = runs
    note = f"the whole command, on {TIMES * short:,} rows of CSV and on {short:,}"
    against = "a tenth of the rows"
    yield "time", Result("s", [long_seconds], [short_seconds], against, True, TIMES + 1, note)
    growth = within_limit([long_mib - short_mib], GROWTH_MIB, f"growth of the peak: {note}")
    yield "memory", replace(growth, details={"peak_mib": [short_mib, long_mib]})


def _write(path: Path, rows: int, chunk: int = 100_000) -> Path:
    """With a column of request ids, which never repeat, and so must not be kept."""
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, chunk):
            size = min(chunk, rows - start)
            users = generator.integers(min(50_000, rows // 4), size=size)
            tags = pl.Series(generator.integers(50, size=size)).cast(pl.String)
            columns = {
                "request_id": generator.integers(2**62, size=size),
                "user_id": users,
                "item_id": generator.integers(5_000, size=size),
                "tags": "tag" + tags + "|kind" + tags.str.tail(1),
                "price": generator.lognormal(size=size).round(2),
                "seen": 1_700_000_000 + 3 * np.arange(start, start + size),
                "clicked": generator.random(size) < 0.2 + 0.5 * (users % 2),
            }
            pl.DataFrame(columns).write_csv(file, include_header=start == 0)
    return path


def _train(path: Path) -> tuple[float, float]:
    """Seconds, and the peak resident MiB of the largest process."""
    command = [sys.executable, "-m", "shardwright", "train", str(path), *FLAGS]
    start = time.monotonic()
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            log.seek(0)
            raise Failed(f"shardwright train failed: {log.read().splitlines()[-1]}")
    return time.monotonic() - start, usage.ru_maxrss / 1024
