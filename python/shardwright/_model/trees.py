"""Finds things inside the structures that users pass and return."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from shardwright._tensors.container import TensorContainer

T = TypeVar("T")
Path = tuple[object, ...]

# Not data, and the way to a great deal that is not this value's.
_OPAQUE = (torch.Tensor, nn.Module, type, ModuleType)
_SCALARS = (str, int, float)
_MAX_DEPTH = 12


def find(value: object, wanted: type[T]) -> Iterator[tuple[Path, T]]:
    """Each `wanted` within tuples, lists, dicts, dataclasses and other objects, with its path."""
    return _find(value, wanted, (), set())


def replace(value: Any, new: Mapping[int, object], seen: set[int] | None = None) -> Any:
    """Swaps objects for `new[id(object)]` within lists and dicts, in place, and plain tuples."""
    seen = set() if seen is None else seen
    if type(value) is tuple:
        items = tuple(replace(item, new, seen) for item in value)
        return value if all(map(operator.is_, items, value)) else items
    if isinstance(value, list | dict) and id(value) not in seen:
        seen.add(id(value))
        for key, item in list(value.items()) if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, _SCALARS) and (other := replace(item, new, seen)) is not item:
                value[key] = other
    return new.get(id(value), value)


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
