"""Checks that two systems compute the same values, before either is timed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.experiment import Failed
from benchmarks.subject import Subject
from benchmarks.team import Team
from benchmarks.workload import Traffic, make_batch

STEPS = 3
# The norm of the difference over the norm of the values. Weights are judged by how they changed,
# so an update that is wrong cannot hide behind weights that are large.
TOLERANCE = 1e-3
_SAMPLED_ROWS = 128
Values = dict[str, NDArray[np.float32]]


def check(ours: Team[Subject], other: Team[Subject], traffic: Traffic) -> float:
    """Trains both for a few steps from equal weights. Returns the largest relative error."""
    found, expected = (_merge(team.call(_observe, traffic)) for team in (ours, other))
    return largest_error(found, expected, f"{ours.system} and {other.system}")


def largest_error(found: Values, expected: Values, sides: str) -> float:
    errors = []
    for name, values in expected.items():
        error = float(np.linalg.norm(found[name] - values) / np.linalg.norm(values))
        if not error <= TOLERANCE:  # NaN too: a row that nobody holds, or that never changed.
            raise Failed(f"{sides} disagree on {name}: a relative error of {error:.2g}")
        errors.append(error)
    return max(errors)


def sampled_weights(team: Team[Subject], traffic: Traffic) -> Values:
    return _merge(team.call(_sample, traffic))


def _merge(by_rank: list[Values]) -> Values:
    merged: Values = {}
    for values in by_rank:
        for name, part in values.items():
            held = merged.get(name, part)
            if np.any(np.abs(held - part) > 0):
                raise Failed(f"the replicas of {name} differ between ranks")
            merged[name] = np.where(np.isnan(held), part, held)
    return merged


def _observe(subject: Subject, traffic: Traffic) -> Values:
    """The dense layer takes no step here, because `column_factors` must keep their symmetry."""
    work, before, seen = subject.setup.work, _sample(subject, traffic), {}
    for step in range(STEPS):
        where = f"of rank {subject.rank} in step {step}"
        parts = [part.detach() for part in subject.step_for(traffic, step, checked=True)()]
        output = torch.cat(parts, dim=0 if work == "sequence" else 1)
        seen[f"the output {where}"] = output[:: len(output) // _SAMPLED_ROWS | 1].numpy().copy()
        if subject.dense:
            gradient = subject.dense.param_groups[0]["params"][0].grad
            seen[f"the dense gradient {where}"] = gradient.numpy().copy()
    after = _sample(subject, traffic)
    return seen | (after if work == "forward" else _changes(before, after))


def _changes(before: Values, after: Values) -> Values:
    return {f"the update of {name}": after[name] - before[name] for name in after}


def _sample(subject: Subject, traffic: Traffic) -> Values:
    """Rows that each rank's first batch names, and rows spread evenly. NaN where not held here."""
    setup, sample = subject.setup, {}
    batches = [make_batch(setup.tables, traffic, rank, 0) for rank in range(setup.ranks)]
    named = zip(*(batch.ids.split(batch.ids_per_table) for batch in batches), strict=True)
    for table, ids_by_rank in zip(setup.tables, named, strict=True):
        spread = torch.linspace(0, table.rows - 1, _SAMPLED_ROWS).long()
        ids = torch.cat([spread, *(each[:_SAMPLED_ROWS] for each in ids_by_rank)])
        values = torch.full((len(ids), table.width), torch.nan)
        for rows, columns, weight in subject.tiles(table.name):
            held = (ids >= rows.start) & (ids < rows.stop)
            values[held, columns.start : columns.stop] = weight.detach()[ids[held] - rows.start]
        sample[f"table {table.name}"] = values.numpy()
    return sample


def check_unchanged(
    team: Team[Any], traffic: Traffic, weights: Mapping[str, Any], cause: str
) -> None:
    """Fails unless `sampled_weights` still gives exactly `weights`."""
    after = sampled_weights(team, traffic)
    if not all(np.array_equal(after[name], weights[name]) for name in weights):
        raise Failed(f"{cause} changed weights")
