"""Weights and optimizer state go in and out, whole or sharded, whatever the layout."""

import pytest
import torch

import shardwright as sw
from support.layouts import on_every_layout, plan_for, rectangle
from support.models import shard, unsharded
from support.tables import EVERY_KIND
from support.twins import Twins, assert_equal, refused, snapshot
from support.world import rank

USER = EVERY_KIND[0]


def blank(layout):
    return shard(unsharded(EVERY_KIND, "meta"), plan_for(EVERY_KIND, layout))


def trained_model(layout):
    twins = Twins(layout)
    twins.step()
    return twins.model


@pytest.mark.ranks(3)
@on_every_layout
def test_the_unsharded_module_loads_the_full_state_dict(layout):
    model, module = trained_model(layout), unsharded(EVERY_KIND)
    whole = model.full_state_dict()
    assert list(whole) == list(module.state_dict()), list(whole)
    module.load_state_dict(whole)
    assert_equal(module.state_dict(), whole)
    assert_equal(model.full_state_dict(rank0_only=True), whole if rank() == 0 else {})


@pytest.mark.ranks(1, 2)
@on_every_layout
def test_full_state_dicts_do_not_change_as_training_goes_on(layout):
    twins = Twins(layout, dense=False)
    before = snapshot(twins.model)
    kept = {
        "weights": twins.model.full_state_dict(),
        "state": twins.model.full_optimizer_state_dict(),
    }
    twins.train(1)
    assert_equal(kept, before)


@pytest.mark.ranks(2)
@on_every_layout
def test_the_state_dict_aliases_this_ranks_tiles(layout):
    twins = Twins(layout)
    # It is no collective, so ranks may call it unequally often.
    for _ in range(1 + rank()):
        state = twins.model.state_dict()
    assert list(state) == list(unsharded(EVERY_KIND).state_dict()), list(state)
    twins.train(1)
    whole = twins.model.full_state_dict()
    for table in EVERY_KIND:
        value = state[table.key]
        assert isinstance(value, sw.ShardedTable)
        assert value.shape == (table.rows, table.width)
        tiles = twins.model.local_tiles(table.name)
        assert_equal(
            [piece.tensor for piece in value.local_shards()],
            [whole[table.key][rectangle(tile.rows, tile.columns)] for tile in tiles],
        )


@pytest.mark.ranks(2)
@on_every_layout
def test_writing_to_local_tiles_changes_the_table(layout):
    twins = Twins(layout)
    for tile in twins.model.local_tiles("user"):
        tile.weight.mul_(2)
    twins.plain_tables["user"].weight.data.mul_(2)
    twins.train(1)


@pytest.mark.ranks(2)
@on_every_layout
def test_whole_tensors_load_into_another_layout(layout):
    saved, model = snapshot(trained_model(layout)), blank(9)
    model.load_state_dict(saved["weights"])
    model.load_full_optimizer_state_dict(saved["state"])
    assert_equal(snapshot(model), saved)


@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("replicated", [False, True])
def test_sharded_tensors_load_where_they_cover_this_ranks_tiles(layout, replicated):
    source, model = trained_model("data_parallel" if replicated else layout), blank(layout)
    model.load_state_dict(source.state_dict())
    assert_equal(model.full_state_dict(), source.full_state_dict())
    model.load_state_dict(model.state_dict())
    assert_equal(model.full_state_dict(), source.full_state_dict())


@pytest.mark.ranks(2)
def test_a_state_dict_that_lacks_rows_which_this_rank_needs():
    source, model = blank("row_wise"), blank("column_wise")
    with pytest.raises((RuntimeError, sw.ShardwrightError), match="user"):
        model.load_state_dict(source.state_dict())


@pytest.mark.ranks(2)
def test_strict_loading_checks_keys_and_shapes():
    model = blank("mixed")
    before = model.full_state_dict()
    partial = {key: value for key, value in before.items() if key != USER.key}
    for wrong, cause in [
        (partial, USER.key),
        (before | {"bags.embedding_bags.typo.weight": torch.zeros(1, 1)}, "typo"),
        (before | {USER.key: torch.zeros(USER.rows + 1, USER.width)}, "user"),
    ]:
        with pytest.raises((RuntimeError, sw.ShardwrightError), match=cause):
            model.load_state_dict(wrong)
    result = model.load_state_dict(partial | {"extra": torch.zeros(1)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == ([USER.key], ["extra"])
    assert_equal(model.full_state_dict(), before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["shape", "name", "table"])
def test_optimizer_state_that_does_not_fit_is_refused(fault):
    twins = Twins("mixed")
    state = twins.model.full_optimizer_state_dict()
    twins.step()
    last = EVERY_KIND[-1]
    if fault == "shape":
        state[last.key]["sum"] = torch.zeros(last.rows, last.width)
    elif fault == "name":
        state[last.key]["momentum"] = state[last.key].pop("sum")
    else:
        del state[last.key]
    with refused(twins.model, sw.ShardwrightError, last.name):
        twins.model.load_full_optimizer_state_dict(state)
    twins.train(1)
