"""`shardwright train`."""

import json
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial

from shardwright._cli.console import describe_job, describe_result, say, stdout_to_stderr
from shardwright._cli.data.examples import prepare_dataset
from shardwright._cli.data.reading import read_cells
from shardwright._cli.job import Job, Result, default_batch_size
from shardwright._cli.reshards import parse_reshards
from shardwright._cli.world import worker_count


def run(arguments: Namespace) -> None:
    workers = worker_count(arguments.workers)
    job = _job(arguments, workers)
    with stdout_to_stderr() if arguments.json else nullcontext():
        say(describe_job(job, workers))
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
        say(json.dumps(summary))


def _job(arguments: Namespace, workers: int) -> Job:
    cells = read_cells(arguments.file)
    dataset = prepare_dataset(cells, arguments.label, arguments.ignore, arguments.holdout)
    batch_size = arguments.batch_size or default_batch_size(dataset.training_rows)
    job = Job(dataset, batch_size, arguments.epochs, arguments.seed)
    reshards = parse_reshards(arguments.reshard, job.steps, job.tables, workers)
    return replace(job, reshards=reshards)


def _train(job: Job, workers: int) -> Result:
    # PyTorch takes seconds to load, so it waits until the user's mistakes have been found.
    from shardwright._cli.launch import run_on_workers
    from shardwright._cli.training import train

    return run_on_workers(partial(train, job), workers)
