"""Moves the engine's bytes between ranks with `torch.distributed`."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from shardwright._core import Memory

_TAG = 0


def gloo_twin(parent: dist.ProcessGroup, timeout: timedelta | None = None) -> dist.ProcessGroup:
    """Collective. A new group of the same ranks in the same order, which takes CPU tensors."""
    ranks = dist.get_process_group_ranks(parent)
    # An older PyTorch has no such argument, and so no group that is out of order.
    order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    with _new_threads_do_not_preempt():
        group = dist.new_group(
            ranks,
            timeout=timeout or _timeout_of(parent),
            backend="gloo",
            # Ranks outside a subgroup do not construct this model.
            use_local_synchronization=parent is not dist.group.WORLD,
            **order,
        )
    return cast(dist.ProcessGroup, group)


def group_for(parent: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    """Collective. The user's group if it serves that device, which NCCL does not for the CPU."""
    if device.type in {served.type for served in parent._device_types}:
        return parent
    if parent not in _twins:
        _twins[parent] = gloo_twin(parent)
    return _twins[parent]


class _Channel:
    """A Gloo group of our own, so that our messages never meet DDP's or the user's.

    It is Gloo whatever the user's is, since the engine's buffers are in host memory.
    All models on one process group share it, since a group costs threads and sockets for ever.
    """

    def __init__(self, parent: dist.ProcessGroup, timeout: timedelta) -> None:
        self.group = gloo_twin(parent, timeout)
        # Each work, here with its peer, keeps its tensor alive. After a failure they stay for
        # good, as Gloo may yet write to them.
        self.unfinished: deque[list[tuple[int, dist.Work]]] = deque()
        self.posted = 0
        self.broken = False


_twins: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()
_channels: WeakKeyDictionary[dist.ProcessGroup, dict[str, _Channel]] = WeakKeyDictionary()
_broken_channels: list[_Channel] = []


class Wire:
    """The transport that the Rust engine calls. Peers are ranks within the group.

    Wires of different `purpose` may be used at once, by different threads.
    """

    def __init__(self, parent: dist.ProcessGroup, timeout: timedelta | None, purpose: str) -> None:
        self._timeout = timeout or _timeout_of(parent)
        channels = _channels.setdefault(parent, {})
        if purpose not in channels or channels[purpose].broken:
            channels[purpose] = _Channel(parent, max(self._timeout, _timeout_of(parent)))
        self._channel = channels[purpose]

    def post(self, sends: list[tuple[int, Memory]], receives: list[tuple[int, Memory]]) -> int:
        channel = self._usable_channel()
        works: list[tuple[int, dist.Work]] = []
        channel.unfinished.append(works)
        channel.posted += 1
        for start, messages in (channel.group.recv, receives), (channel.group.send, sends):
            for peer, memory in messages:
                try:
                    work = start([torch.frombuffer(memory, dtype=torch.uint8)], peer, _TAG)
                except BaseException as error:
                    self._give_up(peer, error)
                works.append((peer, work))
        return channel.posted

    def wait(self, ticket: int) -> None:
        channel = self._usable_channel()
        while len(channel.unfinished) > channel.posted - ticket:
            for peer, work in channel.unfinished[0]:
                try:
                    work.wait(self._timeout)
                except BaseException as error:
                    self._give_up(peer, error)
            channel.unfinished.popleft()

    def _usable_channel(self) -> _Channel:
        if self._channel.broken:
            raise ConnectionError("an earlier exchange on this process group failed")
        return self._channel

    def _give_up(self, peer: int, error: BaseException) -> NoReturn:
        self._channel.broken = True
        _broken_channels.append(self._channel)
        if not isinstance(error, RuntimeError):
            raise error
        # Gloo puts a source file before the cause, and advice after it.
        cause = re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0]
        raise ConnectionError(f"no answer from rank {peer} ({cause})") from error


@contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """Threads started within get Linux's `SCHED_BATCH`, and the caller's own policy is restored.

    Gloo's socket thread polls a lock that the sender holds. Where it wakes on the sender's core and
    preempts it, it spins for a whole time slice, which costs milliseconds for each message.
    """
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _timeout_of(group: dist.ProcessGroup) -> timedelta:
    """A new group does not inherit it, and PyTorch has no public way to read it."""
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return dist.constants.default_pg_timeout
    return timeout
