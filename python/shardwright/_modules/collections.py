"""The two collections, unsharded: ordinary modules on PyTorch's operators."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import nn
from torch.nn import functional

from shardwright._errors import ConfigError
from shardwright._modules.base import _Collection
from shardwright._modules.configs import EmbeddingBagConfig, EmbeddingConfig, PoolingType
from shardwright._modules.quantized import QuantizedTable
from shardwright._tensors.container import Device
from shardwright._tensors.jagged import JaggedTensor
from shardwright._tensors.keyed import KeyedTensor
from shardwright._tensors.keyed_jagged import KeyedJaggedTensor


class EmbeddingBagCollection(_Collection[EmbeddingBagConfig]):
    """Tables that pool each bag of ids into one row. Weights are `embedding_bags.<table>.weight`.

    With `is_weighted`, each row is first multiplied by its id's weight in the batch; a mean still
    divides by the bag's length. Without it, a batch's weights are ignored. Empty bags give zeros.
    """

    _tables_attribute = "embedding_bags"
    _config_type = EmbeddingBagConfig
    embedding_bags: nn.ModuleDict

    def __init__(
        self,
        tables: Iterable[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: Device | None = None,
    ) -> None:
        if is_weighted not in (False, True):
            raise ConfigError(f"is_weighted={is_weighted!r} must be True or False.")
        super().__init__(tables, device)
        self._is_weighted = bool(is_weighted)

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return list(self._configs)

    def is_weighted(self) -> bool:
        return self._is_weighted

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """A row for each sample, with each feature's columns in the tables' declared order."""
        pooled = {
            key: self._output(_pool(table, bags, config.pooling))
            for key, config, table, bags in self._checked_lookups(features, self._is_weighted)
        }
        return KeyedTensor.from_tensor_list(list(pooled), list(pooled.values()))

    def _table_module(self, config: EmbeddingBagConfig, weight: torch.Tensor) -> nn.Module:
        return nn.EmbeddingBag(
            config.num_embeddings,
            config.embedding_dim,
            mode=config.pooling.value.lower(),
            include_last_offset=True,
            _weight=weight,
        )


class EmbeddingCollection(_Collection[EmbeddingConfig]):
    """Tables that give a row for each id. Weights are `embeddings.<table>.weight`."""

    _tables_attribute = "embeddings"
    _config_type = EmbeddingConfig
    embeddings: nn.ModuleDict

    def __init__(
        self,
        tables: Iterable[EmbeddingConfig],
        device: Device | None = None,
        need_indices: bool = False,
    ) -> None:
        if need_indices:
            raise ConfigError("need_indices=True is not supported. Read the ids from the batch.")
        super().__init__(tables, device)

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return list(self._configs)

    def embedding_dim(self) -> int:
        """The width of the tables, if they all have the same."""
        widths = sorted({config.embedding_dim for config in self._configs})
        if len(widths) > 1:
            raise ConfigError(
                f"the tables have the widths {widths}. Read each one's from embedding_configs()."
            )
        return widths[0]

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """For each feature, its rows in the order of its ids, in bags of the same lengths."""
        return {
            key: JaggedTensor(self._output(_gather(table, bags.values())), lengths=bags.lengths())
            for key, _, table, bags in self._checked_lookups(features, weighted=False)
        }

    def _table_module(self, config: EmbeddingConfig, weight: torch.Tensor) -> nn.Module:
        return nn.Embedding(config.num_embeddings, config.embedding_dim, _weight=weight)


def _gather(module: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    """The rows for `ids`, in fp32 or wider."""
    if isinstance(module, QuantizedTable):
        return module.forward(ids)
    table = cast(torch.Tensor, module.weight)
    return functional.embedding(ids, table).to(torch.promote_types(table.dtype, torch.float32))


def _pool(module: nn.Module, bags: JaggedTensor, pooling: PoolingType) -> torch.Tensor:
    table = cast(torch.Tensor, module.weight)
    ids, weights = bags.values().long(), bags.weights_or_none()
    if table.element_size() < torch.float32.itemsize:
        # Add in fp32, without converting the rows that the batch does not use.
        table, ids = _gather(module, ids), torch.arange(len(ids), device=ids.device)
    sums = functional.embedding_bag(
        ids,
        table,
        bags.offsets().long(),
        mode="sum",
        per_sample_weights=None if weights is None else weights.to(table.dtype),
        include_last_offset=True,
    )
    if pooling is PoolingType.MEAN:
        return sums / bags.lengths().clamp(min=1).unsqueeze(1)
    return sums
