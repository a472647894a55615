"""`--label`: a column of zeros and ones, or a rule such as `rating>=8`."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from shardwright._cli.data.cells import LABEL_WORDS, parse_numbers, refuse_first
from shardwright._cli.data.names import find_column
from shardwright._cli.data.notation import Notation
from shardwright._errors import ConfigError

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_RULE = re.compile(rf"(.+?)\s*({'|'.join(_COMPARISONS)})\s*(.+)")


@dataclass(frozen=True)
class Label:
    column: str
    comparison: str = ""
    value: str = ""

    def __str__(self) -> str:
        return f"{self.column}{self.comparison}{self.value}"

    def encode(self, cells: pl.Series, notation: Notation) -> NDArray[np.float32]:
        if cells.dtype != pl.String:
            raise ConfigError(f"the label {cells.name!r} holds {cells.dtype}, not 0 or 1.")
        labels = self._by_rule(cells, notation) if self.comparison else self._as_is(cells, notation)
        return labels.to_numpy().astype(np.float32)

    def _as_is(self, cells: pl.Series, notation: Notation) -> pl.Series:
        labels = parse_numbers(cells.str.to_lowercase().replace(LABEL_WORDS), notation.decimal)
        refuse_first(
            cells,
            ~labels.is_in([0.0, 1.0]).fill_null(False),
            "but a label is 0 or 1, true or false, or yes or no. Fix the row, or pass a rule such "
            f'as --label "{self.column}>=4" or "{self.column}=bought".',
        )
        return labels

    def _by_rule(self, cells: pl.Series, notation: Notation) -> pl.Series:
        compare, number = _COMPARISONS[self.comparison], _as_number(self.value)
        if number is None:
            # An empty cell is not "bought" either.
            return pl.Series(compare(cells.fill_null("").str.to_lowercase(), self.value.lower()))
        numbers = parse_numbers(cells, notation.decimal)
        refuse_first(cells, numbers.is_null(), f"but the rule {str(self)!r} needs a number.")
        return pl.Series(compare(numbers, number))


def label_names(text: str) -> list[str]:
    """What the label's column may be called."""
    return [text, rule[1]] if (rule := _RULE.fullmatch(text)) else [text]


def parse_label(text: str, names: Sequence[str]) -> Label:
    rule = _RULE.fullmatch(text)
    if rule is None or text in names:
        return Label(find_column(names, text, "--label"))
    column, comparison, value = rule.groups()
    if value[0] in "<>=" or (comparison[0] in "<>" and _as_number(value) is None):
        raise ConfigError(
            f"--label {text!r} is not a rule. Compare a column with a number, such as 4.5, by "
            "one of >= > <= < = !=, or with a word by = or !=."
        )
    return Label(find_column(names, column, "--label"), comparison, value.strip("'\""))


def _as_number(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None
