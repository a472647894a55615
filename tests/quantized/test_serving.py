"""`open_tables`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwright as sw
from quantized.naive import TABLES, TYPES, rounded
from shardwright import _core
from support.checkpoints import files_of, flip
from support.layouts import plan_for
from support.models import quantize, shard, unsharded
from support.tables import Table
from support.twins import assert_close, assert_equal


def save(path, layout, dtype=None, tables=TABLES):
    model = shard(unsharded(tables), plan_for(tables, layout))
    sw.save(quantize(model, dtype) if dtype else model, path)


def random_bags(rows, count=400):
    """Some are empty, and one is longer than what is gathered at a time."""
    generator = torch.Generator().manual_seed(rows)
    lengths = torch.randint(5, (count,), generator=generator)
    lengths[count // 2] = 300
    ids = torch.randint(rows, (int(lengths.sum()),), generator=generator)
    return ids, lengths, torch.rand(len(ids), generator=generator)


@pytest.fixture
def users(tmp_path):
    save(tmp_path, "mixed")
    return sw.open_tables(tmp_path)["user"]


@pytest.mark.parametrize("dtype", [None, *TYPES])
def test_look_ups_match_pytorch_and_have_the_same_bits_whatever_wrote_them(pool, dtype, tmp_path):
    paths = [tmp_path / name for name in ("column_wise", "mixed_devices")]
    for path in paths:
        pool.run(3, save, path, path.name, dtype)
    paths.append(_core.Checkpoint(paths[0]).export(tmp_path / "export"))
    opened = list(map(sw.open_tables, paths))
    assert set(opened[0]) == {table.name for table in TABLES}
    for table in TABLES:
        weight = rounded(table.weight(), dtype) if dtype else table.weight()
        ids, lengths, weights = random_bags(table.rows)
        owners = torch.arange(len(lengths)).repeat_interleave(lengths)
        for factors in None, weights:
            terms = weight[ids].double() * (1 if factors is None else factors[:, None])
            expected = terms.new_zeros(len(lengths), table.width).index_add(0, owners, terms)
            expected /= lengths.clamp(min=1)[:, None] if table.mean else 1
            found = [tables[table.name].pooled(ids, lengths, factors) for tables in opened]
            assert_close(found[0], expected.float(), 5e-4)
            assert_equal(found[1:], found[:1] * 2)
        assert_equal([tables[table.name].sequence(ids) for tables in opened], [weight[ids]] * 3)


def test_a_table_describes_itself_and_takes_plain_lists(users, tmp_path):
    assert (users.num_embeddings, users.embedding_dim) == (23, 19)
    assert (users.data_type, users.pooling) == (sw.DataType.FP32, sw.PoolingType.SUM)
    assert users.feature_names == ["viewer", "author"]
    assert sw.open_tables(tmp_path)["item"].pooling is None
    mean = users.pooled([1, 3], [2, 0], pooling=sw.PoolingType.MEAN)
    assert_equal(mean, torch.stack([TABLES[0].weight()[[1, 3]].mean(0), torch.zeros(19)]))
    assert users.sequence([]).shape == users.pooled([], []).shape == (0, 19)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([23], [1]), "id 23, but the rows are 0..22"),
        (([4, -1], [2]), "id -1"),
        (([1, 2], [1]), "lengths that add up to 1, but 2 ids"),
        (([1, 2], [-1, 3]), "the length -1"),
        (([1], [2**32 + 1]), "the length 4294967297"),
        (([1, 2], [2], [0.5]), "1 weights for 2 ids"),
        (([1.5], [1]), "ids of float64"),
        (([[1]], [1]), "not a vector"),
        (([[1], [1, 2]], [1]), "no array"),
    ],
)
def test_a_bad_look_up_is_refused(users, arguments, words):
    with pytest.raises(sw.BatchError, match=f'table "user" has .*{words}'):
        users.pooled(*arguments)


def test_threads_share_tables_which_outlive_a_newer_save(users, tmp_path):
    save(tmp_path, "row_wise", tables=(Table("other", 3, 3),))
    batches = [torch.randint(23, (2000,)) for _ in range(32)]
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(users.sequence, batches))
    assert_equal(found, [TABLES[0].weight()[ids] for ids in batches])


def test_a_cut_file_fails_to_open_and_an_altered_one_fails_to_verify(tmp_path):
    save(tmp_path, "row_wise")
    (file,) = files_of(tmp_path)
    flip(file, -1)
    tables = sw.open_tables(tmp_path)
    with pytest.raises(sw.CheckpointError, match=f"{file.name}.* was altered"):
        tables.verify()
    del tables
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(sw.CheckpointError, match=f"{file.name}.* is cut"):
        sw.open_tables(tmp_path)
