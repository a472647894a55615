"""A job under `torchrun --max-restarts` loses a worker, and carries on from its last checkpoint.

    python examples/killed_worker.py

This script makes up a file of clicks, starts the job, and kills a worker after the first save.
A real job needs only the command in `start_job`.
"""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def write_clicks(path: Path) -> None:
    """Odd users click more."""
    generator = random.Random(0)
    with path.open("w") as file:
        print("user_id,item_id,clicked", file=file)
        for _ in range(5000):
            user, item = generator.randrange(200), generator.randrange(50)
            print(user, item, int(generator.random() < 0.2 + 0.6 * (user % 2)), sep=",", file=file)


def start_job(folder: Path) -> subprocess.Popen[str]:
    torchrun = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 3"
    # --resume starts afresh while there is no checkpoint, so every attempt runs the same command.
    train = "train clicks.csv --label clicked --out model --save-every 20 --resume"
    command = f"-m torch.distributed.run {torchrun} -m shardwright {train}"
    return subprocess.Popen(
        [sys.executable, *command.split()], cwd=folder, stdout=subprocess.PIPE, text=True
    )


def kill_a_worker(job: subprocess.Popen[str]) -> None:
    processes = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,args="], text=True)
    workers = [
        int(pid)
        for pid, parent, command in (line.split(maxsplit=2) for line in processes.splitlines())
        if int(parent) == job.pid and "shardwright" in command
    ]
    print(f"*** Killing the worker with process id {workers[-1]}.", flush=True)
    os.kill(workers[-1], signal.SIGKILL)


def main() -> int:
    with TemporaryDirectory() as folder:
        write_clicks(Path(folder, "clicks.csv"))
        with start_job(Path(folder)) as job:
            assert job.stdout is not None
            for line in job.stdout:
                print(line, end="", flush=True)
                if line.startswith("Saved step 20 "):
                    kill_a_worker(job)
    return job.returncode


if __name__ == "__main__":
    sys.exit(main())
