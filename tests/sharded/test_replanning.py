"""A running model plans from its own traffic: `reshard()`, `drain()` and the rebalancer."""

import json
import logging
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardwright as sw
from support.models import about_the_cpu_store, shard
from support.tables import EVERY_KIND
from support.twins import Twins, assert_equal, raises_on_all_ranks, refused, snapshot
from support.world import assert_same_on_all_ranks, gather, rank, world_size

ROWS, WIDTH, SAMPLES, BAG = 100_000, 16, 256, 40
CALIBRATION = Path(__file__).parents[1] / "formats" / "calibration-v1.json"
FIRST_FIFTH, LAST_FIFTH, ALL = range(ROWS // 5), range(ROWS - ROWS // 5, ROWS), range(ROWS)


class Job:
    """One table. Its values never round, so any layout gives the same bits."""

    def __init__(self, layout, sequence=False, **options):
        torch.manual_seed(0)
        kind, config = (
            (sw.EmbeddingCollection, sw.EmbeddingConfig)
            if sequence
            else (sw.EmbeddingBagCollection, sw.EmbeddingBagConfig)
        )
        tables = kind(
            [config(ROWS, WIDTH, "t", weight_init_min=0, weight_init_max=0)], device="meta"
        )
        sw.apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.25})
        self.model = shard(tables, {"t": layout}, **options)
        self.random = torch.Generator().manual_seed(rank())

    def forward(self, rows, bag=BAG):
        ids = torch.randint(rows.start, rows.stop, (SAMPLES * bag,), generator=self.random)
        output = self.model(sw.KeyedJaggedTensor(["t"], ids, lengths=torch.full((SAMPLES,), bag)))
        return output["t"].values() if isinstance(output, dict) else output.values()

    def train(self, rows, steps, rebalancer=None, bag=BAG):
        """The steps after which the rebalancer started a move."""
        moves = []
        for step in range(1, steps + 1):
            self.forward(rows, bag).sum().backward()
            if rebalancer is not None and rebalancer.step() is not None:
                moves.append(step)
        return moves

    def busiest_share(self, rows):
        self.model.stats(reset=True)
        self.train(rows, 1)
        by_rank = torch.tensor(gather(self.model.stats().ids["t"])).sum(0)
        return float(by_rank.max() / by_rank.sum())


@contextmanager
def only_cost(folder, *path):
    """The planner's step in milliseconds then counts that one unit of work."""

    def zeroed(costs):
        return {key: zeroed(v) if isinstance(v, dict) else 0 for key, v in costs.items()}

    costs = inner = zeroed(json.loads(CALIBRATION.read_text())["nanoseconds"])
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = 1e6
    file = folder / f"{rank()}.json"
    file.write_text(json.dumps({"version": 1, "nanoseconds": costs}))
    with mock.patch.dict("os.environ", SHARDWRIGHT_CALIBRATION=str(file)):
        yield


def counted_by_rank(model):
    move = sw.EmbeddingShardingPlanner().plan(model).estimate.move
    return [each.step_ms for each in move.ranks_before]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sequence", [False, True], ids=["pooled", "sequence"])
def test_the_cost_model_counts_the_bytes_that_the_engine_sends(sequence, tmp_path):
    hot = sw.Band(range(1000), [sw.Tile(range(WIDTH), sw.REPLICATED)])
    cold = sw.Band(range(1000, ROWS), [sw.Tile(range(4), 2), sw.Tile(range(4, WIDTH), 0)])
    layouts = [sw.table_wise(1), sw.row_wise(), sw.column_wise(), sw.data_parallel()]
    job = Job(sw.row_wise(), sequence)
    for layout in (*layouts, sw.row_wise(sizes=[2000, 8000, 90_000]), sw.Layout([hot, cold])):
        job.model.reshard({"t": layout})
        job.model.stats(reset=True)
        job.train(FIRST_FIFTH, 4, bag=8)
        stats = job.model.stats()
        measured = gather((stats.bytes_sent + stats.bytes_received) / 4)
        with only_cost(tmp_path, "host_byte"):
            counted = counted_by_rank(job.model)
        assert counted == pytest.approx(measured, rel=0.1), (layout, counted, measured)


