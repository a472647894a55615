"""`shardwright calibrate`: fits the planner's costs to this machine's clock."""

import json
import os
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryFile

from shardwright import _core
from shardwright._cli.launch import run_on_workers
from shardwright._cli.probes import PROBES, WORKERS, question_of, time_probes
from shardwright._cli.world import is_under_torchrun
from shardwright._errors import ConfigError

_WORRYING_ERROR = 0.3


def run(arguments: Namespace) -> None:
    if is_under_torchrun():
        raise ConfigError("calibrate starts two workers itself. Run it without torchrun.")
    path = _writable(arguments.out or _core.calibration_path())
    print(f"Timing {len(PROBES)} kinds of step on {WORKERS} workers, with one thread each.")
    measured, move = run_on_workers(time_probes, WORKERS)
    timed = [
        {"question": question_of(probe), "seconds": seconds}
        for probe, seconds in zip(PROBES, measured, strict=True)
    ]
    calibration, fitted = _core.calibrate(json.dumps(timed), move)
    _write(path, calibration)

    width = max(len(str(probe)) for probe in PROBES)
    print(f"\n{'tables, layout, samples x ids':<{width}}  measured ms  fitted ms")
    for probe, clock, model in zip(PROBES, measured, fitted, strict=True):
        print(f"{probe!s:<{width}}  {clock * 1000:11.2f}  {model * 1000:9.2f}")
    worst = max(abs(model / clock - 1) for clock, model in zip(measured, fitted, strict=True))
    print(f"\nThe costs explain every probe within {worst:.0%}. Wrote {path}.")
    if worst > _WORRYING_ERROR:
        print("That is a poor fit. If the machine was busy, calibrate again when it is idle.")
    if path != _core.calibration_path():
        print("The planner reads it once SHARDWRIGHT_CALIBRATION names it.")


def _writable(path: Path | None) -> Path:
    """Checked first, so that a mistake does not waste the measurement."""
    if path is None:
        raise ConfigError("SHARDWRIGHT_CALIBRATION is empty, or HOME is not set. Give --out.")
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"cannot write {path}: it is not a regular file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}.") from None
    return path


def _write(path: Path, text: str) -> None:
    """Aside and then renamed, since a job may be reading it."""
    aside = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        aside.write_text(text + "\n", encoding="utf-8")
        aside.replace(path)
    except OSError as error:
        aside.unlink(missing_ok=True)
        raise ConfigError(f"cannot write {path}: {error.strerror}.") from None
