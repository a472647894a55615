"""RowWiseAdagrad, and the choice of the optimizer that runs in backward."""

import copy
import math

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.optim import SGD, Adagrad, Adam, AdamW

import shardwright as sw
from shardwright._errors import ConfigError
from shardwright._modules.optimizers import fused_options, recorded_options


def table(rows=2, columns=2, dtype=torch.float32):
    return torch.nn.Parameter(torch.ones(rows, columns, dtype=dtype))


def test_a_row_has_one_accumulator():
    weight = table()
    optimizer = sw.RowWiseAdagrad([weight], lr=0.5)
    weight.grad = torch.tensor([[1.0, 7.0], [0.0, 0.0]])
    optimizer.step()
    assert optimizer.state[weight]["sum"].tolist() == [25, 0]
    assert optimizer.state[weight]["step"] == 1
    torch.testing.assert_close(weight.data, torch.tensor([[0.9, 0.3], [1.0, 1.0]]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.3, "lr_decay": 0.2, "eps": 0.1},
        {"weight_decay": 0.4, "maximize": True, "initial_accumulator_value": 2.0},
    ],
    ids=str,
)
def test_at_width_one_it_is_adagrad(options):
    torch.manual_seed(0)
    ours, theirs = table(6, 1), table(6, 1)
    row_wise, plain = sw.RowWiseAdagrad([ours], **options), Adagrad([theirs], **options)
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(6, 1)
        row_wise.step()
        plain.step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(row_wise.state[ours]["sum"], plain.state[theirs]["sum"][:, 0])


@pytest.mark.parametrize("by_element", [False, True])
def test_a_sparse_gradient_is_summed_and_touches_only_its_rows(by_element):
    sparse, dense = table(4, 3), table(4, 3)
    ids, upstream = torch.tensor([2, 0, 2]), torch.arange(9.0).view(3, 3)
    for weight in (sparse, dense):
        torch.nn.functional.embedding(ids, weight, sparse=weight is sparse).backward(upstream)
    if by_element:
        sparse.grad = sparse.grad.to_dense().to_sparse()
    sw.RowWiseAdagrad([sparse, dense], weight_decay=0.5).step()
    torch.testing.assert_close(sparse[[0, 2]], dense[[0, 2]])
    assert sparse[[1, 3]].eq(1).all()
    assert dense[[1, 3]].lt(1).all()


def test_the_sums_of_an_fp16_table_stay_fp32_through_a_state_dict():
    weight = table(dtype=torch.float16)
    optimizer = sw.RowWiseAdagrad([weight], lr=0.25)
    weight.grad = torch.full_like(weight, 2**-14)
    assert optimizer.step(lambda: 3.0) == 3.0
    assert weight.eq(0.75).all()
    resumed = sw.RowWiseAdagrad([weight])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert resumed.state[weight]["sum"].tolist() == [2**-28] * 2
    assert resumed.param_groups[0]["lr"] == 0.25


def test_row_wise_adagrad_refuses_bad_arguments():
    with pytest.raises(ConfigError, match="lr=-1"):
        sw.RowWiseAdagrad([table()], lr=-1)
    with pytest.raises(ConfigError, match=r"shape \(3,\)"):
        sw.RowWiseAdagrad([torch.nn.Parameter(torch.ones(3))])


ADAGRAD_OPTIONS = {"eps", "lr_decay", "initial_accumulator_value"}


@pytest.mark.parametrize(
    ("optimizer_class", "name", "own_options"),
    [
        (SGD, "sgd", set()),
        (Adagrad, "adagrad", ADAGRAD_OPTIONS),
        (sw.RowWiseAdagrad, "rowwise_adagrad", ADAGRAD_OPTIONS),
        (Adam, "adam", {"eps", "betas"}),
    ],
)
def test_defaults_are_the_real_optimizers(optimizer_class, name, own_options):
    real = optimizer_class([table()]).defaults
    expected = {option: real[option] for option in {"lr", "weight_decay", "maximize"} | own_options}
    assert fused_options(optimizer_class, {}) == {"optimizer": name, **expected}
    assert fused_options(optimizer_class, real) == {"optimizer": name, **expected}


@pytest.mark.parametrize("apply", [sw.apply_optimizer_in_backward, _apply_optimizer_in_backward])
def test_the_choice_is_read_back(apply):
    weight = table()
    assert recorded_options(weight) is None
    apply(Adam, [weight], {"lr": 0.5, "betas": (0.5, 0.25), "foreach": True})
    options = recorded_options(weight)
    assert (options["optimizer"], options["lr"], options["betas"]) == ("adam", 0.5, (0.5, 0.25))
    apply(SGD, [weight], {})
    with pytest.raises(ConfigError, match=r"2 optimizers \(Adam, SGD\)"):
        recorded_options(weight)


def test_choosing_only_records():
    weight, options = table(), {"lr": 1.0}
    sw.apply_optimizer_in_backward(SGD, iter([weight, weight]), options)
    options["lr"] = 2.0
    weight.sum().backward()
    assert weight.eq(1).all()
    assert weight.grad.eq(1).all()
    assert (weight._optimizer_classes, weight._optimizer_kwargs) == ([SGD], [{"lr": 1.0}])


@pytest.mark.parametrize(
    ("optimizer_class", "options", "message"),
    [
        (AdamW, {}, "AdamW"),
        ("sgd", {}, "'sgd'"),
        (SGD, 0.1, "Pass a dict"),
        (SGD, {"momentum": 0.9}, "momentum=0.9 is not supported"),
        (SGD, {"learning_rate": 0.1}, "no option 'learning_rate'"),
        (SGD, {"eps": 0.1}, "no option 'eps'"),
        (SGD, {"differentiable": True}, "differentiable"),
        (SGD, {"lr": -0.1}, "lr=-0.1"),
        (SGD, {"lr": "0.1"}, "lr='0.1'"),
        (SGD, {"maximize": "no"}, "maximize='no'"),
        (Adagrad, {"eps": math.nan}, "eps=nan"),
        (sw.RowWiseAdagrad, {"weight_decay": math.inf}, "weight_decay=inf"),
        (Adam, {"amsgrad": True}, "amsgrad"),
        (Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}, "decoupled_weight_decay"),
        (Adam, {"betas": (0.9, 1.0)}, r"betas\[1\]=1.0"),
        (Adam, {"betas": 0.9}, "a pair"),
    ],
)
def test_what_cannot_be_honoured_is_refused(optimizer_class, options, message):
    weight = table()
    with pytest.raises(ConfigError, match=message):
        sw.apply_optimizer_in_backward(optimizer_class, [weight], options)
    assert recorded_options(weight) is None


def test_a_choice_after_sharding_is_refused():
    plain, sharded = table(), table()
    sharded._shardwright_sharded = True
    for params in (iter([]), [plain, sharded]):
        with pytest.raises(ConfigError, match="before sharding"):
            sw.apply_optimizer_in_backward(SGD, params, {})
    assert recorded_options(plain) is None


@pytest.mark.parametrize("params", [table(), [("weight", table())]], ids=["tensor", "named"])
def test_params_must_be_a_list_of_tensors(params):
    with pytest.raises(ConfigError, match="params"):
        sw.apply_optimizer_in_backward(SGD, params, {})
