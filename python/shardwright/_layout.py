"""Layouts and plans as plain data. The core checks them when they meet a table and a world.

Nothing here checks its arguments: a rank that raised alone would leave the others waiting.
"""

import enum
import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Final, Self

from shardwright import _core
from shardwright._errors import PlanError
from shardwright._limits import MAX_LAYOUT_TILES, MAX_PLAN_BYTES
from shardwright._report import page
from shardwright._report.estimate import Estimate

_PLAN_VERSION = 1


class _Owner(enum.Enum):
    REPLICATED = "replicated"

    def __repr__(self) -> str:
        return self.name


REPLICATED: Final = _Owner.REPLICATED
"""The `rank` of a tile that is on every rank. It is the only tile of its band."""


@dataclass(frozen=True)
class Tile:
    """Some columns of a band. With no device, it takes the model's, or at a reshard the table's."""

    columns: range
    rank: int | _Owner
    device: str | None = None


@dataclass(frozen=True)
class Band:
    """Some rows of a table, cut into tiles."""

    rows: range
    tiles: Sequence[Tile]

    def __post_init__(self) -> None:
        _freeze(self, "tiles")


@dataclass(frozen=True)
class Layout:
    """Bands whose tiles cover a table exactly once."""

    bands: Sequence[Band]

    def __post_init__(self) -> None:
        _freeze(self, "bands")

    @property
    def sharding_type(self) -> str:
        """The name of the nearest recipe. Any mix of cuts is a `grid_shard`."""
        tiles = [tile for band in self.bands for tile in band.tiles]
        if all(tile.rank is REPLICATED for tile in tiles):
            return "data_parallel"
        if len(self.bands) == 1:
            return "table_wise" if len(tiles) == 1 else "column_wise"
        return "row_wise" if len(tiles) == len(self.bands) else "grid_shard"

    @property
    def ranks(self) -> list[int]:
        """The rank of each tile that is not replicated, band by band."""
        owners = (tile.rank for band in self.bands for tile in band.tiles)
        return [rank for rank in owners if not isinstance(rank, _Owner)]


def _freeze(owner: object, name: str) -> None:
    """Makes a list a tuple, so that equal layouts compare and hash as equal."""
    if isinstance(parts := getattr(owner, name), list | Iterator):
        object.__setattr__(owner, name, tuple(parts))


@dataclass(frozen=True, repr=False)
class Recipe:
    """A named layout, which becomes a `Layout` once the table and the ranks are known."""

    _name: str
    _arguments: Mapping[str, Any]

    def __repr__(self) -> str:
        given = (f"{key}={value!r}" for key, value in self._arguments.items() if value is not None)
        return f"{self._name}({', '.join(given)})"


def table_wise(rank: int, device: str | None = None) -> Recipe:
    """The whole table on one rank."""
    return Recipe("table_wise", {"rank": rank, "device": device})


def row_wise(
    *,
    ranks: Sequence[int] | None = None,
    sizes: Sequence[int] | None = None,
    devices: str | Sequence[str] | None = None,
) -> Recipe:
    """A band for each entry of `ranks` (default: every rank), even unless `sizes` says."""
    return Recipe("row_wise", {"ranks": ranks, "sizes": sizes, "devices": devices})


def column_wise(
    ranks: Sequence[int] | None = None,
    *,
    sizes: Sequence[int] | None = None,
    devices: str | Sequence[str] | None = None,
) -> Recipe:
    """A tile for each entry of `ranks` (default: every rank), even unless `sizes` says."""
    return Recipe("column_wise", {"ranks": ranks, "sizes": sizes, "devices": devices})


def data_parallel() -> Recipe:
    """The whole table on every rank."""
    return Recipe("data_parallel", {})


def table_row_wise(host_index: int) -> Recipe:
    """A band on each rank of one host. Hosts follow `LOCAL_WORLD_SIZE`."""
    return Recipe("table_row_wise", {"host_index": host_index})


def grid_shard(host_indexes: Sequence[int]) -> Recipe:
    """Columns cut across the given hosts, and rows across the ranks of each."""
    return Recipe("grid_shard", {"host_indexes": host_indexes})


