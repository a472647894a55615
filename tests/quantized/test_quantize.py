"""`quantize`, on unsharded and sharded models."""

import math
from dataclasses import replace

import pytest
import torch

import shardwright as sw
from quantized.naive import TABLES, TOP_CODE, TYPES, assert_answers, assert_holds, rounded, stored
from support.batches import bags, keyed, random_batch
from support.layouts import on_every_layout, plan_for
from support.models import collection, quantize, shard, unsharded
from support.tables import Table
from support.twins import (
    Twins,
    assert_close,
    assert_equal,
    curved_loss,
    raises_on_all_ranks,
    refused,
)
from support.world import is_last_rank, rank, world_size

each_type = pytest.mark.parametrize("dtype", TYPES)
each_code = pytest.mark.parametrize("dtype", list(TOP_CODE))


def sharded(layout, tables=TABLES, device="cpu"):
    return shard(unsharded(tables, device), plan_for(tables, layout))


def every_row(model, table):
    ids = torch.arange(table.rows)
    batch = sw.KeyedJaggedTensor([table.name], ids, lengths=torch.tensor([table.rows]))
    return model(batch)[table.name].values().detach()


@each_type
def test_an_unsharded_model_matches_the_naive_one_and_its_source_is_unchanged(dtype):
    model = unsharded(TABLES)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    quantized = sw.quantize(model, dtype)
    assert_holds(quantized.state_dict(), dtype)
    assert_answers(quantized, dtype)
    assert quantized.bags.embedding_bag_configs()[0].data_type is sw.DataType[dtype.upper()]
    assert not quantized.training
    quantized.gain.zero_()
    assert_equal(model.state_dict(), before)
    assert model.training and model.gain.requires_grad


@each_code
@pytest.mark.parametrize("spread", [1e-40, 1e-6, 1, 1e30])
@pytest.mark.parametrize("centre", [0, 1000])
def test_each_value_is_within_half_a_step(dtype, spread, centre):
    weight = (torch.randn(300, 33, generator=torch.Generator().manual_seed(0)) + centre) * spread
    table = Table("t", 300, 33, module="sequences", initial=weight)
    found, weight = every_row(sw.quantize(collection([table]), dtype), table), weight.double()
    step = (weight.amax(1, keepdim=True) - weight.amin(1, keepdim=True)) / TOP_CODE[dtype]
    rounding = 4 * 2**-24 * weight.abs().amax(1, keepdim=True) + 255 * 2**-149
    assert ((found - weight).abs() <= step / 2 + rounding).all()


@pytest.mark.ranks(3)
@on_every_layout
@each_type
def test_no_layout_changes_a_bit_of_what_is_stored(layout, dtype):
    model = sharded(layout)
    quantized = quantize(model, dtype)
    assert quantized.plan == model.plan
    assert_holds(quantized.full_state_dict(), dtype)
    assert_answers(quantized, dtype)


@pytest.mark.ranks(2, 4)
@each_code
def test_a_quantized_model_is_sharded_and_moves_between_random_layouts(dtype):
    model = shard(sw.quantize(unsharded(TABLES), dtype), plan_for(TABLES, 1))
    for seed in range(2, 8):
        plan = plan_for(TABLES, seed)
        if seed % 3:
            model.reshard(plan, max_extra_bytes=5000 if seed % 3 == 1 else None)
        else:
            model.begin_reshard(plan, bytes_per_step=4000).finish()
        assert_holds(model.full_state_dict(), dtype)
        assert_answers(model, dtype, seed=seed)


@pytest.mark.ranks(2)
@each_code
def test_a_sequence_table_across_devices_and_ranks_gives_rows_in_the_order_of_the_ids(dtype):
    table = next(table for table in TABLES if table.name == "item")
    plan = {"item": sw.row_wise(ranks=[0, 0, 1], sizes=[4, 9, 16], devices=["cuda", "cpu", "ssd"])}
    ids = bags([28, 0, 13, 4], [], [3, 28, 12, 5 + rank()])
    batch = keyed({"seen": ids, "bought": ids})
    found = quantize(shard(collection([table]), plan), dtype)(batch)["seen"]
    expected = sw.quantize(collection([table]), dtype)(batch)["seen"]
    assert_equal(found.values(), expected.values())
    assert found.lengths().tolist() == [4, 0, 4]


def served(dtype):
    table = replace(TABLES[0], module="sequences", features=("user",))
    layouts = (sw.row_wise(), sw.column_wise(), sw.table_wise(world_size() - 1))
    models = [quantize(shard(collection([table]), {"user": each}), dtype) for each in layouts]
    return [every_row(model, table) for model in models]


@each_code
def test_one_table_gives_the_same_answers_on_1_2_3_and_4_ranks(pool, dtype):
    answers = [a for world in (1, 2, 3, 4) for each in pool.run(world, served, dtype) for a in each]
    assert len(answers) == 30
    assert all(torch.equal(answer, answers[0]) for answer in answers)


@pytest.mark.ranks(2)
def test_a_dict_picks_tables_and_a_quantized_model_can_be_quantized_again():
    once = quantize(sharded("mixed_devices"), {"user": "int8", "tag": "int8"})
    state = quantize(once, {"word": "int4", "tag": "int8"}).full_state_dict()
    types = {"user": "int8", "tag": "int8", "word": "int4", "short": "fp16"}
    for table in TABLES:
        kept = {"": table.weight()}
        wanted = stored(table.weight(), types[table.name]) if table.name in types else kept
        assert_equal({end: state[table.key + end] for end in wanted}, wanted)
    plain = sw.quantize(sw.quantize(unsharded(TABLES), {"user": "int8"}), {"user": "int4"})
    key = TABLES[0].key
    assert_equal(quantize(once, {"user": "int4"}).full_state_dict()[key], plain.state_dict()[key])