@pytest.mark.ranks(2)
@about_the_cpu_store
def test_ids_that_repeat_all_over_a_table_count_as_few_rows(tmp_path):
    job = Job(sw.table_wise(0))
    ids = torch.arange(SAMPLES * BAG) % 500 * (ROWS // 500)
    for _ in range(4):
        batch = sw.KeyedJaggedTensor(["t"], ids, lengths=torch.full((SAMPLES,), BAG))
        job.model(batch).values().sum().backward()
    with only_cost(tmp_path, "cpu", "row"):
        assert counted_by_rank(job.model) == pytest.approx([500, 0], rel=0.15)


@pytest.mark.ranks(2, 3)
@about_the_cpu_store
def test_reshard_with_no_plan_follows_the_traffic_and_then_rests():
    job = Job(sw.row_wise())
    job.train(ALL, 5)
    assert job.model.reshard().tables == []
    job.train(FIRST_FIFTH, 100)  # Long enough for the old counts to fade.
    assert job.busiest_share(FIRST_FIFTH) == 1
    before = snapshot(job.model)
    report = job.model.reshard()
    assert_same_on_all_ranks((report, job.model.plan))
    assert_equal(snapshot(job.model), before)
    assert report.tables == ["t"] and job.busiest_share(FIRST_FIFTH) < 1.15 / world_size()
    assert job.model.reshard().tables == []


@pytest.mark.ranks(2)
def test_evaluation_does_not_count_once_a_model_has_trained():
    job = Job(sw.row_wise())
    job.train(ALL, 2)
    with torch.no_grad():
        for _ in range(30):
            job.forward(FIRST_FIFTH)
    assert job.model.reshard().tables == []


@pytest.mark.ranks(2)
@about_the_cpu_store
def test_a_planner_with_caps_sends_the_cold_rows_of_a_running_model_to_ssd():
    job = Job(sw.row_wise())
    job.train(LAST_FIFTH, 5, bag=4)
    topology = sw.Topology(2, ddr_cap=1_500_000, ssd_cap=1 << 30)
    job.model.reshard(sw.EmbeddingShardingPlanner(topology, reserve=0).plan(job.model))
    bands = job.model.plan["t"].bands
    assert {band.tiles[0].device for band in bands if band.rows.stop > LAST_FIFTH[500]} == {"cpu"}
    assert sum(len(band.rows) for band in bands if band.tiles[0].device == "ssd") > ROWS / 2


@pytest.mark.ranks(1, 3)
def test_planning_before_any_step_and_a_gradual_move_with_no_plan_train_on():
    twins = Twins("column_wise")
    twins.model.reshard()
    twins.train()
    twins.reshard("row_wise")
    twins.model.begin_reshard(bytes_per_step=2000)
    twins.train(4)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("layout", ["data_parallel", "row_wise", "column_wise"])
def test_a_drained_rank_holds_nothing_until_a_plan_gives_it_a_tile(layout):
    twins = Twins(layout)
    twins.train(1)
    twins.model.drain(1)

    def tiles_on_rank_1():
        return gather(sum(len(twins.model.local_tiles(table.name)) for table in EVERY_KIND))[1]

    assert tiles_on_rank_1() == 0
    twins.train(1)
    eager = sw.EmbeddingShardingPlanner(min_gain=0, horizon=10**9)
    twins.model.reshard(eager.plan(twins.model))
    assert tiles_on_rank_1() == 0
    twins.model.reshard({"bias": sw.table_wise(1)})
    twins.model.reshard(eager.plan(twins.model))
    assert tiles_on_rank_1() > 1


@pytest.mark.ranks(2)
@about_the_cpu_store
def test_what_cannot_be_planned_is_refused_on_every_rank():
    model = Twins("row_wise").model
    with refused(model, sw.PlanError, "rank 2 cannot be drained"):
        model.drain(2)
    with refused(model, sw.PlanError, "on rank 1, rank='0'"):
        model.drain("0" if rank() else 0)
    with refused(model, sw.ReshardError, "rank 1 differs", "the rank to drain"):
        model.drain(rank())
    with refused(model, sw.PlanError, "topology has 3 ranks"):
        sw.EmbeddingShardingPlanner(sw.Topology(3)).plan(model)
    no_memory = mock.patch.dict("os.environ", SHARDWRIGHT_FREE_MEMORY="0")
    with no_memory, refused(model, sw.PlanError, "do not fit"):
        model.drain(0)
    move = model.begin_reshard({"user": sw.table_wise(0)}, bytes_per_step=500)
    with raises_on_all_ranks(sw.ReshardError, "another move"):
        model.reshard()
    move.finish()
    model.drain(0)
    with refused(model, sw.PlanError, "no rank would be left"):
        model.drain(1)


@pytest.mark.ranks(2)
def test_a_reshard_of_one_module_with_no_plan_leaves_the_others():
    twins = Twins("row_wise")
    twins.train(1)
    with mock.patch.dict("os.environ", SHARDWRIGHT_CALIBRATION=str(CALIBRATION)):
        moved = twins.model.reshard(sharded_module_fqn="sequences").tables
    assert set(moved) <= {"item", "brand"}
    with refused(twins.model, sw.PlanError, 'no sharded module "nowhere"'):
        twins.model.reshard(sharded_module_fqn="nowhere")


@pytest.mark.ranks(2)
@about_the_cpu_store
def test_the_rebalancer_moves_once_says_why_and_changes_no_weight():
    job, still = Job(sw.row_wise()), Job(sw.row_wise())
    rebalancer = sw.AutoRebalancer(job.model, every=20, bytes_per_step=100_000)
    with mock.patch.object(logging.getLogger("shardwright"), "log") as log:
        assert job.train(ALL, 60, rebalancer) == []
        assert len(job.train(FIRST_FIFTH, 240, rebalancer)) == 1
    still.train(ALL, 60)
    still.train(FIRST_FIFTH, 240)
    assert_equal(snapshot(job.model), snapshot(still.model))
    assert job.busiest_share(FIRST_FIFTH) < 0.62
    said = [call.args[-1] for call in log.call_args_list if call.args[0] == logging.INFO]
    assert len(said) == (rank() == 0)
    assert all(text.startswith("rank 0 takes") and "'t' becomes" in text for text in said)


@pytest.mark.ranks(2)
@about_the_cpu_store
def test_the_rebalancer_ignores_a_burst_and_tires_of_traffic_that_swings():
    job = Job(sw.row_wise())
    rebalancer = sw.AutoRebalancer(job.model, every=30)
    assert job.train(FIRST_FIFTH, 30, rebalancer) + job.train(ALL, 90, rebalancer) == []
    swings = [job.train(rows, 60, rebalancer) for rows in (FIRST_FIFTH, LAST_FIFTH) * 4]
    assert 1 <= sum(map(len, swings)) <= 3, swings


@pytest.mark.ranks(2)
def test_the_rebalancer_refuses_a_planner_for_another_model_before_any_step():
    model = Job(sw.row_wise()).model
    for options, cause in [
        ({"topology": sw.Topology(3)}, "topology has 3 ranks"),
        ({"constraints": {"u": sw.ParameterConstraints()}}, 'unknown table "u"'),
    ]:
        with pytest.raises(sw.ShardwrightError, match=cause):
            sw.AutoRebalancer(model, planner=sw.EmbeddingShardingPlanner(**options))


@pytest.mark.ranks(2)
@about_the_cpu_store
def test_a_check_that_finds_no_plan_ends_a_run_of_checks():
    job = Job(sw.row_wise())
    planner = sw.EmbeddingShardingPlanner(sw.Topology(2, ddr_cap=8 << 20), reserve=0, min_gain=0.02)
    rebalancer = sw.AutoRebalancer(job.model, every=1, planner=planner)
    assert job.train(FIRST_FIFTH, 1, rebalancer) == []
    with mock.patch.object(logging.getLogger("shardwright"), "log") as log:
        assert job.train(FIRST_FIFTH, 1, rebalancer, bag=100 * BAG) == []
    assert [call.args[0] for call in log.call_args_list] == [logging.WARNING] * (rank() == 0)
    job.train(FIRST_FIFTH, 150)  # The large batch fades.
    assert job.train(FIRST_FIFTH, 2, rebalancer) == [2]
