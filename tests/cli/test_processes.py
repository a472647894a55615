"""However the command ends, it leaves no process and no file."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

FAILING_WORKER = """
import time, torch.distributed as dist
from shardwright._cli.launch import run_on_workers

def work():
    if dist.get_rank() == 1:
        raise OSError("the cause")
    time.sleep(600)

run_on_workers(work, 2)
"""


class Command:
    """Runs in a session of its own, by which all of its descendants are found."""

    def __init__(self, folder, arguments):
        self.log, self.temporary = folder / "log", folder / "tmp"
        self.temporary.mkdir()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(self.temporary)},
                start_new_session=True,
                # A shell's background job, which pytest may be, ignores Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def living(self):
        pids = set()
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, _, session = stat.read_text().rpartition(")")[2].split()[:4]
                if int(session) == self.process.pid and state != "Z":
                    pids.add(int(stat.parent.name))
        return pids

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)

    def leftovers(self):
        return [*self.living(), *self.temporary.glob("shardwright*")]


@pytest.fixture
def start(tmp_path):
    commands = []

    def start(*arguments):
        commands.append(Command(tmp_path, arguments))
        return commands[-1]

    yield start
    for command in commands:
        for pid in command.living():
            os.kill(pid, signal.SIGKILL)
        command.process.wait()


@pytest.fixture
def training(start, clicks):
    flags = ["--label=clicked", "--epochs=500", "--reshard=1:row_wise"]
    command = start("-m", "shardwright", "train", clicks, *flags)
    command.wait_until(lambda: "After step 1," in command.log.read_text())
    assert len(command.living()) == 3
    return command


@pytest.mark.parametrize(
    ("send", "stop"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c", "sigterm"],
)
def test_stopped(training, send, stop):
    send(training.process.pid, stop)
    assert training.process.wait(60) == 128 + stop
    assert training.leftovers() == []
    assert "Traceback" not in training.log.read_text()


def test_killed_parent(training):
    training.process.kill()
    training.wait_until(lambda: not training.living())
    assert training.leftovers() == []


def test_killed_worker(training):
    os.kill(max(training.living() - {training.process.pid}), signal.SIGKILL)
    assert training.process.wait(60) == 1
    assert training.leftovers() == []
    assert "ended with SIGKILL" in training.log.read_text().splitlines()[-1]


def test_worker_that_raises(start):
    command = start("-c", FAILING_WORKER)
    assert command.process.wait(120) == 1
    assert command.leftovers() == []
    assert "worker 1 failed" in command.log.read_text()
    assert "OSError: the cause" in command.log.read_text()
