"""What pooled and sequence collections share: their tables, and the features that feed them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import torch
from torch import nn

from shardwright._errors import ConfigError
from shardwright._modules.batches import check_ids, checked_bags
from shardwright._modules.configs import TableConfig, initialize_weight, torch_dtype
from shardwright._modules.quantized import check_kind, untrainable
from shardwright._tensors.container import Device
from shardwright._tensors.jagged import JaggedTensor
from shardwright._tensors.keyed_jagged import KeyedJaggedTensor

Config = TypeVar("Config", bound=TableConfig)


class Feature(NamedTuple):
    """One look-up of a collection."""

    key: str
    """The key in the output: the name, or `name@table` for a feature that feeds several tables."""
    name: str
    """The key in the batch."""
    table: int
    """The table's position among the collection's configs."""


class _Collection(nn.Module, Generic[Config]):
    _tables_attribute: ClassVar[str]
    """The name of the `ModuleDict` that has a module with a `weight` for each table."""
    _config_type: ClassVar[type[TableConfig]]
    _for_inference = False
    """Whether `quantize` made it."""

    def __init__(self, tables: Iterable[Config], device: Device | None) -> None:
        super().__init__()
        self._configs: list[Config] = self._checked_configs(tables)
        self._features: list[Feature] = _features_of(self._configs)
        modules = nn.ModuleDict()
        for config in self._configs:
            shape = (config.num_embeddings, config.embedding_dim)
            weight = torch.empty(shape, dtype=torch_dtype(config.data_type), device=device)
            modules[config.name] = self._table_module(config, weight)
        self.add_module(self._tables_attribute, modules)
        # Not reset_parameters(): an override may need attributes that do not exist yet.
        self._initialize_tables()

    def reset_parameters(self) -> None:
        """Gives each table that is not on `meta` its initial weights."""
        self._initialize_tables()

    def _initialize_tables(self) -> None:
        if self._for_inference:
            return
        for config in self._configs:
            weight = self._table_weight(config)
            if not weight.is_meta:
                initialize_weight(config, weight)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for config in self._configs:
            key = prefix + self._weight_key(config)
            if isinstance(given := state_dict.get(key), torch.Tensor):
                check_kind(key, given, torch_dtype(config.data_type))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _weight_key(self, config: Config) -> str:
        """In this module's state dict."""
        return f"{self._tables_attribute}.{config.name}.weight"

    def _table_module(self, config: Config, weight: torch.Tensor) -> nn.Module:
        raise NotImplementedError

    def _table(self, config: Config) -> nn.Module:
        table: nn.Module = getattr(self, self._tables_attribute)[config.name]
        return table

    def _table_weight(self, config: Config) -> torch.Tensor:
        return cast(torch.Tensor, self._table(config).weight)

    def _output(self, rows: torch.Tensor) -> torch.Tensor:
        return untrainable(rows) if self._for_inference else rows

    def _checked_lookups(
        self, batch: KeyedJaggedTensor, weighted: bool
    ) -> Iterator[tuple[str, Config, nn.Module, JaggedTensor]]:
        """For each feature: its key in the output, its table's config and module, and its bags."""
        bags = checked_bags(batch, [feature.name for feature in self._features], weighted)
        for feature in self._features:
            config = self._configs[feature.table]
            if self._table_weight(config).is_meta:
                raise ConfigError(
                    f'table "{config.name}" is on the meta device, so it has no weights. Shard the '
                    "model with DistributedModelParallel, or build the collection on a real device."
                )
            check_ids(feature.name, bags[feature.name].values(), config)
            yield feature.key, config, self._table(config), bags[feature.name]

    def _checked_configs(self, tables: Iterable[Config]) -> list[Config]:
        collection, wanted = type(self).__name__, self._config_type.__name__
        configs: dict[str, Config] = {}
        for position, given in enumerate(tables):
            if not isinstance(given, self._config_type):
                raise ConfigError(
                    f"{collection} takes shardwright's {wanted}, but table {position} is a "
                    f"{type(given).__module__}.{type(given).__name__}."
                )
            config = replace(given)  # Checked again, and safe from later changes to the original.
            _check_table_name(position, config.name)
            if torch_dtype(config.data_type) == torch.uint8:
                raise ConfigError(
                    f'table "{config.name}" has data_type={config.data_type}. Build it in FP32, on '
                    "the meta device if it is large, and pass the model to quantize()."
                )
            if config.name in configs:
                raise ConfigError(f'two tables are named "{config.name}". Rename one of them.')
            configs[config.name] = config
        if not configs:
            raise ConfigError(f"{collection} has no tables. Give it at least one {wanted}.")
        return list(configs.values())


def _check_table_name(position: int, name: str) -> None:
    if not name:
        raise ConfigError(f"table {position} has no name. Give its config one.")
    if "." in name:
        raise ConfigError(
            f'table "{name}" has a dot in its name, which PyTorch reads as a path. Rename it.'
        )
    if hasattr(nn.ModuleDict(), name):
        raise ConfigError(
            f'table "{name}" is named like an attribute of torch.nn.ModuleDict, which holds the '
            f'tables. Rename it, say to "{name}_table"; its features can keep their names.'
        )


def _features_of(configs: list[Config]) -> list[Feature]:
    tables_fed = Counter(name for config in configs for name in config.feature_names)
    features = [
        Feature(name if tables_fed[name] == 1 else f"{name}@{config.name}", name, table)
        for table, config in enumerate(configs)
        for name in config.feature_names
    ]
    key, count = Counter(feature.key for feature in features).most_common(1)[0]
    if count > 1:
        raise ConfigError(f'two outputs would have the key "{key}". Rename a feature or a table.')
    return features
