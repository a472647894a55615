"""The click model: DeepFM (Guo et al., 2017), with numbers and times as further inputs."""

import math
from pathlib import Path
from typing import Literal

import torch
from torch import nn

import shardwright as sw
from shardwright._cli.batches import Batch
from shardwright._cli.data.schema import Schema
from shardwright._cli.job import Job
from shardwright._cli.tables import DEEP_WIDTH, Table, tables_of

_DEEP_INIT = 0.02
# The wide weights learn fastest: they generalise from an id's first few rows, where the deep
# ones would learn those rows by heart.
_WIDE_LR = 0.4
_DEEP_LR = 0.03
_DENSE_LR = 1e-3
# Far above rounding error, so that the order of additions, which the layout decides, stays unseen.
_DENSE_EPS = 1e-5


class DeepFM(nn.Module):
    """Its tables are on `meta`."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        deep, wide = tables_of(schema)
        configs = [_config(t, _DEEP_INIT) for t in deep] + [_config(t, 0) for t in wide]
        self.tables = sw.EmbeddingBagCollection(configs, device=torch.device("meta"))
        for place, config in enumerate(self.tables.embedding_bag_configs()):
            # So that a file trains alike whatever its header says, or with none.
            config._stream_name = str(place)
        self._fields = len(deep)
        dense_width = schema.dense_width
        # SiLU, because at ReLU's kink a rounding error switches a gradient on or off.
        self.mlp = nn.Sequential(
            nn.Linear(self._fields * DEEP_WIDTH + dense_width, 64),
            nn.SiLU(),
            nn.Linear(64, 32),
            nn.SiLU(),
            nn.Linear(32, 1),
        )
        self.dense_weights = nn.Parameter(torch.zeros(dense_width))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, batch: Batch) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """Returns the loss, and as output that loss and the logits, both detached."""
        pooled = self.tables(batch.ids).values()
        deep, wide = pooled.split([self._fields * DEEP_WIDTH, self._fields], dim=1)
        fields = deep.unflatten(1, (self._fields, DEEP_WIDTH))
        first_order = self.bias + wide.sum(1) + batch.dense @ self.dense_weights
        pairs = 0.5 * (fields.sum(1).square() - fields.square().sum(1)).sum(1)
        logits = first_order + pairs + self.mlp(torch.cat([deep, batch.dense], 1)).squeeze(1)
        loss = batch.loss_scale * nn.functional.binary_cross_entropy_with_logits(
            logits, batch.labels, reduction="sum"
        )
        return loss, (loss.detach(), logits.detach())


def model_to_train(job: Job) -> DeepFM:
    """With its tables' optimizers chosen, ready to be sharded."""
    model = DeepFM(job.dataset.schema)
    # The largest gradient that one undecided example can give: an id that is seen once takes
    # half a step, not a whole one.
    eps = 0.5 / min(job.batch_size, job.dataset.training_rows)
    for tables, lr in zip(job.tables, (_DEEP_LR, _WIDE_LR), strict=True):
        weights = [model.tables.get_parameter(f"embedding_bags.{t.name}.weight") for t in tables]
        sw.apply_optimizer_in_backward(sw.RowWiseAdagrad, weights, {"lr": lr, "eps": eps})
    # Starting at the base rate spares a rare label many steps.
    rate = job.dataset.positive_share
    nn.init.constant_(model.bias, math.log(rate / (1 - rate)))
    return model


def model_to_predict(schema: Schema, path: Path) -> nn.Module:
    """With each table in the type that it was saved in."""
    names: dict[sw.DataType, Literal["int8", "int4", "fp16"]] = {
        sw.DataType.INT8: "int8",
        sw.DataType.INT4: "int4",
        sw.DataType.FP16: "fp16",
    }
    saved = sw.open_tables(path).values()
    types = {table.name: names[table.data_type] for table in saved if table.data_type in names}
    model = sw.DistributedModelParallel(sw.quantize(DeepFM(schema), types))
    sw.load(model, path)
    return model


def dense_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=_DENSE_LR, eps=_DENSE_EPS)


def _config(table: Table, init: float) -> sw.EmbeddingBagConfig:
    return sw.EmbeddingBagConfig(
        name=table.name,
        num_embeddings=table.rows,
        embedding_dim=table.width,
        feature_names=[table.feature],
        pooling=sw.PoolingType.MEAN,
        weight_init_min=-init,
        weight_init_max=init,
    )
