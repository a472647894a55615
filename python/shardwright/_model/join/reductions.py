"""An idle rank's part in DDP's collectives.

PyTorch's own `Join` expects one backward pass for each forward, makes its collectives in an order
that leaves no room for ours, and has an idle rank give zeros even if it has accumulated gradients.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shardwright._errors import ConfigError
from shardwright._sharded.engine import Engine

Carried = list[bool]
"""For each parameter, whether the busy ranks add to the last reduction's result, not to zero."""


class Reductions:
    def __init__(self, ddp: DistributedDataParallel, engine: Engine) -> None:
        self._ddp, self._engine = ddp, engine
        unusable = {
            "static_graph": ddp.static_graph,
            "forward_sync_buffers": ddp.modules_buffers and ddp.forward_sync_buffers,
            "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
            "mixed_precision": ddp.mixed_precision is not None,
            "skip_all_reduce_unused_params": ddp.skip_all_reduce_unused_params,
            "sparse gradients": any(ddp._build_params_for_reducer()[1]),
            "optimizers in backward": ddp._comm_hooks,
        }
        if found := [name for name, is_set in unusable.items() if is_set]:
            raise ConfigError(f"join() does not work with {found[0]} in the dense part's DDP.")
        # Those that trained when DDP was built, in its order.
        reduced = {p for b in ddp.reducer._get_zeros_like_grad_buckets() for p in b.parameters()}
        self._parameters = [p for p in ddp.module.parameters() if p in reduced]
        # The step in which a forward last asked DDP to reduce, and in which a gradient last came.
        self._asked_in: int | None = None
        self._gradient_in: int | None = None
        self._carried: Carried = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for parameter in self._parameters:
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(self._before_gradient))
            yield

    def before_forward(self) -> None:
        if torch.is_grad_enabled() and self._ddp.require_backward_grad_sync:
            self._asked_in = self._engine.steps

    def _before_gradient(self, _: torch.Tensor) -> None:
        if not self._has_own_gradients():
            self._carried, self._gradient_in = self.carried(), self._engine.steps
        # Our callback cues the idle ranks, so it must come before DDP's, which waits for them.
        self._engine.recorder.start_pass(self._asked_in == self._engine.steps)

    def _has_own_gradients(self) -> bool:
        """Whether any have come since the last reduction."""
        return self._gradient_in == self._engine.steps

    def carried(self) -> Carried:
        if self._has_own_gradients():
            return self._carried
        return [p.grad is not None and bool(p.grad.any()) for p in self._parameters]

    def under_way(self) -> Carried | None:
        """At the end of a busy rank's backward pass. `None` if DDP is not reducing in it."""
        reduces = self._has_own_gradients() and self._asked_in == self._engine.steps
        return self._carried if reduces else None

    def follow_forward(self) -> None:
        """DDP sorts its buckets once, in the first forward after a reduction."""
        self._ddp.reducer._rebuild_buckets()

    def follow_zeroing(self, carried: Carried) -> None:
        if not self._has_own_gradients():
            for parameter, kept in zip(self._parameters, carried, strict=True):
                parameter.grad = parameter.grad if kept else None

    @torch.no_grad()
    def follow_reduction(self) -> None:
        """Gives this rank's gradients, and keeps the average, as the busy ranks do."""
        reducer, group = self._ddp.reducer, self._ddp.process_group
        slots: dict[torch.Tensor, torch.Tensor] = {}
        works = []
        for bucket in reducer._get_zeros_like_grad_buckets():
            for parameter, slot in zip(bucket.parameters(), bucket.gradients(), strict=True):
                # A bucket has a gradient in the order of its parameter's memory.
                strides = torch.empty_like(parameter, device="meta").stride()
                slots[parameter] = slot.as_strided(parameter.shape, strides)
                if parameter.grad is not None:
                    slots[parameter].copy_(parameter.grad / group.size())
            works.append(reducer._run_comm_hook(bucket))
        used = [True] * len(self._parameters)
        if self._ddp.find_unused_parameters:
            counts = torch.zeros_like(reducer._get_local_used_map())
            counts += counts.new_tensor([p.grad is not None for p in self._parameters])
            dist.all_reduce(counts, group=group)
            used = counts.tolist()
        torch.futures.wait_all(works)
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if is_used:
                parameter.grad = slots[parameter]
        reducer._push_all_rebuilt_params()
