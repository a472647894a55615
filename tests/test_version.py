import subprocess
import sys
import tomllib
from pathlib import Path

import shardwright as sw


def test_the_package_and_the_command_have_the_crates_version():
    manifest = tomllib.loads(Path(__file__).parents[1].joinpath("Cargo.toml").read_text())
    printed = subprocess.check_output([sys.executable, "-m", "shardwright", "--version"], text=True)
    assert sw.__version__ == printed.strip() == manifest["workspace"]["package"]["version"]
