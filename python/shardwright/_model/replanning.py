"""Asks a running model's engine for a plan from the traffic that it has measured."""

import json
from collections.abc import Callable
from typing import NamedTuple

from shardwright._errors import ConfigError, attempt
from shardwright._layout import ShardingPlan, decode_report, encode
from shardwright._model.moves import lost_contact_fails_the_move
from shardwright._planning.settings import whole_number
from shardwright._report.estimate import Json
from shardwright._sharded.backward import in_backward
from shardwright._sharded.engine import Engine


class Replan(NamedTuple):
    wishes: Json
    drain: int | None = None


def replan(engine: Engine, prepare: Callable[[], Replan]) -> ShardingPlan:
    """Collective. Whatever `prepare` raises on one rank is raised on all."""
    prepared = attempt(prepare)

    def request() -> bytes:
        if in_backward():
            raise ConfigError("a reshard cannot start within a backward pass.")
        if isinstance(prepared, str):
            raise ConfigError(prepared)
        free = 0 if engine.cuda_store is None else engine.cuda_store.free_bytes()
        return json.dumps({**prepared._asdict(), "free_gpu_bytes": free}).encode()

    with lost_contact_fails_the_move(), engine.cue("replan", prepared):
        report = engine.core.replan(attempt(request))
    return decode_report(report)._placed(engine.declarations.places)


def replan_within(engine: Engine, module_path: str | None) -> ShardingPlan:
    """Collective. Tables outside the module stay put."""

    def prepare() -> Replan:
        if module_path is None:
            return Replan({})
        free = set(engine.declarations._within(module_path))
        constraints = [
            {} if index in free else {"pinned": encode(name, layout)}
            for index, (name, layout) in enumerate(engine.plan().items())
        ]
        return Replan({"constraints": constraints})

    return replan(engine, prepare)


def rank_to_drain(rank: object) -> int:
    return whole_number("rank", rank, least=0)
