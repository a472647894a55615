"""The command line: choose rows, run them, print the table and write the JSON."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.experiment import Settings
from benchmarks.result import Missing, Result
from benchmarks.rows import experiments


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(prog="python -m benchmarks")
    add = result.add_argument
    add("rows", nargs="*", help="names of rows, their prefixes, or globs (default: every row)")
    add("--list", action="store_true", help="print the chosen rows' names and stop")
    add("--smoke", action="store_true", help="tiny sizes: tests the harness, measures nothing")
    add("--rounds", type=int, help="turns that each system takes (default: 5; 2 with --smoke)")
    add("--out", type=Path, default=Path("bench-results"), help="the folder for the JSON")
    return result


def main() -> int:
    arguments = parser().parse_args()
    rounds = arguments.rounds if arguments.rounds is not None else 2 if arguments.smoke else 5
    if rounds < 1:
        parser().error("--rounds must be at least 1")
    settings = Settings(arguments.smoke, rounds)
    known = experiments()
    for pattern in arguments.rows:
        if not any(experiment.choose([pattern]) for experiment in known):
            parser().error(f"no row matches {pattern!r}; --list prints their names")
    chosen = [(each, rows) for each in known if (rows := each.choose(arguments.rows or ["*"]))]
    names = [f"{experiment.name}/{row}" for experiment, rows in chosen for row in rows]
    if arguments.list:
        print(*names, sep="\n")
        return 0

    started = time.monotonic()
    table = report.Table(names, settings)
    results: dict[str, Result | Missing] = {}
    print(table.header(), flush=True)
    try:
        for experiment, rows in chosen:
            for name, result in experiment.results(settings, rows):
                results[name] = result
                print(table.line(name, result), flush=True)
    except KeyboardInterrupt:
        return 130
    finally:
        seconds = time.monotonic() - started
        path = report.write_json(arguments.out, results, settings, seconds)
        print(f"{table.footer(results)}\nTook {seconds:.0f} s. Wrote {path}.")
    # A missed target is a finding. Only a row that could not be measured is a failure.
    return int(any(isinstance(each, Missing) and each.failed for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
