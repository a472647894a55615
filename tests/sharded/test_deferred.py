"""`defer_update=True`: tables update in `step()`, so clipping and loss scaling reach them."""

import math

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardwright as sw
from support.batches import bags, keyed
from support.layouts import LAYOUTS, on_every_layout, plan_for
from support.loops import batch_of, sides
from support.models import Attentive, Net, collection, shard
from support.tables import ADAGRAD, ADAM, EVERY_KIND, SGD, Table
from support.twins import assert_close, assert_equal, curved_loss, refused, snapshot
from support.world import assert_same_on_all_ranks, is_last_rank, rank, world_size

TABLES = (
    *EVERY_KIND,
    Table("decayed", 9, 4, ADAM.but(weight_decay=0.1, maximize=True)),
    Table("frozen", 9, 4, frozen=True),
)


def deferred(layout, **options):
    return sides(layout, TABLES, defer_update=True, **options)


def everyone():
    return [math.inf] * world_size()


@pytest.mark.ranks(3)
@on_every_layout
def test_one_norm_clips_tables_and_dense_part(layout):
    twins, ours, plain = deferred(layout, net=Attentive)

    def train(side):
        norms = []
        for step, max_norm in enumerate([0.5, 1e3, 0.25]):
            if step == 1:
                side.reshard(plan_for(TABLES, 3))
            side.zero_grad()
            side.backward(step, everyone())
            norms.append(side.clip(max_norm).item())
            side.step()
        return norms

    norms = train(ours)
    assert_close(norms, train(plain))
    assert norms[0] > 0.5 and norms[1] < 1e3 and norms[2] > 0.25, norms
    assert_same_on_all_ranks(norms)
    twins.check()


@pytest.mark.ranks(2)
@on_every_layout
def test_gradients_add_up_and_are_scaled_wherever_reshards_fall(layout):
    twins, *both = deferred(layout)
    for side in both:
        side.backward(0, everyone())
        side.zero_grad()
        side.backward(1, everyone(), sync=False)
        side.zero_grad()
        side.backward(2, everyone(), sync=False)
        side.backward(3, everyone())
        side.clip(0.5)
        side.backward(4, everyone())
        side.clip(1)
        side.reshard(plan_for(TABLES, 5))
        side.backward(5, everyone())
        side.clip(0.75)
        side.reshard(plan_for(TABLES, layout))
        side.reshard(plan_for(TABLES, "mixed" if layout == "column_wise" else "column_wise"))
        side.step()
        side.zero_grad()
        side.backward(6, everyone())
        side.reshard(plan_for(TABLES, layout))
        side.step()
    twins.check()


@pytest.mark.ranks(2)
def test_a_gradual_move_goes_on_between_passes_that_add_up():
    twins, *both = deferred("mixed_devices")
    move = twins.model.begin_reshard(plan_for(TABLES, "column_wise"), bytes_per_step=2000)
    for side in both:
        for step in range(8):
            side.backward(step, everyone())
            if step % 2:
                side.clip(0.5)
                side.step()
                side.zero_grad()
    assert move.progress > 0.5
    twins.check()


@pytest.mark.ranks(2)
def test_a_save_before_the_step_has_the_old_weights_and_keeps_the_gradients(tmp_path):
    twins, ours, plain = deferred("mixed")
    before = snapshot(twins.model)
    ours.backward(0, everyone())
    sw.save(twins.model, tmp_path / "saved")
    ours.step()
    ours.fused.step()  # The first used the gradients up.
    plain.backward(0, everyone())
    plain.step()
    twins.check()
    sw.load(twins.model, tmp_path / "saved")
    assert_equal(snapshot(twins.model), before)


class Overflowing(Net):
    """Gives one part an infinite gradient, and leaves the other's finite."""

    def forward(self, batch, overflow=None):
        outputs = {key: v for name in self.names for key, v in self.look_up(name, batch).items()}
        gain = self.gain * 1
        if overflow is not None:
            victim = outputs["sequences.brand"] if overflow == "table" else gain
            victim.register_hook(lambda gradient: gradient + math.inf)
        return {key: self.dense(value, gain) for key, value in outputs.items()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("layout", "combined"), [*((layout, False) for layout in LAYOUTS), ("mixed", True)]
)
def test_grad_scaler_unscales_and_skips_everywhere(layout, combined):
    twins, ours, plain = deferred(layout, net=Overflowing)
    optimizers = [ours.dense, ours.fused]
    if combined:
        optimizers = [sw.CombinedOptimizer(optimizers)]
    # The squares of gradients at this scale overflow fp32.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**80)
    for step, overflow in enumerate([None, "table", None, "dense", None]):
        twins.model.zero_grad()
        outputs = twins.model(batch_of(TABLES, step, rank()), overflow if is_last_rank() else None)
        scaler.scale(curved_loss(outputs)).backward()
        if step == 2:
            twins.reshard(4)
        if clips := step >= 2:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            norm = ours.clip(0.5)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        if overflow is None:
            plain.zero_grad()
            plain.backward(step, everyone())
            if clips:
                assert_close(norm, plain.clip(0.5))
            plain.step()
    assert scaler.get_scale() == 2.0**78
    twins.check()


