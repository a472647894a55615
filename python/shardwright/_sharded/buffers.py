"""Tensors to the binding's buffers and back, without a copy if they are contiguous on the CPU."""

from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from shardwright._core import Memory


def to_array(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> NDArray[Any]:
    if dtype is not None and tensor.dtype != dtype:
        tensor = tensor.detach().to(dtype)
    return tensor.contiguous().numpy(force=True)


def to_tensor(memory: Memory, dtype: str, shape: tuple[int, ...] = (-1,)) -> torch.Tensor:
    """Shaped in NumPy, since autograd forbids changing a custom function's view in place."""
    return torch.from_numpy(np.frombuffer(cast(bytes, memory), dtype).reshape(shape))
