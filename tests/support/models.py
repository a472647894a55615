"""A user's model, built from descriptions of its tables."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import shardwright as sw
from shardwright._model.options import Options
from support.batches import keyed
from support.reference import PlainCollection
from support.world import ranks_per_host

# Where tiles that name no device go. `make test-cuda-store` sets it.
DEFAULT_DEVICE = os.environ.get("SHARDWRIGHT_TEST_DEVICE", "cpu")
about_the_cpu_store = pytest.mark.skipif(
    DEFAULT_DEVICE != "cpu", reason="tests the memory or the costs of the cpu store"
)


class Net(torch.nn.Module):
    """Returns every output of every collection, as "module.key", through a small dense part."""

    def __init__(self, collections, dense=True):
        super().__init__()
        self.names = list(collections)
        for name, collection in collections.items():
            self.add_module(name, collection)
        self.gain = torch.nn.Parameter(torch.linspace(0.5, 1, 4)) if dense else None

    def forward(self, batch, only=None):
        outputs = {}
        for name in only or self.names:
            outputs |= self.look_up(name, batch)
        return {key: self.dense(value, self.gain) for key, value in outputs.items()}

    def look_up(self, name, batch):
        collection = getattr(self, name)
        if isinstance(collection, PlainCollection):
            found = collection(batch)
        else:
            batch = keyed(batch, name == "weighted") if isinstance(batch, dict) else batch
            found = as_tensors(collection(batch))
        return {f"{name}.{key}": value for key, value in found.items()}

    @staticmethod
    def dense(value, gain):
        if gain is None or not value.is_floating_point():
            return value
        return value * gain[torch.arange(value.shape[1]) % len(gain)]


class Attentive(Net):
    """Learns the weight of each id."""

    def __init__(self, *args):
        super().__init__(*args)
        self.attention = torch.nn.Parameter(torch.linspace(0.5, 1.5, 3))

    def forward(self, batch):
        attended = {
            feature: bags._replace(weights=bags.weights * self.attention[bags.ids % 3])
            for feature, bags in batch.items()
        }
        return super().forward(attended)


def as_tensors(output):
    """Either collection's output, as a dict of tensors in the output's own order."""
    if isinstance(output, sw.KeyedTensor):
        columns = output.values().split(output.length_per_key(), dim=1)
        return dict(zip(output.keys(), columns, strict=True))
    tensors = {}
    for key, jagged in output.items():
        tensors |= {key: jagged.values(), f"{key}.lengths": jagged.lengths().long()}
    return tensors


def by_module(tables):
    names = dict.fromkeys(table.module for table in tables)
    return {name: [table for table in tables if table.module == name] for name in names}


def config(table):
    common = {
        "name": table.name,
        "num_embeddings": table.rows,
        "embedding_dim": table.width,
        "feature_names": list(table.features),
        "data_type": sw.DataType.FP16 if table.half else sw.DataType.FP32,
    }
    if table.module == "sequences":
        return sw.EmbeddingConfig(**common)
    pooling = sw.PoolingType.MEAN if table.mean else sw.PoolingType.SUM
    return sw.EmbeddingBagConfig(**common, pooling=pooling)


def collection(tables, device="cpu", cls=None):
    """An unsharded collection, with its optimizers chosen and, unless on meta, its weights set."""
    kind = tables[0].module
    cls = cls or (sw.EmbeddingCollection if kind == "sequences" else sw.EmbeddingBagCollection)
    options = {"is_weighted": True} if kind == "weighted" else {}
    module = cls([config(table) for table in tables], device=device, **options)
    for table in tables:
        weight = module.get_parameter(table.key.removeprefix(f"{kind}."))
        if device != "meta":
            weight.data.copy_(table.weight())
        name = table.optimizer.name
        optimizer = sw.RowWiseAdagrad if name == "RowWiseAdagrad" else getattr(torch.optim, name)
        sw.apply_optimizer_in_backward(optimizer, [weight], table.optimizer.options)
        weight.requires_grad_(not table.frozen)
    return module


def unsharded(tables, device="cpu", dense=True, net=Net):
    return net({name: collection(own, device) for name, own in by_module(tables).items()}, dense)


@contextmanager
def _test_machine():
    """Where "cuda" tiles can do without a GPU, on the hosts of `ranks_per_host`."""
    variables = {"LOCAL_WORLD_SIZE": str(ranks_per_host()), "SHARDWRIGHT_EMULATE_CUDA": "1"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(Options, "tile_device", return_value=DEFAULT_DEVICE),
    ):
        yield


def shard(module, plan=None, **options):
    options.setdefault("ssd_dir", tempfile.gettempdir())
    with _test_machine():
        return sw.DistributedModelParallel(module, plan=plan, **options)


def quantize(model, dtype):
    with _test_machine():
        return sw.quantize(model, dtype)
