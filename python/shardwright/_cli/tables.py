"""The names and shapes of the click model's tables."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # `--help` imports this module, and need not wait for Polars.
    from shardwright._cli.data.schema import Schema

DEEP_WIDTH = 16


class Table(NamedTuple):
    name: str
    feature: str
    rows: int
    width: int


class Tables(NamedTuple):
    """Each id column feeds a deep table, and a wide one with a single weight for each id."""

    deep: list[Table]
    wide: list[Table]

    @property
    def all(self) -> list[Table]:
        return self.deep + self.wide


def tables_of(schema: "Schema") -> Tables:
    return tables_for({ids.name: len(ids.vocabulary) for ids in schema.id_columns})


def tables_for(rows_by_column: Mapping[str, int]) -> Tables:
    rows_by_feature: dict[str, int] = {}
    for column, rows in rows_by_column.items():
        # A column may be called anything, but a table's name is part of a parameter's.
        feature = re.sub(r"\W", "_", column)
        while feature in rows_by_feature:
            feature += "_"
        rows_by_feature[feature] = rows

    def tables(kind: str, width: int) -> list[Table]:
        return [
            Table(f"{name}_{kind}", name, rows, width) for name, rows in rows_by_feature.items()
        ]

    return Tables(tables("deep", DEEP_WIDTH), tables("wide", 1))
