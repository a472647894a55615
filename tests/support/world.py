"""The world that a test runs in. With no process group it is one rank."""

import torch.distributed as dist


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def is_last_rank():
    return rank() == world_size() - 1


def ranks_per_host():
    """Three or four ranks pose as two hosts."""
    return min(2, world_size())


def gather(value):
    """Every rank's value, in rank order."""
    values = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def assert_same_on_all_ranks(value):
    values = gather(value)
    assert all(other == value for other in values), values
