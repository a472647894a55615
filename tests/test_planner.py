"""`EmbeddingShardingPlanner` on models that do not run, and the page that a plan draws."""

import enum
import json
import pickle
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import shardwright as sw
from support.models import shard, unsharded
from support.tables import EVERY_KIND
from support.twins import Twins, raises_on_all_ranks
from support.world import assert_same_on_all_ranks, rank

GIB = 1 << 30


def collection(*shapes, optimizer=sw.RowWiseAdagrad):
    configs = [sw.EmbeddingBagConfig(*shape, f"t{index}") for index, shape in enumerate(shapes)]
    tables = sw.EmbeddingBagCollection(configs, device="meta")
    sw.apply_optimizer_in_backward(optimizer, tables.parameters(), {"lr": 0.1})
    return tables


def plan_of(module, ranks=2, current=None, topology=(), **options):
    planner = sw.EmbeddingShardingPlanner(sw.Topology(ranks, **dict(topology)), **options)
    return planner.plan(module, current=current)


def owners(layout):
    return [tile.rank for band in layout.bands for tile in band.tiles]


def test_a_1000_by_8_table_with_adam_counts_96000_bytes():
    tables = collection((1000, 8), optimizer=torch.optim.Adam)
    options = {"batch_size": 1, "reserve": 0}
    estimate = plan_of(tables, 1, topology={"ddr_cap": 97_000}, **options).estimate
    assert estimate.tables["t0"].bytes == 96_000 <= estimate.ranks[0].bytes
    with pytest.raises(sw.PlanError, match=r'do not fit.*"t0" \(93.8 KiB\)'):
        plan_of(tables, 1, topology={"ddr_cap": 95_999}, **options)


def test_the_cap_that_a_shortage_suggests_is_enough_and_not_much_more():
    tables = collection((30_000_000, 64), (9_000_000, 128), (1000, 16))
    with pytest.raises(sw.PlanError) as caught:
        plan_of(tables, 3, topology={"ddr_cap": 2 * GIB})
    cap = float(str(caught.value).split("a cap of ")[1].split(" GiB")[0]) * GIB
    plan_of(tables, 3, topology={"ddr_cap": cap})
    with pytest.raises(sw.PlanError):
        plan_of(tables, 3, topology={"ddr_cap": cap * 0.97})


def test_tables_that_must_be_cut_by_rows_fit_where_even_bands_do():
    tables = collection((100_000, 64), (100_000, 64), (10_000_000, 64), optimizer=torch.optim.SGD)
    constraints = {f"t{index}": sw.ParameterConstraints(["row_wise"]) for index in range(3)}
    plan = plan_of(tables, 8, topology={"ddr_cap": 489_600_000}, constraints=constraints, reserve=0)
    assert all(len(set(owners(layout))) > 1 for layout in plan.values())
    assert max(rank.bytes for rank in plan.estimate.ranks) <= 489_600_000


def test_room_is_kept_for_a_table_that_must_be_replicated():
    tables = collection((1, 3), (10**9, 1), (10**7, 3))
    constraints = {
        "t1": sw.ParameterConstraints(["row_wise"], pooling_factors=[1000]),
        "t2": sw.ParameterConstraints(["data_parallel"], pooling_factors=[0]),
    }
    topology = {"compute_device": "cuda", "hbm_cap": 2_370_000_000}
    plan = plan_of(tables, 8, topology=topology, constraints=constraints, reserve=0)
    assert owners(plan["t2"]) == [sw.REPLICATED]


def test_dense_parameters_take_room_from_tables():
    model = torch.nn.Sequential(collection((1_000_000, 64)))
    plan_of(model, 1, topology={"ddr_cap": 400 << 20})
    model.append(torch.nn.Linear(4096, 4096, device="meta"))
    with pytest.raises(sw.PlanError, match="reserve of 360 MiB"):
        plan_of(model, 1, topology={"ddr_cap": 400 << 20})


def test_pooling_factors_decide_which_table_is_cut():
    tables = collection((1_000_000, 64), (1_000_000, 64))
    for busy, idle in ("t0", "t1"), ("t1", "t0"):
        constraints = {busy: sw.ParameterConstraints(pooling_factors=[100])}
        plan = plan_of(tables, 4, constraints=constraints, topology={"ddr_cap": GIB})
        assert (len(owners(plan[busy])), len(owners(plan[idle]))) == (4, 1)
        assert "even share" in plan.estimate.tables[busy].why


def test_constraints_take_an_enum_and_pins_hold():
    kind = enum.Enum("ShardingType", {"COLUMN_WISE": "column_wise"}).COLUMN_WISE
    constraints = {
        "t0": sw.ParameterConstraints([kind]),
        "t1": sw.ParameterConstraints(layout=sw.row_wise(ranks=[1, 0], sizes=[3, 7])),
    }
    plan = plan_of(collection((1000, 8), (10, 8)), constraints=constraints)
    assert [len(band.tiles) for band in plan["t0"].bands] == [2]
    assert [(band.rows, band.tiles[0].rank) for band in plan["t1"].bands] == [
        (range(3), 1),
        (range(3, 10), 0),
    ]


