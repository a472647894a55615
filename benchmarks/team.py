"""A team: the worker processes of one system, which sleep until they are given a call."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import torch
import torch.distributed as dist

from benchmarks.experiment import Failed
from benchmarks.workload import Setup

CALL_TIMEOUT_SECONDS = 180
# The same for every system. TorchRec's reshard hangs unless all ranks hash strings alike.
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "THP_MEM_ALLOC_ENABLE": "1",
    "TQDM_DISABLE": "1",  # The bar of a long move would break up the table.
}

S = TypeVar("S")
R = TypeVar("R")
P = ParamSpec("P")


class Team(Generic[S]):
    """Each rank holds one `system`, a class in `systems/` named as "module:Class"."""

    def __init__(self, system: str, setup: Setup) -> None:
        self.system = system
        self.setup = setup
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []

    def __enter__(self) -> Self:
        os.environ.update(ENVIRONMENT)
        # Workers fork from a server that has done the slow imports once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torchrec"])
        self._folder = tempfile.TemporaryDirectory(prefix="shardwright-bench-")
        try:
            for rank in range(self.setup.ranks):
                near, far = context.Pipe()
                arguments = (far, self.system, self.setup, rank, self._folder.name)
                process = context.Process(target=_serve, args=arguments, daemon=True)
                process.start()
                far.close()
                self._processes.append(process)
                self._pipes.append(near)
            self._replies("construction")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._folder.cleanup()

    def call(
        self, function: Callable[Concatenate[S, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """What `function(its system, ...)` returns on each rank."""
        try:
            for pipe in self._pipes:
                pipe.send((function, args, kwargs))
        except OSError:
            raise Failed(f"a rank of {self.system} died before {function.__name__}") from None
        return self._replies(function.__name__)

    def _replies(self, doing: str) -> list[Any]:
        deadline = time.monotonic() + CALL_TIMEOUT_SECONDS
        replies: dict[int, Any] = {}
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in replies]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                raise Failed(f"{self.system} spent over {CALL_TIMEOUT_SECONDS} s in {doing}")
            rank = next(rank for rank, pipe in enumerate(self._pipes) if pipe in ready)
            try:
                error, replies[rank] = self._pipes[rank].recv()
            except (EOFError, OSError):
                error = "the process died"
            if error:
                raise Failed(f"rank {rank} of {self.system}, in {doing}: {error}")
        return [replies[rank] for rank in sorted(replies)]


def _serve(pipe: Connection, system: str, setup: Setup, rank: int, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver ends its workers itself.
    threading.Thread(target=_exit_with_driver, daemon=True).start()
    try:
        torch.set_num_threads(setup.threads)
        if setup.ranks > 1:
            store = Path(folder, "store").as_uri()
            timeout = timedelta(seconds=CALL_TIMEOUT_SECONDS)
            dist.init_process_group(
                "gloo", init_method=store, rank=rank, world_size=setup.ranks, timeout=timeout
            )
        on_host = setup.ranks // setup.hosts
        os.environ.update(LOCAL_RANK=str(rank % on_host), LOCAL_WORLD_SIZE=str(on_host))
        subject = resolve_name(f"benchmarks.systems.{system}")(setup, rank)
        pipe.send((None, None))
        while True:
            function, args, kwargs = pipe.recv()
            pipe.send((None, function(subject, *args, **kwargs)))
    except EOFError:
        return
    except Exception as error:
        pipe.send((f"{error!r}\n{traceback.format_exc()}", None))


def _exit_with_driver() -> None:
    """Ends this worker when the driver is killed, even if it is blocked in a collective."""
    if driver := multiprocessing.parent_process():
        driver.join()
        os._exit(1)
