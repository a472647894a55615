"""What each worker does: train, reshard and save on the way, and evaluate. Rank 0 reports."""

from collections import deque

import torch
import torch.distributed as dist

import shardwright as sw
from shardwright._cli.batches import Batches
from shardwright._cli.console import progress_bar, say
from shardwright._cli.deepfm import dense_optimizer, model_to_train
from shardwright._cli.job import Job, Progress, ReshardResult, Result
from shardwright._cli.metrics import Tally
from shardwright._cli.reshards import Reshard
from shardwright._cli.saver import Saver
from shardwright._cli.text import indented

_LOSSES_KEPT = 1000


def train(job: Job) -> Result:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    plan = _plan_at_start(job)
    torch.manual_seed(job.seed)
    model = sw.DistributedModelParallel(model_to_train(job), plan=plan)
    optimizer = dense_optimizer(model)
    if job.saving and job.start.step:
        sw.load(model, job.saving.folder, optimizer=optimizer)
        reshards = list(job.start.reshards)
    else:
        reshards = _reshard_at(0, job, model)
    saver = job.saving and Saver(job.saving, job.dataset.schema, model, optimizer)
    pipeline = sw.TrainPipelineSparseDist(model, optimizer, "cpu")
    batches = Batches(job.dataset.examples, job.tables, rank, ranks)

    training_batches = batches.training(job.order, job.start.step)
    step_losses = deque[float](maxlen=_LOSSES_KEPT)
    with progress_bar(job.start.step, job.steps) as progress:
        for step in range(job.start.step + 1, job.steps + 1):
            loss, _ = pipeline.progress(training_batches)
            step_losses.append(loss.item() / ranks)
            progress.update()
            reshards += _reshard_at(step, job, model)
            if saver and (step == job.steps or saver.is_due(step)):
                saver.save(Progress(step, reshards))

    held_out = _evaluate(job, model, batches)
    whole_losses = torch.tensor(step_losses, dtype=torch.float64)
    dist.all_reduce(whole_losses)
    return Result(held_out.log_loss(), held_out.auc(), whole_losses.tolist(), reshards)


def _plan_at_start(job: Job) -> dict[str, object]:
    """Where the reshards that a resumed run has passed left the tables.

    It also finds a gap or a wrong rank in a plan file now, rather than at a step hours away.
    """
    plan: dict[str, object] = {}
    for reshard in job.reshards:
        is_passed = job.start.step > 0 and reshard.step <= job.start.step
        try:
            if isinstance(reshard.plan, sw.ShardingPlan):
                sw.DistributedModelParallel(model_to_train(job), plan=reshard.plan)
        except sw.PlanError as error:
            flag = f"--reshard {reshard.step}:{reshard.layout_name}"
            if not is_passed:
                raise sw.PlanError(f"{flag}: {error}") from error
            say(f"Leaving out {flag}, which is past and does not fit these workers: {error}")
        else:
            plan |= reshard.plan if is_passed and reshard.plan else {}
    return plan


def _reshard_at(step: int, job: Job, model: sw.DistributedModelParallel) -> list[ReshardResult]:
    return [_reshard(model, reshard) for reshard in job.reshards if reshard.step == step]


def _reshard(model: sw.DistributedModelParallel, reshard: Reshard) -> ReshardResult:
    before = model.plan
    report = model.reshard(reshard.plan)
    if reshard.plan is None and not report.tables:
        say(f"\nAfter step {reshard.step}, the planner kept the plan: no move would pay.")
    else:
        say(
            f"\nAfter step {reshard.step}, resharded to {reshard.layout_name}: "
            f"{report.bytes_moved:,} bytes moved, in a pause of {report.seconds * 1000:.1f} ms.\n"
            f"Before:\n{indented(before)}\nAfter:\n{indented(model.plan)}"
        )
    return ReshardResult(reshard.step, report.bytes_moved, report.seconds)


@torch.no_grad()
def _evaluate(job: Job, model: sw.DistributedModelParallel, batches: Batches) -> Tally:
    model.eval()
    tally = Tally(job.dataset.held_out_rows)
    for batch in batches.in_file_order(job.dataset.training_rows):
        _, (_, logits) = model(batch)
        whole = torch.zeros(2, batch.whole_size)
        whole[:, batch.places] = torch.stack([logits, batch.labels])
        dist.all_reduce(whole)
        tally.add(*whole.numpy())
    return tally
