"""Runs the command in a process of its own."""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from shardwright._cli import main
from support.pool import SLOW_IMPORTS

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the sample data is not in ../shared")
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
TIMEOUT_SECONDS = 240


def shardwright(*arguments, launcher=(), prepare=None, code=0):
    """With a `launcher`, it starts as a user's does. Without, PyTorch is imported already, which
    saves seconds, and the process calls `prepare` first.
    """
    arguments = list(map(str, arguments))
    if launcher:
        command = [sys.executable, *launcher, "-m", "shardwright", *arguments]
        options = {"env": os.environ | ON_LOOPBACK, "timeout": TIMEOUT_SECONDS}
        done = subprocess.run(command, capture_output=True, text=True, **options)
    else:
        done = _run_forked(arguments, prepare)
    assert done.returncode == code, done.stderr
    return done


def train(*arguments, **options):
    done = shardwright("train", *arguments, "--json", **options)
    return json.loads(done.stdout), done.stderr


def _run_forked(arguments, prepare):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    with TemporaryDirectory() as folder:
        logs = [Path(folder, "out"), Path(folder, "err")]
        process = context.Process(target=_main, args=(arguments, dict(os.environ), prepare, logs))
        process.start()
        try:
            process.join(TIMEOUT_SECONDS)
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *map(Path.read_text, logs))


def _main(arguments, variables, prepare, logs):
    gc.freeze()
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    if prepare:
        prepare()
    sys.exit(main(arguments))
