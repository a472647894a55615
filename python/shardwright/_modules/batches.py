"""Checks a batch for an unsharded collection. PyTorch's operators would misread some bad ones."""

from collections import Counter

import torch

from shardwright._errors import BatchError
from shardwright._modules.configs import TableConfig
from shardwright._tensors.jagged import JaggedTensor
from shardwright._tensors.keyed_jagged import (
    AnyKeyedJaggedTensor,
    KeyedJaggedTensor,
    check_one_stride,
)


def checked_bags(
    batch: KeyedJaggedTensor, features: list[str], weighted: bool
) -> dict[str, JaggedTensor]:
    """The bags of each key, with weights only if `weighted`."""
    if not isinstance(batch, AnyKeyedJaggedTensor):
        raise BatchError(f"the batch is a {type(batch).__name__}. Pass a KeyedJaggedTensor.")
    check_one_stride(batch)
    keys, ids = batch.keys(), batch.values()
    _check_keys(keys, features)
    _check_integers("values", ids)
    lengths = _checked_lengths(batch)
    _check_stride(len(keys), len(lengths), batch._stride)
    weights = _checked_weights(batch) if weighted else None
    # A new batch, so that no cache that came with the given one is trusted.
    return KeyedJaggedTensor(keys, ids, weights, lengths).to_dict()


def check_ids(feature: str, ids: torch.Tensor, table: TableConfig) -> None:
    wide = ids.long()  # The row count may not fit the ids' type.
    outside = wide[(wide < 0) | (wide >= table.num_embeddings)]
    if len(outside):
        raise BatchError(
            f'feature "{feature}" has id {int(outside[0])}, but table "{table.name}" has rows '
            f"0..{table.num_embeddings - 1}. Map the ids into range."
        )


def _check_keys(keys: list[str], features: list[str]) -> None:
    counts = Counter(keys)
    for feature in features:
        if counts[feature] == 0:
            raise BatchError(
                f'feature "{feature}" is missing from the batch, whose keys are {keys}. '
                "Add it, with empty bags if it has no ids."
            )
        if counts[feature] > 1:
            raise BatchError(
                f'feature "{feature}" is in the batch {counts[feature]} times. Give it once.'
            )


def _check_integers(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise BatchError(f"the batch's {name} are a {type(tensor).__name__}. Pass a tensor.")
    if tensor.dtype not in (torch.int32, torch.int64):
        raise BatchError(f"the batch's {name} are {tensor.dtype}. Pass int32 or int64.")
    if tensor.ndim != 1:
        raise BatchError(f"the batch's {name} have the shape {tuple(tensor.shape)}. Flatten them.")


def _checked_lengths(batch: KeyedJaggedTensor) -> torch.Tensor:
    count, given, offsets = len(batch.values()), batch.lengths_or_none(), batch.offsets_or_none()
    if given is not None:
        _check_integers("lengths", given)
    if offsets is not None:
        _check_integers("offsets", offsets)
        check_offsets(offsets, count)
        if given is not None and not torch.equal(given.long(), offsets.long().diff()):
            raise BatchError("the batch's lengths disagree with its offsets. Pass one of them.")
    lengths = batch.lengths()
    # Bounding each length also keeps the sum from overflowing into the right answer.
    impossible = lengths[(lengths < 0) | (lengths.long() > count)]
    if len(impossible):
        raise BatchError(
            f"the batch's lengths include {int(impossible[0])}, but it has {count} ids. "
            "Make each length the number of ids in its bag."
        )
    if int(lengths.sum()) != count:
        raise BatchError(
            f"the batch's lengths add up to {int(lengths.sum())}, but it has {count} ids. "
            "Make each length the number of ids in its bag."
        )
    return lengths


def check_offsets(offsets: torch.Tensor, count: int) -> None:
    if len(offsets) == 0 or offsets[0] != 0:
        raise BatchError("the batch's offsets do not start at 0. Put a 0 before the first bag.")
    if offsets[-1] != count:
        raise BatchError(
            f"the batch's offsets end at {int(offsets[-1])}, but it has {count} ids. "
            "Make the last offset the number of ids."
        )
    if (offsets[1:] < offsets[:-1]).any():
        raise BatchError("the batch's offsets decrease. Make each at least the one before it.")


def _check_stride(keys: int, bags: int, stride: int | None) -> None:
    if bags % keys or (stride is not None and stride * keys != bags):
        given = "" if stride is None else f" and stride={stride}"
        raise BatchError(
            f"the batch has {keys} keys{given}, but {bags} lengths. "
            "Give every key one bag for each sample."
        )


def _checked_weights(batch: KeyedJaggedTensor) -> torch.Tensor:
    weights, count = batch.weights_or_none(), len(batch.values())
    if weights is None:
        raise BatchError(
            "the collection has is_weighted=True, but the batch has no weights. "
            "Pass a weight for each id."
        )
    if not isinstance(weights, torch.Tensor) or not weights.is_floating_point():
        found = weights.dtype if isinstance(weights, torch.Tensor) else type(weights).__name__
        raise BatchError(f"the batch's weights are {found}. Pass a floating-point tensor.")
    if weights.shape != (count,):
        raise BatchError(
            f"the batch's weights have the shape {tuple(weights.shape)}, but it has {count} ids. "
            "Pass a weight for each id."
        )
    return weights
