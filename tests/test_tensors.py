"""The jagged and keyed tensors, and ShardedTable."""

import copy
import io
import os
import pickle
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.utils import _pytree as pytree

import shardwright as sw
from shardwright._errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

BAGS = {"a": [[1, 2], []], "b": [[3], [4, 5, 6]], "c": [[], [7]]}


@pytest.fixture(params=["lengths", "offsets"])
def batch(request):
    """BAGS, with each value's negative as its weight."""
    values = torch.arange(1, 8)
    if request.param == "lengths":
        build, edges = sw.KeyedJaggedTensor.from_lengths_sync, [2, 0, 1, 3, 0, 1]
    else:
        build, edges = sw.KeyedJaggedTensor.from_offsets_sync, [0, 2, 2, 3, 6, 6, 7]
    return build(list(BAGS), values, torch.tensor(edges, dtype=torch.int32), -values.float())


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def assert_holds(batch, keys):
    bags = [bag for key in keys for bag in BAGS[key]]
    assert batch.keys() == list(keys)
    assert batch.stride() == 2
    assert batch.lengths().tolist() == [len(bag) for bag in bags]
    assert batch.values().tolist() == [value for bag in bags for value in bag]
    assert torch.equal(batch.weights(), -batch.values().float())


def test_a_batch_derives_what_it_was_not_given(batch):
    assert_holds(batch, "abc")
    assert batch.offsets().tolist() == [0, 2, 2, 3, 6, 6, 7]
    assert batch.offsets().dtype == batch.lengths().dtype == torch.int32
    assert batch.length_per_key() == [2, 4, 1]
    assert batch.offset_per_key() == [0, 2, 6, 7]
    # A sharded forward must still see what the user gave, and nothing else.
    assert (batch.lengths_or_none() is None) != (batch.offsets_or_none() is None)
    assert batch._stride is None


def test_a_batch_gives_each_keys_bags(batch):
    assert {key: lists(bags.to_dense()) for key, bags in batch.to_dict().items()} == BAGS
    assert lists(batch["b"].to_dense_weights()) == [[-3], [-4, -5, -6]]
    assert batch["c"].offsets().tolist() == [0, 0, 1]
    with pytest.raises(KeyError, match="no key 'd'"):
        batch["d"]


def test_split_and_concat_undo_each_other(batch):
    parts = batch.split([1, 0, 2])
    for part, keys in zip(parts, ["a", "", "bc"], strict=True):
        assert_holds(part, keys)
    assert_holds(sw.KeyedJaggedTensor.concat(parts), "abc")
    assert_holds(sw.KeyedJaggedTensor.from_jt_dict(batch.to_dict()), "abc")
    with pytest.raises(ConfigError, match="cannot split 3 keys"):
        batch.split([2, 2])


@pytest.mark.parametrize(("indices", "keys"), [([2, 0, 1], "cab"), ([1, 1], "bb"), ([], "")])
def test_permute_reorders_repeats_and_omits(batch, indices, keys):
    assert_holds(batch.permute(indices), keys)


def test_joining_unlike_features_is_refused():
    one = sw.JaggedTensor.from_dense([torch.tensor([1])])
    three = sw.JaggedTensor.from_dense([torch.tensor([1])] * 3)
    weighted = sw.JaggedTensor.from_dense([torch.tensor([1])], [torch.ones(1)])
    with pytest.raises(sw.BatchError, match='"a" has 1 bags, but "b" has 3'):
        sw.KeyedJaggedTensor.from_jt_dict({"a": one, "b": three})
    with pytest.raises(sw.BatchError, match="have weights"):
        sw.KeyedJaggedTensor.from_jt_dict({"a": one, "b": weighted})


@pytest.mark.parametrize(
    ("build", "edges", "message"),
    [
        (sw.KeyedJaggedTensor.from_lengths_sync, [1, 1, 1, 0, 0], "5 lengths"),
        (sw.KeyedJaggedTensor.from_offsets_sync, [0, 1, 2], "hold 2 values, but it has 3"),
    ],
)
def test_an_inconsistent_batch_is_built_and_moved_but_not_cut(build, edges, message):
    batch = build(["a", "b"], torch.arange(3), torch.tensor(edges)).to("cpu")
    assert "keys=['a', 'b']" in repr(batch)
    with pytest.raises(sw.BatchError, match=message):
        batch.to_dict()


