"""Configs and unsharded collections, against loops over each bag."""

import copy
import math
import pickle

import pytest
import torch

import shardwright as sw
from shardwright._errors import ConfigError

SUM, MEAN = sw.PoolingType.SUM, sw.PoolingType.MEAN


def ramp(weight):
    weight.copy_(torch.arange(len(weight)).unsqueeze(1))


def batch_of(bags_by_key, weights=None, dtype=torch.int64):
    bags = [bag for key_bags in bags_by_key.values() for bag in key_bags]
    ids = torch.tensor([row for bag in bags for row in bag], dtype=dtype)
    lengths = torch.tensor([len(bag) for bag in bags], dtype=dtype)
    return sw.KeyedJaggedTensor(list(bags_by_key), ids, weights, lengths)


def pooled(rows=4, columns=2, is_weighted=False, **options):
    config = sw.EmbeddingBagConfig(rows, columns, "t", feature_names=["f"], **options)
    return sw.EmbeddingBagCollection([config], is_weighted)


BAGS = {
    "unused": [[99], [], [], [-5], []],
    "y": [[], [4, 4, 0], [], [2], []],
    "x": [[1], [], [3, 1], [0, 2, 3], [1]],
}


@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("pooling", [SUM, MEAN])
def test_pooled_outputs_and_gradients_match_a_loop(pooling, is_weighted, id_type):
    torch.manual_seed(0)
    collection = sw.EmbeddingBagCollection(
        [
            sw.EmbeddingBagConfig(5, 3, "b", feature_names=["x", "y"], pooling=pooling),
            sw.EmbeddingBagConfig(4, 1, "a", feature_names=["x"], pooling=pooling),
        ],
        is_weighted,
    )
    weights = torch.rand(13, requires_grad=True)
    output = collection(batch_of(BAGS, weights, id_type))

    def by_loop(feature, table, start):
        table, rows = collection.embedding_bags[table].weight, []
        for bag in BAGS[feature]:
            total = torch.zeros(table.shape[1])
            for place, row in enumerate(bag, start):
                total = total + table[row] * (weights[place] if is_weighted else 1)
            rows.append(total / len(bag) if bag and pooling is MEAN else total)
            start += len(bag)
        return torch.stack(rows)

    expected = torch.cat([by_loop("x", "b", 6), by_loop("y", "b", 2), by_loop("x", "a", 6)], dim=1)
    assert output.keys() == ["x@b", "y", "x@a"]
    assert output.length_per_key() == [3, 3, 1]
    torch.testing.assert_close(output.values(), expected)
    inputs, upstream = [*collection.parameters(), weights], torch.randn(5, 7)
    torch.testing.assert_close(
        torch.autograd.grad(output.values(), inputs, upstream, allow_unused=True),
        torch.autograd.grad(expected, inputs, upstream, allow_unused=True),
    )


def test_sequence_rows_follow_the_ids():
    collection = sw.EmbeddingCollection(
        [
            sw.EmbeddingConfig(5, 2, "b", feature_names=["x", "y"], init_fn=ramp),
            sw.EmbeddingConfig(4, 3, "a", feature_names=["x"], init_fn=ramp),
        ]
    )
    output = collection(batch_of(BAGS))
    assert list(output) == ["x@b", "y", "x@a"]
    assert output["y"].values().tolist() == [[4, 4], [4, 4], [0, 0], [2, 2]]
    assert output["y"].lengths().tolist() == [0, 3, 0, 1, 0]
    assert output["x@a"].values().tolist() == [[row] * 3 for row in (1, 3, 1, 0, 2, 3, 1)]
    output["y"].values().sum().backward()
    assert collection.embeddings["b"].weight.grad[:, 0].tolist() == [1, 0, 1, 0, 2]
    assert list(collection.state_dict()) == ["embeddings.b.weight", "embeddings.a.weight"]
    with pytest.raises(ConfigError, match=r"widths \[2, 3\]"):
        collection.embedding_dim()


@pytest.mark.parametrize("bags", [[], [[], []]], ids=["no samples", "no ids"])
@pytest.mark.parametrize("data_type", [sw.DataType.FP32, sw.DataType.FP16])
def test_empty_batches_give_zeros_and_no_gradient(bags, data_type):
    collection = pooled(pooling=MEAN, data_type=data_type)
    output = collection(batch_of({"f": bags})).values()
    assert torch.equal(output, torch.zeros(len(bags), 2))
    output.sum().backward()
    assert not collection.embedding_bags["t"].weight.grad.any()


