"""An error is shared before it is raised, here among all the ranks that share a module."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright._core import ContactLost
from shardwright._errors import CheckpointError, ShardwrightError, attempt
from shardwright._sharded.engine import Engine

T = TypeVar("T")


def on_all_ranks(module: nn.Module, name: str, work: Callable[[], T]) -> T:
    """The work's result, or one `CheckpointError` on the ranks of the module's tables and meshes.

    A module with neither is this rank's alone, and nothing is sent.
    """
    outcome = attempt(work)
    problem = outcome if isinstance(outcome, str) else None
    for group in _mesh_groups(module):
        problems: list[str | None] = [None] * group.size()
        dist.all_gather_object(problems, problem, group)
        problem = next(filter(None, problems), None)
        if problem is not None and len(set(problems)) > 1 and not problem.startswith("on rank "):
            problem = f"on rank {dist.get_global_rank(group, problems.index(problem))}, {problem}"
    owners = (vars(inner).get("_engine") for inner in module.modules())
    for engine in dict.fromkeys(owner for owner in owners if isinstance(owner, Engine)):
        try:
            engine.core.agree(name, problem or 0)
        except ContactLost:
            raise
        except ShardwrightError as error:
            problem = str(error)
    if problem is not None:
        raise CheckpointError(problem)
    assert not isinstance(outcome, str)
    return outcome


def _mesh_groups(module: nn.Module) -> list[dist.ProcessGroup]:
    """Told along each of its dimensions in turn, news reaches all of a mesh."""
    tensors = (*module.parameters(), *module.buffers())
    meshes = dict.fromkeys(t.device_mesh for t in tensors if isinstance(t, DTensor))
    joined = (mesh for mesh in meshes if mesh.get_coordinate() is not None)
    return list(dict.fromkeys(group for mesh in joined for group in mesh.get_all_groups()))
