"""A job with processes of its own, which a fault leaves unfit for any other test."""

import multiprocessing
import os
import signal
import socket
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

# The process group's own. A rank that waited for this rather than the model's fails its test.
GROUP_TIMEOUT_SECONDS = 120
DEADLINE_SECONDS = 60


def on_loopback(_rank):
    return next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))


def run_job(folder, size, work, *, survivors, connect=on_loopback):
    """What `work()` returns on the surviving ranks. `connect(rank)` names a rank's interface."""
    # The server imports PyTorch once for all jobs.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])
    rendezvous = (folder / "rendezvous").as_uri()
    processes, pipes = [], []
    try:
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rendezvous, rank, size, work, connect)
            process = context.Process(target=_run_rank, args=arguments)
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        deadline = time.monotonic() + DEADLINE_SECONDS
        return {rank: _result(rank, pipes[rank], deadline) for rank in survivors}
    finally:
        for process in processes:
            process.kill()
            process.join()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    """Stops every thread, and leaves the sockets open."""
    os.kill(os.getpid(), signal.SIGSTOP)


def _result(rank, pipe, deadline):
    assert pipe.poll(max(0, deadline - time.monotonic())), f"rank {rank} hangs"
    result, failure = pipe.recv()
    assert failure is None, f"rank {rank}: {failure}"
    return result


def _run_rank(pipe, rendezvous, rank, size, work, connect):
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = connect(rank)
        torch.set_num_threads(1)
        patience = timedelta(seconds=GROUP_TIMEOUT_SECONDS)
        dist.init_process_group("gloo", rendezvous, patience, world_size=size, rank=rank)
        pipe.send((work(), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    # Leaving would close the sockets, and so spare the other ranks their wait.
    pipe.poll(DEADLINE_SECONDS)
    os._exit(0)
