"""`shardwright plan`: plans the tables that a file lists. It does not import PyTorch."""

import json
import os
import sys
from argparse import Namespace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from shardwright import _core
from shardwright._cli.whole_file import read_whole
from shardwright._errors import ConfigError, PlanError, ShardwrightError
from shardwright._limits import MAX_PLAN_BYTES, MAX_TABLE_LIST_BYTES, check_table_count
from shardwright._planning.question import demand, question, table
from shardwright._planning.settings import Topology, amount, whole_number
from shardwright._report import page, text
from shardwright._report.estimate import Estimate, Json

_FORM = 'Write it as {"tables": [{"name": "user", "rows": 1000, "dim": 64, "pooling": 1}]}.'
_FLAGS = {"ddr_cap": "--host-memory", "ssd_cap": "--ssd"}
_LAYOUT_ERROR = "the layout of table"


def run(arguments: Namespace) -> None:
    tables, demands = _read_tables(arguments)
    current = arguments.current and _read_current(arguments.current, tables, arguments.device)
    if arguments.html is not None:
        _check_is_no_input(arguments.html, arguments.file, arguments.current)
    asked = question(tables, demands, _topology(arguments), current=current)
    try:
        answer = _core.plan(json.dumps(asked))
    except PlanError as error:
        if current and str(error).startswith(_LAYOUT_ERROR):
            raise PlanError(f"in {arguments.current}, {error}") from None
        before, helps, after = str(error).rpartition("What would help")
        for name, flag in _FLAGS.items():
            after = after.replace(name, flag) if helps else after
        raise PlanError(before + helps + after) from None
    report = json.loads(answer)
    estimate = Estimate.from_report(report)
    if arguments.html is not None:
        try:
            arguments.html.write_text(page.document(report["plan"], estimate), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write the page: {error}.") from None
    if arguments.json:
        print(json.dumps(report))
    else:
        is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
        print(text.describe(report["plan"], estimate, "█·" if is_unicode else "#."))
    if current and None in current:
        name = tables[current.index(None)]["name"]
        print(
            f"shardwright: {arguments.current} has no table {name!r}, so the move is not shown.",
            file=sys.stderr,
        )


def _check_is_no_input(output: Path, *inputs: Path | None) -> None:
    for path in inputs:
        if path is not None and os.path.exists(output) and output.samefile(path):
            raise ConfigError(f"--html would write over {path}. Name another file.")


def _topology(arguments: Namespace) -> Topology:
    on_gpu = arguments.device == "cuda"
    if arguments.host_memory is not None and not on_gpu:
        raise ConfigError("--host-memory is for --device cuda. On the CPU, give --memory.")
    if arguments.memory is None and (arguments.host_memory, arguments.ssd) != (None, None):
        raise ConfigError("--host-memory and --ssd take what does not fit in --memory. Give it.")
    return Topology(
        arguments.ranks,
        arguments.device,
        local_world_size=arguments.ranks_per_host,
        hbm_cap=arguments.memory if on_gpu else None,
        ddr_cap=arguments.host_memory if on_gpu else arguments.memory,
        ssd_cap=arguments.ssd,
    )


def _read_json(path: Path, limit: int) -> Any:
    try:
        content = read_whole(path, limit)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {error}.") from None


def _read_tables(arguments: Namespace) -> tuple[list[Json], list[Json]]:
    content = _read_json(arguments.file, MAX_TABLE_LIST_BYTES)
    entries = content.get("tables") if isinstance(content, dict) else content
    if not isinstance(entries, list) or not entries:
        raise ConfigError(f"{arguments.file} lists no tables. {_FORM}")
    check_table_count(len(entries))
    tables: dict[str, Json] = {}
    demands = []
    for number, entry in enumerate(entries, 1):
        try:
            name, rows, columns, factors = _read_entry(entry)
            if name in tables:
                raise ConfigError(f"the name {name!r} is taken by an earlier table.")
        except ConfigError as error:
            raise ConfigError(f"table {number} of {arguments.file}: {error}") from None
        tables[name] = table(name, rows, columns, arguments.optimizer)
        demands.append(demand(arguments.batch_size, factors))
    return list(tables.values()), demands


def _read_entry(entry: object) -> tuple[str, int, int, list[float]]:
    if not isinstance(entry, dict):
        raise ConfigError(f"it is not an object. {_FORM}")
    if missing := [key for key in ("name", "rows", "dim") if key not in entry]:
        raise ConfigError(f'it has no "{missing[0]}". {_FORM}')
    name = entry["name"]
    # JSON can spell half of a surrogate pair, which no encoding can.
    if not isinstance(name, str) or not name or any("\ud800" <= c <= "\udfff" for c in name):
        raise ConfigError(f"its name is {name!r}, but must be some text.")
    # Other keys are the user's own, but this one would silently give a plan for other traffic.
    if "pooling" not in entry and (near := [key for key in entry if _is_like_pooling(key)]):
        raise ConfigError(f'it has {near[0]!r}, but the ids in a bag go under "pooling".')
    pooling = entry.get("pooling", 1)
    factors = pooling if isinstance(pooling, list) and pooling else [pooling]
    rows, columns = (whole_number(key, entry[key], least=1) for key in ("rows", "dim"))
    return name, rows, columns, [amount("pooling", each) for each in factors]


def _is_like_pooling(key: str) -> bool:
    return bool(get_close_matches(key.lower(), ["pooling", "pooling_factors"], cutoff=0.8))


def _read_current(path: Path, tables: list[Json], device: str) -> list[Json | None]:
    """From a plan's JSON, or from what `--json` printed."""
    content = _read_json(path, MAX_PLAN_BYTES)
    content = content.get("plan", content) if isinstance(content, dict) else content
    if not isinstance(content, dict):
        raise ConfigError(f"{path} is not a plan. Give what --json printed, or plan.to_json().")
    try:
        entries = json.loads(_core.normalize_plan(json.dumps(content)))["tables"]
    except ShardwrightError as error:
        raise PlanError(f"in {path}, {error}") from None
    tiles = (tile for entry in entries for band in entry["bands"] for tile in band["tiles"])
    if device != "cuda" and any(tile["device"] == "cuda" for tile in tiles):
        raise ConfigError(f"{path} has tiles on cuda. Give --device cuda.")
    layouts = {entry["name"]: {"bands": entry["bands"]} for entry in entries}
    current = [layouts.pop(each["name"], None) for each in tables]
    if layouts:
        raise ConfigError(f"{path} has a table {next(iter(layouts))!r}, which is not listed.")
    return current
