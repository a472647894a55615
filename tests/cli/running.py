"""Runs the command as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the sample data is not in ../shared")
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def shardwright(*arguments, launcher=(), code=0):
    command = [sys.executable, *launcher, "-m", "shardwright", *map(str, arguments)]
    environment = os.environ | ON_LOOPBACK if launcher else None
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
    assert done.returncode == code, done.stderr
    return done


def train(*arguments, **options):
    done = shardwright("train", *arguments, "--json", **options)
    return json.loads(done.stdout), done.stderr
