"""`shardwright demo`: one model trained twice, to show that resharding leaves the result alone."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from shardwright._cli.console import describe_job, describe_result, say
from shardwright._cli.data.dataset import ColumnFlags, prepare_dataset
from shardwright._cli.data.sheet import Sheet
from shardwright._cli.failure import RunError
from shardwright._cli.job import Job, Result
from shardwright._cli.launch import run_on_workers
from shardwright._cli.reshards import parse_reshards
from shardwright._cli.text import aligned
from shardwright._cli.training import train
from shardwright._cli.world import worker_count

_RESHARDS = ["60:column_wise", "120:row_wise"]
# A layout changes the order of float additions, and nothing else.
_TOLERANCE = 1e-5
_STEPS_BETWEEN_LINES = 30


def run(arguments: Namespace) -> None:
    workers = worker_count(None)
    clicks = _generate_clicks()
    sheet = Sheet(clicks.columns)
    sheet.append(clicks, "the generated clicks")
    dataset = prepare_dataset(sheet, ColumnFlags("clicked"), holdout=0.1)
    job = Job(dataset, batch_size=500, epochs=1, seed=0)
    job = replace(job, reshards=parse_reshards(_RESHARDS, job.steps, job.tables, workers))
    say("The data is generated: made-up users click on made-up items.")
    say(describe_job(job, workers))
    resharded, steady = run_on_workers(partial(_train_twice, job), workers)
    compare(resharded, steady)


def compare(resharded: Result, steady: Result) -> None:
    losses = np.array([[*run.step_losses, run.loss] for run in (resharded, steady)]).T
    steps = len(steady.step_losses)
    shown = [1, *range(_STEPS_BETWEEN_LINES, steps + 1, _STEPS_BETWEEN_LINES)]
    lines = [(f"step {step}", losses[step - 1]) for step in shown] + [("held out", losses[-1])]
    table = [(name, f"{pair[0]:.7f}", f"{pair[1]:.7f}") for name, pair in lines]
    say("\n" + aligned([("loss", "resharded", "not resharded"), *table]))

    difference = np.ptp(losses, axis=1).max()
    verdict = f"the largest difference, over all {steps} steps and the held-out rows, is "
    verdict += f"{difference:.1e} (limit {_TOLERANCE:.0e})."
    if not difference <= _TOLERANCE:  # NaN fails too.
        raise RunError(f"the losses do not match: {verdict}")
    say(f"The losses match: {verdict}")


def _train_twice(job: Job) -> tuple[Result, Result]:
    say("\nFirst run: resharded while it trains.")
    resharded = train(job)
    say(describe_result(resharded))
    say("\nSecond run: the same seed, never resharded.")
    steady = train(replace(job, reshards=[]))
    say(describe_result(steady))
    return resharded, steady


def _generate_clicks(rows: int = 100_000) -> pl.DataFrame:
    """The odds of a click follow the user, the item, its tags and its price."""
    generator = np.random.default_rng(0)

    def ids_and_effects(count: int) -> tuple[pl.Series, pl.Series]:
        ids = (count * generator.random(rows) ** 3).astype(np.int64)  # Low ids are popular.
        return pl.Series(ids).cast(pl.String), pl.Series(generator.normal(size=count)[ids])

    users, user_effects = ids_and_effects(20_000)
    items, item_effects = ids_and_effects(5_000)
    tags, tag_effects = ids_and_effects(50)
    prices = generator.lognormal(3, 1, rows).round(2)
    logits = (user_effects + item_effects + tag_effects / 2).to_numpy() - np.log1p(prices) / 2
    clicked = generator.logistic(size=rows) < logits + 1
    columns = {
        "user_id": users,
        "item_id": items,
        "tags": "tag" + tags + "|" + "kind" + items.str.tail(1),
    }
    return pl.DataFrame({**columns, "price": prices, "clicked": clicked}).cast(pl.String)
