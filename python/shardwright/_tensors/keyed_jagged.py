"""A batch: a bag of ids for each feature and sample."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Self

import torch

from shardwright._errors import BatchError, ConfigError
from shardwright._tensors.container import Device, position_of
from shardwright._tensors.jagged import Bags, JaggedTensor

_ONE_STRIDE = (
    "a batch size for each key (stride_per_key_per_rank, unequal stride_per_key, "
    "inverse_indices) is not supported. Give every key one bag for each sample."
)


class KeyedJaggedTensor(Bags):
    """Bags in key-major order: `stride` bags of the first key, then of the second, and so on.

    The constructor checks no data; a collection's forward does, so that every rank raises together.
    The arguments from `stride_per_key` to `jt_dict` are TorchRec's caches. A look-up never trusts
    them, and they are derived when missing.
    """

    _setting_names = ("keys", "stride")

    def __init__(
        self,
        keys: list[str],
        values: torch.Tensor,
        weights: torch.Tensor | None = None,
        lengths: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Any = None,
        stride_per_key: list[int] | None = None,
        length_per_key: list[int] | None = None,
        lengths_offset_per_key: list[int] | None = None,
        offset_per_key: list[int] | None = None,
        index_per_key: dict[str, int] | None = None,
        jt_dict: dict[str, JaggedTensor] | None = None,
        inverse_indices: Any = None,
    ) -> None:
        uneven = stride_per_key is not None and len(set(stride_per_key)) > 1
        if uneven or stride_per_key_per_rank is not None or inverse_indices is not None:
            raise ConfigError(_ONE_STRIDE)
        super().__init__(values, weights, lengths, offsets)
        self._keys = keys
        self._stride = stride
        self._length_per_key = length_per_key
        self._offset_per_key = offset_per_key

    @classmethod
    def from_lengths_sync(
        cls,
        keys: list[str],
        values: torch.Tensor,
        lengths: torch.Tensor,
        weights: torch.Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Any = None,
        inverse_indices: Any = None,
    ) -> Self:
        return cls(
            keys,
            values,
            weights,
            lengths=lengths,
            stride=stride,
            stride_per_key_per_rank=stride_per_key_per_rank,
            inverse_indices=inverse_indices,
        )

    @classmethod
    def from_offsets_sync(
        cls,
        keys: list[str],
        values: torch.Tensor,
        offsets: torch.Tensor,
        weights: torch.Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Any = None,
        inverse_indices: Any = None,
    ) -> Self:
        return cls(
            keys,
            values,
            weights,
            offsets=offsets,
            stride=stride,
            stride_per_key_per_rank=stride_per_key_per_rank,
            inverse_indices=inverse_indices,
        )

    @classmethod
    def empty(
        cls,
        is_weighted: bool = False,
        device: Device | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> Self:
        """No keys and no samples."""
        bags = JaggedTensor.empty(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        return cls([], bags.values(), bags.weights_or_none(), bags.lengths())

    @classmethod
    def from_jt_dict(cls, jt_dict: Mapping[str, JaggedTensor]) -> Self:
        """A key for each entry. All must have as many bags, and all or none have weights."""
        strides = [len(bags.lengths()) for bags in jt_dict.values()]
        return cls._join(list(jt_dict), list(jt_dict.values()), strides)

    @classmethod
    def concat(cls, kjt_list: Sequence["KeyedJaggedTensor"]) -> Self:
        """The keys of several batches over the same samples, one after another."""
        parts = [part for part in kjt_list if part._keys]
        keys = [key for part in parts for key in part._keys]
        return cls._join(keys, parts, [part.stride() for part in parts for _ in part._keys])

    @classmethod
    def _join(cls, keys: list[str], parts: Sequence[Bags], strides: list[int]) -> Self:
        if not parts:
            return cls.empty()
        # The joined lengths would hide these two mistakes from forward, so they raise here.
        for key, stride in zip(keys, strides, strict=True):
            if stride != strides[0]:
                raise BatchError(
                    f'feature "{keys[0]}" has {strides[0]} bags, but "{key}" has {stride}. '
                    "Give every feature one bag for each sample."
                )
        weights = [part._weights for part in parts if part._weights is not None]
        if 0 < len(weights) < len(parts):
            raise BatchError(f"only some of {keys} have weights. Give weights to all or to none.")
        return cls(
            keys,
            torch.cat([part.values() for part in parts]),
            torch.cat(weights) if weights else None,
            torch.cat([part.lengths() for part in parts]),
            stride=strides[0],
        )

    def keys(self) -> list[str]:
        return self._keys

    def stride(self) -> int:
        """The number of samples."""
        if self._stride is not None:
            return self._stride
        return len(self.lengths()) // len(self._keys) if self._keys else 0

    def stride_per_key(self) -> list[int]:
        return [self.stride()] * len(self._keys)

    def variable_stride_per_key(self) -> bool:
        return False

    def index_per_key(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self._keys)}

    def length_per_key(self) -> list[int]:
        """The number of values of each key."""
        if self._length_per_key is None:
            lengths, keys, stride = self.lengths(), len(self._keys), self.stride()
            if len(lengths) != keys * stride:
                raise BatchError(
                    f"the batch has {len(lengths)} lengths, which is not {stride} for each of its "
                    f"{keys} keys. Give every key one bag for each sample."
                )
            self._length_per_key = lengths.reshape(keys, stride).sum(dim=1).tolist()
        return self._length_per_key

    def length_per_key_or_none(self) -> list[int] | None:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        """Where each key's values start, and then where the last key's end."""
        if self._offset_per_key is None:
            self._offset_per_key = list(accumulate(self.length_per_key(), initial=0))
        return self._offset_per_key

    def offset_per_key_or_none(self) -> list[int] | None:
        return self._offset_per_key

    def sync(self) -> Self:
        """Computes `length_per_key` and `offset_per_key` now, which waits for the device."""
        self.length_per_key()
        self.offset_per_key()
        return self

    def unsync(self) -> Self:
        self._length_per_key = self._offset_per_key = None
        return self

    def to(
        self, device: Device, non_blocking: bool = False, dtype: torch.dtype | None = None
    ) -> Self:
        """The batch on `device`. `dtype` applies to the weights."""
        moved = super().to(device, non_blocking)
        if dtype is not None and moved._weights is not None:
            moved._weights = moved._weights.to(dtype)
        moved._length_per_key, moved._offset_per_key = self._length_per_key, self._offset_per_key
        return moved

    def __getitem__(self, key: str) -> JaggedTensor:
        index = position_of(key, self._keys)
        return self._cut([index, index + 1])[0]

    def to_dict(self) -> dict[str, JaggedTensor]:
        return dict(zip(self._keys, self._cut(range(len(self._keys) + 1)), strict=True))

    def split(self, segments: Sequence[int]) -> list[Self]:
        """A batch of the first `segments[0]` keys, one of the next `segments[1]`, and so on."""
        if min(segments, default=0) < 0 or sum(segments) > len(self._keys):
            raise ConfigError(f"cannot split {len(self._keys)} keys into {list(segments)}.")
        edges, stride = list(accumulate(segments, initial=0)), self.stride()
        return [
            type(self)(
                self._keys[start:stop], bags._values, bags._weights, bags._lengths, stride=stride
            )
            for (start, stop), bags in zip(pairwise(edges), self._cut(edges), strict=True)
        ]

    def permute(self, indices: Sequence[int], indices_tensor: torch.Tensor | None = None) -> Self:
        """The keys at `indices`, which may repeat or omit some.

        `indices_tensor` is TorchRec's copy of `indices` on the device, and is not needed.
        """
        if not indices:
            return self.split([0])[0]
        bags = self._cut(range(len(self._keys) + 1))
        keys = [self._keys[index] for index in indices]
        return self._join(keys, [bags[index] for index in indices], [self.stride()] * len(keys))

    def _cut(self, edges: Sequence[int]) -> list[JaggedTensor]:
        """Views of the bags of the keys between each two neighbouring edges."""
        offsets, lengths, stride = self.offset_per_key(), self.lengths(), self.stride()
        if offsets[-1] != len(self._values):
            raise BatchError(
                f"the batch's bags hold {offsets[-1]} values, but it has {len(self._values)}. "
                "Make the lengths or offsets cover every value."
            )
        return [
            JaggedTensor(
                self._values[offsets[start] : offsets[stop]],
                None if self._weights is None else self._weights[offsets[start] : offsets[stop]],
                lengths[start * stride : stop * stride],
            )
            for start, stop in pairwise(edges)
        ]


class _ByAccessors(type):
    def __instancecheck__(cls, value: object) -> bool:
        return hasattr(type(value), "lengths_or_none") and hasattr(type(value), "stride_per_key")


if TYPE_CHECKING:
    AnyKeyedJaggedTensor = KeyedJaggedTensor
else:

    class AnyKeyedJaggedTensor(metaclass=_ByAccessors):
        """For `isinstance`: ours, or a batch with the same accessors, as TorchRec's is."""


def check_one_stride(batch: KeyedJaggedTensor) -> None:
    """Ours cannot be built otherwise."""
    if batch.variable_stride_per_key() or getattr(batch, "_inverse_indices", None) is not None:
        raise BatchError(_ONE_STRIDE)
