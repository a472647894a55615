"""Cuts examples into batches, and each batch into one share for each rank."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

import shardwright as sw
from shardwright._cli.data.columns import Bags
from shardwright._cli.job import Job

_EVALUATION_BATCH_SIZE = 8192


@dataclass(frozen=True)
class Batch:
    """One rank's share of a batch: the examples numbered `rows`.

    The mean over the ranks of `loss_scale` times their summed losses is the whole batch's mean
    loss, however unevenly it was shared.
    """

    rows: torch.Tensor
    ids: sw.KeyedJaggedTensor
    dense: torch.Tensor
    labels: torch.Tensor
    loss_scale: float


class Batches:
    def __init__(self, job: Job, rank: int, ranks: int) -> None:
        self._job = job
        self._rank = rank
        self._ranks = ranks
        self._features = [table.feature for table in job.tables.deep]

    def training(self) -> Iterator[Batch]:
        for epoch in range(self._job.epochs):
            generator = np.random.default_rng([self._job.seed, epoch])
            order = generator.permutation(self._job.dataset.training_rows)
            yield from self._cut(order, self._job.batch_size)

    def held_out(self) -> Iterator[Batch]:
        dataset = self._job.dataset
        rows = np.arange(dataset.training_rows, len(dataset.examples))
        return self._cut(rows, _EVALUATION_BATCH_SIZE)

    def _cut(self, order: NDArray[np.int64], batch_size: int) -> Iterator[Batch]:
        examples = self._job.dataset.examples
        for start in range(0, len(order), batch_size):
            whole = order[start : start + batch_size]
            rows = np.array_split(whole, self._ranks)[self._rank]
            ids, lengths = zip(*(_take(bags, rows) for bags in examples.bags), strict=True)
            yield Batch(
                rows=torch.from_numpy(rows),
                ids=sw.KeyedJaggedTensor(
                    self._features,
                    torch.from_numpy(np.concatenate(ids)),
                    lengths=torch.from_numpy(np.concatenate(lengths)),
                ),
                dense=torch.from_numpy(examples.dense[rows]),
                labels=torch.from_numpy(examples.labels[rows]),
                loss_scale=self._ranks / len(whole),
            )


def _take(bags: Bags, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The ids of these rows' bags, end to end, and the bags' lengths."""
    ends = bags.offsets[rows + 1]
    lengths = ends - bags.offsets[rows]
    shifts = np.repeat(ends - np.cumsum(lengths), lengths)
    return bags.ids[shifts + np.arange(len(shifts))], lengths
