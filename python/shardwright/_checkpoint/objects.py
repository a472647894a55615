"""Python values as JSON and a list of tensors, and back, with no pickle."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwright._errors import CheckpointError

DTYPES: dict[str, torch.dtype] = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
"""By their names in safetensors."""
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def bytes_of(tensor: torch.Tensor) -> NDArray[Any]:
    """A view if the tensor is contiguous and on the CPU, and otherwise a copy."""
    plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()


class Encoder:
    """Collects named objects for the core, with the descriptions and the bytes of their tensors."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.specs: list[dict[str, Any]] = []
        self.arrays: list[NDArray[Any]] = []

    def add(self, name: str, value: object, *, keys_name_tensors: bool = False) -> None:
        """With `keys_name_tensors`, the tensors of a flat dict are stored under its keys."""
        first = len(self.specs)

        def encode(value: object, path: tuple[object, ...]) -> Any:
            if isinstance(value, np.generic):
                value = value.item()
            if isinstance(value, float) and not math.isfinite(value):
                return {"$float": repr(value)}
            if value is None or isinstance(value, int | float | str):
                return value
            if isinstance(value, list | tuple):
                items = [encode(item, (*path, index)) for index, item in enumerate(value)]
                return items if isinstance(value, list) else {"$tuple": items}
            if isinstance(value, Mapping):
                pairs = [[encode(k, path), encode(v, (*path, k))] for k, v in value.items()]
                if isinstance(value, Counter):  # MultiStepLR's milestones must stay one.
                    return {"$counter": pairs}
                plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
                return dict(pairs) if plain else {"$dict": pairs}
            where = name + "".join(f"[{step!r}]" for step in path)
            tensor = _storable(value, where)
            label = path[0] if keys_name_tensors and len(path) == 1 else where
            dtype, shape = _DTYPE_NAMES[tensor.dtype], list(tensor.shape)
            self.specs.append({"name": label, "dtype": dtype, "shape": shape})
            self.arrays.append(bytes_of(tensor))
            return {"$tensor": len(self.specs) - 1 - first}

        encoded = encode(value, ())
        self.objects[name] = {"value": encoded, "tensors": [s["name"] for s in self.specs[first:]]}


def _storable(value: object, where: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):
        raise CheckpointError(f"{where} is lazy, and has no values yet. Run the model once first.")
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        raise CheckpointError(
            f"{where} is a {type(value).__name__}, and a checkpoint holds no pickles. Give JSON "
            "values, tuples and plain tensors."
        )
    if value.dtype not in _DTYPE_NAMES or value.layout != torch.strided or value.is_meta:
        raise CheckpointError(
            f"{where} is a {value.layout} tensor of {value.dtype} on {value.device}, which "
            "safetensors cannot hold."
        )
    return value


def decode(text: str, tensors: Sequence[torch.Tensor]) -> Any:
    def untag(fields: dict[str, Any]) -> Any:
        match fields:
            case {"$float": name}:
                return float(name)
            case {"$tuple": items}:
                return tuple(items)
            case {"$dict": pairs}:
                return dict(pairs)
            case {"$counter": pairs}:
                return Counter(dict(pairs))
            case {"$tensor": index}:
                return tensors[index]
        return fields

    return json.loads(text, object_hook=untag)
