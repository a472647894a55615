"""Settles what a cell alone leaves open: whether 1,234 is over 1000, and which day 01/02 is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from shardwright._cli.data.cells import (
    DATE_ORDERS,
    DECIMAL_MARKS,
    parse_dates,
    parse_numbers,
    without_missing,
)
from shardwright._cli.data.sheet import Pieces
from shardwright._cli.data.summaries import sample

# A column of numbers or dates with a few stray cells is a mistake to report, not a column of ids.
MOST_CELLS = 0.9
_CELLS_TO_FIND_A_UNIT = 1000
_UNIT = r"^[-+]?([$€£¥₹])\s?[-+]?\d|\d\s?([$€£¥₹%])$|\d (\p{L}{1,12}|°[CF])$"


class Notation(NamedTuple):
    """None where it is not known."""

    decimal: str | None = None
    date_order: str | None = None

    def or_else(self, other: "Notation") -> "Notation":
        return Notation(self.decimal or other.decimal, self.date_order or other.date_order)


def settle_notations(
    columns: Mapping[str, Pieces], flags: Notation, earlier: Notation
) -> tuple[dict[str, Notation], Notation]:
    """Each column's notation, and the file's.

    A column's own cells decide, or else the flags, the other columns, and `earlier`, in turn.
    """
    shown = {name: _shown_by(column, flags) for name, column in columns.items()}
    decimal = _unanimous(notation.decimal for notation in shown.values())
    order = _unanimous(notation.date_order for notation in shown.values())
    usual = flags.or_else(Notation(decimal, order)).or_else(earlier)
    return {name: notation.or_else(usual) for name, notation in shown.items()}, usual


def find_unit(present: pl.Series) -> str:
    """The sign or word beside the numbers, as in $5, 12% or 3 kg, if nearly all have the same.

    `present` is a sample, and so in random order.
    """
    some = present.head(_CELLS_TO_FIND_A_UNIT)
    units = some.str.extract_groups(_UNIT).struct.unnest().select(pl.coalesce(pl.all())).to_series()
    for unit, count in units.drop_nulls().value_counts(sort=True).head(1).iter_rows():
        if count >= MOST_CELLS * max(units.count(), len(some) / 2):
            return str(unit)
    return ""


def _shown_by(column: Pieces, flags: Notation) -> Notation:
    first = next(iter(column), None)
    if first is None or first.dtype != pl.String:
        return Notation()
    present = without_missing(sample(column)).drop_nulls()
    decimal = order = None
    if present.str.contains(r"\d[.,]|[.,]\d").any():
        unit = find_unit(present)
        decimal = _best(present, DECIMAL_MARKS, lambda mark: parse_numbers(present, mark, unit))
        if decimal is None and flags.decimal is None:  # It is only a hint.
            decimal = _shown_by_whole_numbers(present)
    if present.str.contains(r"^\d\d?[-/.]\d\d?[-/.]\d\d").any():
        order = _best(present, DATE_ORDERS, lambda order: parse_dates(present, order))
    return Notation(decimal, order)


def _best(
    present: pl.Series, choices: Sequence[str], parse: Callable[[str], pl.Series]
) -> str | None:
    """The choice under which most cells can be read, unless another does as well."""
    (most, best), (second, _), *_ = sorted(((parse(c).count(), c) for c in choices), reverse=True)
    return best if most > second and most >= MOST_CELLS * len(present) else None


def _shown_by_whole_numbers(present: pl.Series) -> str | None:
    """Among 57 and 980, many like 1.234 and none like 1.23 are thousands."""
    is_small = present.str.contains(r"^-?[1-9]\d?\d?$")
    others = present.filter(~is_small & (present != "0"))
    if is_small.sum() < 3 or len(others) < 20:
        return None
    for decimal, group in zip(DECIMAL_MARKS, reversed(DECIMAL_MARKS), strict=True):
        if others.str.contains(rf"^-?[1-9]\d?\d?[{group}]\d\d\d$").all():
            return decimal
    return None


def _unanimous(choices: Iterable[str | None]) -> str | None:
    made = set(choices) - {None}
    return made.pop() if len(made) == 1 else None
