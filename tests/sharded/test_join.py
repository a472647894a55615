"""Under `join()`, ranks have unequal numbers of batches, and train as one process would."""

import warnings

import pytest
import torch
from torch import nn

import shardwright as sw
from support.batches import keyed
from support.layouts import on_every_layout, plan_for
from support.loops import Ours, batch_of, sides
from support.models import Attentive, Net
from support.tables import EVERY_KIND
from support.twins import Twins, assert_close, curved_loss, raises_on_all_ranks
from support.world import assert_same_on_all_ranks, rank


def run(twins, ours, plain, epoch, *epochs):
    """`epoch` takes a side and each rank's number of batches."""
    for counts in epochs:
        with twins.model.join(ours.dense):
            epoch(ours, counts)
        epoch(plain, counts)
        twins.check()
        assert_same_on_all_ranks([parameter.tolist() for parameter in twins.model.parameters()])


def simple_epoch(side, counts):
    for step in side.steps(counts):
        side.backward(step, counts)
        side.step()
        side.zero_grad()
        side.decay()


def test_one_rank_needs_no_process_group():
    twins, ours, plain = sides("mixed")
    with twins.model.join(ours.dense):
        simple_epoch(ours, [2])
    simple_epoch(plain, [2])
    twins.check()


@pytest.mark.ranks(3)
@on_every_layout
def test_unequal_batches_with_a_gradual_move_under_way(layout):
    twins, *both = sides(layout, net=Attentive)
    move = twins.model.begin_reshard(plan_for(EVERY_KIND, 3), bytes_per_step=1800)
    run(twins, *both, simple_epoch, [0, 2, 1])
    assert_same_on_all_ranks(move.progress)
    assert 0 < move.progress < 1
    run(twins, *both, simple_epoch, [3, 1, 2], [1, 1, 1])
    move.finish()
    twins.check()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("defer", "sync"), [(False, False), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize("zero_first", [False, True])
def test_a_rank_may_run_out_while_gradients_add_up(defer, sync, zero_first):
    def epoch(side, counts):
        for step in side.steps(counts):
            if zero_first and step % 3 == 0:
                side.zero_grad()
            side.backward(step, counts, sync=sync or step % 3 == 2)
            if step % 3 == 2:
                if defer:
                    side.clip(0.5)
                if step == 5:
                    side.reshard(plan_for(EVERY_KIND, sum(counts)))
                side.step()
                side.decay()
                if not zero_first:
                    side.zero_grad()

    run(*sides("mixed", defer_update=defer), epoch, [1, 6, 3], [6, 2, 4])


class Branching(Net):
    """Has a layer that some steps leave unused, and whose weight is not contiguous."""

    def __init__(self, *args):
        super().__init__(*args)
        self.extra = nn.Parameter(torch.linspace(0, 1, 6).view(2, 3).t())

    def forward(self, batch, branch):
        return super().forward(batch) | ({"extra": self.extra * 2} if branch else {})


@pytest.mark.ranks(2)
def test_a_dense_parameter_that_some_steps_leave_unused():
    def epoch(side, counts):
        for step in side.steps(counts):
            side.backward(step, counts, sync=step % 2 == 1, branch=step in (0, 5))
            if step % 2:
                side.step()
                side.zero_grad()

    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    run(*sides("row_wise", net=Branching, ddp_kwargs=options), epoch, [1, 6], [2, 2])


class Opaque(Net):
    """Hides its outputs, and has a dense part whose gradients come before the tables'."""

    def forward(self, batch):
        outputs = {key: v for name in self.names for key, v in self.look_up(name, batch).items()}
        loss = curved_loss(outputs) + self.gain.square().sum()
        return lambda: loss


@pytest.mark.ranks(2)
def test_a_model_whose_outputs_cannot_be_found():
    twins, ours, plain = sides("row_wise", net=Opaque)
    with twins.model.join(ours.dense):
        for step in range(2 * rank()):
            twins.model(batch_of(EVERY_KIND, step, 1))().backward()
            ours.step()
            ours.zero_grad()
    for step in range(2):
        (twins.plain(batch_of(EVERY_KIND, step, 1))() / 2).backward()
        plain.step()
        plain.zero_grad()
    twins.check()


@pytest.mark.ranks(2)
def test_an_idle_rank_serves_evaluation_rows_and_moves_and_outlasts_a_bad_batch():
    twins = Twins("row_wise", dense=False)
    model, batch, rows = twins.model, batch_of(EVERY_KIND, 0, 0), torch.ones(2, 6)
    twins.plain_tables["tag"].weight.data[[0, 10]] = rows
    with model.join():
        if rank() == 1:
            model.write_rows("tag", [0, 10], rows)
            with pytest.raises(sw.BatchError, match="missing feature"):
                model(keyed({"tag": batch["tag"]}))
            move = model.begin_reshard(plan_for(EVERY_KIND, "column_wise"), bytes_per_step=1000)
            model(batch)
            move.cancel()
            model.reshard()
            model.drain(0)
            with torch.no_grad():
                assert_close(model.eval()(batch), twins.plain(batch))
            assert_close(model.read_rows("tag", [10, 0]), rows)
    assert_same_on_all_ranks(model.plan.to_json())
    assert rank() == 1 or not model.local_tiles("tag")
    model.train()
    twins.train(1)


@pytest.mark.ranks(2)
def test_a_scheduler_and_a_scaler_catch_up():
    twins, ours, plain = sides("mixed", defer_update=True)
    schedulers = [torch.optim.lr_scheduler.StepLR(it, 1, 0.75) for it in (ours.dense, ours.fused)]
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
    for counts in [1, 4], [2, 0]:
        with twins.model.join(ours.dense, *schedulers, scaler):
            for step in ours.steps(counts):
                ours.zero_grad()
                loss = curved_loss(twins.model(batch_of(EVERY_KIND, step, rank())))
                scaler.scale(loss).backward()
                for scheduler in schedulers:
                    scaler.step(scheduler.optimizer)
                    scheduler.step()
                scaler.update()
        simple_epoch(plain, counts)
        twins.check()
    assert [scheduler.last_epoch for scheduler in schedulers] == [6, 6]
    assert scaler.get_scale() == 32


class WithLoss(Net):
    def forward(self, batch):
        if not isinstance(batch, tuple):
            return super().forward(batch)
        outputs = {}
        for name, ids in zip(self.names, batch, strict=True):
            outputs |= super().forward(ids, only=[name])
        return curved_loss(outputs), None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("defer", [False, True])
def test_the_pipeline(defer):
    twins, ours, plain = sides("mixed", net=WithLoss, defer_update=defer)
    optimizer = ours.dense if defer else sw.CombinedOptimizer([ours.fused, ours.dense])
    pipeline = sw.TrainPipelineSparseDist(twins.model, optimizer, "cpu")
    for counts in [2, 4], [3, 0]:
        batches = (batch_of(EVERY_KIND, step, rank()) for step in ours.steps(counts))
        batches = (tuple(keyed(b, n == "weighted") for n in twins.plain.names) for b in batches)
        with pytest.raises(StopIteration), twins.model.join(optimizer):
            while True:
                pipeline.progress(batches)
        for step in plain.steps(counts):
            plain.zero_grad()
            plain.backward(step, counts)
            plain.step()
        twins.check()


@pytest.mark.ranks(3)
def test_an_error_on_one_rank_reaches_the_busy_and_the_idle():
    twins, ours, _ = sides("row_wise")
    expected = ValueError if rank() == 1 else sw.ShardwrightError
    with pytest.raises(expected, match="a bad file"), twins.model.join(ours.dense):
        simple_epoch(ours, [0, 1, 3])
        if rank() == 1:
            raise ValueError("a bad file")


@pytest.mark.ranks(2)
def test_a_call_that_needs_every_ranks_own_state_is_refused(tmp_path):
    twins = Twins("row_wise")
    with twins.model.join():
        if rank() == 1:
            with pytest.raises(sw.BatchError, match=r"rank 0 is in join\(\), with no batches"):
                sw.save(twins.model, tmp_path / "saved")
    twins.train(1)


@pytest.mark.ranks(2)
def test_a_dense_optimizer_that_would_fall_behind_draws_a_warning():
    ours = Ours(Twins("row_wise"))
    with pytest.warns(UserWarning, match=r"Adam .* model\.join\(optimizer"), ours.model.join():
        simple_epoch(ours, [0, 1])


@pytest.mark.ranks(2)
def test_what_join_cannot_honour_is_refused_on_entry():
    model = Twins("row_wise").model
    with raises_on_all_ranks(sw.ShardwrightError, "not a bool"), model.join(True):
        pass
    with model.join(), raises_on_all_ranks(sw.ShardwrightError, "already open"), model.join():
        pass
    model = Twins("row_wise", ddp_kwargs={"static_graph": True}).model
    with raises_on_all_ranks(sw.ShardwrightError, "static_graph"), model.join():
        pass


@pytest.mark.ranks(2)
@pytest.mark.parametrize("given", ["scheduler", "optimizer"])
def test_a_scheduler_brings_its_optimizer_and_is_missed_if_left_out(given):
    ours = Ours(Twins("row_wise"))
    optimizer = torch.optim.SGD(ours.model.parameters(), lr=1 / 64)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ours.model.join(scheduler if given == "scheduler" else optimizer):
            for step in ours.steps([1, 3]):
                ours.backward(step, [1, 3])
                optimizer.step()
                scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 1 / 512
    missed = ["scheduler missed steps" in str(each.message) for each in caught]
    assert missed == [True] * (given == "optimizer")


@pytest.mark.ranks(2)
def test_a_rebalancer_checks_at_the_same_steps_after_a_rank_was_idle():
    twins, ours, plain = sides("row_wise")
    rebalancer = sw.AutoRebalancer(twins.model, every=2)

    def epoch(side, counts):
        for step in side.steps(counts):
            side.backward(step, counts)
            side.step()
            side.zero_grad()
            if side is ours:
                rebalancer.step()

    run(twins, ours, plain, epoch, [1, 2], [2, 2])


@pytest.mark.ranks(2)
def test_an_idle_rank_is_sent_a_plan_in_any_form_or_says_why_not():
    model = Twins("column_wise").model
    columns = model.plan
    model.reshard(plan_for(EVERY_KIND, "row_wise"))
    with model.join():
        if rank() == 1:
            with pytest.raises(sw.BatchError, match=r"cannot be sent this call .*lambda"):
                model.reshard({"user": lambda: 0})
            model.reshard(columns.plan)
    assert model.plan == columns
