"""The README's example runs as written."""

import os
import re
import subprocess
import sys
from pathlib import Path


def test_the_example_trains_and_reshards_under_torchrun(tmp_path):
    readme = Path(__file__).parents[1].joinpath("README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    run = subprocess.run(
        [*launcher, "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "example.py"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr
    # Half of the rows, each with 64 weights and one accumulator.
    assert run.stdout.count(f"bytes_moved={500_000 * 65 * 4}") == 2
