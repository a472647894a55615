"""Turns `--reshard STEP:LAYOUT` into a plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwright._cli.tables import Table, Tables
from shardwright._cli.whole_file import read_whole
from shardwright._errors import ConfigError, PlanError
from shardwright._layout import (
    Layout,
    Recipe,
    ShardingPlan,
    column_wise,
    data_parallel,
    row_wise,
    table_wise,
)
from shardwright._limits import MAX_PLAN_BYTES


@dataclass(frozen=True)
class Reshard:
    step: int
    layout_name: str
    plan: Mapping[str, Layout | Recipe] | None
    """None leaves it to the planner."""


def _spread_whole_tables(tables: Sequence[Table], ranks: int) -> dict[str, Recipe]:
    """The largest table first, each to the rank that holds least so far."""
    held = [0] * ranks
    plan = {}
    for table in sorted(tables, key=lambda table: -table.rows * table.width):
        rank = held.index(min(held))
        held[rank] += table.rows * table.width
        plan[table.name] = table_wise(rank)
    return plan


_PLANS: dict[str, Callable[[Sequence[Table], int], Mapping[str, Layout | Recipe] | None]] = {
    "table_wise": _spread_whole_tables,
    "row_wise": lambda tables, _: {table.name: row_wise() for table in tables},
    "column_wise": lambda tables, _: {table.name: column_wise() for table in tables},
    "data_parallel": lambda tables, _: {table.name: data_parallel() for table in tables},
    "auto": lambda *_: None,
}
LAYOUT_NAMES = f"{', '.join(_PLANS)} or a plan file"


def parse_reshards(texts: Sequence[str], steps: int, tables: Tables, ranks: int) -> list[Reshard]:
    reshards = []
    for text in texts:
        try:
            reshards.append(_parse(text, steps, tables.all, ranks))
        except (ConfigError, PlanError) as error:
            raise ConfigError(f"--reshard {text}: {error}") from error
    return sorted(reshards, key=lambda reshard: reshard.step)


def _parse(text: str, steps: int, tables: Sequence[Table], ranks: int) -> Reshard:
    step, _, layout = text.partition(":")
    if not step.isdecimal() or not layout:
        raise ConfigError("write it as STEP:LAYOUT, such as 20:row_wise.")
    if int(step) > steps:
        raise ConfigError(
            f"the run has only {steps:,} steps. Choose an earlier step, or raise --epochs."
        )
    if layout in _PLANS:
        return Reshard(int(step), layout, _PLANS[layout](tables, ranks))
    plan = _read_plan(layout)
    names = [table.name for table in tables]
    if unknown := [name for name in plan if name not in names]:
        raise ConfigError(f"there is no table {unknown[0]!r}. The tables are {', '.join(names)}.")
    return Reshard(int(step), layout, plan)


def _read_plan(path: str) -> ShardingPlan:
    try:
        return ShardingPlan.from_json(read_whole(Path(path), MAX_PLAN_BYTES).decode())
    except FileNotFoundError as error:
        raise ConfigError(f"{path!r} is not a layout or a file. Give {LAYOUT_NAMES}.") from error
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read the plan file: {error}.") from error
