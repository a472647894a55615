"""Starts an engine for declared tables."""

import json
import os
from typing import NamedTuple, cast

import torch

from shardwright import _core
from shardwright._errors import attempt
from shardwright._model.options import Options
from shardwright._model.world import World
from shardwright._sharded.declarations import Declarations
from shardwright._sharded.engine import Engine
from shardwright._sharded.torch_store import TorchStore, cuda_store


class Blueprint(NamedTuple):
    declarations: Declarations
    plan: object
    seed: int
    given_weights: list[bool]
    """For each table, whether the caller will fill it."""


def start_engine(world: World, options: Options, blueprint: Blueprint | str) -> Engine:
    """Collective. A string says why this rank has no blueprint, and is raised on every rank."""

    def prepare(blueprint: Blueprint) -> tuple[bytes, TorchStore | None]:
        declarations = blueprint.declarations
        setup = {
            "tables": [table.spec for table in declarations.tables],
            "collections": declarations.collection_specs,
            "recipes": declarations.recipes(blueprint.plan),
            "device": options.tile_device(),
            "ssd_dir": options.ssd_path,
            "on_bad_id": options.on_bad_id,
            "bfloat16_wire": options.wire_dtype == torch.bfloat16,
            "for_inference": declarations.for_inference,
            "seed": blueprint.seed,
            "ranks_per_host": int(os.environ.get("LOCAL_WORLD_SIZE", world.size)),
            "given_weights": blueprint.given_weights,
        }
        return json.dumps(setup).encode(), cuda_store(options.torch_device())

    prepared = blueprint if isinstance(blueprint, str) else attempt(lambda: prepare(blueprint))
    setup, store = (prepared, None) if isinstance(prepared, str) else prepared
    _core.Engine.set_threads(torch.get_num_threads())
    core = _core.Engine((world.rank, world.size), world.wire, setup, store)
    declarations = cast(Blueprint, blueprint).declarations  # Or the core would have raised.
    return Engine(core, declarations, store, world.rank, options.torch_device())
