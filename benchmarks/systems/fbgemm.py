"""FBGEMM's fused table-batched module alone, without TorchRec's layers above it."""

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor

from benchmarks.subject import Step, Subject, Tile
from benchmarks.workload import EPS, LEARNING_RATE, Batch, Optimizer, Traffic


def fused_options(optimizer: Optimizer) -> dict[str, Any]:
    kinds = {"adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "sgd": EmbOptimType.EXACT_SGD}
    return {
        "optimizer": kinds[optimizer],
        "learning_rate": LEARNING_RATE[optimizer],
        "eps": EPS,
        # The peer's fastest setting. Ours always checks ids.
        "bounds_check_mode": BoundsCheckMode.NONE,
    }


class Fbgemm(Subject):
    def build(self) -> None:
        setup = self.setup
        self.module = SplitTableBatchedEmbeddingBagsCodegen(
            [(t.rows, t.width, EmbeddingLocation.HOST, ComputeDevice.CPU) for t in setup.tables],
            pooling_mode=PoolingMode.NONE if setup.work == "sequence" else PoolingMode.SUM,
            **fused_options(setup.optimizer),
        )

    def tiles(self, table: str) -> list[Tile]:
        return [Tile.whole(self.module.split_embedding_weights()[self.setup.names.index(table)])]

    def prepare(self, batch: Batch, traffic: Traffic) -> Step:
        offsets = torch.nn.functional.pad(batch.lengths.cumsum(0), (1, 0))
        gradient = self.gradient(traffic)

        def step() -> list[Tensor]:
            output = self.module(batch.ids, offsets)
            output.backward(gradient)
            return [output]

        return step
