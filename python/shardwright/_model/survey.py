"""Finds what there is to shard in a user's model, by type alone, and changes nothing."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardwright._errors import ConfigError, PlanError
from shardwright._modules.base import _Collection
from shardwright._modules.optimizers import recorded_options
from shardwright._sharded.collections import ShardedCollection
from shardwright._sharded.declarations import Declarations, join
from shardwright._sharded.sharders import ModuleSharder, sharder_for


class Survey:
    def __init__(self, root: nn.Module, sharders: list[ModuleSharder]) -> None:
        if not isinstance(root, nn.Module):
            raise ConfigError(f"the model is a {type(root).__name__}, not a torch.nn.Module.")
        if any(isinstance(module, ShardedCollection) for module in root.modules()):
            raise PlanError("the model is already sharded. Call reshard() to change its plan.")
        self.taken = list(_taken_modules(root, "", sharders, set()))
        """The outermost modules that have a sharder, each once, with its path and that sharder."""
        seen: set[nn.Module] = set()
        collections = {
            inner_path: inner
            for path, module, _ in self.taken
            for inner_path, inner in module.named_modules(seen, path)
            if isinstance(inner, _Collection)
        }
        self.declarations = Declarations(collections)
        self.weights = [
            m._table_weight(config) for m in collections.values() for config in m._configs
        ]
        # A sharded copy shares its original's list of configs.
        self._indices = {id(m._configs): index for index, m in enumerate(collections.values())}
        self._check_parameters(root)

    def index_of(self, collection: _Collection[Any]) -> int:
        """A collection's place among the declarations, or that of its sharded copy."""
        return self._indices[id(collection._configs)]

    def tables_of(self, module: nn.Module) -> dict[str, int]:
        """The indices of the tables within a module, by name, or by key where a name repeats."""
        tables = {
            index: self.declarations.tables[index]
            for inner in module.modules()
            if isinstance(inner, _Collection)
            for index in self.declarations.tables_of[self.index_of(inner)]
        }
        uses = Counter(table.config.name for table in tables.values())
        return {t.key if uses[t.config.name] > 1 else t.config.name: i for i, t in tables.items()}

    def _check_parameters(self, root: nn.Module) -> None:
        holders = Counter(id(p) for module in root.modules() for p in module.parameters(False))
        for table, weight in zip(self.declarations.tables, self.weights, strict=True):
            if holders[id(weight)] > 1:
                raise PlanError(
                    f'the weight of table "{table.key}" is tied to another layer, which a sharded '
                    "table cannot be. To share a table, give it several feature_names."
                )
        tables = set(map(id, self.weights))
        for name, parameter in root.named_parameters():
            # PyTorch's own _apply_optimizer_in_backward does update a dense parameter.
            updated = id(parameter) in tables or hasattr(parameter, "_in_backward_optimizers")
            if not updated and recorded_options(parameter) is not None:
                raise PlanError(
                    f'apply_optimizer_in_backward was given "{name}", which is no sharded table, '
                    "so nothing would update it. Give it to an ordinary optimizer."
                )


def _taken_modules(
    module: nn.Module, path: str, sharders: list[ModuleSharder], seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, ModuleSharder]]:
    if module in seen:
        return
    seen.add(module)
    if (sharder := sharder_for(type(module), sharders)) is not None:
        yield path, module, sharder
        return
    for name, child in module.named_children():
        yield from _taken_modules(child, join(path, name), sharders, seen)
