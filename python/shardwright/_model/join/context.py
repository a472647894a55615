"""Cues idle ranks while this one is busy, serves once it is idle, and leaves all ranks equal."""

import copyreg
import io
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import MappingProxyType
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright import _core
from shardwright._errors import ShardwrightError, attempt
from shardwright._model.dense import broadcast
from shardwright._model.join import catching_up
from shardwright._model.join.idle import IdleRank, forward_of_the_model
from shardwright._model.join.reductions import Reductions
from shardwright._model.world import World
from shardwright._sharded.engine import Engine
from shardwright._sharded.wire import group_for


class Join:
    def __init__(
        self,
        root: nn.Module,
        engine: Engine,
        world: World,
        ddp: DistributedDataParallel | None,
        stateful: Sequence[object],
    ) -> None:
        """Collective."""
        self._root, self._engine, self._world = root, engine, world

        def prepare() -> int:
            self._stateful = catching_up.unwrapped(stateful)
            self._reductions = None if ddp is None else Reductions(ddp, engine)
            return 0

        kinds = ", ".join(type(item).__name__ for item in stateful)
        engine.core.agree(f"the start of join({kinds})", attempt(prepare))

    @contextmanager
    def running(self, go_idle: Callable[[Reductions | None], IdleRank]) -> Iterator[None]:
        with ExitStack() as stack:
            self._engine.control.set_prompter(self._prompt)
            stack.callback(self._engine.control.set_prompter, None)
            if self._reductions is not None:
                stack.enter_context(self._reductions.watching())
            finder = catching_up.finding_forgotten(self._root.parameters(), self._stateful)
            forgotten = stack.enter_context(finder)

            def finish() -> None:
                served = self._engine.core.agree(_END, self._serve(go_idle(self._reductions)))
                if any(served):
                    self._catch_up(served.index(0), forgotten)

            try:
                yield
            except StopIteration:  # The end of this rank's batches.
                finish()
                raise
            except Exception as error:
                with suppress(ShardwrightError):
                    self._fail(error)
                raise
            finish()

    def before_forward(self) -> None:
        """Collective. DDP may start a forward with a collective, which idle ranks must make too."""
        if self._reductions is not None:
            with self._engine.cue("forward", torch.is_grad_enabled()):
                self._engine.core.agree(forward_of_the_model(torch.is_grad_enabled()), 0)
            self._reductions.before_forward()

    def _prompt(self) -> bytes:
        """Called from within the engine, and only if some rank is idle."""
        cue, settings, reduction = self._engine.cue.current, None, None
        if cue is not None and cue[0] in ("backward", "step"):
            settings = self._engine.optimizer._settings()
            reduction = self._reductions and self._reductions.under_way()
        if cue is None:
            return b""
        message = attempt(lambda: _pickled((*cue, settings, reduction)))
        return _pickled(("refuse", (message,), None, None)) if isinstance(message, str) else message

    def _serve(self, idle: IdleRank) -> int:
        """Returns how many calls it served."""
        count = 0
        while (cue := self._engine.control.await_cue()) is not None:
            count += 1
            # Every error is also the busy ranks', which may catch it and go on.
            with _unless_contact_is_lost():
                if not cue:
                    self._engine.core.agree("join(), with no batches left", 0)
                name, arguments, settings, idle.reduction = pickle.loads(cue)
                if settings is not None:
                    self._engine.optimizer._adopt(settings)
                getattr(idle, name)(*arguments)
        return count

    def _fail(self, error: Exception) -> None:
        """Has every other rank raise too, rather than wait for this one."""
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
        while self._engine.control.await_cue() is not None:
            with _unless_contact_is_lost():
                self._engine.core.agree(f"leaving join() with an error ({cause})", 0)
        self._engine.core.agree(_END, f"join() was left with an error ({cause}).")

    def _catch_up(self, source: int, forgotten: set[str]) -> None:
        """Collective. `source` was never idle."""
        engine, group = self._engine, cast(dist.ProcessGroup, self._world.group)
        broadcast(self._root.parameters(), group, source)

        def export() -> bytes:
            carried = self._reductions and self._reductions.carried()
            states = [catching_up.state_of(item) for item in self._stateful]
            return catching_up.to_bytes((engine.optimizer._settings(), carried, states, forgotten))

        def adopt() -> None:
            settings, carried, states, kinds = catching_up.from_bytes(box[0], engine.device)
            engine.optimizer._adopt(settings)
            if self._reductions is not None:
                self._reductions.follow_zeroing(carried)
            for item, state in zip(self._stateful, states, strict=True):
                catching_up.restore(item, state)
            forgotten.update(kinds)

        box: list[Any] = [attempt(export) if engine.rank == source else None]
        carrier = group_for(group, torch.device("cpu"))
        dist.broadcast_object_list(box, group=carrier, device=torch.device("cpu"), group_src=source)
        if engine.rank == source:
            problem = box[0] if isinstance(box[0], str) else None
        else:
            problem = None if isinstance(box[0], str) else attempt(adopt)
        engine.core.agree("catching up after join()", problem or 0)
        for kind in sorted(forgotten):
            warnings.warn(
                f"the dense part's {kind} missed steps on the ranks that ran out of batches, so "
                "more training would make the ranks differ. Pass it, as in "
                "model.join(optimizer, scheduler).",
                stacklevel=7,
            )


_END = "the end of join()"


def _pickled(value: object) -> bytes:
    pickler = pickle.Pickler(buffer := io.BytesIO())
    # `plan.plan` is a read-only view, which pickle refuses.
    views: dict[type, Any] = {MappingProxyType: lambda view: (dict, (dict(view),))}
    pickler.dispatch_table = {**copyreg.dispatch_table, **views}
    pickler.dump(value)
    return buffer.getvalue()


@contextmanager
def _unless_contact_is_lost() -> Iterator[None]:
    try:
        yield
    except _core.ContactLost:
        raise
    except ShardwrightError:
        pass
