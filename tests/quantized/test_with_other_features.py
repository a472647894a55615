"""Quantized models with the rest of Shardwright, and of PyTorch."""

import copy
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from quantized.naive import TABLES, assert_answers, assert_holds
from support.batches import bags, keyed, random_batch
from support.layouts import plan_for
from support.models import collection, quantize, shard, unsharded
from support.twins import assert_equal, raises_on_all_ranks
from support.world import is_last_rank


def sharded(layout, **options):
    return shard(unsharded(TABLES), plan_for(TABLES, layout), **options)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_a_cast_of_the_model_leaves_codes_and_scales_alone(dtype):
    quantized = sw.quantize(unsharded(TABLES), "int8").to(dtype)
    assert quantized.gain.dtype == dtype
    assert_holds(quantized.state_dict(), "int8")
    assert all(value.is_meta for value in quantized.to("meta", dtype).state_dict().values())


def test_an_unsharded_copy_pickles_and_copies():
    quantized = sw.quantize(unsharded(TABLES), "int4")
    assert_answers(pickle.loads(pickle.dumps(quantized)), "int4")
    assert_answers(copy.deepcopy(quantized), "int4")


@pytest.mark.ranks(2)
def test_a_copy_made_in_inference_mode_is_an_ordinary_one(tmp_path):
    model, plain = sharded("mixed_devices"), unsharded(TABLES)
    sw.save(model, tmp_path)
    with torch.inference_mode():
        quantized, plain = quantize(model, "int8"), sw.quantize(plain, "int8")
    sw.load(quantized, tmp_path)
    plain.load_state_dict(quantized.full_state_dict())
    assert_answers(plain, "int8")


@pytest.mark.ranks(2)
def test_a_gradual_move_takes_a_slice_in_every_forward():
    quantized, plan = quantize(sharded("row_wise"), "int4"), plan_for(TABLES, "column_wise")
    move = quantized.begin_reshard(plan, bytes_per_step=1000)
    progress = []
    while not move.done and len(progress) < 20:
        with torch.no_grad():
            assert_answers(quantized, "int4", seed=len(progress))
        progress.append(move.progress)
    assert len(set(progress)) == len(progress) > 2 and progress[-1] == 1
    assert quantized.plan == sharded("column_wise").plan


@pytest.mark.ranks(2)
def test_the_copy_plans_for_itself_and_leaves_a_drained_rank_empty():
    model = sharded("row_wise")
    model.drain(1)
    quantized = quantize(model, "int4")
    assert_answers(quantized, "int4")
    free = sw.EmbeddingShardingPlanner(min_gain=0, horizon=10**9)
    quantized.reshard(free.plan(quantized))
    if is_last_rank():
        assert not any(quantized.local_tiles(table.name) for table in TABLES)
    assert_answers(quantized, "int4")


@pytest.mark.ranks(2)
def test_the_dense_part_may_hold_results_and_process_groups():
    model = sharded("row_wise")
    model.module.last = {"loss": model.module.gain * 2}
    model.module.norm = nn.SyncBatchNorm(2, process_group=dist.new_group([0, 1]))
    copied = quantize(model, "int8").module
    assert copied.norm.process_group is model.module.norm.process_group
    assert_equal(copied.last, {"loss": 2 * copied.gain})

    plain = unsharded(TABLES)
    plain.lock = threading.Lock()
    model.module.lock = plain.lock if is_last_rank() else None
    for each in model, plain:
        with raises_on_all_ranks(sw.ShardwrightError, "could not copy the model's dense part"):
            quantize(each, "int8")


@pytest.mark.ranks(2)
def test_a_root_collection_keeps_its_options_and_its_ssd_dir(tmp_path):
    def served(model):
        return model(keyed({"viewer": bags([1, 99, 22]), "author": bags([-1])})).values()

    tables, plan = TABLES[:1], {"user": sw.column_wise(devices="ssd")}
    options = {"on_bad_id": "skip", "wire_dtype": torch.bfloat16, "ssd_dir": tmp_path.name}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path.parent)
        model = shard(collection(tables), plan, **options)
        expected = shard(sw.quantize(collection(tables), "int4"), plan, **options)
    assert_equal(served(quantize(model, "int4")), served(expected))


def test_a_sharded_model_whose_root_is_compiled_is_quantized_saved_and_planned(tmp_path):
    model = shard(torch.compile(unsharded(TABLES), backend="eager"))
    sw.save(model, tmp_path)
    assert sw.EmbeddingShardingPlanner().plan(model) == model.plan
    quantized = quantize(model, "int8")
    sw.load(quantized, tmp_path)
    with torch.compiler.set_stance("force_eager"):
        assert_answers(quantized, "int8")


def test_pytorchs_own_layers_are_sharded_beside_quantized_tables():
    model, ids = unsharded(TABLES), torch.tensor([3, 0])
    model.places = nn.Embedding(4, 3)
    sharders = [*sw.get_default_sharders(), sw.EmbeddingSharder()]
    quantized = shard(sw.quantize(model, "int8"), sharders=sharders)
    assert_equal(quantized.module.places(ids), model.places(ids))
    assert_answers(quantized, "int8")


def test_the_pipeline_serves_it():
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = collection(TABLES[:1])

        def forward(self, batch):
            return None, self.bags(batch).values()

    quantized, plain = quantize(shard(Scorer()), "int4"), shard(sw.quantize(Scorer(), "int4"))
    batches = [keyed(random_batch(TABLES[:1], 3, seed)) for seed in range(3)]
    pipeline, unread = sw.TrainPipelineSparseDist(quantized, None, "cpu"), iter(batches)
    for batch in batches:
        assert_equal(pipeline.progress(unread), plain(batch)[1])
