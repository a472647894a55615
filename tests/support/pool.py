"""Worker processes that run a function on every rank of a Gloo world, and outlive the test."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
import uuid
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest

MAX_RANKS = 4
TIMEOUT_SECONDS = 90
# Once a rank has failed, the others are probably waiting for it in a collective.
GRACE_SECONDS = 2
SLOW_IMPORTS = ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.testing"]


class RanksFailed(AssertionError):
    """Says what happened on each rank that did not return."""


class Pool:
    """Starts its workers on first use, and again after any failure."""

    def __init__(self):
        self._processes, self._pipes = [], []
        self._folder = self._world = self._rendezvous = None

    def run(self, world, function, /, *args, timeout=TIMEOUT_SECONDS, **kwargs):
        """Calls a top-level function on `world` ranks, and returns their results in rank order."""
        __tracebackhide__ = True
        if not self._processes:
            self._start()
        if world != self._world:
            self._world = world
            self._rendezvous = Path(self._folder.name, uuid.uuid4().hex).as_uri()
        try:
            for pipe in self._pipes[:world]:
                _send(pipe, (self._rendezvous, world, timeout, function, args, kwargs))
            return self._collect(world, timeout)
        except BaseException:
            # The ranks may no longer be in step.
            self.stop()
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._folder:
            self._folder.cleanup()
        self._processes, self._pipes, self._world = [], [], None

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        # The server imports PyTorch once, so that a restart is quick.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        for rank in range(MAX_RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _collect(self, world, timeout):
        __tracebackhide__ = True
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes[:world])}
        results, failures = [None] * world, {}
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank], failure = pipe.recv()
                except (EOFError, ConnectionError):
                    self._processes[rank].join(GRACE_SECONDS)
                    failure = f"died with exit code {self._processes[rank].exitcode}"
                if failure:
                    failures[rank] = failure
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        failures |= dict.fromkeys(waiting.values(), "did not finish")
        if failures:
            raise RanksFailed("\n".join(f"rank {rank}: {why}" for rank, why in failures.items()))
        return results


def _send(pipe, message):
    # The pipe's own pickler would move tensors to shared memory.
    pipe.send_bytes(pickle.dumps(message))


def _serve(rank, pipe):
    import torch
    import torch.distributed as dist

    faulthandler.enable()
    gc.freeze()  # Or every collection would walk all of PyTorch.
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, Gloo runs faster if its threads do not preempt on waking.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    joined = None
    while True:
        try:
            rendezvous, world, timeout, function, args, kwargs = pipe.recv()
        except EOFError:
            return
        if rendezvous != joined:
            if joined:
                dist.destroy_process_group()
            patience = timedelta(seconds=TIMEOUT_SECONDS)
            dist.init_process_group("gloo", rendezvous, patience, world_size=world, rank=rank)
            joined = rendezvous
        torch.set_num_threads(1)
        torch.manual_seed(0)
        # Shows where a rank hangs, shortly before the pool gives up on it.
        faulthandler.dump_traceback_later(0.9 * timeout)
        try:
            with mock.patch.dict(os.environ):
                _send(pipe, (function(*args, **kwargs), None))
        except (Exception, pytest.fail.Exception):
            _send(pipe, (None, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()
