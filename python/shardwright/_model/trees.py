"""Finds things inside the structures that users pass and return."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import TypeVar

import torch
from torch import nn

from shardwright._tensors.container import TensorContainer

T = TypeVar("T")
Path = tuple[object, ...]

# Not data, and the way to a great deal that is not this value's.
_OPAQUE = (torch.Tensor, nn.Module, type, ModuleType)
_MAX_DEPTH = 12


def find(value: object, wanted: type[T]) -> Iterator[tuple[Path, T]]:
    """Each `wanted` within tuples, lists, dicts, dataclasses and other objects, with its path."""
    return _find(value, wanted, (), set())


def _find(value: object, wanted: type[T], path: Path, seen: set[int]) -> Iterator[tuple[Path, T]]:
    if isinstance(value, wanted):
        yield path, value
    elif len(path) < _MAX_DEPTH and id(value) not in seen and not isinstance(value, _OPAQUE):
        seen.add(id(value))
        for step, child in _children(value):
            yield from _find(child, wanted, (*path, step), seen)


def _children(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, TensorContainer):
        return value._tensors().items()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return enumerate(value)
    if dataclasses.is_dataclass(value):
        return [
            (field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)
        ]
    return vars(value).items() if hasattr(value, "__dict__") else ()
