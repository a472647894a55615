"""Builds a model's engine, and puts sharded modules in place of its collections."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
from torch import nn

from shardwright._errors import ConfigError, PlanError, attempt
from shardwright._layout import ShardingPlan
from shardwright._model import trees
from shardwright._model.dense import materialize
from shardwright._model.options import Options
from shardwright._model.starting import Blueprint, start_engine
from shardwright._model.survey import Survey
from shardwright._model.world import World
from shardwright._modules.base import _Collection
from shardwright._sharded.collections import ShardedCollection
from shardwright._sharded.engine import Engine
from shardwright._sharded.freezing import extend_requires_grad
from shardwright._sharded.sharders import Sharder, sharder_for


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
    engine: Engine, modules: list[ShardedModule], sharders: list[Sharder], moved: list[int]
) -> None:
    """Calls `reshard` on the sharder of each module that has one of the moved tables."""
    plan, tables = cache(engine.plan), set(moved)
    for sharded in modules:
        sharder = sharder_for(vars(sharded.module)["unsharded_module_type"], sharders)
        # Reading the plan takes a while with many tiles, so not for the default, which is empty.
        if sharder is None or getattr(sharder.reshard, "__func__", None) is Sharder.reshard:
            continue
        if not tables.isdisjoint(sharded.tables.values()):
            sharder.reshard(sharded.module, sharded.plan(plan()))


def shard(
    root: nn.Module, world: World, options: Options
) -> tuple[nn.Module, Engine, list[ShardedModule]]:
    """Collective. Either every rank raises and keeps its model as it was, or none does."""
    survey, engine = _build_engine(root, world, options)
    _alive = list(root.modules())  # So that their ids stay theirs.
    with _restored_on_error(root):
        outcome = attempt(lambda: _replace_modules(root, survey, engine, world.env))
        problem = outcome if isinstance(outcome, str) else 0
        engine.core.agree("the sharders' work", problem, PlanError)
    root, modules = cast(tuple[nn.Module, list[ShardedModule]], outcome)
    _replace_aliases(root, survey, modules)
    extend_requires_grad(root)
    for parameter in (*survey.weights, *root.parameters()):
        vars(parameter)["_shardwright_sharded"] = True
    _warn_of_default_optimizer(engine)
    return root, engine, modules


def _build_engine(root: nn.Module, world: World, options: Options) -> tuple[Survey, Engine]:
    surveyed = attempt(lambda: _survey(root, world, options))
    engine = start_engine(world, options, surveyed if isinstance(surveyed, str) else surveyed[1])
    survey = cast(Survey, surveyed[0])  # Or the core would have raised.
    for index, (table, given) in enumerate(zip(survey.tables, engine.given_weights, strict=True)):
        if given:
            for key, array in engine.weight_arrays(index).items():
                array.scatter(getattr(table, key) if world.rank == 0 else None)
    return survey, engine


def _survey(root: nn.Module, world: World, options: Options) -> tuple[Survey, Blueprint]:
    if world.problem is not None:
        raise ConfigError(world.problem)
    options.check()
    survey = Survey(root, options.sharders)
    # Every rank draws one, so that their generators stay in step. Rank 0's is used.
    seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    given = [not weight.is_meta for weight in survey.weights]
    plan = {} if options.plan is None else options.plan
    return survey, Blueprint(survey.declarations, plan, seed, given)


@contextmanager
def _restored_on_error(root: nn.Module) -> Iterator[None]:
    members: list[dict[str, Any]] = []
    for module in root.modules():
        members += [module._modules, module._parameters, module._buffers]
    before = [dict(slots) for slots in members]
    try:
        yield
    except BaseException:
        for slots, contents in zip(members, before, strict=True):
            slots.update(contents)
        raise


def _replace_modules(
    root: nn.Module, survey: Survey, engine: Engine, env: Any
) -> tuple[nn.Module, list[ShardedModule]]:
    plan, parents = engine.plan(), list(root.modules())
    replacements: dict[nn.Module | None, ShardedModule] = {}
    for path, module, sharder in survey.taken:
        taken = replacements[module] = ShardedModule(module, survey.tables_of(module))
        taken.module = sharder.shard(module, taken.plan(plan), env, engine.device, path)
        if not _is_sharded(taken.module, survey):
            raise PlanError(
                f'{type(sharder).__name__}.shard left module "{path}" unsharded. Return what '
                "super().shard() does, or a module that holds it."
            )
        vars(taken.module)["unsharded_module_type"] = type(module)

    # Every place that holds a module, since one may be registered under several names.
    for parent in parents:
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child].module
    if root in replacements:
        root = replacements[root].module

    materialize(root, engine.device)
    for module in list(root.modules()):
        if isinstance(module, ShardedCollection):
            index = survey.indices[module._original_id]
            declared = survey.collections[index]
            module._configs, module._features = declared._configs, declared._features
            module._bind(engine, index)
    return root, list(replacements.values())


def _replace_aliases(root: nn.Module, survey: Survey, modules: list[ShardedModule]) -> None:
    """A module may keep its tables in a plain list or dict too, where they would never train."""
    new: dict[int, nn.Module] = {
        m._original_id: m for m in root.modules() if isinstance(m, ShardedCollection)
    }
    for (_, original, _), taken in zip(survey.taken, modules, strict=True):
        if id(original) in new:
            new[id(original)] = taken.module
    for module in root.modules():
        trees.replace(vars(module), new)


def _is_sharded(module: object, survey: Survey) -> bool:
    if not isinstance(module, nn.Module):
        return False
    collections = (
        m for m in module.modules() if isinstance(m, _Collection) or id(m) in survey.indices
    )
    return all(isinstance(inner, ShardedCollection) for inner in collections)


def _warn_of_default_optimizer(engine: Engine) -> None:
    tables = engine.declarations.tables
    if keys := [t.key for t in tables if t.handle.requires_grad and not t.has_chosen_optimizer]:
        warnings.warn(
            f"no optimizer was chosen for the tables {keys[:10]}, so they train with SGD at "
            "lr=0.01. Call apply_optimizer_in_backward before DistributedModelParallel, or give "
            "their sharder fused_params.",
            stacklevel=4,
        )
