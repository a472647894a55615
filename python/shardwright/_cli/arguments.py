"""The command's flags."""

import re
from argparse import Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from shardwright._cli.plan_flags import add_calibrate_flags, add_plan_flags
from shardwright._cli.reshards import LAYOUT_NAMES
from shardwright._errors import ConfigError

# Far above the cores of a machine, and far below what would take it down.
_MAX_WORKERS = 256


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See {self.prog} --help.")


class _PrintVersion(Action):
    """Looks only when asked, since a checkout that is run in place has no version."""

    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        print(version("shardwright"))
        parser.exit()


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    # An abbreviated flag would stop working as soon as a later flag shared its start.
    parser = _Parser(
        prog="shardwright",
        description="Sharded embedding tables that move between layouts while the job runs.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    add_command("demo", "Train on generated data, reshard mid-run, and check the loss.")
    _add_train_flags(add_command("train", "Train a click model on a CSV or Parquet file."))
    _add_predict_flags(add_command("predict", "Print a score for each row of a file, as CSV."))
    _add_inspect_flags(add_command("inspect", "Show and verify a checkpoint or an export."))
    _add_export_flags(
        add_command("export", "Write a checkpoint's weights as one safetensors file.")
    )
    add_plan_flags(add_command("plan", "Plan a list of tables, and show why."), _whole_number(1))
    add_calibrate_flags(add_command("calibrate", "Measure this machine's costs for the planner."))
    return parser.parse_args(argv)


def _add_train_flags(train: ArgumentParser) -> None:
    add = train.add_argument
    _add_file_flags(train)
    add(
        "--label",
        required=True,
        metavar="COLUMN",
        help="the column to predict, by name or number: 0 or 1, or a rule such as 'rating>=8'",
    )
    add(
        "--column",
        type=_column_kind,
        action="append",
        default=[],
        metavar="COLUMN=KIND",
        help="read a column as id, list, list:SEPARATOR, number or time; may be repeated",
    )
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
    add("--out", type=Path, metavar="DIR", help="save the model there, on the way and at the end")
    add(
        "--save-every",
        type=_whole_number(1),
        metavar="STEPS",
        help="steps between saves (default: a save about every minute)",
    )
    add("--resume", action="store_true", help="carry on from --out's checkpoint, if it has one")


def _add_predict_flags(predict: ArgumentParser) -> None:
    _add_model(predict)
    _add_file_flags(predict)
    predict.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy a column into the output, before the score; may be repeated",
    )


def _add_inspect_flags(inspect: ArgumentParser) -> None:
    _add_model(inspect)
    add = inspect.add_argument
    add("--no-verify", dest="verify", action="store_false", help="read the manifest alone")
    add("--json", action="store_true", help="print one JSON object")


def _add_export_flags(export: ArgumentParser) -> None:
    _add_model(export)
    add = export.add_argument
    add("out", type=Path, metavar="OUT", help="a .safetensors file, or a folder to put it in")
    add("--quantize", choices=["int8", "int4", "fp16"], help="the type to store the tables in")


def _add_model(command: ArgumentParser) -> None:
    command.add_argument("model", type=Path, metavar="DIR", help="a checkpoint, or an export")


def _add_file_flags(command: ArgumentParser) -> None:
    command.add_argument(
        "files",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="CSV or other separated text, maybe compressed, or Parquet; or a folder of these",
    )
    add = command.add_argument_group(
        "how the files are read, where a guess will not do"
    ).add_argument
    add("--encoding", type=_encoding, metavar="NAME", help="such as cp1251 or gbk")
    add("--separator", type=_separator, metavar="TEXT", help="such as ';', '::' or tab")
    add("--skip-lines", type=_whole_number(0), metavar="N", help="lines above the header or rows")
    add("--header", action=BooleanOptionalAction, help="whether the first row names the columns")
    add("--decimal", choices=["point", "comma"], help="for numbers such as 1,234")
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="for dates such as 01/02/2024")


def _column_kind(text: str) -> tuple[str, str]:
    if not (parts := re.fullmatch(r"(.+?)=(id|list|list:.+|number|time)", text, re.DOTALL)):
        raise ArgumentTypeError(f"{text!r} is not COLUMN=id, list, list:SEPARATOR, number or time")
    return parts[1], parts[2]


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise ArgumentTypeError(f"{text!r} is not an encoding, such as cp1251 or gbk") from None
    return text


def _separator(text: str) -> str:
    if not text or set(text) & set('"\r\n'):
        raise ArgumentTypeError(f"{text!r} cannot separate cells")
    return "\t" if text in ("tab", "\\t") else text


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
