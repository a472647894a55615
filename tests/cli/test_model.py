"""The batches and the click model, unsharded and in this process."""

import csv
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch

from shardwright._cli.batches import Batches
from shardwright._cli.data.dataset import ColumnFlags, prepare_dataset
from shardwright._cli.data.dialect import TextFlags
from shardwright._cli.data.reading import read_sheet
from shardwright._cli.deepfm import DeepFM
from shardwright._cli.job import Job
from shardwright._cli.order import Order
from shardwright._cli.tables import tables_for


@pytest.fixture(scope="module")
def job(clicks):
    dataset = prepare_dataset(read_sheet([clicks], TextFlags()), ColumnFlags("clicked"), 0.1)
    # An epoch's last batch is a single row.
    return Job(dataset, 45, epochs=2, seed=0)


def rows_in_turn(order, steps_done=0):
    return [row for rows, places in order.windows(steps_done) for row in rows[places].tolist()]


def shares_of(job, order, ranks):
    batches = (Batches(job.dataset.examples, job.tables, rank, ranks) for rank in range(ranks))
    return list(zip(*(each.training(order) for each in batches), strict=True))


@pytest.mark.parametrize("window_rows", [1, 700, 1500, 5003, 10**6])
def test_an_epoch_has_each_row_once_and_resumes_at_any_step(window_rows):
    order = Order(rows=5003, window_rows=window_rows, batch_size=250, epochs=2, seed=3)
    rows = rows_in_turn(order)
    first, second = rows[:5003], rows[5003:]
    assert sorted(first) == sorted(second) == list(range(5003))
    assert first != second
    assert np.ptp(first[:250]) > 4000  # A batch comes from all over the file.
    assert max(len(window) for window, _ in order.windows(0)) < window_rows + 250
    for step in range(43):
        assert rows_in_turn(order, step) == rows[step // 21 * 5003 + step % 21 * 250 :]


def test_the_order_of_rows_stays_what_saved_runs_rely_on():
    plain = np.random.default_rng([7, 0]).permutation(100).tolist()
    assert rows_in_turn(Order(100, 100, 10, 1, 7)) == plain
    assert rows_in_turn(Order(5000, 1000, 10, 1, 7))[::1000] == [4088, 4481, 4758, 3967, 3104]


def test_the_ranks_share_out_each_batch(job):
    order = replace(job.order, window_rows=100)
    steps = shares_of(job, order, 3)
    assert len(steps) == job.steps
    examples = job.dataset.examples.read(np.arange(451))
    dense = torch.cat([share.dense for shares in steps for share in shares])
    np.testing.assert_equal(dense.numpy(), examples.dense[rows_in_turn(order)])


def test_the_model_is_a_deepfm(job, clicks):
    torch.manual_seed(0)
    model = DeepFM(job.dataset.schema).to_empty(device="cpu").requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    examples = job.dataset.examples.read(np.arange(451))
    cells = list(csv.DictReader(clicks.read_text().splitlines()))

    def pooled(tables, row):
        for table, column in zip(tables, job.dataset.schema.id_columns, strict=True):
            bag = [column.vocabulary.index(id) for id in cells[row][column.name].split("|") if id]
            yield model.tables.embedding_bags[table.name].weight[bag].sum(0) / max(1, len(bag))

    def logit(row):
        deep, dense = list(pooled(job.tables.deep, row)), torch.tensor(examples.dense[row])
        linear = model.bias + sum(pooled(job.tables.wide, row)) + dense @ model.dense_weights
        pairs = sum(left @ right for left, right in combinations(deep, 2))
        return linear + pairs + model.mlp(torch.cat([*deep, dense]))

    order = replace(job.order, window_rows=100)
    shares, rows = shares_of(job, order, 2)[0], rows_in_turn(order)[:45]
    expected = torch.cat([logit(row) for row in rows])
    losses, outputs = zip(*map(model, shares), strict=True)
    torch.testing.assert_close(torch.cat([logits for _, logits in outputs]), expected)
    mean_loss = torch.nn.BCEWithLogitsLoss()(expected, torch.tensor(examples.labels[rows]))
    assert np.mean(losses) == pytest.approx(mean_loss.item())


def test_columns_with_like_names_get_tables_of_their_own():
    names = [table.name for table in tables_for({"a.b": 1, "a b": 1, "a_b": 1, "a_b_": 1}).all]
    assert len(set(names)) == 8
    assert all(name.isidentifier() for name in names)
