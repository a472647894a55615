"""Any plan on any number of ranks gives what plain PyTorch gives in one process."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import shardwright as sw
from support.layouts import on_every_layout
from support.tables import ADAGRAD, ADAM, EVERY_KIND, OPTIMIZERS, SGD, Table, altered
from support.twins import Twins, assert_equal, linear_loss, snapshot
from support.world import rank


@pytest.mark.ranks(1, 2, 3, 4)
@on_every_layout
def test_every_layout_with_every_optimizer(layout):
    tables = [
        replace(table, name=f"{table.name}_{name}", optimizer=optimizer)
        for table in EVERY_KIND
        for name, optimizer in OPTIMIZERS.items()
    ]
    Twins(layout, tables).train(10)


@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_one_optimizer_for_all_tables(layout, optimizer):
    Twins(layout, altered(EVERY_KIND, optimizer=OPTIMIZERS[optimizer])).train(3)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("seed", range(4))
def test_random_bands_tiles_replicas_and_devices(seed):
    Twins(seed).train(10)


@pytest.mark.ranks(1, 2, 3, 4)
def test_the_default_plan():
    Twins(None).train(10)


def test_no_process_group_is_one_rank():
    twins = Twins("mixed")
    twins.train()
    assert twins.reshard("column_wise").bytes_moved == 0
    twins.train()


@pytest.mark.ranks(2)
@on_every_layout
def test_a_long_run_that_never_rounds_is_exact(layout):
    tables = altered(EVERY_KIND, optimizer=SGD.but(lr=0.25), mean=False)
    Twins(layout, tables, dense=False, tolerance=0).train(50, loss=linear_loss)


@pytest.mark.ranks(2)
@on_every_layout
def test_a_batch_in_which_every_id_comes_many_times(layout):
    tables = altered(EVERY_KIND, optimizer=SGD.but(lr=0.25), mean=False)
    twins = Twins(layout, tables, dense=False, tolerance=0)
    twins.step(twins.batches([700, 300]), linear_loss)
    twins.train(1, loss=linear_loss)


@pytest.mark.ranks(2)
@on_every_layout
def test_evaluation_changes_nothing(layout):
    twins = Twins(layout)
    twins.train(1)
    before = snapshot(twins.model)
    with torch.no_grad():
        assert not twins.forward().ours.requires_grad
    twins.model.eval()
    with torch.inference_mode():
        twins.forward()
    twins.model.train()
    assert_equal(snapshot(twins.model), before)
    twins.train()


@pytest.mark.ranks(2)
@on_every_layout
def test_frozen_tables_beside_ones_that_train(layout):
    Twins(layout, (*altered(EVERY_KIND[::2], frozen=True), *EVERY_KIND[1::2])).train()


@pytest.mark.ranks(2)
@on_every_layout
def test_a_feature_that_feeds_two_sequence_tables(layout):
    tables = [Table(name, 9, 4, ADAM, "sequences", features=("item",)) for name in "ba"]
    twins = Twins(layout, tables)
    assert {"sequences.item@a", "sequences.item@b"} < set(twins.model(twins.batches()[rank()]))
    twins.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", [1, 3, 5])
def test_cuda_tiles_that_span_many_blocks(seed):
    tables = (*EVERY_KIND, Table("long", 200, 4, ADAGRAD))
    with mock.patch("shardwright._sharded.torch_strip.BLOCK_BYTES", 128):
        twins = Twins("mixed_devices", tables)
        assert len(twins.model.local_tiles("long")) > 3
        for layout in (seed, "row_wise", "mixed_devices", "data_parallel"):
            twins.step()
            twins.step()
            twins.reshard(layout, slices=3)
        # Back on the CPU, where a tile is one piece.
        twins.reshard({table.name: sw.row_wise(devices="cpu") for table in tables})
        twins.train()
