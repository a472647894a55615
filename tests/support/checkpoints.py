"""A training job that can be saved and resumed, and ways to look into a checkpoint's files."""

import json
from copy import deepcopy
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwright as sw
from support.batches import random_batch
from support.layouts import plan_for
from support.models import shard, unsharded
from support.tables import ADAM, EVERY_KIND, Table
from support.twins import assert_equal, curved_loss, snapshot
from support.world import rank

TABLES = (*EVERY_KIND, Table("small", 9, 7, ADAM, half=True))


class Job:
    """Every rank gets the same batches, so the result does not depend on how many there are."""

    def __init__(self, layout, tables=TABLES, device="cpu", **options):
        self.tables = tables
        self.model = shard(unsharded(tables, device), plan_for(tables, layout), **options)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01, eps=1e-3)

    def train(self, steps):
        for step in steps:
            curved_loss(self.model(random_batch(self.tables, 5, step))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            for group in self.model.fused_optimizer.param_groups + self.optimizer.param_groups:
                group["lr"] *= 0.75
        return self

    def save(self, path, **options):
        return sw.save(self.model, path, optimizer=self.optimizer, **options)

    def load(self, path, **options):
        return sw.load(self.model, path, optimizer=self.optimizer, **options)

    def state(self):
        """Tensors, and settings."""
        dense = deepcopy(self.optimizer.state_dict())
        groups = self.model.fused_optimizer.state_dict()["param_groups"] + dense["param_groups"]
        return {**snapshot(self.model), "dense": dense["state"]}, deepcopy(groups)


def assert_same_state(actual, expected):
    assert_equal(actual[0], expected[0])
    assert actual[1] == expected[1]


def on_rank_zero(action):
    """Does something to files, while the other ranks wait."""
    if dist.is_initialized():
        dist.barrier()
    if rank() == 0:
        action()
    if dist.is_initialized():
        dist.barrier()


def manifest_of(path):
    return json.loads(Path(path, "manifest.json").read_text())


def files_of(path):
    return [Path(path, entry["path"]) for entry in manifest_of(path)["files"]]


def tensors_of(path):
    """What the safetensors library finds in each rank's file."""
    return [load_file(file) for file in files_of(path)]


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)
