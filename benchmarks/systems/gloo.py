"""The floor under a reshard: a bare Gloo send of each table into fresh huge pages."""

import mmap

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.workload import Plan, Setup, table_bytes

_HUGE_PAGE_BYTES = 2 << 20


class BareSend:
    """Two ranks that hold whole tables as bytes. It has the `reshard` of a `Subject`, no more."""

    def __init__(self, setup: Setup, rank: int) -> None:
        self.rank = rank
        self.sizes = {table.name: table_bytes(table) for table in setup.tables}
        owned = [name for name, layout in (setup.plan or {}).items() if layout.rank == rank]
        self.held = {name: fresh_pages(self.sizes[name]).fill_(1) for name in owned}
        self.sent: list[Tensor] = []

    def reshard(self, changes: Plan) -> int:
        transfers, other = [], 1 - self.rank
        # Receives go first: posted behind this rank's sends, they would hold up the other's.
        for tag, (name, layout) in enumerate(changes.items()):
            if layout.rank == self.rank:
                self.held[name] = fresh_pages(self.sizes[name])
                transfers.append(dist.irecv(self.held[name], other, tag=tag))
        for tag, (name, layout) in enumerate(changes.items()):
            if layout.rank == other:
                self.sent.append(self.held.pop(name))
                transfers.append(dist.isend(self.sent[-1], other, tag=tag))
        for transfer in filter(None, transfers):
            transfer.wait()
        return sum(self.sizes[name] for name in changes)

    def release(self) -> None:
        """Frees what was sent. A reshard pays for that too, but the floor does not."""
        self.sent.clear()


def fresh_pages(size: int) -> Tensor:
    memory = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    return whole[-whole.data_ptr() % _HUGE_PAGE_BYTES :][:size]
