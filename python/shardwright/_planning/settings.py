"""The machines that a plan is for, and what a table's layout must respect."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

from shardwright._errors import ConfigError
from shardwright._layout import Layout, Recipe, encode

SHARDING_TYPES = (
    "table_wise",
    "row_wise",
    "column_wise",
    "data_parallel",
    "table_row_wise",
    "grid_shard",
)
_MOST = 2**62


@dataclass(frozen=True)
class Topology:
    """Ranks, and the bytes that each has on the GPU, in main memory and on disk.

    With no cap on `compute_device`, its memory is only kept even. A slower device is used only if
    it has a cap. `local_world_size` is the ranks of a host: by default, all.
    """

    world_size: int
    compute_device: str = "cpu"
    _: KW_ONLY
    local_world_size: int | None = None
    hbm_cap: int | None = None
    ddr_cap: int | None = None
    ssd_cap: int | None = None

    def __post_init__(self) -> None:
        whole_number("world_size", self.world_size, least=1)
        if self.compute_device not in ("cpu", "cuda"):
            raise ConfigError(f'compute_device={self.compute_device!r} must be "cpu" or "cuda".')
        if self.local_world_size is not None:
            whole_number("local_world_size", self.local_world_size, least=1)
        self._caps()

    def _caps(self) -> list[float | None]:
        """In the core's order of devices."""
        caps = {"ddr_cap": self.ddr_cap, "ssd_cap": self.ssd_cap, "hbm_cap": self.hbm_cap}
        return [None if cap is None else amount(name, cap) for name, cap in caps.items()]


@dataclass(frozen=True)
class ParameterConstraints:
    """For one table.

    Args:
        sharding_types: The names of the layouts that it may have. By default, any mix of tiles.
        pooling_factors: The ids in a bag, for each of its features or for all. By default, 1.
        layout: Pins it to this layout.
    """

    sharding_types: Sequence[str] | None = None
    _: KW_ONLY
    pooling_factors: Sequence[float] | None = None
    layout: Layout | Recipe | None = None

    def __post_init__(self) -> None:
        self._kinds()
        self._factors()

    def _kinds(self) -> list[str] | None:
        if self.sharding_types is None:
            return None
        given = _listed("sharding_types", self.sharding_types)
        kinds = [getattr(kind, "value", kind) for kind in given]  # TorchRec's are an enum.
        if unknown := [kind for kind in kinds if kind not in SHARDING_TYPES]:
            raise ConfigError(
                f"there is no sharding type {unknown[0]!r}. There are {', '.join(SHARDING_TYPES)}."
            )
        return kinds

    def _factors(self) -> list[float]:
        given = [1] if self.pooling_factors is None else self.pooling_factors
        return [amount("a pooling factor", each) for each in _listed("pooling_factors", given)]

    def _encode(self, table: str) -> dict[str, Any]:
        pinned = None if self.layout is None else encode(table, self.layout)
        return {"kinds": self._kinds(), "pinned": pinned}


@dataclass(frozen=True)
class Reservation:
    """What to leave of the compute device's cap: a part of it, and room for the dense part."""

    part: float
    copies_of_dense: float
    fixed_bytes: float

    @classmethod
    def of(cls, given: Any) -> "Reservation | None":
        """From a storage reservation of TorchRec's, or its namesake here."""
        if given is None:
            return None
        if not hasattr(given, "_percentage"):
            raise ConfigError(
                f"storage_reservation={given!r} must be a FixedPercentageStorageReservation or a "
                "HeuristicalStorageReservation."
            )
        if (part := amount("percentage", given._percentage)) > 1:
            raise ConfigError(f"percentage={part} is a part of the cap, so must be at most 1.")
        if (estimate := getattr(given, "_dense_tensor_estimate", None)) is not None:
            return cls(part, 0, amount("dense_tensor_estimate", estimate))
        return cls(
            part, amount("parameter_multiplier", getattr(given, "_parameter_multiplier", 0)), 0
        )

    def bytes(self, topology: Topology, dense_bytes: int) -> float:
        cap = topology.hbm_cap if topology.compute_device == "cuda" else topology.ddr_cap
        return self.part * (cap or 0) + self.copies_of_dense * dense_bytes + self.fixed_bytes


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value):
        raise ConfigError(f"{name}={value!r} must be a whole number of {least} or more.")
    if int(value) > _MOST:
        raise ConfigError(f"{name}={value!r} is past the limit of 2^62.")
    return int(value)


def amount(name: str, value: Any) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= _MOST):
        raise ConfigError(f"{name} is {value!r}, but must be a number from 0 to 2^62.")
    return float(value)


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) == 0:
        raise ConfigError(f"{name}={values!r} must be a list that is not empty.")
    return list(values)
