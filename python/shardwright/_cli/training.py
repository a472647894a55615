"""What each worker does: train, reshard on the way, and evaluate. Rank 0 reports."""

import torch
import torch.distributed as dist

import shardwright as sw
from shardwright._cli.batches import Batches
from shardwright._cli.console import indented, progress_bar, say
from shardwright._cli.deepfm import DeepFM, dense_optimizer
from shardwright._cli.job import Job, ReshardResult, Result
from shardwright._cli.metrics import auc, log_loss
from shardwright._cli.reshards import Reshard


def train(job: Job) -> Result:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    _try_plan_files(job)
    torch.manual_seed(job.seed)
    model = sw.DistributedModelParallel(DeepFM(job))
    pipeline = sw.TrainPipelineSparseDist(model, dense_optimizer(model), "cpu")
    batches = Batches(job, rank, ranks)

    training_batches = batches.training()
    step_losses = []
    reshards = _reshard_at(0, job, model)
    with progress_bar(job.steps) as progress:
        for step in range(1, job.steps + 1):
            loss, _ = pipeline.progress(training_batches)
            step_losses.append(loss.item() / ranks)
            progress.update()
            reshards += _reshard_at(step, job, model)

    logits = _held_out_logits(job, model, batches).numpy()
    labels = job.dataset.held_out_labels
    whole_losses = torch.tensor(step_losses, dtype=torch.float64)
    dist.all_reduce(whole_losses)
    return Result(log_loss(logits, labels), auc(logits, labels), whole_losses.tolist(), reshards)


def _try_plan_files(job: Job) -> None:
    """Finds a gap or a wrong rank now, rather than at a step that may be hours away."""
    for reshard in job.reshards:
        if isinstance(reshard.plan, sw.ShardingPlan):
            try:
                sw.DistributedModelParallel(DeepFM(job), plan=reshard.plan)
            except sw.PlanError as error:
                flag = f"--reshard {reshard.step}:{reshard.layout_name}"
                raise sw.PlanError(f"{flag}: {error}") from error


def _reshard_at(step: int, job: Job, model: sw.DistributedModelParallel) -> list[ReshardResult]:
    return [_reshard(model, reshard) for reshard in job.reshards if reshard.step == step]


def _reshard(model: sw.DistributedModelParallel, reshard: Reshard) -> ReshardResult:
    before = model.plan
    report = model.reshard(reshard.plan)
    say(
        f"\nAfter step {reshard.step}, resharded to {reshard.layout_name}: "
        f"{report.bytes_moved:,} bytes moved, in a pause of {report.seconds * 1000:.1f} ms.\n"
        f"Before:\n{indented(before)}\nAfter:\n{indented(model.plan)}"
    )
    return ReshardResult(reshard.step, report.bytes_moved, report.seconds)


@torch.no_grad()
def _held_out_logits(
    job: Job, model: sw.DistributedModelParallel, batches: Batches
) -> torch.Tensor:
    model.eval()
    logits = torch.zeros(len(job.dataset.held_out_labels))
    for batch in batches.held_out():
        _, (_, share) = model(batch)
        logits[batch.rows - job.dataset.training_rows] = share
    dist.all_reduce(logits)
    return logits
