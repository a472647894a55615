"""The command's flags."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from shardwright._cli.reshards import LAYOUT_NAMES
from shardwright._errors import ConfigError

# Far above the cores of a machine, and far below what would take it down.
_MAX_WORKERS = 256


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See {self.prog} --help.")


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    # An abbreviated flag would stop working as soon as a later flag shared its start.
    parser = _Parser(
        prog="shardwright",
        description="Sharded embedding tables that move between layouts while the job runs.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("shardwright"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="{demo,train}")

    def add_command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    add_command("demo", "Train on generated data, reshard mid-run, and check the loss.")
    _add_train_flags(add_command("train", "Train a click model on a CSV or Parquet file."))
    return parser.parse_args(argv)


def _add_train_flags(train: ArgumentParser) -> None:
    add = train.add_argument
    add("file", type=Path, metavar="FILE", help="CSV with a header, maybe compressed, or Parquet")
    add("--label", required=True, metavar="COLUMN", help="the column to predict: 0 or 1")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="COLUMN",
        help="leave a column out; may be repeated",
    )
    add(
        "--workers",
        type=_whole_number(1, _MAX_WORKERS),
        metavar="N",
        help="processes to start (default: 2; under torchrun, those that it started)",
    )
    add(
        "--batch-size",
        type=_whole_number(1),
        metavar="N",
        help="rows in a step, over all workers (default: 512; fewer for a small file)",
    )
    add(
        "--epochs",
        type=_whole_number(1),
        default=2,
        metavar="N",
        help="passes over the training rows (default: %(default)s)",
    )
    add(
        "--holdout",
        type=_share,
        default=0.1,
        metavar="SHARE",
        help="share of the rows, from the file's end, kept for evaluation (default: %(default)s)",
    )
    add(
        "--reshard",
        action="append",
        default=[],
        metavar="STEP:LAYOUT",
        help=f"after STEP steps, move the tables to LAYOUT: {LAYOUT_NAMES}; may be repeated",
    )
    add(
        "--seed",
        type=_whole_number(0),
        default=0,
        metavar="N",
        help="decides the initial weights and the order of rows (default: %(default)s)",
    )
    add("--json", action="store_true", help="print one JSON object; all else goes to stderr")


def _whole_number(least: int, most: int = 2**63 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        if int(text) > most:
            raise ArgumentTypeError(f"{text} is over the limit of {most}")
        return int(text)

    return parse


def _share(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number above 0 and below 1")
