"""The files beside this one are what users have on disk. Never edit one: add the next version."""

import json
from pathlib import Path

import pytest

import shardwright as sw
from support.layouts import describe
from support.tables import ADAM, Table
from support.twins import Twins

VERSION_1 = (Path(__file__).parent / "plan-v1.json").read_text()


def test_version_1_opens():
    plan = sw.ShardingPlan.from_json(VERSION_1)
    assert [(name, describe(layout)) for name, layout in plan.items()] == [
        (
            "user",
            [
                (range(2), range(6), sw.REPLICATED, "cpu"),
                (range(2, 10), range(4), 1, "cuda"),
                (range(2, 10), range(4, 6), 0, "cpu"),
            ],
        ),
        ("tag", [(range(5), range(3), 1, "cpu")]),
    ]


def test_the_version_written_today_is_the_one_on_file():
    assert json.loads(sw.ShardingPlan.from_json(VERSION_1).to_json()) == json.loads(VERSION_1)


@pytest.mark.ranks(2)
def test_version_1_shards_a_model():
    plan = sw.ShardingPlan.from_json(VERSION_1)
    twins = Twins(plan, [Table("user", 10, 6, ADAM), Table("tag", 5, 3)])
    assert twins.model.plan == plan
    twins.train()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 99, "layouts": {}}', "version 99"),
        ('{"tables": []}', "version"),
        (VERSION_1[:100], "JSON"),
        ("[]", "JSON"),
        (VERSION_1.replace('"cuda"', '"tape"'), "tape"),
        (VERSION_1.replace('"rank": 0', '"rnak": 0'), "rnak"),
        (VERSION_1.replace('"tag"', '"user"'), '"user"'),
    ],
    ids=["newer", "no version", "cut short", "a list", "device", "misspelt", "table twice"],
)
def test_a_file_that_is_not_a_plan_is_refused(text, cause):
    with pytest.raises(sw.PlanError, match=cause):
        sw.ShardingPlan.from_json(text)
