"""Declares the tables of a module that is not one of our collections."""

from collections.abc import Iterable, Mapping

from torch import nn

from shardwright._modules.base import _Collection, _features_of
from shardwright._modules.configs import TableConfig


class StandIn(_Collection[TableConfig]):
    """It only describes: the module keeps its weights, under its own keys, until it is sharded."""

    def __init__(
        self,
        module: nn.Module,
        configs: Iterable[TableConfig],
        keys: Mapping[str, str],
        weighted: bool,
    ) -> None:
        """`keys` has the key of each table's weight in the module, by the table's name."""
        nn.Module.__init__(self)
        self._configs = list(configs)
        self._features = _features_of(self._configs)
        self._is_weighted, self._weight_keys = weighted, keys
        self._holders = {
            name: module.get_submodule(key.rpartition(".")[0]) for name, key in keys.items()
        }

    def _table(self, config: TableConfig) -> nn.Module:
        return self._holders[config.name]

    def _weight_key(self, config: TableConfig) -> str:
        return self._weight_keys[config.name]