@pytest.mark.parametrize(
    "option",
    [
        {"stride_per_key_per_rank": [[1], [2]]},
        {"stride_per_key": [1, 2]},
        {"inverse_indices": (["a", "b"], torch.zeros(2, 2))},
    ],
)
def test_a_batch_size_for_each_key_is_refused(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        sw.KeyedJaggedTensor(["a", "b"], torch.arange(3), lengths=torch.ones(3), **option)


def test_a_batch_pickles_and_moves(batch):
    assert_holds(pickle.loads(pickle.dumps(batch)), "abc")
    moved = batch.to("meta", dtype=torch.float16)
    assert [leaf.is_meta for leaf in pytree.tree_leaves(moved)] == [True] * 3
    assert (moved.values().dtype, moved.weights().dtype) == (torch.int64, torch.float16)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinned memory and streams need a GPU")
def test_a_batch_reaches_a_gpu_through_pinned_memory(batch):
    pinned = batch.pin_memory()
    assert all(leaf.is_pinned() for leaf in pytree.tree_leaves(pinned))
    moved = pinned.to("cuda", non_blocking=True)
    moved.record_stream(torch.cuda.current_stream())
    assert_holds(moved.to("cpu"), "abc")


def test_padding_cuts_fills_and_passes_gradients():
    values = torch.arange(8.0).view(4, 2).requires_grad_()
    bags = sw.JaggedTensor(values, torch.tensor([1.0, 2, 3, 4]), torch.tensor([3, 0, 1]))
    padded = bags.to_padded_dense(2, padding_value=-1)
    assert padded.tolist() == [[[0, 1], [2, 3]], [[-1, -1], [-1, -1]], [[6, 7], [-1, -1]]]
    padded.sum().backward()
    assert values.grad[:, 0].tolist() == [1, 1, 0, 1]
    assert bags.to_padded_dense_weights().tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]
    again = sw.JaggedTensor.from_dense_lengths(bags.to_padded_dense(), bags.lengths())
    assert torch.equal(again.values(), values)


def test_empty_tensors_have_no_bags():
    bags = sw.JaggedTensor.empty()
    assert (bags.to_dense(), bags.to_padded_dense().shape) == ([], (0, 0))
    assert sw.KeyedJaggedTensor.empty().to_dict() == {}
    with pytest.raises(sw.BatchError, match="no weights"):
        bags.weights()


@pytest.mark.parametrize("key_dim", [0, 1])
def test_keyed_tensors_are_cut_and_regrouped(key_dim):
    whole = torch.arange(16).view(4, 4)
    a, b = whole.split([1, 3], key_dim)
    first = sw.KeyedTensor(["a", "b"], [1, 3], whole, key_dim)
    second = sw.KeyedTensor.from_tensor_list(["c", "d"], [-b, -a], key_dim, key_dim)
    assert (first.key_dim(), second.offset_per_key()) == (key_dim, [0, 3, 4])
    assert torch.equal(first["b"], b)
    torch.testing.assert_close(
        sw.KeyedTensor.regroup_as_dict([first, second], [["d", "b"], ["a"]], ["x", "y"]),
        {"x": torch.cat([-a, b], key_dim), "y": a},
    )


def test_pytree_maps_over_every_tensor(batch):
    keyed = sw.KeyedTensor(["k"], [1], torch.ones(1, 2), key_dim=0)
    tree = [batch, batch["a"], keyed]
    assert len(pytree.tree_leaves_with_path(tree)) == 3 + 3 + 1
    mapped = pytree.tree_map(torch.clone, tree)
    assert repr(mapped) == repr(tree)
    assert mapped[2].values() is not keyed.values()


WHOLE = torch.arange(24.0).view(6, 4)


def sharded(whole, *rectangles):
    """A table that aliases the (top, bottom, left, right) rectangles of `whole`."""
    shards = [(top, left, whole[top:end, left:right]) for top, end, left, right in rectangles]
    return sw.ShardedTable(whole.shape, whole.dtype, shards)


def shard_values(table):
    return lists(shard.tensor for shard in table.local_shards())


def test_a_sharded_table_aliases_and_describes_its_tiles():
    whole = WHOLE.clone()
    table = sharded(whole, (2, 5, 1, 3))
    assert (table.shape, table.dtype, table.device.type) == ((6, 4), torch.float32, "cpu")
    assert (
        f"{table}" == "ShardedTable(shape=(6, 4), dtype=torch.float32, local_shards=[[2:5, 1:3]])"
    )
    (shard,) = table.detach().cpu().local_shards()
    assert (shard.metadata.shard_offsets, shard.metadata.shard_sizes) == ([2, 1], [3, 2])
    shard.tensor.fill_(-1)
    assert whole[2:5, 1:3].eq(-1).all()


