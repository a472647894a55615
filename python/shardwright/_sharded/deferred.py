"""`defer_update=True`: the engine holds the tables' gradients from `backward()` until `step()`.

A table's parameter in `fused_optimizer` gets a stand-in for a gradient: one number, its 2-norm.
Clipping and `GradScaler` multiply that like any other gradient, and find it if it is not finite.
The engine then multiplies the real gradient by as much.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from shardwright import _core
from shardwright._errors import attempt
from shardwright._sharded.backward import Recorder, at_end_of_backward, in_backward
from shardwright._sharded.cues import Cue

Norms = list[float | None]
"""For each table. `None` if it has no gradient."""


class DeferredUpdate:
    def __init__(
        self,
        control: _core.Control,
        cue: Cue,
        recorder: Recorder,
        handles: Sequence[nn.Parameter],
        dense: Iterable[nn.Parameter],
    ) -> None:
        self._control, self._cue, self._recorder = control, cue, recorder
        self._handles, self._dense = handles, list(dense)
        self.norms: Norms = [None] * len(handles)
        """Of the gradients that the engine holds, before whatever the user did to the stand-ins."""
        for handle in handles:
            handle.data = torch.zeros(1, dtype=torch.float32, device="cpu")

    def hold(self, recorded: Any, groups: list[dict[str, Any]]) -> None:
        """Collective. Adds a backward pass's gradients."""
        self._show(self._control.hold_gradients(recorded, groups, attempt(self._factors)))
        if in_backward():
            at_end_of_backward(self._share_overflow)  # After DDP has averaged the dense part's.

    def step(self, groups: list[dict[str, Any]]) -> None:
        """Collective, if any table has a gradient."""
        stand_ins = [value for value in self.stand_ins() if value is not None]
        if not all(map(math.isfinite, stand_ins)):
            warnings.warn("a gradient is not finite, so the tables skip this step.", stacklevel=4)
        elif stand_ins:
            with self._cue("step"):
                self._control.apply_held(groups, attempt(self._factors))
        self._clear()

    def zero_grad(self) -> None:
        self._recorder.drop_held()
        self._clear()

    def _clear(self) -> None:
        """The engine drops a gradient that has no factor. Stand-ins of others' making stay."""
        for handle, norm in zip(self._handles, self.norms, strict=True):
            if norm is not None:
                handle.grad = None
        self.norms = [None] * len(self._handles)

    def stand_ins(self) -> Norms:
        return [
            None if norm is None or handle.grad is None else handle.grad.item()
            for handle, norm in zip(self._handles, self.norms, strict=True)
        ]

    def adopt(self, norms: Norms, stand_ins: Norms) -> None:
        """Another rank's, which has scaled or zeroed its stand-ins while this one was idle."""
        self._show(stand_ins)
        self.norms = norms

    def _show(self, norms: Norms) -> None:
        values = torch.tensor([norm or 0.0 for norm in norms], dtype=torch.float32, device="cpu")
        for handle, norm, value in zip(self._handles, norms, values[:, None], strict=True):
            handle.grad = None if norm is None else value
        # Rounded as the stand-ins are, so that an untouched one gives a factor of exactly 1.
        self.norms = [None if n is None else v for n, v in zip(norms, values.tolist(), strict=True)]

    def _factors(self) -> list[float | None]:
        return list(map(_factor, self.norms, self.stand_ins()))

    def _share_overflow(self) -> None:
        """`GradScaler` judges each optimizer by its own gradients. This has all skip together."""
        norms = [norm for norm in self.norms if norm is not None]
        gradients = [p.grad for p in self._dense if p.grad is not None]
        dense = [g._values() if g.is_sparse else g for g in gradients]
        # A sum is one pass, and is finite unless a term is not or is near the largest float.
        total = sum(values.sum(dtype=torch.float32) for values in dense if not values.is_complex())
        if not all(map(math.isfinite, (*norms, total))):
            self._show([None if norm is None else math.nan for norm in self.norms])
            for values in dense:
                values.detach().fill_(math.nan)


def _factor(norm: float | None, stand_in: float | None) -> float | None:
    if norm is None or stand_in is None or (stand_in == 0 and norm != 0):
        return None
    factor = stand_in / norm if norm else 1.0
    return factor if math.isfinite(factor) else 1.0
