"""The batches and the click model, unsharded and in this process."""

from itertools import combinations

import numpy as np
import pytest
import torch

from shardwright._cli.batches import Batches
from shardwright._cli.data.examples import prepare_dataset
from shardwright._cli.data.reading import read_cells
from shardwright._cli.deepfm import DeepFM
from shardwright._cli.job import Job
from shardwright._cli.tables import tables_for


@pytest.fixture(scope="module")
def job(clicks):
    # An epoch's last batch is a single row.
    return Job(prepare_dataset(read_cells(clicks), "clicked", [], 0.1), 45, epochs=2, seed=0)


def test_an_epoch_shares_out_each_training_row_once(job):
    steps = list(zip(*(Batches(job, rank, 3).training() for rank in range(3)), strict=True))
    assert len(steps) == job.steps
    rows = torch.cat([share.rows for shares in steps for share in shares])
    first, second = rows.view(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(job.dataset.training_rows))
    assert first != second


def test_the_model_is_a_deepfm(job):
    torch.manual_seed(0)
    model = DeepFM(job).to_empty(device="cpu").requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    examples = job.dataset.examples

    def pooled(tables, row):
        for table, (ids, offsets) in zip(tables, examples.bags, strict=True):
            bag = ids[offsets[row] : offsets[row + 1]].tolist()
            yield model.tables.embedding_bags[table.name].weight[bag].sum(0) / max(1, len(bag))

    def logit(row):
        deep, dense = list(pooled(job.tables.deep, row)), torch.tensor(examples.dense[row])
        linear = model.bias + sum(pooled(job.tables.wide, row)) + dense @ model.dense_weights
        pairs = sum(left @ right for left, right in combinations(deep, 2))
        return linear + pairs + model.mlp(torch.cat([*deep, dense]))

    shares = [next(Batches(job, rank, 2).training()) for rank in range(2)]
    rows = torch.cat([share.rows for share in shares]).tolist()
    expected = torch.cat([logit(row) for row in rows])
    losses, outputs = zip(*map(model, shares), strict=True)
    torch.testing.assert_close(torch.cat([logits for _, logits in outputs]), expected)
    mean_loss = torch.nn.BCEWithLogitsLoss()(expected, torch.tensor(examples.labels[rows]))
    assert np.mean(losses) == pytest.approx(mean_loss.item())


def test_columns_with_like_names_get_tables_of_their_own():
    names = [table.name for table in tables_for({"a.b": 1, "a b": 1, "a_b": 1, "a_b_": 1}).all]
    assert len(set(names)) == 8
    assert all(name.isidentifier() for name in names)