def through_a_file(table):
    file = io.BytesIO()
    torch.save({"table": table}, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["table"]


COPIES = {
    "clone": torch.clone,
    "deepcopy": copy.deepcopy,
    "to": lambda table: table.to("cpu", copy=True),
    "to in inference mode": torch.inference_mode()(lambda table: table.to("cpu", copy=True)),
    "pickle": lambda table: pickle.loads(pickle.dumps(table)),
    "torch.save": through_a_file,
}


@pytest.mark.parametrize("rectangles", [[], [(0, 2, 0, 4), (4, 6, 1, 2)]], ids=["none", "two"])
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_a_sharded_table_is_its_own(how, rectangles):
    whole = WHOLE.clone()
    table = sharded(whole, *rectangles)
    twin = COPIES[how](table)
    whole.zero_()
    assert repr(twin) == repr(table)
    assert shard_values(twin) == shard_values(sharded(WHOLE, *rectangles))


def test_a_sharded_table_converts_its_tiles():
    table = sharded(WHOLE, (0, 2, 0, 4)).to("meta", torch.float16)
    for tensor in (table, table.local_shards()[0].tensor):
        assert (tensor.device.type, tensor.dtype) == ("meta", torch.float16)


def test_a_pickle_holds_only_the_tiles_and_has_a_version():
    table = sharded(torch.zeros(10_000, 4), (0, 2, 0, 4))
    assert len(pickle.dumps(table)) < 2_000
    restore, (version, *arguments) = table.__reduce_ex__(2)
    with pytest.raises(sw.ShardwrightError, match=f"saved in format {version + 1}"):
        restore(version + 1, *arguments)


@pytest.mark.parametrize(
    "operate",
    [
        lambda table: table + 1,
        lambda table: table[0],
        lambda table: torch.cat([table, table]),
        lambda table: torch.equal(WHOLE, table),
        lambda table: torch.empty(6, 4).copy_(table),
        lambda table: table.copy_(sharded(WHOLE, (2, 4, 0, 4))),
        lambda table: table.numpy(),
        lambda table: table.tolist(),
    ],
)
def test_other_operators_point_to_full_state_dict(operate):
    with pytest.raises(sw.ShardwrightError, match=r"full_state_dict\(\)"):
        operate(sharded(WHOLE.clone(), (0, 2, 0, 4)))


def test_per_row_state_that_two_tiles_share_is_saved_once_and_loaded_twice(tmp_path):
    def state(sums):
        return {"sum": sw.ShardedTable((3,), sums.dtype, [(0, 0, sums), (0, 0, sums.clone())])}

    dcp.save(state(torch.tensor([1.0, 2, 3])), checkpoint_id=tmp_path)
    loaded = state(torch.zeros(3))
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert shard_values(loaded["sum"]) == [[1, 2, 3]] * 2


@pytest.mark.parametrize("stager", ["default", "cached", "DefaultStager"])
def test_async_save_takes_a_snapshot(tmp_path, stager):
    whole = WHOLE.clone()
    options = StagingOptions(False, False, False, False)
    saving = dcp.async_save(
        {"table": sharded(whole, (0, 6, 0, 1), (0, 6, 1, 4))},
        storage_writer=dcp.FileSystemWriter(tmp_path, cache_staged_state_dict=stager == "cached"),
        async_stager=DefaultStager(options) if stager == "DefaultStager" else None,
    )
    whole.zero_()
    saving.result(timeout=60)
    dcp.load({"table": whole}, checkpoint_id=tmp_path)
    assert torch.equal(whole, WHOLE)


# The rectangles of rank 0 and of rank 1.
LAYOUTS = {
    "on rank 1": ([], [(0, 6, 0, 4)]),
    "replicated": ([(0, 6, 0, 4)], [(0, 6, 0, 4)]),
    "mixed": ([(0, 2, 0, 4), (2, 6, 0, 1), (2, 6, 3, 4)], [(0, 2, 0, 4), (2, 6, 1, 3)]),
}


def save_and_load_every_layout(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank
    )
    state = {name: sharded(WHOLE, *layout[rank]) for name, layout in LAYOUTS.items()}
    dcp.save(state, checkpoint_id=folder / "sync")
    dcp.async_save(state, checkpoint_id=folder / "async").result(timeout=120)
    for checkpoint in ("sync", "async"):
        for layout in LAYOUTS.values():
            loaded = {name: sharded(torch.zeros(6, 4), *layout[rank]) for name in LAYOUTS}
            dcp.load(loaded, checkpoint_id=folder / checkpoint)
            for table in loaded.values():
                assert shard_values(table) == shard_values(sharded(WHOLE, *layout[rank]))
    dist.destroy_process_group()


def test_a_checkpoint_of_two_ranks_loads_into_any_layout_and_whole(tmp_path):
    torch.multiprocessing.spawn(save_and_load_every_layout, (tmp_path,), nprocs=2, daemon=True)
    loaded = {name: torch.zeros(6, 4) for name in LAYOUTS}
    dcp.load(loaded, checkpoint_id=tmp_path / "sync")
    torch.testing.assert_close(loaded, dict.fromkeys(LAYOUTS, WHOLE))
