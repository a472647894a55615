"""Finds the column that a user means."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from shardwright._errors import ConfigError

# The widest public click logs have a few hundred.
MAX_COLUMNS = 10_000
_MAX_NAMES_SHOWN = 12


def loose(name: str) -> str:
    """What `user_id`, `User ID` and `userId` have in common."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold()) or name


def column_names(header: Sequence[str]) -> list[str]:
    """A column with no name is called after its place."""
    if len(header) > MAX_COLUMNS:
        raise OSError(f"it has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}")
    names = [name.strip() or f"column {at + 1}" for at, name in enumerate(header)]
    # Polars would take ^name$ for a pattern.
    names = [f"{name} " if re.fullmatch(r"\^.*\$", name, re.DOTALL) else name for name in names]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise OSError(f"{count} columns are called {name!r}. Give each a name of its own")
    return names


def match_name(names: Sequence[str], wanted: str) -> str | None:
    if wanted in names:
        return wanted
    alike = [name for name in names if loose(name) == loose(wanted)]
    return alike[0] if len(alike) == 1 else None


def find_column(names: Sequence[str], wanted: str, flag: str) -> str:
    """By its name, or else by its number, from 1."""
    if name := match_name(names, wanted):
        return name
    if re.fullmatch(r"[0-9]{1,9}", wanted) and 1 <= int(wanted) <= len(names):
        return names[int(wanted) - 1]
    raise ConfigError(f"{flag} {wanted!r} is not a column of the file. {suggest(names, wanted)}")


def suggest(names: Sequence[str], wanted: str, taken: Collection[str | None] = ()) -> str:
    if list(names) == column_names([""] * len(names)):
        return (
            f"It seems to have no header, so its columns go by number, from 1 to {len(names)}. "
            "If it has one, pass --header, and --skip-lines for what is above it."
        )
    by_lower_case = {name.lower(): name for name in names if name not in taken}
    if close := get_close_matches(wanted.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    shown = ", ".join(repr(name[:40]) for name in names[:_MAX_NAMES_SHOWN])
    return f"Its columns are {shown}{', ...' if len(names) > _MAX_NAMES_SHOWN else '.'}"
