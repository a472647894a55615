"""Shardwright, through its public API."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import shardwright as sw
from benchmarks.subject import Step, Subject, Tile
from benchmarks.systems.click_model import ClickModel, forward_and_backward
from benchmarks.workload import EPS, LEARNING_RATE, Batch, Plan, Setup, Traffic


def planned(setup: Setup, pins: Mapping[str, Any]) -> sw.ShardingPlan:
    """The planner is told the batch size and the ids in each table's bags, as the peer's is."""
    constraints = {
        table.name: sw.ParameterConstraints(
            pooling_factors=[table.bag], layout=pins.get(table.name)
        )
        for table in setup.tables
    }
    topology = sw.Topology(setup.ranks, local_world_size=setup.ranks // setup.hosts)
    planner = sw.EmbeddingShardingPlanner(topology, setup.samples, constraints=constraints)
    return planner.plan(_collection(setup))


def _collection(setup: Setup) -> nn.Module:
    shapes = [(table.rows, table.width, table.name) for table in setup.tables]
    module: nn.Module
    if setup.work == "sequence":
        module = sw.EmbeddingCollection([sw.EmbeddingConfig(*s) for s in shapes], device="meta")
    else:
        configs = [sw.EmbeddingBagConfig(*s) for s in shapes]
        module = sw.EmbeddingBagCollection(configs, device="meta")
    options = {"lr": LEARNING_RATE[setup.optimizer]}
    if setup.optimizer == "sgd":
        sw.apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), options)
    else:
        options["eps"] = EPS
        sw.apply_optimizer_in_backward(sw.RowWiseAdagrad, module.parameters(), options)
    return module


class Shardwright(Subject):
    def build(self) -> None:
        setup, module = self.setup, _collection(self.setup)
        module = ClickModel(module, setup) if setup.work == "step" else nn.Sequential(module)
        self.model = sw.DistributedModelParallel(module, **self.options())
        if isinstance(module, ClickModel):
            self.dense = module.dense_optimizer()

    def options(self) -> dict[str, Any]:
        setup = self.setup
        return {"plan": self._layouts(setup.plan) if setup.plan else planned(setup, {})}

    def tiles(self, table: str) -> list[Tile]:
        return [Tile(t.rows, t.columns, t.weight) for t in self.model.local_tiles(table)]

    def prepare(self, batch: Batch, traffic: Traffic) -> Step:
        names, work = self.setup.names, self.setup.work
        features = sw.KeyedJaggedTensor.from_lengths_sync(names, batch.ids, batch.lengths)
        if self.dense:
            return partial(forward_and_backward, self.model, self.dense, features, batch)
        if work == "forward":
            return partial(self._forward, features)
        gradient = self.gradient(traffic)
        if work == "sequence":
            return partial(self._sequence, features, gradient.split(batch.ids_per_table))
        return partial(self._update, features, gradient)

    def _forward(self, features: sw.KeyedJaggedTensor) -> list[Tensor]:
        with torch.no_grad():
            return [self.model(features).values()]

    def _update(self, features: sw.KeyedJaggedTensor, gradient: Tensor) -> list[Tensor]:
        pooled = self.model(features).values()
        pooled.backward(gradient)
        return [pooled]

    def _sequence(self, features: sw.KeyedJaggedTensor, gradients: list[Tensor]) -> list[Tensor]:
        rows = [jagged.values() for jagged in self.model(features).values()]
        torch.autograd.backward(rows, gradients)
        return rows

    def reshard(self, changes: Plan, max_extra_bytes: int | None = None) -> int:
        report = self.model.reshard(self._layouts(changes), max_extra_bytes=max_extra_bytes)
        return int(report.bytes_moved)

    def begin_reshard(self, changes: Plan) -> Callable[[], bool]:
        """Starts a gradual move. What it returns tells whether the move is over."""
        handle = self.model.begin_reshard(self._layouts(changes))
        return lambda: handle.done

    def describe_plan(self) -> dict[str, str]:
        return {name: str(self.model.plan[name]) for name in self.setup.names}

    def _layouts(self, plan: Plan) -> dict[str, Any]:
        def recipe(kind: str, owner: int) -> Any:
            if kind == "grid_shard":
                return sw.grid_shard(range(self.setup.hosts))
            has_owner = kind in ("table_wise", "table_row_wise")
            return getattr(sw, kind)(owner) if has_owner else getattr(sw, kind)()

        return {name: recipe(*layout) for name, layout in plan.items()}
