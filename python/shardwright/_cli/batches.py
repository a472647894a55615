"""Cuts examples into batches, and each batch into one share for each rank."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

import shardwright as sw
from shardwright._cli.data.examples import Examples, StoredExamples
from shardwright._cli.order import Order
from shardwright._cli.tables import Tables

_EVALUATION_BATCH_SIZE = 8192


@dataclass(frozen=True)
class Batch:
    """One rank's share of a batch: those of its examples that stand at `places`.

    The mean over the ranks of `loss_scale` times their summed losses is the whole batch's mean
    loss, however unevenly it was shared.
    """

    places: torch.Tensor
    whole_size: int
    ids: sw.KeyedJaggedTensor
    dense: torch.Tensor
    labels: torch.Tensor
    loss_scale: float


class Batches:
    def __init__(self, examples: StoredExamples, tables: Tables, rank: int, ranks: int) -> None:
        self._examples = examples
        self._features = [table.feature for table in tables.deep]
        self._rank = rank
        self._ranks = ranks

    def training(self, order: Order, steps_done: int = 0) -> Iterator[Batch]:
        for rows, shuffled in order.windows(steps_done):
            yield from self._cut(self._examples.read(rows), shuffled, order.batch_size)

    def in_file_order(self, first_row: int = 0) -> Iterator[Batch]:
        for start in range(first_row, len(self._examples), _EVALUATION_BATCH_SIZE):
            rows = np.arange(start, min(start + _EVALUATION_BATCH_SIZE, len(self._examples)))
            yield from self._cut(self._examples.read(rows), rows - start, len(rows))

    def _cut(self, examples: Examples, order: NDArray[np.int64], size: int) -> Iterator[Batch]:
        for start in range(0, len(order), size):
            whole = order[start : start + size]
            places = np.array_split(np.arange(len(whole)), self._ranks)[self._rank]
            rows = whole[places]
            ids, lengths = map(torch.from_numpy, examples.bags_by_column(rows))
            yield Batch(
                places=torch.from_numpy(places),
                whole_size=len(whole),
                ids=sw.KeyedJaggedTensor(self._features, ids, lengths=lengths),
                dense=torch.from_numpy(examples.dense[rows]),
                labels=torch.from_numpy(examples.labels[rows]),
                loss_scale=self._ranks / len(whole),
            )
