"""Runs a function on every worker, and sees to it that no worker outlives the command."""

import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessContext, ProcessException, start_processes
from tqdm import tqdm

from shardwright._cli.failure import RunError
from shardwright._cli.torchrun import join_group, require_alike
from shardwright._cli.world import is_under_torchrun
from shardwright._errors import CheckpointError, ConfigError, PlanError, ShardwrightError

T = TypeVar("T")

# Forked workers share the job and the imported PyTorch, as a DataLoader's do. That is safe
# as long as they leave Polars alone, and this process has computed nothing with PyTorch.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_OUTCOME_FILE = "outcome"


def run_on_workers(
    work: Callable[[], T], workers: int, facts: Mapping[str, object] | None = None
) -> T:
    """Calls `work` on each rank of a process group, and returns what it returned on rank 0.

    Under torchrun this process is one of the ranks, and gets its own result. All of them must
    then have the same `facts`.
    """
    if is_under_torchrun():
        # A Python handler would not run while this rank waits in Gloo.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.SIG_DFL)
        join_group()
        require_alike(facts or {})
        try:
            outcome = _run_in_group(work)
        except ShardwrightError as error:  # Such as a lost peer, which is no mistake of the user's.
            raise RunError(str(error)) from error
    else:
        with TemporaryDirectory(prefix="shardwright-") as folder:
            _start_and_wait(work, workers, Path(folder))
            outcome = pickle.loads(Path(folder, _OUTCOME_FILE).read_bytes())
    if isinstance(outcome, ConfigError):
        raise outcome
    return outcome


def _start_and_wait(work: Callable[[], object], workers: int, folder: Path) -> None:
    # It would log a line for each worker that it ends.
    logging.getLogger(start_processes.__module__).setLevel(logging.ERROR)
    if _START_METHOD == "fork":
        # Each worker would load it for its optimizer, which takes as long as PyTorch itself.
        import_module("torch._dynamo")
    arguments = (work, workers, folder)
    try:
        _wait(start_processes(_worker, arguments, workers, join=False, start_method=_START_METHOD))
    finally:
        children = multiprocessing.active_children()
        for child in children:
            child.kill()
        for child in children:
            child.join()


def _wait(context: ProcessContext) -> None:
    try:
        while not context.join():
            pass
    except ProcessException as error:
        # The first failure seen may be that of a worker whose peer was killed.
        for rank, process in enumerate(context.processes):
            if process.exitcode == -signal.SIGKILL:
                raise RunError(
                    f"worker {rank} ended with SIGKILL. The machine may be out of memory."
                ) from error
        raise RunError(f"worker {error.error_index} failed: {error.msg.strip()}") from error


def _worker(rank: int, work: Callable[[], object], workers: int, folder: Path) -> None:
    # A rank that waits in Gloo runs no Python handler, so Ctrl-C is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()

    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(workers)
    os.environ["GLOO_SOCKET_IFNAME"] = _loopback_interface()
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    # The ranks meet through a file, because PyTorch's TCP store listens on every interface.
    meeting_place = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=workers)
    outcome = _run_in_group(work)
    if rank == 0:
        (folder / _OUTCOME_FILE).write_bytes(pickle.dumps(outcome))


def _run_in_group(work: Callable[[], T]) -> T | ConfigError:
    # The default lock is a semaphore shared between processes, which a killed worker would leak.
    tqdm.set_lock(threading.RLock())
    outcome: T | ConfigError
    try:
        outcome = work()
    except (
        CheckpointError,
        PlanError,
    ) as mistake:  # All ranks raise it, so none is left waiting.
        outcome = ConfigError(str(mistake))
    dist.barrier()
    dist.destroy_process_group()
    return outcome


def _exit_with_parent(folder: Path) -> None:
    """Covers the parent that is killed outright, and so cannot clean up."""
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)


def _loopback_interface() -> str:
    return "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