@pytest.mark.ranks(2)
def test_the_source_trains_on_and_the_copy_stays():
    twins = Twins("mixed")
    twins.step()
    move = twins.model.begin_reshard(plan_for(twins.tables, "column_wise"), bytes_per_step=1000)
    twins.step()
    random_state, batch = torch.get_rng_state(), random_batch(twins.tables, 4, 0)
    quantized = quantize(twins.model, "int8")
    assert not move.done and torch.equal(torch.get_rng_state(), random_state)
    with torch.no_grad():
        before = quantized(batch)
        assert_close(before, twins.model(batch), 0.02)
    twins.train(2)
    assert_equal(quantized(batch), before)


@pytest.mark.ranks(2)
@each_code
def test_tables_on_meta_get_their_initial_weights_quantized(dtype):
    torch.manual_seed(0)
    expected = quantize(sharded("table_wise", device="meta"), dtype).full_state_dict()
    torch.manual_seed(0)
    model = shard(sw.quantize(unsharded(TABLES, "meta"), dtype), plan_for(TABLES, "mixed_devices"))
    found = model.full_state_dict()
    for state in found, expected:  # The other was rounded to fp16 on the way.
        del state[TABLES[-2].key], state[TABLES[-2].key + "_scale"]
    assert_equal(found, expected)


@pytest.mark.ranks(1, 2)
@each_type
def test_training_is_a_clear_error(dtype):
    plain, model = sw.quantize(unsharded(TABLES), dtype), quantize(sharded("row_wise"), dtype)
    for each in plain, model:
        with pytest.raises(sw.ShardwrightError, match="quantized model cannot be trained"):
            curved_loss(each.train()(random_batch(TABLES, 3, 0))).backward()
    with pytest.raises(sw.ShardwrightError, match="cannot be trained"):
        model.requires_grad_(True)
    with pytest.raises(sw.ShardwrightError, match="cannot be trained"):
        model.module.bags.embedding_bags["user"].weight.requires_grad = True
    assert_holds(model.full_state_dict(), dtype)
    assert_answers(model, dtype)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["row_wise", "column_wise"])
@pytest.mark.parametrize(
    ("dtype", "value", "words"),
    [("int8", math.nan, "a NaN"), ("int4", -math.inf, "from -inf"), ("fp16", 7e4, "to 7e4")],
)
def test_a_value_that_the_type_cannot_hold_is_named(layout, dtype, value, words):
    weight = torch.ones(9, 5)
    weight[7, 4] = value
    tables = (Table("t", 9, 5, initial=weight),)
    model = sharded(layout, tables)
    for each in model, unsharded(tables):
        with raises_on_all_ranks(sw.ShardwrightError, 'row 7 of table "t"', words):
            quantize(each, dtype)
    assert model({"t": bags([0])})["bags.t"].shape == (1, 5)


@pytest.mark.ranks(2)
def test_bad_arguments_are_refused_on_every_rank():
    model = sharded("row_wise")
    with refused(model, sw.PlanError, "dtype='int3' must be"):
        quantize(model, "int3" if is_last_rank() else "int8")
    with refused(model, sw.PlanError, 'unknown table "nobody"'):
        quantize(model, {"nobody": "int8"})
    with refused(model, sw.PlanError, 'table "user"'):
        quantize(model, "int4" if is_last_rank() else "int8")
    with raises_on_all_ranks(sw.ShardwrightError, "Pass its DistributedModelParallel"):
        quantize(model.module, "int8")
    partly = unsharded(TABLES)
    partly.bags = sw.quantize(partly.bags, "int8")
    with raises_on_all_ranks(sw.PlanError, 'module "bags" is quantized'):
        shard(partly)


def test_only_quantize_makes_codes():
    with pytest.raises(sw.ShardwrightError, match=r"pass the model to quantize\(\)"):
        sw.EmbeddingCollection([sw.EmbeddingConfig(4, 4, "t", sw.DataType.INT8)])
    with pytest.raises(sw.ShardwrightError, match="has no EmbeddingBagCollection"):
        sw.quantize(torch.nn.Linear(2, 2), "int8")


@pytest.mark.ranks(2)
def test_pytorchs_own_layers_are_quantized_once_they_are_sharded():
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([torch.nn.Embedding(9, 5), torch.nn.EmbeddingBag(9, 5)])
    rows = [rounded(layer.weight.detach(), "int4") for layer in layers]
    sw.apply_optimizer_in_backward(torch.optim.SGD, layers.parameters(), {"lr": 1})
    plan = {"0": sw.column_wise(), "1": sw.row_wise()}
    model = shard(layers, plan, sharders=[sw.EmbeddingSharder(), sw.EmbeddingBagSharder()])
    quantized, ids = quantize(model, "int4"), torch.tensor([[8, 0, 3]])
    assert list(quantized.state_dict()) == [f"{i}.weight{e}" for i in "01" for e in ("", "_scale")]
    assert_equal(quantized.module[0](ids), rows[0][ids])
    assert_close(quantized.module[1](ids), rows[1][ids].mean(1))
