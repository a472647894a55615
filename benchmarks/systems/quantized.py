"""Pooled look-ups on int8 and int4 tables. Each system quantizes the same weights its own way."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import shardwright as sw
from benchmarks.subject import Step, Subject, Tile
from benchmarks.systems.shardwright import Shardwright
from benchmarks.workload import Batch, Setup, Traffic, fill_weights


class Quantized(Shardwright):
    def __init__(self, setup: Setup, rank: int) -> None:
        super().__init__(setup, rank)
        self.model = sw.quantize(self.model, "int8" if setup.bits == 8 else "int4")


class Served(Quantized):
    """`open_tables`, with a call for each table."""

    def __init__(self, setup: Setup, rank: int) -> None:
        super().__init__(setup, rank)
        with tempfile.TemporaryDirectory() as folder:
            sw.save(self.model, Path(folder))
            self.tables = list(sw.open_tables(folder).values())
        del self.model
        for table in self.tables:  # As a server that has run for a while has.
            table.sequence(torch.arange(0, table.num_embeddings, 16))

    def prepare(self, batch: Batch, traffic: Traffic) -> Step:
        parts = batch.ids.split(batch.ids_per_table), batch.lengths.view(len(self.tables), -1)
        inputs = list(zip(self.tables, *parts, strict=True))
        return lambda: [table.pooled(ids, lengths) for table, ids, lengths in inputs]


class _Peer(Subject):
    """Its tables are packed as they are built, so it has no tiles to fill."""

    def tiles(self, table: str) -> list[Tile]:
        return []

    def originals(self) -> Iterator[Tensor]:
        for seed, table in enumerate(self.setup.tables):
            weight = torch.empty(table.rows, table.width)
            fill_weights(seed, table, range(table.rows), range(table.width), weight)
            yield weight


class TorchOps(_Peer):
    """`torch.ops.quantized`: a call for each table. It is spared joining their outputs."""

    def build(self) -> None:
        self.name = "embedding_bag_byte" if self.setup.bits == 8 else "embedding_bag_4bit"
        self.weights = list(
            map(getattr(torch.ops.quantized, f"{self.name}_prepack"), self.originals())
        )

    def prepare(self, batch: Batch, traffic: Traffic) -> Step:
        pool = getattr(torch.ops.quantized, f"{self.name}_rowwise_offsets")
        ends = torch.nn.functional.pad(batch.lengths.view(len(self.weights), -1).cumsum(1), (1, 0))
        inputs = list(zip(self.weights, batch.ids.split(batch.ids_per_table), ends, strict=True))
        return lambda: [pool(*each, include_last_offset=True) for each in inputs]


class FbgemmInference(_Peer):
    """FBGEMM's table-batched module for inference."""

    def build(self) -> None:
        from fbgemm_gpu.split_embedding_configs import SparseType
        from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
            BoundsCheckMode,
            EmbeddingLocation,
        )
        from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
            IntNBitTableBatchedEmbeddingBagsCodegen,
        )

        kind = SparseType.INT8 if self.setup.bits == 8 else SparseType.INT4
        self.module = IntNBitTableBatchedEmbeddingBagsCodegen(
            [(t.name, t.rows, t.width, kind, EmbeddingLocation.HOST) for t in self.setup.tables],
            device="cpu",
            output_dtype=SparseType.FP32,
            bounds_check_mode=BoundsCheckMode.NONE,
        )
        self.module.initialize_weights()
        places = self.module.split_embedding_weights()
        for (codes, scales), weight in zip(places, self.originals(), strict=True):
            packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(
                weight, self.setup.bits
            )
            codes.copy_(packed[:, :-4])
            scales.copy_(packed[:, -4:])

    def prepare(self, batch: Batch, traffic: Traffic) -> Step:
        ids, offsets = (
            batch.ids.int(),
            torch.nn.functional.pad(batch.lengths.cumsum(0), (1, 0)).int(),
        )
        return lambda: [self.module(ids, offsets)]
