"""Finds a model's collections, builds their engine, and puts sharded modules in their places."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

from shardwright import _core
from shardwright._errors import ConfigError, PlanError, ShardwrightError, attempt
from shardwright._layout import ShardingPlan
from shardwright._model.dense import materialize
from shardwright._model.world import World
from shardwright._modules.base import _Collection
from shardwright._modules.optimizers import recorded_options
from shardwright._sharded.collections import ShardedCollection
from shardwright._sharded.declarations import Declarations, join
from shardwright._sharded.engine import Engine
from shardwright._sharded.sharders import ModuleSharder, sharder_for
from shardwright._sharded.torch_store import cuda_store


@dataclass
class Options:
    """The arguments of `DistributedModelParallel` that bear on tables, as the user gave them."""

    plan: Any
    sharders: list[ModuleSharder]
    device: Any
    on_bad_id: Any
    wire_dtype: Any


@dataclass(eq=False)
class ShardedModule:
    """A module that a sharder took."""

    module: nn.Module
    tables: dict[str, int]
    """Its tables' indices, by their keys in its own plan."""

    def plan(self, whole: ShardingPlan) -> ShardingPlan:
        layouts = list(whole.values())
        return ShardingPlan({name: layouts[index] for name, index in self.tables.items()})


def tell_sharders(
    engine: Engine, modules: list[ShardedModule], sharders: list[ModuleSharder], moved: list[int]
) -> None:
    """Calls `reshard` on the sharder of each module that has one of the moved tables."""
    plan, tables = cache(engine.plan), set(moved)
    for sharded in modules:
        sharder = sharder_for(vars(sharded.module)["unsharded_module_type"], sharders)
        # Reading the plan takes a while with many tiles, so not for the default, which is empty.
        if sharder is None or getattr(sharder.reshard, "__func__", None) is ModuleSharder.reshard:
            continue
        if not tables.isdisjoint(sharded.tables.values()):
            sharder.reshard(sharded.module, sharded.plan(plan()))


