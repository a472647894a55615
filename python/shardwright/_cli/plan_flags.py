"""The flags of `plan` and `calibrate`."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

_OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad", "adam")
_PREFIXES = "KMGTP"
_MOST_BYTES = 2**62


def add_plan_flags(plan: ArgumentParser, positive: Callable[[str], int]) -> None:
    add = plan.add_argument
    add(
        "file",
        type=Path,
        metavar="TABLES.json",
        help='{"tables": [{"name": "user", "rows": 1000000, "dim": 64, "pooling": 1}, ...]}',
    )
    add("--ranks", type=positive, required=True, metavar="N", help="ranks in the job")
    add("--ranks-per-host", type=positive, metavar="N", help="(default: all on one host)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="(default: %(default)s)")
    add(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="what a rank has on that device, such as 80GiB (default: no limit, but kept even)",
    )
    add(
        "--host-memory",
        type=_size,
        metavar="SIZE",
        help="with --device cuda, a rank's main memory for rows that do not fit (default: none)",
    )
    add(
        "--ssd",
        type=_size,
        metavar="SIZE",
        help="a rank's disk space for rows that do not fit (default: none)",
    )
    add(
        "--optimizer", choices=_OPTIMIZERS, default="rowwise_adagrad", help="(default: %(default)s)"
    )
    add(
        "--batch-size",
        type=positive,
        default=512,
        metavar="N",
        help="samples of one rank in a step (default: %(default)s)",
    )
    add(
        "--current",
        type=Path,
        metavar="PLAN.json",
        help="the plan in force: weigh the move from it, and show before and after",
    )
    add("--html", type=Path, metavar="FILE", help="also write a page that draws the plan")
    add("--json", action="store_true", help="print one JSON object")


def add_calibrate_flags(calibrate: ArgumentParser) -> None:
    calibrate.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="where to write (default: the file that the planner reads)",
    )


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGTP])(I?)B|B)?", text.upper())
    if match is None:
        raise ArgumentTypeError(f"{text!r} is not a size such as 80GiB, 500MB or 1048576")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    size = int(float(number) * (1024 if binary else 1000) ** power)
    if size > _MOST_BYTES:
        raise ArgumentTypeError(f"{text!r} is past the limit of 2^62 bytes")
    return size
