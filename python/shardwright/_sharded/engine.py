"""One engine holds all of a model's tables on this rank. Sharded modules are adapters onto it."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from shardwright import _core
from shardwright._errors import attempt
from shardwright._layout import ShardingPlan
from shardwright._modules.quantized import SCALE_KEY, untrainable
from shardwright._sharded.arrays import TableArray
from shardwright._sharded.backward import Recorded, Recorder, RecordGradients, WeightGradients
from shardwright._sharded.batches import batch_arrays, learned_weights
from shardwright._sharded.buffers import to_array, to_tensor
from shardwright._sharded.cues import Cue
from shardwright._sharded.declarations import Declarations
from shardwright._sharded.deferred import DeferredUpdate
from shardwright._sharded.fused_optimizer import FusedOptimizer
from shardwright._sharded.profiling import PhaseMarker
from shardwright._sharded.torch_store import TorchStore

if TYPE_CHECKING:
    from shardwright._core import _Batch, _Mode


class Engine:
    def __init__(
        self,
        core: _core.Engine,
        declarations: Declarations,
        cuda_store: TorchStore | None,
        rank: int,
        device: torch.device,
    ) -> None:
        self.declarations, self.rank, self.device = declarations, rank, device
        self._core, self.control, self.cue = core, _core.Control(core), Cue()
        self.cuda_store = cuda_store
        description = json.loads(core.describe())
        self.given_weights: list[bool] = description["given_weights"]
        self.vector_path: str = description["vector_path"]
        self.arrays = [
            [
                TableArray(core, cuda_store, (index, array), _shape(table.spec), spec)
                for array, spec in enumerate(description["arrays"][index])
            ]
            for index, table in enumerate(declarations.tables)
        ]
        """For each table: its weights, then their scales or its optimizer's state."""
        self.optimizer = FusedOptimizer(core, declarations.tables, self.arrays)
        self.recorder = Recorder(self._update)
        self.steps = 0
        """The backward passes that all ranks have completed together."""
        self.intercept: Callable[[int, bool, object], _core.Request | None] | None = None
        """A pipeline's: it sees each look-up, and may have sent its ids ahead."""
        self._anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._profiling = False

    @property
    def core(self) -> _core.Engine:
        """The Rust engine, in step with PyTorch's thread count and profiler."""
        _core.Engine.set_threads(torch.get_num_threads())
        if torch._C._autograd._profiler_enabled() != self._profiling:
            self._profiling = not self._profiling
            self._core.set_observer(PhaseMarker() if self._profiling else None)
        return self._core

    def defer_updates(self, dense: Iterable[nn.Parameter]) -> None:
        handles = [table.handle for table in self.declarations.tables]
        self.optimizer._deferred = DeferredUpdate(
            self.control, self.cue, self.recorder, handles, dense
        )

    def weight_arrays(self, table: int) -> dict[str, TableArray]:
        """A table's arrays without optimizer state, by their keys in its state dict."""
        arrays = [array for array in self.arrays[table] if not array.is_state]
        return dict(zip(("weight", SCALE_KEY), arrays, strict=False))

    def plan(self) -> ShardingPlan:
        return ShardingPlan.from_json(self._core.plan())._placed(self.declarations.places)

    def look_up(
        self, collection: int, batch: object, training: bool
    ) -> tuple[_core.Call, list[torch.Tensor]]:
        """Collective. One output for a pooled collection, and one for each sequence feature."""
        syncs = self.recorder.begin_forward()
        mode, arrays, weights = self._arguments(collection, batch, training, syncs)
        prefetched = None if self.intercept is None else self.intercept(collection, training, batch)
        with self.cue("look_up", mode):
            call, buffers = self.core.forward(mode, arrays, prefetched)
        outputs = [to_tensor(memory, "float32", shape) for memory, shape in buffers]
        tables = (self.declarations.tables[i] for i in self.declarations.tables_of[collection])
        if self.declarations.for_inference:
            outputs = [untrainable(output) for output in outputs]
        elif torch.is_grad_enabled() and any(table.handle.requires_grad for table in tables):
            record = partial(self.recorder.record, syncs=syncs)
            outputs = RecordGradients.apply(self._anchor, outputs, call, record)
        if weights is not None:
            outputs = [WeightGradients.apply(outputs[0], weights, call)]
        if self.device.type != "cpu":
            outputs = [output.to(self.device) for output in outputs]
        return call, outputs

    def prefetch(self, collection: int, batch: object, training: bool) -> _core.Request | None:
        """Collective. Sends a later look-up's ids on their way."""
        mode, arrays, _ = self._arguments(collection, batch, training, self.recorder.syncs)
        with self.cue("prefetch", mode):
            return self.core.prefetch(mode, arrays)

    def _arguments(
        self, collection: int, batch: object, training: bool, syncs: bool
    ) -> "tuple[_Mode, _Batch | str, torch.Tensor | None]":
        weighted = self.declarations.collection_specs[collection]["weighted"]
        weights = learned_weights(batch, weighted)
        mode = (collection, training, torch.is_grad_enabled(), syncs, weights is not None)
        return mode, batch_arrays(batch, weighted, self.rank), weights

    def _update(self, recorded: list[Recorded]) -> None:
        arrays = attempt(
            lambda: [
                (call, [None if g is None else to_array(g, torch.float32) for g in gradients])
                for call, gradients in recorded
            ]
        )
        with self.cue("backward"):
            if self.optimizer._deferred is None:
                self.core.backward(arrays, self.optimizer.param_groups)
            else:
                self.optimizer._deferred.hold(arrays, self.optimizer.param_groups)
        self.steps += 1


def _shape(spec: dict[str, int]) -> tuple[int, int]:
    return spec["rows"], spec["columns"]
