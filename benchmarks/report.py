"""The printed table and the JSON file."""

import json
import os
import platform
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks.experiment import Settings
from benchmarks.result import Missing, Result
from benchmarks.team import ENVIRONMENT

FORMAT_VERSION = 1
Results = Mapping[str, Result | Missing]


class Table:
    """Gives a line at a time, so that a long run shows its progress."""

    def __init__(self, names: Sequence[str], settings: Settings) -> None:
        self._name_width = max(map(len, names))
        self._smoke = settings.smoke

    def header(self) -> str:
        cells = ("ours", "other", "unit", "against", "ratio", "spread", "target", "holds")
        return self._format("row", *cells)

    def line(self, name: str, result: Result | Missing) -> str:
        if isinstance(result, Missing):
            word = "FAILED" if result.failed else "skipped"
            return f"{name:<{self._name_width}} {word}: {result.reason}"
        return self._format(
            name,
            f"{median(result.ours):.2f}",
            f"{median(result.other):.2f}" if result.other else "",
            result.unit,
            result.against,
            "" if result.ratio is None else f"{result.ratio:.2f}x{'*' if result.is_cost else ' '}",
            "{:.2f}-{:.2f}".format(*result.spread) if result.spread else "",
            f"{'<=' if result.is_cost else '>='} {result.target:g}x" if result.target else "",
            "" if result.holds is None or self._smoke else "yes" if result.holds else "NO",
        )

    def footer(self, results: Results) -> str:
        measured = {name: each for name, each in results.items() if isinstance(each, Result)}
        noted: dict[str, list[str]] = {}
        for name, result in measured.items():
            if result.note:
                noted.setdefault(result.note, []).append(name)
        verdicts = [result.holds for result in measured.values() if result.holds is not None]
        lines = [
            "\nFigures are medians of the rounds. A ratio is other / ours, or with * ours / other.",
            "The spread runs from the least ratio of one round to the greatest.",
            *(f"- {_summarise(names)}: {note}" for note, names in noted.items()),
            "A smoke run: its sizes are tiny, and its figures mean nothing."
            if self._smoke
            else f"{sum(verdicts)} of {len(verdicts)} targets hold.",
        ]
        return "\n".join(lines)

    def _format(self, name: str, *cells: str) -> str:
        line = "{:>8} {:>8} {:<4} {:<15} {:>8} {:>12} {:>8} {}".format(*cells)
        return f"{name:<{self._name_width}} {line}".rstrip()


def _summarise(names: Sequence[str]) -> str:
    """A pattern for `names`, with a * for each part in which they differ."""
    parts = zip(*(name.split("/") for name in names), strict=False)
    return "/".join(part[0] if len(set(part)) == 1 else "*" for part in parts)


def write_json(folder: Path, results: Results, settings: Settings, seconds: float) -> Path:
    now = datetime.now(UTC)
    document = {
        "version": FORMAT_VERSION,
        "finished": now.isoformat(timespec="seconds"),
        "seconds": round(seconds),
        "settings": asdict(settings),
        "hardware": _hardware(),
        "software": _software(),
        "environment": ENVIRONMENT | _tuning_variables(),
        "rows": {name: _row(result) for name, result in results.items()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{'smoke' if settings.smoke else 'bench'}-{now:%Y%m%d-%H%M%S}.json"
    path.write_text(json.dumps(document, indent=1) + "\n")
    return path


def _row(result: Result | Missing) -> dict[str, object]:
    if isinstance(result, Missing):
        return asdict(result)
    return asdict(result) | {"ratio": result.ratio, "spread": result.spread, "holds": result.holds}


def _hardware() -> dict[str, object]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "cpu_family": cpu.get("cpu family"),
        "vector_units": sorted({"avx2", "avx512f"} & set(cpu.get("flags", "").split())),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "huge_pages": huge_pages.read_text().strip() if huge_pages.exists() else None,
    }


def _software() -> dict[str, str | None]:
    describe = ["git", "describe", "--always", "--dirty"]
    try:
        commit = subprocess.check_output(describe, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        commit = None
    peers = {name: version(name) for name in ("torch", "torchrec", "fbgemm-gpu-cpu")}
    system = {"os": platform.platform(), "python": platform.python_version()}
    return {"shardwright": commit, **peers, **system}


def _tuning_variables() -> dict[str, str]:
    prefixes = ("SHARDWRIGHT_", "MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
