"""Quantized models in checkpoints, exports and state dicts."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardwright as sw
from quantized.naive import TABLES, TYPES, assert_answers, assert_holds
from shardwright import _core
from support.checkpoints import on_rank_zero, tensors_of
from support.layouts import plan_for
from support.models import quantize, shard, unsharded
from support.tables import Table
from support.twins import raises_on_all_ranks, refused

each_type = pytest.mark.parametrize("dtype", TYPES)


def original(layout, tables=TABLES):
    return shard(unsharded(tables), plan_for(tables, layout))


def blank(layout, dtype, tables=TABLES):
    return shard(sw.quantize(unsharded(tables, "meta"), dtype), plan_for(tables, layout))


def export(path, dtype):
    """Returns the file."""
    out, name = path / f"{dtype}.safetensors", "float16" if dtype == "fp16" else dtype
    on_rank_zero(lambda: _core.Checkpoint(path).export(out, name))
    return out


@pytest.mark.ranks(3)
@each_type
@pytest.mark.parametrize("layout", ["column_wise", 5])
def test_a_quantized_model_is_saved_once_and_loads_under_other_plans(layout, dtype, tmp_path):
    quantized = quantize(original(layout), dtype)
    sw.save(quantized, tmp_path)
    saved = sum(t.nbytes for file in tensors_of(tmp_path) for t in file.values())
    assert saved == sum(t.nbytes for t in quantized.full_state_dict().values())
    for other in ("mixed_devices", 8):
        model = blank(other, dtype)
        sw.load(model, tmp_path)
        assert_holds(model.full_state_dict(), dtype)
    assert_answers(model, dtype)
    assert_holds(load_file(export(tmp_path, dtype)), dtype)


@pytest.mark.ranks(2)
@each_type
def test_a_training_checkpoint_is_quantized_by_an_export_or_a_load(dtype, tmp_path):
    sw.save(original("mixed"), tmp_path)
    file = export(tmp_path, dtype)
    assert_holds(load_file(file), dtype)
    for load, path in (sw.load, tmp_path), (sw.load, file), (sw.load_safetensors, file):
        model = blank(7, dtype)
        load(model, path)
        assert_holds(model.full_state_dict(), dtype)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("layout", ["column_wise", "mixed_devices"])
def test_state_dicts_carry_codes_and_scales(layout, dtype, tmp_path):
    quantized = quantize(original(layout), dtype)
    plain = sw.quantize(unsharded(TABLES), dtype)
    dcp.save({"model": quantized}, checkpoint_id=tmp_path)
    models = [blank("mixed", dtype), blank(9, dtype), blank(layout, dtype)]
    dcp.load({"model": models[0]}, checkpoint_id=tmp_path)
    models[1].load_state_dict(plain.state_dict())
    models[2].load_state_dict(quantized.state_dict())
    for model in models:
        assert_holds(model.full_state_dict(), dtype)


@pytest.mark.ranks(2)
def test_codes_and_weights_are_never_cast_into_each_other(tmp_path):
    model, plain = original("row_wise"), unsharded(TABLES)
    quantized, plain_quantized = quantize(model, "int8"), sw.quantize(plain, "int8")
    to_codes = (quantized, plain), (plain_quantized, plain)
    for target, source in *to_codes, (model, plain_quantized), (plain, plain_quantized):
        with raises_on_all_ranks(sw.ShardwrightError, "only one of them is quantized"):
            target.load_state_dict(source.state_dict(), strict=False)
    sw.save(quantized, tmp_path)
    with refused(model, sw.CheckpointError, "in int8", r"from quantize\(\)"):
        sw.load(model, tmp_path)


@pytest.mark.ranks(2)
def test_a_nan_in_a_checkpoint_fails_a_load_or_an_export_and_changes_nothing(tmp_path):
    weight = torch.ones(9, 5)
    weight[8, 0] = math.nan
    tables = (Table("t", 9, 5, initial=weight),)
    sw.save(original("row_wise", tables), tmp_path)
    model = blank("row_wise", "int8", tables)
    with refused(model, sw.CheckpointError, 'row 8 of table "t" has a NaN'):
        sw.load(model, tmp_path)
    with raises_on_all_ranks(sw.CheckpointError, 'row 8 of table "t" has a NaN'):
        _core.Checkpoint(tmp_path).export(tmp_path / "out", "int4")
    assert not list((tmp_path / "out").iterdir())
