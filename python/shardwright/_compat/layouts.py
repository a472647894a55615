"""TorchRec's names for layouts, and its arguments for two of them."""

from collections.abc import Sequence
from enum import Enum

from shardwright import _layout
from shardwright._errors import ConfigError


class ShardingType(Enum):
    """For `ParameterConstraints`, which takes a member or its value."""

    DATA_PARALLEL = "data_parallel"
    TABLE_WISE = "table_wise"
    COLUMN_WISE = "column_wise"
    ROW_WISE = "row_wise"
    TABLE_ROW_WISE = "table_row_wise"
    GRID_SHARD = "grid_shard"


def row_wise(
    sizes_placement: tuple[Sequence[int], str | Sequence[str]] | None = None,
    *,
    ranks: Sequence[int] | None = None,
    sizes: Sequence[int] | None = None,
    devices: str | Sequence[str] | None = None,
) -> _layout.Recipe:
    """A band for each entry of `ranks` (default: every rank), even unless `sizes` says.

    TorchRec's `sizes_placement` is `(sizes, devices)`, for the ranks from 0 on.
    """
    if sizes_placement is not None:
        match sizes_placement, sizes, devices:
            case (Sequence() as sizes, devices), None, None:
                ranks = range(len(sizes)) if ranks is None else ranks
            case _:
                raise ConfigError(
                    f"sizes_placement={sizes_placement!r} must be a pair (sizes, devices), given "
                    "in place of those two. Name the ranks with ranks=."
                )
    return _layout.row_wise(ranks=ranks, sizes=sizes, devices=devices)


def column_wise(
    ranks: Sequence[int] | None = None,
    size_per_rank: Sequence[int] | None = None,
    *,
    sizes: Sequence[int] | None = None,
    devices: str | Sequence[str] | None = None,
) -> _layout.Recipe:
    """A tile for each entry of `ranks` (default: every rank), even unless `sizes` says.

    TorchRec's `size_per_rank` is `sizes`, by default for the ranks from 0 on.
    """
    if size_per_rank is not None:
        if sizes is not None or not isinstance(size_per_rank, Sequence):
            raise ConfigError(f"size_per_rank={size_per_rank!r} must be a list, in place of sizes.")
        ranks, sizes = range(len(size_per_rank)) if ranks is None else ranks, size_per_rank
    return _layout.column_wise(ranks, sizes=sizes, devices=devices)
