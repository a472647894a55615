"""Joins the process group of a job that torchrun started, or restarted."""

import time
from collections.abc import Mapping

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import rendezvous

from shardwright._cli.failure import RunError
from shardwright._errors import ConfigError

_POLL_SECONDS = 0.01


def join_group() -> None:
    """torchrun keeps one store over its restarts. In it a rank would find the address that a
    slower peer had in the attempt before, so each attempt needs keys of its own.
    """
    store, rank, ranks = next(rendezvous("env://"))
    store = PrefixStore("shardwright", store)
    attempt = _name_attempt(store, rank, ranks)
    store = PrefixStore(f"attempt/{attempt}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def require_alike(facts: Mapping[str, object]) -> None:
    """Collective. Each worker has read the files and the flags for itself."""
    gathered = [facts] * dist.get_world_size()
    dist.all_gather_object(gathered, facts)
    for rank, theirs in enumerate(gathered):
        for subject, fact in gathered[0].items():
            if theirs[subject] != fact:
                raise ConfigError(f"workers 0 and {rank} differ in {subject}. Give all the same.")


def _name_attempt(store: Store, rank: int, ranks: int) -> str:
    """Rank 0's ticket, which no earlier process had. torchrun's own count differs between hosts."""
    ticket = str(store.add("tickets", 1))
    if rank > 0:
        store.set(f"question/{rank}", ticket)
        attempt = store.get(f"answer/{ticket}").decode()
        store.set(f"heard/{attempt}/{rank}", "")
        return attempt
    deadline = time.monotonic() + default_pg_timeout.total_seconds()
    for peer in range(1, ranks):
        # Until the peer has arrived, the question is that of its dead predecessor.
        while not store.check([f"heard/{ticket}/{peer}"]):
            if time.monotonic() > deadline:
                raise RunError(f"worker {peer} did not arrive within {default_pg_timeout}.")
            store.set(f"answer/{store.get(f'question/{peer}').decode()}", ticket)
            time.sleep(_POLL_SECONDS)
    return ticket