class ShardingPlan(Mapping[str, Layout]):
    """A layout for each table. It compares with `==`, prints as a table, and draws itself."""

    estimate: Estimate | None = None
    """What the planner expects of it, and why it chose each layout, if a planner made it."""

    _places: Mapping[str, tuple[str, str]] = MappingProxyType({})
    """By key: a table's module and its name there, if the plan was made for a model."""

    def __init__(self, plan: Mapping[str, Layout]) -> None:
        self._layouts = dict(plan)

    @property
    def plan(self) -> Mapping[str, Mapping[str, Layout]]:
        """TorchRec's form, `plan.plan[module's path][table]`. It is read-only."""
        modules: dict[str, dict[str, Layout]] = {}
        for key, value in self.items():
            if isinstance(value, Mapping):
                modules[key] = dict(value)
            elif key in self._places:
                path, name = self._places[key]
                modules.setdefault(path, {})[name] = value
            else:
                raise PlanError(f'this plan does not know the module of "{key}". Use plan[table].')
        return MappingProxyType({path: MappingProxyType(own) for path, own in modules.items()})

    def get_plan_for_module(self, module_path: str) -> Mapping[str, Layout] | None:
        return self.plan.get(module_path)

    def _placed(self, places: Mapping[str, tuple[str, str]]) -> Self:
        self._places = places
        return self

    def __getitem__(self, table: str) -> Layout:
        return self._layouts[table]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    def __repr__(self) -> str:
        return f"ShardingPlan({self._layouts!r})"

    def __str__(self) -> str:
        lines = [("table", "rows", "columns", "rank", "device")]
        for name, layout in self.items():
            lines += _describe(name, layout)
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def to_json(self) -> str:
        for name, layout in self.items():
            if not isinstance(layout, Layout):
                raise PlanError(
                    f'table "{name}" has {layout!r}, which is not a Layout yet. Save model.plan.'
                )
        tables = [{"name": name, **encode(name, layout)} for name, layout in self.items()]
        return _core.normalize_plan(json.dumps({"version": _PLAN_VERSION, "tables": tables}))

    def to_html(self) -> str:
        """A page that needs no other file: each table's tiles, and any estimate."""
        return page.document(json.loads(self.to_json()), self.estimate)

    def _repr_html_(self) -> str | None:
        if not all(isinstance(layout, Layout) for layout in self.values()):
            return None
        return page.fragment(json.loads(self.to_json()), self.estimate)

    @classmethod
    def from_json(cls, text: str) -> Self:
        if len(text) > MAX_PLAN_BYTES:
            raise PlanError(f"the plan's JSON is past the limit of {MAX_PLAN_BYTES >> 20} MiB.")
        # Editors on Windows start a file with a byte-order mark.
        tables = json.loads(_core.normalize_plan(text.removeprefix("\ufeff")))["tables"]
        return cls(
            {table["name"]: Layout([*map(_decode_band, table["bands"])]) for table in tables}
        )


def decode_report(text: str) -> ShardingPlan:
    """The planner's answer."""
    report = json.loads(text)
    tables = report["plan"]["tables"]
    plan = ShardingPlan({t["name"]: Layout([*map(_decode_band, t["bands"])]) for t in tables})
    plan.estimate = Estimate.from_report(report)
    return plan


def _describe(name: str, layout: Layout | Recipe) -> list[tuple[str, str, str, str, str]]:
    if isinstance(layout, Mapping):  # A module's tables, in TorchRec's form.
        prefix = f"{name}." if name else ""
        return [line for table, own in layout.items() for line in _describe(prefix + table, own)]
    if isinstance(layout, Recipe):
        return [(name, repr(layout), "", "", "")]
    tiles = ((band, tile) for band in layout.bands for tile in band.tiles)
    return [
        (
            "" if index else name,
            f"{band.rows.start}..{band.rows.stop}",
            f"{tile.columns.start}..{tile.columns.stop}",
            "all" if tile.rank is REPLICATED else str(tile.rank),
            str(tile.device or ""),
        )
        for index, (band, tile) in enumerate(tiles)
    ]


def encode(table: str, layout: object) -> dict[str, Any]:
    """A layout or a recipe as the JSON that the core reads."""
    try:
        if (tiles := _count_listed_tiles(layout)) > MAX_LAYOUT_TILES:
            raise PlanError(
                f'the layout of table "{table}" has {tiles} tiles, past the limit of '
                f"{MAX_LAYOUT_TILES}. Use larger tiles."
            )
        if isinstance(layout, Recipe):
            return {layout._name: {key: _plain(value) for key, value in layout._arguments.items()}}
        if isinstance(layout, Layout):
            return {"bands": [_encode_band(band) for band in layout.bands]}
    except (TypeError, AttributeError, OverflowError) as error:
        raise PlanError(f'the layout of table "{table}" is malformed: {error}.') from None
    raise PlanError(
        f'the plan gives table "{table}" {layout!r}. Give a Layout, or a call such as row_wise().'
    )


def _count_listed_tiles(layout: object) -> int:
    if isinstance(layout, Layout):
        return sum(len(band.tiles) for band in layout.bands)
    arguments = layout._arguments.values() if isinstance(layout, Recipe) else ()
    return max(map(operator.length_hint, arguments), default=0)


def _encode_band(band: Band) -> dict[str, Any]:
    tiles = [
        {"columns": _interval(t.columns), "rank": _plain(t.rank), "device": _plain(t.device)}
        for t in band.tiles
    ]
    return {"rows": _interval(band.rows), "tiles": tiles}


def _decode_band(band: dict[str, Any]) -> Band:
    owners = {REPLICATED.value: REPLICATED}
    tiles = [
        Tile(range(*tile["columns"]), owners.get(tile["rank"], tile["rank"]), tile["device"])
        for tile in band["tiles"]
    ]
    return Band(range(*band["rows"]), tiles)


def _interval(span: object) -> tuple[int, int]:
    if not isinstance(span, range) or span.step != 1:
        raise TypeError(f"rows and columns are each a range with step 1, not {span!r}")
    return span.start, span.stop


def _plain(value: Any) -> Any:
    """Takes the integers and sequences of NumPy and PyTorch too, and a `torch.device`."""
    if value is None or type(value) is int or isinstance(value, str):
        return value
    if value is REPLICATED:
        return REPLICATED.value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    return value.type if hasattr(value, "type") else operator.index(value)
