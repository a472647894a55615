"""What can be learnt of a column in memory that does not grow with its length."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from shardwright._cli.data.sheet import Pieces

# A column with no more cells, or distinct values, than this is summed up exactly.
_SAMPLE_SIZE = 1 << 17


def sample(column: Pieces) -> pl.Series:
    """Filled cells of the column in random order: the same however it is cut into pieces."""
    generator, limit = np.random.default_rng(0), 1.0
    kept: list[pl.DataFrame] = []

    def luckiest() -> pl.DataFrame:
        return pl.concat(kept).bottom_k(_SAMPLE_SIZE, by="lot").sort("lot")

    for piece in column:
        cells = piece.drop_nulls()
        lots = generator.random(len(cells))
        is_kept = lots < limit
        kept.append(pl.DataFrame({"cells": _own_text(cells.filter(is_kept)), "lot": lots[is_kept]}))
        if sum(map(len, kept)) > 2 * _SAMPLE_SIZE:
            kept = [luckiest()]
            limit = kept[0]["lot"][-1]
    return _own_text(luckiest()["cells"])


def count_distinct(pieces: Iterable[pl.Series]) -> tuple[float, int]:
    """How many values differ, to within about 0.3%, and how many there are.

    The more values differ, the closer to 0 their smallest hashes lie.
    """
    smallest, total = np.empty(0, np.uint64), 0
    for piece in pieces:
        hashes = piece.hash().to_numpy()
        if len(smallest) == _SAMPLE_SIZE:
            hashes = hashes[hashes < smallest[-1]]
        merged = pl.Series(np.concatenate([smallest, hashes])).sort().unique(maintain_order=True)
        smallest, total = merged.head(_SAMPLE_SIZE).to_numpy(), total + len(piece)
    if len(smallest) < _SAMPLE_SIZE:
        return len(smallest), total
    return (_SAMPLE_SIZE - 1) * 2.0**64 / float(smallest[-1]), total


def by_frequency(pieces: Iterable[pl.Series]) -> pl.DataFrame:
    """Each distinct `id` and its `count`, the commonest first. Memory grows with their number."""

    def merged(counts: list[pl.DataFrame]) -> pl.DataFrame:
        whole = pl.concat(counts).group_by("id").agg(pl.col("count").sum())
        return whole.with_columns(_own_text(whole["id"]))

    counts: list[pl.DataFrame] = []
    for piece in pieces:
        counts.append(merged([piece.to_frame("id").with_columns(count=pl.lit(1, pl.Int64))]))
        # Waiting until they have doubled keeps the time linear.
        if sum(map(len, counts)) > 2 * len(counts[0]):
            counts = [merged(counts)]
    return merged(counts).sort("count", "id", descending=[True, False])


def _own_text(cells: pl.Series) -> pl.Series:
    """A copy. Long texts picked from a piece would keep all of the piece's text alive."""
    return cells + ""
