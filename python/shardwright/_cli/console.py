"""What the commands print for people. Of many ranks, only the first speaks."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

from shardwright._cli.job import Job, Result
from shardwright._cli.text import aligned
from shardwright._cli.world import is_first_rank


def say(text: str) -> None:
    if is_first_rank():
        with tqdm.external_write_mode():
            print(text, flush=True)


def progress_bar(done: int, steps: int) -> "tqdm[NoReturn]":
    # A log file keeps every redraw.
    redraw_seconds = 0.1 if sys.stderr.isatty() else 10
    hidden = not is_first_rank()
    return tqdm(
        initial=done,
        total=steps,
        desc="Training",
        unit="step",
        mininterval=redraw_seconds,
        disable=hidden,
    )


def describe_job(job: Job, workers: int) -> str:
    dataset = job.dataset
    columns = [(column.name, *column.describe()) for column in dataset.schema.columns]
    label = (str(dataset.schema.label), "label", f"{dataset.positive_share:.2%} positive")
    return (
        f"{len(dataset.examples):,} rows: the first {dataset.training_rows:,} train, and the last "
        f"{dataset.held_out_rows:,} are held out.\n"
        f"{aligned([('column', 'read as', 'in the training rows'), *columns, label])}\n"
        f"DeepFM with {len(job.tables.all)} tables on {workers} worker{'s' * (workers > 1)}: "
        f"{job.steps:,} steps of {job.batch_size:,} rows."
    )


def describe_result(result: Result) -> str:
    if result.auc is None:
        return (
            f"Held-out loss {result.loss:.4f}. There is no AUC, because all held-out rows have "
            "the same label: raise --holdout, or shuffle the file."
        )
    return f"Held-out loss {result.loss:.4f}, AUC {result.auc:.4f}."


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Works on the descriptor, so it holds for workers and for what C++ libraries print too."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
