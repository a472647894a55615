"""Sharded embedding tables for PyTorch that move between layouts while the job runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use, so that the command line starts without importing PyTorch.
_NAMES_BY_MODULE = {
    "_checkpoint.loading": ["load"],
    "_checkpoint.saving": ["save"],
    "_checkpoint.serving": ["open_tables"],
    "_compat.defaults": ["DistributedModelParallel", "EmbeddingShardingPlanner"],
    "_compat.env": ["ShardingEnv", "get_local_size"],
    "_compat.fused_params": ["EmbOptimType"],
    "_compat.layouts": ["ShardingType", "column_wise", "row_wise"],
    "_compat.optimizers": [
        "CombinedOptimizer",
        "KeyedOptimizerWrapper",
        "in_backward_optimizer_filter",
    ],
    "_compat.planning": [
        "FixedPercentageStorageReservation",
        "HeuristicalStorageReservation",
        "construct_module_sharding_plan",
    ],
    "_compat.sharders": [
        "EmbeddingBagCollectionSharder",
        "EmbeddingBagSharder",
        "EmbeddingCollectionSharder",
        "EmbeddingSharder",
        "ModuleSharder",
        "get_default_sharders",
    ],
    "_errors": ["BatchError", "CheckpointError", "PlanError", "ReshardError", "ShardwrightError"],
    "_layout": [
        "REPLICATED",
        "Band",
        "Layout",
        "ShardingPlan",
        "Tile",
        "data_parallel",
        "grid_shard",
        "table_row_wise",
        "table_wise",
    ],
    "_interop.dtensors": ["convert_to_dtensor", "shard_full_tensor"],
    "_interop.safetensors": ["load_safetensors"],
    "_interop.torchrec": ["load_torchrec_optimizer_state"],
    "_tensors.jagged": ["JaggedTensor"],
    "_tensors.keyed": ["KeyedTensor"],
    "_tensors.keyed_jagged": ["KeyedJaggedTensor"],
    "_tensors.sharded_table": ["ShardedTable"],
    "_modules.collections": ["EmbeddingBagCollection", "EmbeddingCollection"],
    "_modules.configs": ["DataType", "EmbeddingBagConfig", "EmbeddingConfig", "PoolingType"],
    "_modules.optimizers": ["RowWiseAdagrad", "apply_optimizer_in_backward"],
    "_model.pipeline": ["TrainPipelineSparseDist"],
    "_model.rebalancer": ["AutoRebalancer"],
    "_planning.settings": ["ParameterConstraints", "Topology"],
    "_model.quantizing": ["quantize"],
    "_model.reports": ["ReshardReport"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)

if TYPE_CHECKING:
    __version__: str

    from shardwright._checkpoint.loading import load as load
    from shardwright._checkpoint.saving import save as save
    from shardwright._checkpoint.serving import open_tables as open_tables
    from shardwright._compat.defaults import DistributedModelParallel as DistributedModelParallel
    from shardwright._compat.defaults import EmbeddingShardingPlanner as EmbeddingShardingPlanner
    from shardwright._compat.env import ShardingEnv as ShardingEnv
    from shardwright._compat.env import get_local_size as get_local_size
    from shardwright._compat.fused_params import EmbOptimType as EmbOptimType
    from shardwright._compat.layouts import ShardingType as ShardingType
    from shardwright._compat.layouts import column_wise as column_wise
    from shardwright._compat.layouts import row_wise as row_wise
    from shardwright._compat.optimizers import CombinedOptimizer as CombinedOptimizer
    from shardwright._compat.optimizers import KeyedOptimizerWrapper as KeyedOptimizerWrapper
    from shardwright._compat.optimizers import (
        in_backward_optimizer_filter as in_backward_optimizer_filter,
    )
    from shardwright._compat.planning import (
        FixedPercentageStorageReservation as FixedPercentageStorageReservation,
    )
    from shardwright._compat.planning import (
        HeuristicalStorageReservation as HeuristicalStorageReservation,
    )
    from shardwright._compat.planning import (
        construct_module_sharding_plan as construct_module_sharding_plan,
    )
    from shardwright._compat.sharders import (
        EmbeddingBagCollectionSharder as EmbeddingBagCollectionSharder,
    )
    from shardwright._compat.sharders import EmbeddingBagSharder as EmbeddingBagSharder
    from shardwright._compat.sharders import (
        EmbeddingCollectionSharder as EmbeddingCollectionSharder,
    )
    from shardwright._compat.sharders import EmbeddingSharder as EmbeddingSharder
    from shardwright._compat.sharders import ModuleSharder as ModuleSharder
    from shardwright._compat.sharders import get_default_sharders as get_default_sharders
    from shardwright._errors import BatchError as BatchError
    from shardwright._errors import CheckpointError as CheckpointError
    from shardwright._errors import PlanError as PlanError
    from shardwright._errors import ReshardError as ReshardError
    from shardwright._errors import ShardwrightError as ShardwrightError
    from shardwright._interop.dtensors import convert_to_dtensor as convert_to_dtensor
    from shardwright._interop.dtensors import shard_full_tensor as shard_full_tensor
    from shardwright._interop.safetensors import load_safetensors as load_safetensors
    from shardwright._interop.torchrec import (
        load_torchrec_optimizer_state as load_torchrec_optimizer_state,
    )
    from shardwright._layout import REPLICATED as REPLICATED
    from shardwright._layout import Band as Band
    from shardwright._layout import Layout as Layout
    from shardwright._layout import ShardingPlan as ShardingPlan
    from shardwright._layout import Tile as Tile
    from shardwright._layout import data_parallel as data_parallel
    from shardwright._layout import grid_shard as grid_shard
    from shardwright._layout import table_row_wise as table_row_wise
    from shardwright._layout import table_wise as table_wise
    from shardwright._model.pipeline import TrainPipelineSparseDist as TrainPipelineSparseDist
    from shardwright._model.quantizing import quantize as quantize
    from shardwright._model.rebalancer import AutoRebalancer as AutoRebalancer
    from shardwright._model.reports import ReshardReport as ReshardReport
    from shardwright._modules.collections import EmbeddingBagCollection as EmbeddingBagCollection
    from shardwright._modules.collections import EmbeddingCollection as EmbeddingCollection
    from shardwright._modules.configs import DataType as DataType
    from shardwright._modules.configs import EmbeddingBagConfig as EmbeddingBagConfig
    from shardwright._modules.configs import EmbeddingConfig as EmbeddingConfig
    from shardwright._modules.configs import PoolingType as PoolingType
    from shardwright._modules.optimizers import RowWiseAdagrad as RowWiseAdagrad
    from shardwright._modules.optimizers import (
        apply_optimizer_in_backward as apply_optimizer_in_backward,
    )
    from shardwright._planning.settings import ParameterConstraints as ParameterConstraints
    from shardwright._planning.settings import Topology as Topology
    from shardwright._tensors.jagged import JaggedTensor as JaggedTensor
    from shardwright._tensors.keyed import KeyedTensor as KeyedTensor
    from shardwright._tensors.keyed_jagged import KeyedJaggedTensor as KeyedJaggedTensor
    from shardwright._tensors.sharded_table import ShardedTable as ShardedTable
else:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
