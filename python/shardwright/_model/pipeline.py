"""A training loop that sends the next batch's ids on their way during this step."""

import dataclasses
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from typing import Any, NoReturn

import torch

from shardwright import _core
from shardwright._errors import BatchError, ConfigError
from shardwright._model import trees
from shardwright._model.parallel import DistributedModelParallel, sharded_model
from shardwright._tensors.keyed_jagged import AnyKeyedJaggedTensor


class _Upcoming:
    """A batch that has been read, or what reading it raised."""

    def __init__(self, iterator: Iterator[Any], device: torch.device) -> None:
        self.iterator, self._held_once = iterator, object()
        self.batch: Any = None
        self.drained = False
        self.error: Exception | None = None
        self.requests: defaultdict[int, deque[_core.Request | None]] = defaultdict(deque)
        """For each collection, in the order of its calls."""
        try:
            self.batch = _to_device(next(iterator), device)
        except StopIteration:
            self.drained = True
        except Exception as error:
            self.error = error

    def is_abandoned(self) -> bool:
        """Whether only this holds the iterator, and so keeps a loader's workers alive for nothing.

        Most built-in iterators take no weak reference.
        """
        return sys.getrefcount(self.iterator) <= sys.getrefcount(self._held_once)


class TrainPipelineSparseDist:
    """Trains a model whose forward takes a batch and returns `(loss, output)`.

    It learns which `KeyedJaggedTensor` of a batch goes to which collection by watching the step
    before. One that the model changes or builds on the way is simply not sent ahead.
    """

    def __init__(
        self,
        model: DistributedModelParallel,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device | str,
    ) -> None:
        self._model, self._call = sharded_model(model, "the pipeline", ConfigError), model
        self._optimizer, self._device = optimizer, torch.device(device)
        self._upcoming: dict[int, _Upcoming] = {}

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Collective. Takes a step on the next batch, or in eval mode only runs the forward.

        It returns the model's `output`, and raises `StopIteration` once the batches are used up.
        """
        current = self._upcoming.pop(id(dataloader_iter), None)
        # An iterator that ran out is asked again: a loader with persistent workers rewinds its own.
        if current is None or current.drained:
            current = _Upcoming(dataloader_iter, self._device)
        if current.drained or current.error is not None:
            self._stop(current)

        training = self._model.training
        if training and self._optimizer is not None:
            self._optimizer.zero_grad()
        with torch.set_grad_enabled(training and torch.is_grad_enabled()):
            result, look_ups = self._forward(current)
            self._read_ahead(current, look_ups)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ConfigError(f"the model returned a {type(result).__name__}, not (loss, output).")
        loss, output = result
        if training:
            loss.sum().backward()
            if self._optimizer is not None:
                self._optimizer.step()
            if self._model._engine.optimizer._deferred is not None:
                self._model.fused_optimizer.step()  # Does nothing if the optimizer included it.
        return output

    def _stop(self, current: _Upcoming) -> NoReturn:
        """A rank that still has a batch gets a `BatchError` that says why, rather than wait."""
        if self._model._join is not None:  # Leaving its block tells the others.
            raise current.error or StopIteration
        if current.error is None:
            self._model._engine.core.agree("the end of its batches", 0)
            raise StopIteration
        with suppress(BatchError):
            self._model._engine.core.agree(f"a data loader that raised {current.error!r}", 0)
        raise current.error

    def _forward(self, current: _Upcoming) -> tuple[Any, list[tuple[int, bool, object]]]:
        """The model's result, and the collection, mode and input of each look-up that it made."""
        look_ups: list[tuple[int, bool, object]] = []

        def intercept(collection: int, training: bool, ids: object) -> _core.Request | None:
            look_ups.append((collection, training, ids))
            requests = current.requests[collection]
            return requests.popleft() if requests else None

        engine = self._model._engine
        engine.intercept = intercept
        try:
            return self._call(current.batch), look_ups
        finally:
            engine.intercept = None

    def _read_ahead(self, current: _Upcoming, look_ups: list[tuple[int, bool, object]]) -> None:
        paths = {id(ids): path for path, ids in trees.find(current.batch, AnyKeyedJaggedTensor)}
        upcoming = _Upcoming(current.iterator, self._device)
        self._upcoming[id(current.iterator)] = upcoming
        self._upcoming = {key: u for key, u in self._upcoming.items() if not u.is_abandoned()}
        found: dict[object, object] = dict(trees.find(upcoming.batch, AnyKeyedJaggedTensor))
        # Even with nothing to send, since another rank may have something.
        for collection, training, ids in look_ups:
            next_ids = found.get(paths.get(id(ids)))
            request = self._model._engine.prefetch(collection, next_ids, training)
            upcoming.requests[collection].append(request)


def _to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if callable(getattr(value, "to", None)):
        # TorchRec's batches may insist on the second argument.
        insists = "non_blocking" in inspect.signature(value.to).parameters
        return value.to(device, non_blocking=False) if insists else value.to(device)
    if all(tensor.device == device for _, tensor in trees.find(value, torch.Tensor)):
        return value
    if isinstance(value, Mapping):
        return {key: _to_device(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_to_device(item, device) for item in value]
        return getattr(value, "_make", type(value))(items)
    moved = copy(value)
    for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
        object.__setattr__(moved, field.name, _to_device(getattr(value, field.name), device))
    return moved
