"""A batch is a dict from feature to `Bags`."""

import random
from functools import lru_cache
from typing import NamedTuple

import torch

import shardwright as sw


class Bags(NamedTuple):
    ids: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor


def bags(*samples, dtype=torch.int64):
    """One feature, from a list of ids for each sample. Its per-id weights are exact in binary."""
    ids = torch.tensor([id_ for sample in samples for id_ in sample], dtype=dtype)
    lengths = torch.tensor([len(sample) for sample in samples], dtype=dtype)
    return Bags(ids, lengths, (torch.arange(len(ids)) % 5 + 1) / 4)


def random_batch(tables, size, seed, dtype=torch.int64):
    """Bags of up to four ids, with keys in any order, one of which feeds no table."""
    rows = {"unused": 1000}
    for table in tables:
        for feature in table.features:
            rows[feature] = min(table.rows, rows.get(feature, table.rows))
    return dict(_drawn(tuple(rows.items()), size, seed, dtype))


@lru_cache(maxsize=1024)
def _drawn(features, size, seed, dtype):
    rng, rows = random.Random(seed), dict(features)

    def sample(feature):
        return [rng.randrange(rows[feature]) for _ in range(rng.randrange(5))]

    return {
        feature: bags(*(sample(feature) for _ in range(size)), dtype=dtype)
        for feature in rng.sample(list(rows), len(rows))
    }


def keyed(batch, weighted=False):
    ids, lengths, weights = (torch.cat(parts) for parts in zip(*batch.values(), strict=True))
    return sw.KeyedJaggedTensor(list(batch), ids, weights if weighted else None, lengths)
