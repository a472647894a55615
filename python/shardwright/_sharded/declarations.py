"""A model's collections and tables, in the terms that the engine is built from."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from shardwright._errors import PlanError
from shardwright._layout import encode
from shardwright._modules.base import _Collection
from shardwright._modules.configs import DataType, EmbeddingBagConfig, TableConfig, element_type
from shardwright._modules.optimizers import fused_options
from shardwright._modules.quantized import cells_of

DEFAULT_OPTIONS = fused_options(torch.optim.SGD, {"lr": 0.01})


def join(*names: str) -> str:
    """A dotted path. The root module's own path is empty."""
    return ".".join(filter(None, names))


@dataclass(frozen=True, eq=False)
class TableDeclaration:
    key: str
    """In a plan: the table's name, with its module's path before it if the name is not unique."""
    module_path: str
    weight_key: str
    """In a state dict."""
    config: TableConfig
    options: dict[str, Any]
    """Its param group's."""
    has_chosen_optimizer: bool
    handle: nn.Parameter
    """Empty. It stands for the table in the fused optimizer."""
    spec: dict[str, Any]
    """For the core."""


class Declarations:
    """Every table of a model, numbered in the order of its modules and then of their configs."""

    def __init__(
        self,
        collections: Mapping[str, _Collection[Any]],
        chosen_options: Callable[[str, torch.Tensor], dict[str, Any] | None],
    ) -> None:
        """`chosen_options` takes a collection's path and the weight of one of its tables."""
        self.tables: list[TableDeclaration] = []
        self.collection_specs: list[dict[str, Any]] = []
        self.tables_of: list[range] = []
        """For each collection."""
        self.for_inference = _are_for_inference(collections)
        uses = Counter(c.name for module in collections.values() for c in module._configs)
        seen: Counter[str] = Counter()
        for path, module in collections.items():
            first = len(self.tables)
            for config in module._configs:
                key = config.name if uses[config.name] == 1 else join(path, config.name)
                # Not the key: initial weights must not depend on what a module is called.
                stream = f"{config._stream_name or config.name}.{seen[config.name]}"
                seen[config.name] += 1
                chosen = chosen_options(path, module._table_weight(config))
                chosen = None if self.for_inference else chosen
                self.tables.append(_declare_table(key, stream, path, module, config, chosen))
            self.tables_of.append(range(first, len(self.tables)))
            self.collection_specs.append(_collection_spec(path, module, first))
        self.places = {table.key: (table.module_path, table.config.name) for table in self.tables}
        self._index = {join(t.module_path, t.config.name): i for i, t in enumerate(self.tables)}
        self._index |= {table.key: index for index, table in enumerate(self.tables)}

    def quantized(self, data_types: list[DataType]) -> "Declarations":
        """The same tables for inference, in the given types."""
        quantized = copy.copy(self)
        quantized.for_inference = True
        quantized.tables = [
            replace(
                table,
                config=replace(table.config, data_type=data_type),
                options=DEFAULT_OPTIONS,
                handle=nn.Parameter(torch.empty(0, device="cpu"), requires_grad=False),
                spec={**table.spec, "element_type": element_type(data_type), "optimizer": "sgd"},
            )
            for table, data_type in zip(self.tables, data_types, strict=True)
        ]
        return quantized

    def find(self, key: object, module_path: str | None = None) -> int:
        """The table that a plan's key means, in the whole model or within one module."""
        if module_path is not None:
            within = self._within(module_path)
            named = [index for index in within if self.tables[index].config.name == key]
            if len(named) == 1:
                return named[0]
        index = self._index.get(key) if isinstance(key, str) else None
        if index is not None and (module_path is None or index in within):
            return index
        if module_path is None:
            within = list(range(len(self.tables)))
        if twins := [self.tables[i].key for i in within if self.tables[i].config.name == key]:
            raise PlanError(
                f'several modules have a table "{key}". Say which, with one of {twins}.'
            )
        known = [self.tables[index].key for index in within]
        raise PlanError(
            f'unknown table "{key}": the tables are {known[:20]}{" and more" * (len(known) > 20)}.'
        )

    def recipes(self, plan: object, module_path: str | None = None) -> list[Any]:
        """For each table, what a user's plan gives it as JSON, or None."""
        if not isinstance(plan, Mapping):
            raise PlanError(f"the plan is {plan!r}. Pass a ShardingPlan, or a dict of layouts.")
        recipes: list[Any] = [None] * len(self.tables)
        for key, value in plan.items():
            # TorchRec's form is {module's path: (volume, module's plan)}.
            nested = value[1] if isinstance(value, tuple) and len(value) == 2 else value
            if isinstance(nested, Mapping):
                entries = [(self.find(name, key), layout) for name, layout in nested.items()]
            else:
                entries = [(self.find(key, module_path), value)]
            for index, layout in entries:
                if module_path is not None and index not in self._within(module_path):
                    continue
                if recipes[index] is not None:
                    raise PlanError(f'the plan gives table "{self.tables[index].key}" two layouts.')
                recipes[index] = encode(self.tables[index].key, layout)
        return recipes

    def _within(self, module_path: str) -> list[int]:
        prefix = f"{module_path}." if module_path else ""
        found = [i for i, t in enumerate(self.tables) if f"{t.module_path}.".startswith(prefix)]
        if not found:
            paths = sorted({table.module_path for table in self.tables})
            raise PlanError(f'there is no sharded module "{module_path}". There are {paths}.')
        return found


