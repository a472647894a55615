"""Finds what there is to shard in a user's model, by type alone, and changes nothing."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwright._errors import ConfigError, PlanError
from shardwright._limits import check_table_count
from shardwright._modules.base import _Collection
from shardwright._modules.optimizers import recorded_options
from shardwright._sharded.collections import ADVICE_ON_HOOKS, ShardedCollection
from shardwright._sharded.declarations import Declarations, join
from shardwright._sharded.sharders import Sharder, sharder_for


class Survey:
    def __init__(self, root: nn.Module, sharders: list[Sharder]) -> None:
        if not isinstance(root, nn.Module):
            raise ConfigError(f"the model is a {type(root).__name__}, not a torch.nn.Module.")
        if any(isinstance(module, ShardedCollection) for module in root.modules()):
            raise PlanError("the model is already sharded. Call reshard() to change its plan.")
        self.taken = list(_taken_modules(root, "", sharders, set()))
        """The outermost modules that have a sharder, each once, with its path and that sharder."""
        seen: set[nn.Module] = set()
        collections: dict[str, _Collection[Any]] = {}
        sharder_at: dict[str, Sharder] = {}
        self.indices: dict[int, int] = {}
        """The place among the collections of each module with tables of its own, by its `id`."""
        for outer_path, outer, sharder in self.taken:
            for path, module in outer.named_modules(seen, outer_path):
                if (collection := sharder._as_collection(module, path)) is not None:
                    self.indices[id(module)] = len(collections)
                    collections[path], sharder_at[path] = collection, sharder
        self.collections = list(collections.values())
        check_table_count(sum(len(collection._configs) for collection in self.collections))
        self.declarations = Declarations(
            collections, lambda path, weight: sharder_at[path]._table_options(weight)
        )
        self.tables = [m._table(config) for m in self.collections for config in m._configs]
        self.weights = [m._table_weight(config) for m in self.collections for config in m._configs]
        self._check_parameters(root)

    def tables_of(self, module: nn.Module) -> dict[str, int]:
        """The indices of the tables within a module, by name, or by key where a name repeats."""
        tables = {
            index: self.declarations.tables[index]
            for inner in module.modules()
            if id(inner) in self.indices
            for index in self.declarations.tables_of[self.indices[id(inner)]]
        }
        uses = Counter(table.config.name for table in tables.values())
        return {t.key if uses[t.config.name] > 1 else t.config.name: i for i, t in tables.items()}

    def _check_parameters(self, root: nn.Module) -> None:
        holders = Counter(
            _memory_of(p) for module in root.modules() for p in module.parameters(False)
        )
        for table, weight in zip(self.declarations.tables, self.weights, strict=True):
            if holders[_memory_of(weight)] > 1:
                raise PlanError(
                    f'the weight of table "{table.key}" is tied to another layer, which a sharded '
                    "table cannot be. To share a table, give it several feature_names. To keep a "
                    "PyTorch layer dense, list it in its sharder's exclude."
                )
            if weight._backward_hooks or weight._post_accumulate_grad_hooks:
                raise PlanError(
                    f'the weight of table "{table.key}" has a gradient hook, which a sharded table '
                    f"would never call. {ADVICE_ON_HOOKS}"
                )
        tables = set(map(id, self.weights))
        for name, parameter in root.named_parameters():
            # PyTorch's own _apply_optimizer_in_backward does update a dense parameter.
            updated = id(parameter) in tables or hasattr(parameter, "_in_backward_optimizers")
            if not updated and recorded_options(parameter) is not None:
                raise PlanError(
                    f'apply_optimizer_in_backward was given "{name}", which is no sharded table, '
                    "so nothing would update it. Give it to an ordinary optimizer, or pass a "
                    "sharder for its module."
                )


def _memory_of(weight: torch.Tensor) -> object:
    """The same for two that train as one, as after `a.weight.data = b.weight.data`."""
    is_plain = type(weight) is nn.Parameter and weight.layout is torch.strided
    address = weight.data_ptr() if is_plain and weight.requires_grad else 0
    return (weight.device, address) if address else id(weight)


def _taken_modules(
    module: nn.Module, path: str, sharders: list[Sharder], seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, Sharder]]:
    if module in seen:
        return
    seen.add(module)
    willing = [sharder for sharder in sharders if not sharder._excludes(module)]
    if (sharder := sharder_for(type(module), willing)) is not None:
        yield path, module, sharder
        return
    for name, child in module.named_children():
        # A collection that stays dense reads its tables' weights itself.
        if not (isinstance(module, _Collection) and name == module._tables_attribute):
            yield from _taken_modules(child, join(path, name), sharders, seen)