class Sharding:
    """Collective. Each stage's outcome is shared, so that every rank raises or none does."""

    def __init__(self, root: nn.Module, world: World, options: Options) -> None:
        self.root = root
        self.modules: list[ShardedModule] = []
        self._world, self._options = world, options
        self._device = torch.device("cpu")

        setup = attempt(self._declare)
        store = cuda_store(self._device)
        _core.Engine.set_threads(torch.get_num_threads())
        core = _core.Engine((world.rank, world.size), world.wire, setup, store)
        self.engine = Engine(core, self._declarations, store, world.rank, self._device)
        for weight, arrays, given in zip(
            self._weights, self.engine.arrays, self.engine.given_weights, strict=True
        ):
            if given:
                arrays[0].scatter(weight if world.rank == 0 else None)

        outcome = attempt(self._replace_modules)
        try:
            core.agree("the sharders' work", outcome or 0)
        except _core.ContactLost:
            raise
        except ShardwrightError as error:
            raise PlanError(str(error)) from None
        self._warn_of_default_optimizer()

    def _declare(self) -> bytes:
        options = self._options
        self._check_options()
        self._device = torch.device(options.device or "cpu")
        self._taken = dict(self._taken_modules(self.root, "", set()))
        self._collections = self._find_collections()
        self._declarations = declarations = Declarations(self._collections)
        self._weights = [m._table_weight(c) for m in self._collections.values() for c in m._configs]
        self._check_parameters()
        setup = {
            "tables": [table.spec for table in declarations.tables],
            "collections": declarations.collection_specs,
            "recipes": declarations.recipes({} if options.plan is None else options.plan),
            "device": self._device.type,
            "on_bad_id": options.on_bad_id,
            "bfloat16_wire": options.wire_dtype == torch.bfloat16,
            # Every rank draws one, so that their generators stay in step. Rank 0's is used.
            "seed": int(torch.randint(2**63 - 1, (), device="cpu")),
            "ranks_per_host": int(os.environ.get("LOCAL_WORLD_SIZE", self._world.size)),
            "given_weights": [not weight.is_meta for weight in self._weights],
        }
        return json.dumps(setup).encode()

    def _check_options(self) -> None:
        options = self._options
        if self._world.problem is not None:
            raise ConfigError(self._world.problem)
        if not isinstance(self.root, nn.Module):
            raise ConfigError(f"the model is a {type(self.root).__name__}, not a torch.nn.Module.")
        if options.on_bad_id not in ("raise", "skip", "zero"):
            raise ConfigError(f'on_bad_id={options.on_bad_id!r} must be "raise", "skip" or "zero".')
        if options.wire_dtype not in (torch.float32, torch.bfloat16):
            raise ConfigError(f"wire_dtype={options.wire_dtype!r} must be float32 or bfloat16.")
        device_type = torch.device(options.device or "cpu").type
        if device_type != "cpu" and not (device_type == "cuda" and torch.cuda.is_available()):
            raise ConfigError(f'the device is "{options.device}", which this rank does not have.')
        for sharder in options.sharders:
            if not isinstance(sharder, ModuleSharder) or not hasattr(sharder, "module_type"):
                raise ConfigError(
                    f"{sharder!r} is not a ModuleSharder instance with a module_type."
                )

    def _taken_modules(
        self, module: nn.Module, path: str, seen: set[nn.Module]
    ) -> Iterator[tuple[str, nn.Module]]:
        """The outermost modules that have a sharder, each under its first path."""
        if module in seen:
            return
        seen.add(module)
        if sharder_for(type(module), self._options.sharders) is not None:
            yield path, module
            return
        for name, child in module.named_children():
            yield from self._taken_modules(child, join(path, name), seen)

    def _find_collections(self) -> dict[str, _Collection[Any]]:
        if any(isinstance(module, ShardedCollection) for module in self.root.modules()):
            raise PlanError("the model is already sharded. Call reshard() to change its plan.")
        seen: set[nn.Module] = set()
        return {
            inner_path: inner
            for path, module in self._taken.items()
            for inner_path, inner in module.named_modules(seen, path)
            if isinstance(inner, _Collection)
        }

    def _check_parameters(self) -> None:
        holders = Counter(id(p) for m in self.root.modules() for p in m.parameters(recurse=False))
        for table, weight in zip(self._declarations.tables, self._weights, strict=True):
            if holders[id(weight)] > 1:
                raise PlanError(
                    f'the weight of table "{table.key}" is tied to another layer, which a sharded '
                    "table cannot be. To share a table, give it several feature_names."
                )
        tables = set(map(id, self._weights))
        for name, parameter in self.root.named_parameters():
            # PyTorch's own _apply_optimizer_in_backward does update a dense parameter.
            dense = id(parameter) not in tables and not hasattr(
                parameter, "_in_backward_optimizers"
            )
            if dense and recorded_options(parameter) is not None:
                raise PlanError(
                    f'apply_optimizer_in_backward was given "{name}", which is no sharded table, '
                    "so nothing would update it. Give it to an ordinary optimizer."
                )

    def _replace_modules(self) -> None:
        plan, tables = self.engine.plan(), self._declarations.tables
        # A sharded copy shares its original's list of configs.
        index_of = {id(m._configs): index for index, m in enumerate(self._collections.values())}
        replacements = {}
        for path, module in self._taken.items():
            inner = [
                index_of[id(m._configs)] for m in module.modules() if isinstance(m, _Collection)
            ]
            indices = [table for index in inner for table in self._declarations.tables_of[index]]
            names = Counter(tables[index].config.name for index in indices)
            keys = [
                t.config.name if names[t.config.name] == 1 else t.key
                for t in map(tables.__getitem__, indices)
            ]
            taken = ShardedModule(module, dict(zip(keys, indices, strict=True)))
            taken.module = replacements[module] = self._shard(path, module, taken.plan(plan))
            self.modules.append(taken)

        parents = [
            m for m in self.root.modules() if not replacements.keys().isdisjoint(m.children())
        ]
        for parent in parents:
            for name, child in parent._modules.items():
                parent._modules[name] = (
                    replacements.get(child, child) if child is not None else None
                )
        self.root = replacements.get(self.root, self.root)

        materialize(self.root, self._device)
        for module in list(self.root.modules()):
            if isinstance(module, ShardedCollection):
                module._bind(self.engine, index_of[id(module._configs)])
        for parameter in (*self._weights, *self.root.parameters()):
            vars(parameter)["_shardwright_sharded"] = True

    def _shard(self, path: str, module: nn.Module, plan: ShardingPlan) -> nn.Module:
        sharder = sharder_for(type(module), self._options.sharders)
        sharded = sharder and sharder.shard(module, plan, self._world.env, self._device, path)
        if not isinstance(sharded, nn.Module) or any(
            isinstance(inner, _Collection) and not isinstance(inner, ShardedCollection)
            for inner in sharded.modules()
        ):
            raise PlanError(
                f'{type(sharder).__name__}.shard left module "{path}" unsharded. Return what '
                "super().shard() does, or a module that holds it."
            )
        vars(sharded)["unsharded_module_type"] = type(module)
        return sharded

    def _warn_of_default_optimizer(self) -> None:
        tables = self._declarations.tables
        keys = [t.key for t in tables if t.handle.requires_grad and not t.has_chosen_optimizer]
        if keys:
            warnings.warn(
                f"no optimizer was chosen for the tables {keys[:10]}, so they train with SGD at "
                "lr=0.01. Call apply_optimizer_in_backward before DistributedModelParallel.",
                stacklevel=4,
            )
