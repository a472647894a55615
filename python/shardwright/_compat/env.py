"""TorchRec's ways to describe the ranks."""

import os
from dataclasses import dataclass
from typing import Self

import torch.distributed as dist

from shardwright._errors import ConfigError


@dataclass(frozen=True)
class ShardingEnv:
    """A process group, as `DistributedModelParallel` takes one for `env`."""

    world_size: int
    rank: int
    pg: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        actual = (1, 0) if self.pg is None else _size_and_rank(self.pg)
        if (self.world_size, self.rank) != actual:
            raise ConfigError(
                f"ShardingEnv was given rank {self.rank} of {self.world_size}, but pg makes this "
                f"rank {actual[1]} of {actual[0]}. Use ShardingEnv.from_process_group."
            )

    @classmethod
    def from_process_group(cls, pg: dist.ProcessGroup) -> Self:
        return cls(*_size_and_rank(pg), pg)

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self.pg


def _size_and_rank(pg: object) -> tuple[int, int]:
    if not isinstance(pg, dist.ProcessGroup):
        raise ConfigError(f"pg={pg!r} must be a process group that this rank is in.")
    return pg.size(), pg.rank()


def job_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_local_size(world_size: int | None = None) -> int:
    """The ranks of a host: `LOCAL_WORLD_SIZE`, which `torchrun` sets, or else all of them."""
    size = job_size() if world_size is None else world_size
    return min(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
