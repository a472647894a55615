"""The README, the tutorial and the examples run as written, and the manual hangs together."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardwright as sw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_python_of(page, folder, ranks):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (folder / "train.py").write_text("\n".join(blocks))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    run = subprocess.run(
        [*launcher, "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks), "train.py"],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_readme_trains_and_reshards(tmp_path):
    # Half of the rows, each with 64 weights and one accumulator.
    assert run_python_of("README.md", tmp_path, 2).count(f"bytes_moved={500_000 * 65 * 4}") == 2


def test_the_tutorial_learns_and_resumes_on_another_number_of_ranks(tmp_path):
    output = "".join(run_python_of("docs/tutorial.md", tmp_path, ranks) for ranks in (2, 1))
    losses = {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (.*)", output)}
    assert list(losses) == [20, 40, 60, 80, 100, 120]
    assert losses[80] < losses[20] / 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["dlrm", "sequence", "plain_pytorch"])
def test_an_example_learns(name):
    losses = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]()
    assert losses[-1] < losses[0] / 4


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    names = set(dir(sw.DistributedModelParallel)) - set(dir(torch.nn.Module))
    members = {name for name in names if name[0] != "_"}
    assert {*sw.__all__, *members} - listed <= {"training"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