@pytest.mark.ranks(2)
def test_tables_never_take_a_step_that_is_not_finite():
    twins, ours, _ = deferred("mixed", net=Overflowing)
    ours.backward(0, everyone(), overflow="table" if rank() == 0 else None)
    with pytest.warns(UserWarning, match="not finite"):
        ours.fused.step()
    twins.check()


@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("defer", [False, True])
def test_adagrad_sees_the_sum_of_gradients_from_both_sides_of_a_reshard(layout, defer):
    tables = [Table("t", 3, 3, ADAGRAD.but(lr=1, eps=1e-10), initial=torch.zeros(3, 3))]
    model = shard(collection(tables), plan_for(tables, layout), defer_update=defer)
    batch = keyed({"t": bags([0, 1, 2])})
    with model.no_sync():
        model(batch).values().sum().backward()
    model.reshard(plan_for(tables, "column_wise" if layout == "mixed" else "mixed"))
    model(batch).values().sum().backward()
    model.fused_optimizer.step()
    assert_close(model.read_rows("t", [0, 1, 2]), torch.full((3, 3), -1.0))


@pytest.mark.ranks(2)
@on_every_layout
@pytest.mark.parametrize("defer", [False, True])
def test_a_frozen_table_gives_per_id_gradients_across_a_reshard_and_then_thaws(layout, defer):
    rows = torch.tensor([[1.0, 1], [3, 3]])
    tables = [Table("t", 2, 2, SGD.but(lr=1), "weighted", frozen=True, initial=rows)]
    model = shard(collection(tables), plan_for(tables, layout), defer_update=defer)
    for trains, expected in [(False, rows), (True, rows - 1), (False, rows - 1)]:
        model.requires_grad_(trains)
        before, weights = model.read_rows("t", [0, 1]), torch.ones(2, requires_grad=True)
        pooled = model(keyed({"t": bags([0, 1])._replace(weights=weights)}, weighted=True))
        model.reshard(plan_for(tables, layout if trains else 2))
        pooled.values().sum().backward()
        model.fused_optimizer.step()
        assert_equal(weights.grad, torch.tensor([2.0, 6] if before[0, 0] else [0.0, 4]))
        assert_equal(model.read_rows("t", [0, 1]), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mistake", ["scale", "zero"])
def test_ranks_that_treat_their_gradients_differently_are_refused(mistake):
    twins, ours, plain = deferred("column_wise")
    ours.backward(0, everyone())
    handle = ours.fused.param_groups[0]["params"][0]
    if is_last_rank():
        handle.grad = handle.grad / 2 if mistake == "scale" else None
    with refused(twins.model, sw.ShardwrightError, 'ranks 0 and 1 .* table "user"'):
        ours.fused.step()
    for side in ours, plain:
        side.zero_grad()
        side.backward(1, everyone())
        side.step()
    twins.check()


def test_what_needs_a_deferred_update_says_so():
    twins, ours, _ = sides("row_wise")
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(curved_loss(twins.model(batch_of(EVERY_KIND, 0, 0)))).backward()
    combined = sw.CombinedOptimizer([ours.dense, ours.fused])
    for call in (
        lambda: scaler.step(ours.fused),
        lambda: scaler.step(combined),
        lambda: ours.clip(1),
    ):
        with pytest.raises(sw.ShardwrightError, match="defer_update=True"):
            call()
    combined.step()


@pytest.mark.ranks(2)
def test_pytorchs_state_dict_helpers_are_still_refused():
    twins, ours, _ = deferred("mixed")
    with refused(twins.model, sw.ShardwrightError, r"fused_optimizer\.state_dict\(\)"):
        get_state_dict(twins.model, ours.fused)


@pytest.mark.ranks(2)
def test_the_models_zero_grad_drops_what_no_sync_added_up_without_deferral_too():
    twins, *both = sides("mixed")
    for side in both:
        side.backward(0, everyone(), sync=False)
        (twins.model if side.model is twins.model else side).zero_grad()
        side.backward(1, everyone())
        side.step()
    twins.check()


def test_the_fused_optimizer_has_only_an_optimizers_public_names():
    ours = deferred("row_wise")[1]
    added = set(dir(ours.fused)) - set(dir(ours.dense))
    assert not [name for name in added if not name.startswith("_")]
