"""Sharded embedding tables for PyTorch that move between layouts while the job runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use, so that the command line starts without importing PyTorch.
_NAMES_BY_MODULE = {
    "_errors": ["BatchError", "PlanError", "ReshardError", "ShardwrightError"],
    "_layout": [
        "REPLICATED",
        "Band",
        "Layout",
        "ShardingPlan",
        "Tile",
        "column_wise",
        "data_parallel",
        "grid_shard",
        "row_wise",
        "table_row_wise",
        "table_wise",
    ],
    "_tensors.jagged": ["JaggedTensor"],
    "_tensors.keyed": ["KeyedTensor"],
    "_tensors.keyed_jagged": ["KeyedJaggedTensor"],
    "_tensors.sharded_table": ["ShardedTable"],
    "_modules.collections": ["EmbeddingBagCollection", "EmbeddingCollection"],
    "_modules.configs": ["DataType", "EmbeddingBagConfig", "EmbeddingConfig", "PoolingType"],
    "_modules.optimizers": ["RowWiseAdagrad", "apply_optimizer_in_backward"],
    "_model.parallel": ["DistributedModelParallel"],
    "_model.reports": ["ReshardReport"],
    "_sharded.sharders": [
        "EmbeddingBagCollectionSharder",
        "EmbeddingCollectionSharder",
        "ModuleSharder",
    ],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
        globals()[name] = value
        return value
