"""`shardwright train`."""

import json
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial

from shardwright._cli import resuming
from shardwright._cli.console import describe_job, describe_result, say, stdout_to_stderr
from shardwright._cli.data.dataset import ColumnFlags, prepare_dataset
from shardwright._cli.data.labels import label_names
from shardwright._cli.file_flags import notation_flags, read_files
from shardwright._cli.job import Job, Origin, Result, Saving, default_batch_size
from shardwright._cli.reshards import parse_reshards
from shardwright._cli.world import worker_count
from shardwright._errors import ConfigError

# A resumed run must repeat these, --ignore and --column. Workers and layouts change no result.
_DECIDING_FLAGS = ["label", "batch_size", "epochs", "holdout", "seed"]
_DECIDING_FLAGS += ["encoding", "separator", "skip_lines", "header", "decimal", "date_order"]


def run(arguments: Namespace) -> None:
    workers = worker_count(arguments.workers)
    with stdout_to_stderr() if arguments.json else nullcontext():
        job, notes = _job(arguments, workers)
        say("\n".join([*notes, describe_job(job, workers)]))
        if job.start.step:
            say(f"Resuming from step {job.start.step} of {job.steps}, in {arguments.out}.")
        elif arguments.resume:
            say(f"There is no checkpoint in {arguments.out} yet, so the run starts afresh.")
        result = _train(job, workers)
        say(describe_result(result))
    if arguments.json:
        summary = {
            "rows": len(job.dataset.examples),
            "steps": job.steps,
            "loss": result.loss,
            "auc": result.auc,
            "reshards": [asdict(reshard) for reshard in result.reshards],
        }
        say(json.dumps(summary | ({"resumed_from": job.start.step} if arguments.resume else {})))


def _job(arguments: Namespace, workers: int) -> tuple[Job, list[str]]:
    """The job, and notes on how its files were read."""
    out, flags = arguments.out, _deciding_flags(arguments)
    if out is None and (arguments.resume or arguments.save_every):
        raise ConfigError(f"{'--resume' if arguments.resume else '--save-every'} needs --out DIR.")
    saved = resuming.find_earlier_run(out, arguments.resume, flags) if out else None

    kinds = dict(arguments.column)
    sheet = read_files(arguments, [*label_names(arguments.label), *arguments.ignore, *kinds])
    if saved:
        resuming.require_same_data(saved, sheet.digest, out)
    columns = ColumnFlags(arguments.label, arguments.ignore, kinds, notation_flags(arguments))
    dataset = prepare_dataset(sheet, columns, arguments.holdout)
    batch_size = arguments.batch_size or default_batch_size(dataset.training_rows)
    job = Job(dataset, batch_size, arguments.epochs, arguments.seed)
    job = replace(job, reshards=parse_reshards(arguments.reshard, job.steps, job.tables, workers))
    if out:
        origin = Origin(flags, sheet.digest, sheet.rows)
        job = replace(job, saving=Saving(out, arguments.save_every, origin))
    if saved:
        resuming.require_same_reading(saved, job, out)
        job = replace(job, start=saved.progress)
    return job, sheet.notes


def _deciding_flags(arguments: Namespace) -> dict[str, object]:
    values = {f"--{name.replace('_', '-')}": getattr(arguments, name) for name in _DECIDING_FLAGS}
    kinds = sorted(map("=".join, dict(arguments.column).items()))
    return values | {"--ignore": sorted(set(arguments.ignore)), "--column": kinds}


def _train(job: Job, workers: int) -> Result:
    # PyTorch takes seconds to load, so it waits until the user's mistakes have been found.
    from shardwright._cli.launch import run_on_workers
    from shardwright._cli.training import train

    dataset = job.dataset
    facts = {
        "the bytes of their files": dataset.digest,
        "their flags": (dataset.schema.label, dataset.training_rows, job.order),
        "the checkpoint that they find in --out": job.start.step,
    }
    return run_on_workers(partial(train, job), workers, facts)
