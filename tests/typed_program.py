"""A user's program, for mypy alone. Names load lazily, and must not turn into `Any` for that."""

from typing import assert_type

import torch

import shardwright as sw


def use(model: sw.DistributedModelParallel, batch: sw.KeyedJaggedTensor) -> None:
    assert_type(sw.__version__, str)
    assert_type(batch["user"], sw.JaggedTensor)
    assert_type(batch.values(), torch.Tensor)
    assert_type(model.plan["user"], sw.Layout)
    assert_type(model.reshard({"user": sw.row_wise()}), sw.ReshardReport)
    assert_type(sw.PlanError("a class of the extension"), sw.PlanError)
    # Strict mypy fails on an ignore that is not needed.
    sw.table_wise("0")  # type: ignore[arg-type]
    sw.no_such_name()  # type: ignore[attr-defined]