def test_offsets_serve_as_well_as_lengths_and_caches_are_not_trusted():
    batch = sw.KeyedJaggedTensor(
        ["f"], torch.tensor([1, 3, 2]), offsets=torch.tensor([0, 2, 3]), length_per_key=[1]
    )
    assert pooled(init_fn=ramp)(batch)["f"].tolist() == [[4, 4], [2, 2]]


def test_fp16_tables_add_and_answer_in_fp32():
    options = {"data_type": sw.DataType.FP16, "init_fn": ramp}
    collection = pooled(2049, 1, **options)
    assert collection.embedding_bags["t"].weight.dtype == torch.float16
    output = collection(batch_of({"f": [[2048, 1]]})).values()
    assert output.dtype == torch.float32
    assert output.item() == 2049  # fp16 has no such number.
    sequence = sw.EmbeddingCollection([sw.EmbeddingConfig(4, 1, "f", **options)])
    assert sequence(batch_of({"f": [[3]]}))["f"].values().dtype == torch.float32


def ints(*values):
    return torch.tensor(values, dtype=torch.int64)


BAD_BATCHES = {
    'feature "f" has id 4, but table "t" has rows 0..3': {"values": ints(0, 4, 1)},
    'feature "f" has id -1': {"values": ints(0, -1, 1)},
    "offsets end at 2, but it has 3 ids": {"lengths": None, "offsets": ints(0, 1, 2)},
    "offsets do not start at 0": {"lengths": None, "offsets": ints(1, 2, 3)},
    "offsets decrease": {"lengths": None, "offsets": ints(0, 2, 1, 3)},
    "lengths disagree with its offsets": {"offsets": ints(0, 1, 3)},
    "neither lengths nor offsets": {"lengths": None},
    "lengths add up to 2, but it has 3 ids": {"lengths": ints(1, 1)},
    "lengths include -1": {"lengths": ints(-1, 2, 2)},
    f"lengths include {2**62}": {"lengths": ints(*[2**62] * 4, 3)},
    "2 keys, but 5 lengths": {"keys": ["f", "g"], "lengths": ints(1, 1, 1, 0, 0)},
    "stride=3, but 2 lengths": {"stride": 3},
    'feature "f" is missing': {"keys": ["g"]},
    'feature "f" is in the batch 2 times': {"keys": ["f", "f"]},
    "values are torch.float32": {"values": torch.zeros(3)},
    "values are a list": {"values": [0, 1, 2]},
    "values have the shape": {"values": ints(0, 1, 2).unsqueeze(1)},
    "lengths are torch.float32": {"lengths": torch.tensor([2.0, 1.0])},
}
BAD_WEIGHTS = {
    "has no weights": None,
    "weights are torch.int64": ints(1, 1, 1),
    r"weights have the shape \(2,\), but it has 3 ids": torch.ones(2),
}
GOOD = {"keys": ["f"], "values": ints(0, 1, 2), "lengths": ints(2, 1)}


@pytest.mark.parametrize("message", BAD_BATCHES)
def test_a_bad_batch_raises_in_forward_and_names_the_cause(message):
    batch = sw.KeyedJaggedTensor(**GOOD | BAD_BATCHES[message])
    sequence = sw.EmbeddingCollection([sw.EmbeddingConfig(4, 2, "t", feature_names=["f"])])
    for collection in (pooled(), sequence):
        with pytest.raises(sw.BatchError, match=message):
            collection(batch)


@pytest.mark.parametrize("message", BAD_WEIGHTS)
def test_bad_weights_matter_only_to_a_weighted_collection(message):
    batch = sw.KeyedJaggedTensor(**GOOD, weights=BAD_WEIGHTS[message])
    assert pooled(init_fn=ramp)(batch)["f"].tolist() == [[1, 1], [2, 2]]
    with pytest.raises(sw.BatchError, match=message):
        pooled(is_weighted=True)(batch)


def test_a_batch_of_another_type_is_refused():
    with pytest.raises(sw.BatchError, match="is a dict"):
        pooled()(GOOD)


