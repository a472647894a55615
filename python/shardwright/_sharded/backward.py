"""Makes one optimizer step of each backward pass, however many look-ups it covers.

Autograd nodes only record gradients. One callback, at the end of the outermost pass, hands them
all to the engine. Every rank runs it, with or without gradients, so none is left waiting.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from shardwright import _core
from shardwright._errors import BatchError, ShardwrightError
from shardwright._sharded.buffers import to_array, to_tensor

Recorded = tuple[_core.Call, Sequence[torch.Tensor | None]]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class _Pass:
    """Autograd owns it, so what a pass recorded dies with it if that pass raises."""

    def __init__(self, recorder: "Recorder", syncs: bool) -> None:
        self.recorded: list[Recorded] = []
        self.syncs = syncs
        self._recorder = recorder

    def __call__(self) -> None:
        self._recorder._finish(self)


class Recorder:
    def __init__(self, update: Callable[[list[Recorded]], None]) -> None:
        self.syncs = True
        """False under `no_sync()`."""
        self.abandoned: ShardwrightError | None = None
        """Why a pass ended before DDP's part of it did, after which DDP cannot go on."""
        self._update = weakref.WeakMethod(update)  # Tiles should not wait for the cycle collector.
        self._held: list[Recorded] = []
        self._pass: Callable[[], _Pass | None] = lambda: None

    def begin_forward(self) -> bool:
        """Whether this forward's backward pass ends in a step."""
        if not in_backward():
            self._pass = lambda: None
        # Activation checkpointing repeats a forward within the pass, which has already decided.
        running = self._pass()
        return self.syncs if running is None else running.syncs

    def watch(self, outputs: Iterable[torch.Tensor], syncs: bool) -> None:
        """Starts the pass at the model's outputs, before any nested one of checkpointing's."""
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(lambda _: self.start_pass(syncs))

    def start_pass(self, syncs: bool) -> None:
        # False where only chosen inputs get gradients, as in torch.autograd.grad.
        if torch.autograd._is_checkpoint_valid():
            self._arm(syncs)

    def drop_held(self) -> None:
        self._held = []

    def record(self, recorded: Recorded, syncs: bool) -> None:
        self._arm(syncs).recorded.append(recorded)

    def _arm(self, syncs: bool) -> _Pass:
        running = self._pass()
        if running is None:
            running = _Pass(self, syncs)
            self._pass = weakref.ref(running)
            at_end_of_backward(running)
        running.syncs |= syncs
        return running

    def _finish(self, finished: _Pass) -> None:
        self._pass = lambda: None
        if not finished.syncs:
            # Copies, since the user may reuse a tensor that was passed to backward().
            self._held += [
                (call, [None if gradient is None else gradient.clone() for gradient in gradients])
                for call, gradients in finished.recorded
            ]
            return
        try:
            self.step(finished.recorded)
        except (BatchError, _core.ContactLost):
            raise
        except ShardwrightError as error:
            _raise_after_ddp(error)

    def step(self, recorded: list[Recorded]) -> None:
        """Collective. Hands over these gradients, and those held under `no_sync()`."""
        held, self._held = self._held, []
        update = self._update()
        if update is None:
            raise ShardwrightError("backward() was called after its sharded model was deleted.")
        try:
            update(held + recorded)
        except (BatchError, _core.ContactLost) as error:
            # Some rank is not in this pass, so DDP would wait for it in vain.
            self._held, self.abandoned = held, type(error)(*error.args)
            raise


def _raise_after_ddp(error: Exception) -> None:
    """DDP cannot take another step if its own callback is skipped."""

    def raise_it() -> None:
        raise error

    at_end_of_backward(raise_it)


def _call_of(context: Any) -> _core.Call:
    """Frees the call's ids with the graph, as saved tensors are freed."""
    call: _core.Call | None = context.call
    if call is None:
        raise RuntimeError(
            "Trying to backward through a sharded look-up a second time. Pass retain_graph=True."
        )
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        context.call = None
    return call


class RecordGradients(torch.autograd.Function):
    """Puts a look-up's outputs into the graph. `anchor` is any tensor that requires a gradient."""

    @staticmethod
    def forward(
        context: Any,
        anchor: torch.Tensor,
        outputs: list[torch.Tensor],
        call: _core.Call,
        record: Callable[[Recorded], None],
    ) -> tuple[torch.Tensor, ...]:
        context.set_materialize_grads(False)
        context.call, context.record = call, record
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        detached = [None if gradient is None else gradient.detach() for gradient in gradients]
        context.record((_call_of(context), detached))
        return None, None, None, None


class WeightGradients(torch.autograd.Function):
    """Gives per-id weights their gradients, from rows that the forward fetched for the purpose."""

    @staticmethod
    def forward(
        context: Any, pooled: torch.Tensor, weights: torch.Tensor, call: _core.Call
    ) -> torch.Tensor:
        context.mark_dirty(pooled)
        context.call, context.device = call, weights.device
        return pooled

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        slopes = _call_of(context).weight_gradients(to_array(gradient, torch.float32))
        return gradient, to_tensor(slopes, "float32").to(context.device), None
