"""A batch as arrays for the engine, which checks everything but their types."""

from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray

from shardwright._errors import BatchError, attempt
from shardwright._sharded.buffers import to_array
from shardwright._tensors.keyed_jagged import AnyKeyedJaggedTensor, check_one_stride

if TYPE_CHECKING:
    from shardwright._core import _Batch


def batch_arrays(batch: object, weighted: bool, rank: int) -> "_Batch | str":
    """The arrays, or what is wrong with the batch."""
    arrays = attempt(lambda: _arrays(batch, weighted))
    return f"the batch on rank {rank} is unusable: {arrays}" if isinstance(arrays, str) else arrays


def learned_weights(batch: object, weighted: bool) -> torch.Tensor | None:
    """The batch's per-id weights, if they need gradients."""
    if not (weighted and isinstance(batch, AnyKeyedJaggedTensor) and torch.is_grad_enabled()):
        return None
    weights = batch.weights_or_none()
    return weights if isinstance(weights, torch.Tensor) and weights.requires_grad else None


def _arrays(batch: object, weighted: bool) -> "_Batch":
    if isinstance(batch, BatchError):  # From a module that builds the batch out of its arguments.
        raise batch
    if not isinstance(batch, AnyKeyedJaggedTensor):
        raise BatchError(f"it is a {type(batch).__name__}. Pass a KeyedJaggedTensor.")
    check_one_stride(batch)
    lengths, offsets = batch.lengths_or_none(), batch.offsets_or_none()
    weights = batch.weights_or_none() if weighted else None
    return (
        batch.keys(),
        _vector("values", batch.values()),
        None if lengths is None else _vector("lengths", lengths),
        None if offsets is None else _vector("offsets", offsets),
        None if weights is None else _vector("weights", weights, floats=True),
        batch._stride,
    )


def _vector(name: str, tensor: object, floats: bool = False) -> NDArray[Any]:
    if not isinstance(tensor, torch.Tensor):
        raise BatchError(f"its {name} are a {type(tensor).__name__}. Pass a tensor.")
    if tensor.ndim != 1:
        raise BatchError(f"its {name} have the shape {tuple(tensor.shape)}. Flatten them.")
    if floats and tensor.is_floating_point():
        return to_array(tensor, torch.float32)
    if not floats and tensor.dtype in (torch.int32, torch.int64):
        return to_array(tensor)
    if not len(tensor):  # torch.tensor([]) is a float, and says nothing wrong.
        return to_array(tensor, torch.float32 if floats else torch.int64)
    wanted = "a floating-point tensor" if floats else "int32 or int64"
    raise BatchError(f"its {name} are {tensor.dtype}. Pass {wanted}.")
