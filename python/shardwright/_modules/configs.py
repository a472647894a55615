"""What a table is: its shape, its features, its element type and its initial weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import Enum
from numbers import Integral, Real
from typing import Any, NoReturn

import torch

from shardwright._errors import ConfigError


class PoolingType(Enum):
    """How the rows of a bag become one."""

    SUM = "SUM"
    MEAN = "MEAN"


class DataType(Enum):
    """The element type of a table. Outputs are fp32 whichever it is."""

    FP32 = "FP32"
    FP16 = "FP16"
    INT8 = "INT8"
    """Only `quantize` makes such a table."""
    INT4 = "INT4"
    """Only `quantize` makes such a table."""


def element_type(data_type: DataType) -> str:
    """The core's name for it."""
    return data_type.value.lower().replace("fp", "float")


def cell_dtype(element_type: str) -> torch.dtype:
    """Codes are kept in bytes."""
    return {"float32": torch.float32, "float16": torch.float16}.get(element_type, torch.uint8)


def torch_dtype(data_type: DataType) -> torch.dtype:
    return cell_dtype(element_type(data_type))


def _unsupported(default: Any) -> Any:
    """A field of TorchRec's that keeps its position here, and accepts only its default."""
    return field(default=default, repr=False, metadata={"unsupported": True})


@dataclass
class TableConfig:
    """The fields that pooled and sequence tables share, in TorchRec's order."""

    num_embeddings: int
    embedding_dim: int
    name: str = ""
    data_type: DataType = DataType.FP32
    feature_names: list[str] = field(default_factory=list)
    weight_init_max: float | None = None
    weight_init_min: float | None = None
    num_embeddings_post_pruning: None = _unsupported(None)
    init_fn: Callable[[torch.Tensor], torch.Tensor | None] | None = None
    need_pos: bool = _unsupported(False)
    input_dim: None = _unsupported(None)
    total_num_buckets: None = _unsupported(None)
    use_virtual_table: bool = _unsupported(False)
    virtual_table_eviction_policy: None = _unsupported(None)
    enable_embedding_update: bool = _unsupported(False)
    stash_weights: bool = _unsupported(False)

    # No field. If set, it decides the initial weights on `meta`, in place of the name.
    _stream_name = ""

    def __post_init__(self) -> None:
        for option in fields(self):
            if "unsupported" in option.metadata and getattr(self, option.name) != option.default:
                self._refuse(option.name, "is not supported. Leave it out")
        for size in ("num_embeddings", "embedding_dim"):
            value = getattr(self, size)
            if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
                self._refuse(size, "must be an integer of at least 1")
            setattr(self, size, int(value))
        if not isinstance(self.name, str):
            self._refuse("name", "must be a string")
        if not isinstance(self.data_type, DataType):
            self._refuse("data_type", "must be DataType.FP32 or DataType.FP16")
        self._settle_feature_names()
        self._check_initial_weights()

    def get_weight_init_max(self) -> float:
        if self.weight_init_max is None:
            return math.sqrt(1 / self.num_embeddings)
        return self.weight_init_max

    def get_weight_init_min(self) -> float:
        if self.weight_init_min is None:
            return -math.sqrt(1 / self.num_embeddings)
        return self.weight_init_min

    def num_features(self) -> int:
        return len(self.feature_names)

    def _settle_feature_names(self) -> None:
        names = self.feature_names
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            self._refuse("feature_names", "must be a list of strings")
        if len(set(names)) < len(names):
            self._refuse("feature_names", "names a feature twice. Name each one once")
        self.feature_names = list(names) if names or not self.name else [self.name]

    def _check_initial_weights(self) -> None:
        for bound in ("weight_init_min", "weight_init_max"):
            value = getattr(self, bound)
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                self._refuse(bound, "must be a finite number")
        low, high = self.get_weight_init_min(), self.get_weight_init_max()
        if low > high:
            raise ConfigError(
                f'table "{self.name}": weight_init_min ({low}) is above weight_init_max ({high}). '
                "Give both, in order."
            )
        if self.init_fn is not None and not callable(self.init_fn):
            self._refuse("init_fn", "must be a function that fills the tensor it is given")

    def _refuse(self, option: str, reason: str) -> NoReturn:
        raise ConfigError(f'table "{self.name}": {option}={getattr(self, option)!r} {reason}.')


@dataclass
class EmbeddingConfig(TableConfig):
    """A table of an `EmbeddingCollection`.

    `feature_names` defaults to `[name]`. Initial weights come from `init_fn`, or else are uniform
    between `weight_init_min` and `weight_init_max`, which default to ±√(1 / num_embeddings).
    """


@dataclass
class EmbeddingBagConfig(TableConfig):
    """A table of an `EmbeddingBagCollection`: the fields of `EmbeddingConfig`, and `pooling`."""

    pooling: PoolingType = PoolingType.SUM

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.pooling, PoolingType):
            self._refuse("pooling", "must be PoolingType.SUM or PoolingType.MEAN")


@torch.no_grad()
def initialize_weight(config: TableConfig, weight: torch.Tensor) -> None:
    """Fills a whole table with its initial weights."""
    # An init_fn may set only some rows, or scale what is there.
    weight.uniform_(config.get_weight_init_min(), config.get_weight_init_max())
    if config.init_fn is None:
        return
    result = config.init_fn(weight)
    # A function that builds a new tensor, such as torch.ones_like, must not go unheard.
    if isinstance(result, torch.Tensor) and not _shares_storage(result, weight):
        if result.shape != weight.shape:
            raise ConfigError(
                f'table "{config.name}": init_fn returned the shape {tuple(result.shape)}, but the '
                f"table's is {tuple(weight.shape)}. Fill the tensor that it is given."
            )
        weight.copy_(result)


def _shares_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
