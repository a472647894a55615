"""The `shardwright` command. A subcommand's module, and so PyTorch, loads only when it runs."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

from shardwright._cli.arguments import parse_arguments
from shardwright._cli.failure import RunError
from shardwright._errors import ShardwrightError


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, _exit_through_cleanup)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A column's name may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parse_arguments(argv)
        import_module(f"{__name__}.{arguments.command}").run(arguments)
    except ShardwrightError as mistake:
        print(f"shardwright: {' '.join(str(mistake).splitlines())}", file=sys.stderr)
        return 2
    except RunError as failure:
        print(f"\nshardwright: {failure}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As after `| head`. What is left to print must not fail at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print("\nshardwright: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def _exit_through_cleanup(signal_number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + signal_number)