def test_a_current_plan_stays_if_good_and_moves_if_not():
    tables, options = collection(*[(100_000, 64)] * 4), {"batch_size": 4096}
    good = {f"t{index}": sw.table_wise(index // 2) for index in range(4)}
    assert plan_of(tables, current=good, **options).estimate.move.tables == []
    bad = dict.fromkeys(good, sw.table_wise(1))
    move = plan_of(tables, current=bad, **options).estimate.move
    assert (len(move.tables), move.bytes) == (2, 2 * 100_000 * 65 * 4)
    assert plan_of(tables, current=bad, min_gain=0.9, **options).estimate.move.tables == []


def test_a_move_that_memory_forces_says_so():
    tables, current = collection((1_000_000, 64)), {"t0": sw.table_wise(0)}
    assert "does not fit" not in plan_of(tables, current=current, batch_size=8192).to_html()
    plan = plan_of(tables, current=current, topology={"ddr_cap": 200 << 20})
    assert "The current plan does not fit. Moving 1 table" in plan.to_html()


def test_a_planned_plan_is_an_ordinary_one():
    plan = plan_of(unsharded(EVERY_KIND, "meta"), 3)
    assert sw.ShardingPlan.from_json(plan.to_json()) == plan
    assert pickle.loads(pickle.dumps(plan)).estimate == plan.estimate


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sw.Topology(0), "world_size=0"),
        (lambda: sw.Topology(2, "tpu"), "compute_device"),
        (lambda: sw.Topology(2, ddr_cap="80GiB"), "ddr_cap"),
        (lambda: sw.Topology(2, local_world_size=0), "local_world_size"),
        (lambda: sw.ParameterConstraints(["diagonal"]), "no sharding type 'diagonal'"),
        (lambda: sw.ParameterConstraints("row_wise"), "must be a list"),
        (lambda: sw.ParameterConstraints(pooling_factors=[float("nan")]), "pooling factor"),
        (lambda: sw.EmbeddingShardingPlanner(2), "must be a Topology"),
        (lambda: sw.EmbeddingShardingPlanner(batch_size=0), "batch_size"),
        (lambda: sw.EmbeddingShardingPlanner(constraints={"t0": ["row_wise"]}), "constraints"),
        (lambda: plan_of(collection((9, 4)), 10**6), "1 to 16384 ranks"),
        (lambda: plan_of(collection((9, 4)), current={"t0": sw.table_wise(2)}), "rank 2"),
        (lambda: constrained(x=sw.ParameterConstraints()), 'unknown table "x"'),
        (lambda: constrained(t0=sw.ParameterConstraints(pooling_factors=[1, 2])), "2 pooling_f"),
        (lambda: constrained(t0=sw.ParameterConstraints(layout=sw.table_wise(0, "ssd"))), "pinned"),
        (
            lambda: constrained(t0=sw.ParameterConstraints(["row_wise"], layout=sw.table_wise(0))),
            "not among its sharding_types",
        ),
    ],
)
def test_a_mistake_names_its_cause(make, cause):
    with pytest.raises(sw.ShardwrightError, match=cause):
        make()


def constrained(**constraints):
    return plan_of(collection((9, 4)), constraints=constraints, topology={"ddr_cap": GIB})


@pytest.mark.ranks(3)
def test_a_model_trains_under_a_collective_plan():
    constraints = {
        "user": sw.ParameterConstraints(["row_wise"], pooling_factors=[2, 3]),
        "item": sw.ParameterConstraints(["column_wise"]),
    }
    planner = sw.EmbeddingShardingPlanner(constraints=constraints)
    plan = planner.collective_plan(unsharded(EVERY_KIND))
    twins = Twins("table_wise")
    twins.model.reshard(plan)
    assert twins.model.plan == plan and len(plan.estimate.ranks) == 3
    twins.train()


CALIBRATION = Path(__file__).parent / "formats" / "calibration-v1.json"


@pytest.mark.ranks(2)
def test_only_rank_0s_calibration_counts_at_construction(tmp_path):
    calibration = json.loads(CALIBRATION.read_text())
    calibration["nanoseconds"]["cpu"]["row"] = 1e9  # Replicas update each row on every rank.
    path = tmp_path / f"{rank()}.json"
    path.write_text(json.dumps(calibration) if rank() == 0 else "{")
    usual = shard(unsharded(EVERY_KIND)).plan
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_CALIBRATION", str(path))
        plan = shard(unsharded(EVERY_KIND)).plan
        assert_same_on_all_ranks(plan)
        assert sw.REPLICATED in owners(usual["user"]) and sw.REPLICATED not in owners(plan["user"])
        path.write_text("{")
        with raises_on_all_ranks(sw.PlanError, "0.json.* is malformed"):
            shard(unsharded(EVERY_KIND))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("others", [0, 200], ids=["in_full", "small"])
def test_a_tables_name_stays_text_in_the_page(others):
    name = '<b>&"'
    configs = [sw.EmbeddingBagConfig(1000, 8, each) for each in (name, *map(str, range(others)))]
    plan = plan_of(sw.EmbeddingBagCollection(configs, device="meta"))
    for html in plan.to_html(), plan._repr_html_(), sw.ShardingPlan(plan)._repr_html_():
        page = Page(html)
        assert name in page.texts and "b" not in page.tags
        assert any(
            value.startswith(f"{name}\n") for key, value in page.attributes if key == "title"
        )
        assert not {"script", "link", "img"} & set(page.tags) and "url(" not in html


def test_the_page_draws_each_tile_and_both_sides_of_a_move():
    constraints = {"t0": sw.ParameterConstraints(layout=sw.row_wise(sizes=[30, 70]))}
    plan = plan_of(
        collection((100, 8)), current={"t0": sw.data_parallel()}, constraints=constraints
    )
    page = Page(plan.to_html())
    assert [tip for key, tip in page.attributes if key == "title" and "columns" in tip] == [
        "every rank, cpu: rows 0..100, columns 0..8",
        "rank 0, cpu: rows 0..30, columns 0..8",
        "rank 1, cpu: rows 30..100, columns 0..8",
    ]
    assert {"Step time, before ", "Step time, after "} <= set(page.texts)
    assert sw.ShardingPlan({"t0": sw.row_wise()})._repr_html_() is None
