"""`shardwright inspect`: what a checkpoint or an export holds, and whether it is intact."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright._cli.signals import ended_by_signals
from shardwright._cli.text import aligned, printable
from shardwright._core import Checkpoint

_MOST_PARTS_SHOWN = 4


def run(arguments: Namespace) -> None:
    checkpoint = Checkpoint(arguments.model)
    if arguments.verify:
        with ended_by_signals():
            checkpoint.verify()
    contents = json.loads(checkpoint.describe()) | {"verified": arguments.verify}
    print(json.dumps(contents) if arguments.json else _describe(contents))


def _describe(contents: Mapping[str, Any]) -> str:
    tables = [("table", "shape", "type", "optimizer", "step", "bytes", "layout")]
    tables += map(_table_row, contents["tables"])
    files = [("file", "bytes", "checksum")]
    files += [(f["path"], f"{f['bytes']:,}", f["checksum"]) for f in contents["files"]]
    total = sum(file["bytes"] for file in contents["files"])
    verdict = "Every block matches its checksum." if contents["verified"] else "Not verified."
    return (
        f"{printable(contents['path'])}: format version {contents['version']}, {total:,} bytes.\n"
        f"{aligned(tables)}\n\n{aligned(files)}\n"
        f"Beside the tables: {printable(', '.join(contents['objects'])) or 'nothing'}. {verdict}"
    )


def _table_row(table: Mapping[str, Any]) -> tuple[str, str, str, str, str, str, str]:
    return (
        table["name"],
        f"{table['rows']:,} x {table['columns']:,}",
        table["element_type"],
        table["optimizer"] or "none",
        f"{table['step']:,}",
        f"{table['bytes']:,}",
        _layout(table["bands"]),
    )


def _layout(bands: Sequence[Mapping[str, Any]]) -> str:
    def owner(tile: Mapping[str, Any]) -> str:
        return f"rank {tile['rank']}" if isinstance(tile["rank"], int) else "every rank"

    def band_text(band: Mapping[str, Any]) -> str:
        rows = "rows {}:{} ".format(*band["rows"]) if len(bands) > 1 else ""
        if len(tiles := band["tiles"]) == 1:
            return f"{rows}on {owner(tiles[0])}"
        parts = ["{}:{} on {}".format(*tile["columns"], owner(tile)) for tile in tiles]
        return f"{rows}columns {_first_few(parts, ', ')}"

    return _first_few(list(map(band_text, bands)), "; ")


def _first_few(parts: Sequence[str], joint: str) -> str:
    more = len(parts) - _MOST_PARTS_SHOWN
    return joint.join([*parts[:_MOST_PARTS_SHOWN], *[f"and {more:,} more"] * (more > 0)])
