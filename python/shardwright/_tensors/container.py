"""What the jagged and keyed tensor types share: a few tensors that travel together."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import torch
from torch.utils import _pytree as pytree

Device = torch.device | str | int


class TensorContainer:
    """Moves, pins, prints and flattens the tensors that a subclass names.

    Each name below is an argument of the subclass's constructor, kept in the attribute `_<name>`.
    """

    _tensor_names: ClassVar[tuple[str, ...]]
    _setting_names: ClassVar[tuple[str, ...]] = ()
    _values: torch.Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        pytree.register_pytree_node(
            cls, cls._flatten, cls._unflatten, flatten_with_keys_fn=cls._flatten_with_keys
        )

    def values(self) -> torch.Tensor:
        return self._values

    def device(self) -> torch.device:
        return self._values.device

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(lambda tensor: tensor.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in self._tensors().values():
            if not tensor.is_cpu:
                tensor.record_stream(stream)

    def __repr__(self) -> str:
        arguments = (self._settings() | self._tensors()).items()
        shown = (f"{name}={value!r}" for name, value in arguments if value is not None)
        return f"{type(self).__name__}({', '.join(shown)})"

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors = {name: getattr(self, f"_{name}") for name in self._tensor_names}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in self._setting_names}

    def _map(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        tensors, context = self._flatten()
        return self._unflatten(map(convert, tensors), context)

    def _flatten(self) -> tuple[list[torch.Tensor], Any]:
        tensors = self._tensors()
        return list(tensors.values()), (list(tensors), self._settings())

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, torch.Tensor]], Any]:
        keyed = [(pytree.GetAttrKey(f"_{name}"), value) for name, value in self._tensors().items()]
        return keyed, self._flatten()[1]

    @classmethod
    def _unflatten(cls, tensors: Iterable[torch.Tensor], context: Any) -> Self:
        names, settings = context
        return cls(**settings, **dict(zip(names, tensors, strict=True)))


def position_of(key: str, keys: list[str]) -> int:
    if key not in keys:
        raise KeyError(f"there is no key {key!r}; the keys are {keys}")
    return keys.index(key)
