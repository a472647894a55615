"""The fused optimizers' options, and `fused_optimizer`."""

import pytest
import torch

import shardwright as sw
from support.batches import bags, keyed
from support.layouts import on_every_layout
from support.models import config, shard
from support.tables import ADAGRAD, ADAM, EVERY_KIND, ROW_WISE_ADAGRAD, SGD, Optimizer, Table
from support.twins import Twins, assert_close, assert_equal, snapshot

ADAGRAD_OPTIONS = [
    {"weight_decay": 0.1},
    {"lr_decay": 0.2},
    {"maximize": True},
    {"initial_accumulator_value": 0.5},
    {"weight_decay": 0.1, "lr_decay": 0.2, "maximize": True, "initial_accumulator_value": 0.5},
]
VARIANTS = [
    SGD.but(weight_decay=0.1),
    SGD.but(weight_decay=0.1, maximize=True),
    ADAM.but(betas=(0.5, 0.9)),
    ADAM.but(weight_decay=0.1),
    ADAM.but(weight_decay=0.1, maximize=True),
    *(base.but(**options) for base in (ADAGRAD, ROW_WISE_ADAGRAD) for options in ADAGRAD_OPTIONS),
]


@pytest.mark.ranks(2)
@on_every_layout
def test_options_follow_pytorch(layout):
    twins = Twins(layout, [Table(f"t{index}", 20, 7, it) for index, it in enumerate(VARIANTS)])
    twins.train(5)
    # Rows that arrive untouched must bring their initial accumulator along.
    twins.reshard("mixed_devices" if layout == "row_wise" else "row_wise")
    twins.train(5)


@pytest.mark.ranks(2)
@on_every_layout
def test_defaults_are_pytorchs(layout):
    optimizers = [Optimizer(name, {}) for name in ("SGD", "Adagrad", "Adam")]
    optimizers.append(Optimizer("RowWiseAdagrad", {"lr": 0.01}))
    twins = Twins(layout, [Table(it.name, 20, 7, it) for it in optimizers], dense=False)
    # Gradients of one sign, which the default eps needs.
    twins.train(10, loss=lambda outputs, _: sum(value.exp().sum() for value in outputs.values()))


@pytest.mark.ranks(2)
@on_every_layout
def test_a_scheduler_keeps_working_across_a_reshard(layout):
    twins = Twins(layout)
    fused = twins.model.fused_optimizer
    scheduler = torch.optim.lr_scheduler.ExponentialLR(fused, gamma=0.5)
    for step in range(4):
        if step == 2:
            twins.reshard(7)
        twins.step()
        fused.step()
        scheduler.step()
        for plain in twins.plain_tables.values():
            plain.options["lr"] *= 0.5
    assert twins.model.fused_optimizer is fused
    twins.check()


@pytest.mark.ranks(3)
@on_every_layout
def test_each_table_has_one_param_group_on_every_rank(layout):
    twins = Twins(layout)
    fused = twins.model.fused_optimizer
    assert isinstance(fused, torch.optim.Optimizer)
    rates = [(group["name"], group["lr"]) for group in fused.param_groups]
    assert rates == [(table.name, table.optimizer.options["lr"]) for table in EVERY_KIND], rates
    fused.param_groups[1]["lr"] = twins.plain_tables["tag"].options["lr"] = 0.03
    twins.train()


@pytest.mark.ranks(2)
def test_step_and_zero_grad_do_nothing():
    twins = Twins("mixed")
    twins.step()
    twins.accumulate()
    before = snapshot(twins.model)
    twins.model.fused_optimizer.step()
    twins.model.fused_optimizer.zero_grad()
    assert_equal(snapshot(twins.model), before)
    twins.train(1)


def test_a_table_with_no_optimizer_gets_sgd_and_a_warning():
    module = sw.EmbeddingBagCollection([config(Table("t", 3, 2))])
    expected = module.embedding_bags["t"].weight.detach().clone()
    with pytest.warns(UserWarning, match="SGD"):
        model = shard(module)
    model(keyed({"t": bags([1])})).values().sum().backward()
    expected[1] -= 0.01
    assert_close(model.full_state_dict(), {"embedding_bags.t.weight": expected}, 1e-7)


def test_choosing_an_optimizer_after_sharding_raises():
    module = sw.EmbeddingBagCollection([config(Table("t", 3, 2))])
    weights = list(module.parameters())
    sw.apply_optimizer_in_backward(torch.optim.SGD, weights, {"lr": 1})
    model = shard(module)
    for parameters in (weights, model.module.parameters()):
        with pytest.raises(sw.ShardwrightError):
            sw.apply_optimizer_in_backward(torch.optim.Adam, parameters, {"lr": 1})