def test_config_defaults_and_positions():
    config = sw.EmbeddingBagConfig(16, 2, "t")
    assert (config.feature_names, config.pooling) == (["t"], SUM)
    assert (config.get_weight_init_min(), config.get_weight_init_max()) == (-0.25, 0.25)
    config = sw.EmbeddingConfig(16, 2, "t", sw.DataType.FP16, ["f"], 3.0, 1.0, None, ramp)
    assert (config.weight_init_min, config.weight_init_max, config.init_fn) == (1.0, 3.0, ramp)


@pytest.mark.parametrize(
    "option",
    [
        {"num_embeddings": 0},
        {"num_embeddings": 1e6},
        {"embedding_dim": -1},
        {"name": 3},
        {"data_type": "FP32"},
        {"pooling": "mean"},
        {"feature_names": "user"},
        {"feature_names": ["f", "f"]},
        {"weight_init_min": 0.9},
        {"weight_init_max": math.nan},
        {"init_fn": 0.0},
        {"need_pos": True},
        {"num_embeddings_post_pruning": 2},
        {"use_virtual_table": True},
    ],
    ids=str,
)
def test_a_bad_config_names_its_option(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        sw.EmbeddingBagConfig(**{"num_embeddings": 4, "embedding_dim": 2, "name": "t"} | option)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([], "no tables"),
        ([("a", []), ("a", ["f"])], 'two tables are named "a"'),
        ([("", ["f"])], "table 0 has no name"),
        ([("a.b", [])], "has a dot"),
        ([("items", [])], "attribute of torch.nn.ModuleDict"),
        ([("a", ["f"]), ("b", ["f", "f@a"])], 'the key "f@a"'),
    ],
)
def test_unusable_names_are_refused(tables, message):
    configs = [sw.EmbeddingBagConfig(4, 2, name, feature_names=names) for name, names in tables]
    with pytest.raises(ConfigError, match=message):
        sw.EmbeddingBagCollection(configs)


def test_what_a_collection_would_ignore_is_refused():
    with pytest.raises(ConfigError, match="takes shardwright's EmbeddingConfig"):
        sw.EmbeddingCollection([sw.EmbeddingBagConfig(4, 2, "t")])
    with pytest.raises(ConfigError, match="need_indices"):
        sw.EmbeddingCollection([sw.EmbeddingConfig(4, 2, "t")], need_indices=True)
    with pytest.raises(ConfigError, match="is_weighted='meta'"):
        sw.EmbeddingBagCollection([sw.EmbeddingBagConfig(4, 2, "t")], "meta")


@pytest.mark.parametrize(
    ("bounds", "low", "high"),
    [({}, -0.05, 0.05), ({"weight_init_min": 2, "weight_init_max": 3}, 2, 3)],
)
def test_initial_weights_span_their_range(bounds, low, high):
    torch.manual_seed(0)
    weight = pooled(400, 8, **bounds).embedding_bags["t"].weight
    margin = (high - low) / 100
    assert low <= weight.min() < low + margin
    assert high - margin < weight.max() <= high


def test_an_init_fn_may_return_a_new_tensor():
    assert pooled(init_fn=torch.ones_like).embedding_bags["t"].weight.eq(1).all()
    with pytest.raises(ConfigError, match=r"init_fn returned the shape \(2,\)"):
        pooled(init_fn=lambda weight: torch.ones(2))


def test_meta_tables_take_no_memory_until_they_are_reset():
    with torch.device("meta"):
        assert pooled(10**12, 64).embedding_bags["t"].weight.is_meta
    configs = [sw.EmbeddingBagConfig(4, 1, "f", init_fn=ramp)]
    collection, batch = sw.EmbeddingBagCollection(configs, device="meta"), batch_of({"f": [[3]]})
    assert collection.embedding_bag_configs() == configs
    with pytest.raises(ConfigError, match="on the meta device"):
        collection(batch)
    collection.to_empty(device="cpu").reset_parameters()
    assert collection(batch).values().item() == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_collection_copies_like_any_module(duplicate):
    collection, batch = pooled(), sw.KeyedJaggedTensor(**GOOD)
    twin = duplicate(collection)
    assert list(twin.state_dict()) == ["embedding_bags.t.weight"]
    assert torch.equal(twin(batch).values(), collection(batch).values())
