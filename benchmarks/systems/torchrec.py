"""TorchRec's DistributedModelParallel on FBGEMM's fused kernels."""

import logging
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardedTensor, ShardingPlan

from benchmarks.subject import Step, Subject, Tile
from benchmarks.systems.click_model import ClickModel, forward_and_backward
from benchmarks.systems.fbgemm import fused_options
from benchmarks.workload import Batch, Plan, Traffic

_PATH = "collection"


class TorchRec(Subject):
    dense: torch.optim.Optimizer

    def build(self) -> None:
        # Its notices of deprecation would bury the table.
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        setup = self.setup
        self.sharder = EmbeddingBagCollectionSharder(fused_params=fused_options(setup.optimizer))
        module = ClickModel(self._collection(), setup)
        self.layouts = dict(setup.plan or {})
        plan = ShardingPlan({_PATH: self._module_plan()}) if setup.plan else self._planned(module)
        self.model = torchrec.distributed.DistributedModelParallel(
            module, device=torch.device("cpu"), plan=plan, sharders=[self.sharder]
        )
        self.dense = module.dense_optimizer()

    def _collection(self) -> torchrec.EmbeddingBagCollection:
        tables = [
            torchrec.EmbeddingBagConfig(t.rows, t.width, t.name, feature_names=[t.name])
            for t in self.setup.tables
        ]
        return torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))

    def _module_plan(self) -> EmbeddingModuleShardingPlan:
        ranks = self.setup.ranks
        layouts = {}
        for name, (kind, rank) in self.layouts.items():
            where: dict[str, dict[str, object]] = {
                "table_wise": {"rank": rank},
                "column_wise": {"ranks": list(range(ranks))},
            }
            # Unless told, it takes the unfused "dense" kernel, which ignores `fused_params`.
            layouts[name] = getattr(sharding_plan, kind)(
                **where.get(kind, {}), compute_kernel="fused"
            )
        return sharding_plan.construct_module_sharding_plan(
            self._collection(), layouts, self.sharder, ranks, ranks, device_type="cpu"
        )

    def _planned(self, module: ClickModel) -> ShardingPlan:
        """Its planner is told the batch size and the ids in each table's bags."""
        setup = self.setup
        planner = EmbeddingShardingPlanner(
            Topology(setup.ranks, "cpu"),
            batch_size=setup.samples,
            constraints={
                t.name: ParameterConstraints(pooling_factors=[t.bag]) for t in setup.tables
            },
        )
        return planner.collective_plan(module, [self.sharder], dist.group.WORLD)

    def tiles(self, table: str) -> list[Tile]:
        weight = self.model.module.collection.state_dict()[f"embedding_bags.{table}.weight"]
        if not isinstance(weight, ShardedTensor):
            return [Tile.whole(weight)]
        tiles = []
        for shard in weight.local_shards():
            (top, left), (height, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            tiles.append(Tile(range(top, top + height), range(left, left + width), shard.tensor))
        return tiles

    def prepare(self, batch: Batch, traffic: Traffic) -> Step:
        names = self.setup.names
        features = torchrec.KeyedJaggedTensor.from_lengths_sync(names, batch.ids, batch.lengths)
        return partial(forward_and_backward, self.model, self.dense, features, batch)

    def reshard(self, changes: Plan) -> None:
        self.layouts.update(changes)
        plan = self._module_plan()
        delta = EmbeddingModuleShardingPlan({name: plan[name] for name in changes})
        self.model.reshard({_PATH: (0, delta)}, _PATH)

    def describe_plan(self) -> dict[str, str]:
        tables = self.model.plan.plan[_PATH]
        return {
            name: f"{t.sharding_type}, {t.compute_kernel}, {t.ranks}" for name, t in tables.items()
        }
