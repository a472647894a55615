"""What the commands print for people. Of many ranks, only the first speaks."""

import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

from shardwright._cli.job import Job, Result
from shardwright._cli.world import is_first_rank


def say(text: str) -> None:
    if is_first_rank():
        with tqdm.external_write_mode():
            print(text, flush=True)


def progress_bar(steps: int) -> "tqdm[NoReturn]":
    # A log file keeps every redraw.
    redraw_seconds = 0.1 if sys.stderr.isatty() else 10
    hidden = not is_first_rank()
    return tqdm(
        total=steps, desc="Training", unit="step", mininterval=redraw_seconds, disable=hidden
    )


def indented(text: object) -> str:
    return textwrap.indent(str(text).rstrip(), "  ")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    # A column's name comes from a file, and must not steer the terminal.
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return indented("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def describe_job(job: Job, workers: int) -> str:
    dataset = job.dataset
    columns = [(column.name, *column.describe()) for column in dataset.columns]
    label = (dataset.label, "label", f"{dataset.training_labels.mean():.2%} positive")
    return (
        f"{len(dataset.examples):,} rows: the first {dataset.training_rows:,} train, and the last "
        f"{len(dataset.held_out_labels):,} are held out.\n"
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