def _are_for_inference(collections: Mapping[str, _Collection[Any]]) -> bool:
    """Beside quantized tables, others must be frozen, as `quantize` leaves PyTorch's own."""
    quantized = [path for path, module in collections.items() if module._for_inference]
    for path, module in collections.items():
        trains = any(module._table_weight(config).requires_grad for config in module._configs)
        if quantized and trains and not module._for_inference:
            raise PlanError(
                f'module "{quantized[0]}" is quantized, but "{path}" trains. Pass the whole model '
                "to quantize(), with a dict of the tables that are to change."
            )
    return bool(quantized)


def _declare_table(
    key: str,
    stream: str,
    path: str,
    module: _Collection[Any],
    config: TableConfig,
    chosen: dict[str, Any] | None,
) -> TableDeclaration:
    weight, element = module._table_weight(config), element_type(config.data_type)
    shape = (config.num_embeddings, cells_of(element, (0, config.embedding_dim))[1])
    if weight.shape != shape:
        raise PlanError(
            f'table "{key}" is declared {shape}, but its weight is {tuple(weight.shape)}.'
        )
    if weight.is_meta and config.init_fn is not None:
        raise PlanError(
            f'table "{key}" has an init_fn, which needs the whole table, but is on the meta '
            "device. Build it on the CPU, or use weight_init_min and weight_init_max."
        )
    options = chosen or DEFAULT_OPTIONS
    spec = {
        "name": key,
        "stream": stream,
        "rows": config.num_embeddings,
        "columns": config.embedding_dim,
        "element_type": element,
        "optimizer": options["optimizer"],
        "initial_range": [float(config.get_weight_init_min()), float(config.get_weight_init_max())],
        "initial_state": options.get("initial_accumulator_value", 0.0),
    }
    trains = weight.requires_grad and not module._for_inference
    handle = nn.Parameter(torch.empty(0, device="cpu"), trains)
    weight_key = join(path, module._weight_key(config))
    return TableDeclaration(key, path, weight_key, config, options, bool(chosen), handle, spec)


def _collection_spec(path: str, module: _Collection[Any], first_table: int) -> dict[str, Any]:
    def pooling(config: TableConfig) -> str:
        return (
            config.pooling.value.lower() if isinstance(config, EmbeddingBagConfig) else "sequence"
        )

    return {
        "name": f'module "{path}"' if path else "the root module",
        "weighted": getattr(module, "_is_weighted", False),
        "features": [
            {"name": name, "table": first_table + table, "pooling": pooling(module._configs[table])}
            for _, name, table in module._features
        ],
    }
