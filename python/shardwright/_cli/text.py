"""Lays out text for a terminal."""

import textwrap
from collections.abc import Sequence


def printable(text: str) -> str:
    """A name that comes from a file must not steer the terminal."""
    return text if text.isprintable() else repr(text)


def indented(text: object) -> str:
    return textwrap.indent(str(text).rstrip(), "  ")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return indented("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
