"""Files for a test's ranks to share, written by the `safetensors` library."""

import json
from contextlib import contextmanager

import torch.distributed as dist
from safetensors.torch import save_file

from support.world import rank

INDEX = "model.safetensors.index.json"


@contextmanager
def in_turn():
    """Yields whether this is the rank that writes. No rank reads meanwhile."""
    dist.barrier()
    yield rank() == 0
    dist.barrier()


def write(tensors, path, metadata=None):
    with in_turn() as writes:
        if writes:
            save_file({name: t.contiguous() for name, t in tensors.items()}, path, metadata)
    return path


def write_indexed(tensors, folder):
    """Two files and their index."""
    places = {name: f"part-{place % 2}.safetensors" for place, name in enumerate(tensors)}
    for file in sorted(set(places.values())):
        write({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
    with in_turn() as writes:
        if writes:
            (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder
