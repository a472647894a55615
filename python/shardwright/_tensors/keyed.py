"""One dense tensor, cut into a named block for each key."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Self

import torch

from shardwright._tensors.container import TensorContainer, position_of


class KeyedTensor(TensorContainer):
    """Key `i` names the next `length_per_key[i]` entries of `values` along `key_dim`.

    `offset_per_key` and `index_per_key` are TorchRec's caches. They are derived here when needed.
    """

    _tensor_names = ("values",)
    _setting_names = ("keys", "length_per_key", "key_dim")

    def __init__(
        self,
        keys: list[str],
        length_per_key: list[int],
        values: torch.Tensor,
        key_dim: int = 1,
        offset_per_key: list[int] | None = None,
        index_per_key: dict[str, int] | None = None,
    ) -> None:
        self._keys = keys
        self._length_per_key = length_per_key
        self._values = values
        self._key_dim = key_dim
        self._offset_per_key = offset_per_key

    @classmethod
    def from_tensor_list(
        cls, keys: list[str], tensors: Sequence[torch.Tensor], key_dim: int = 1, cat_dim: int = 1
    ) -> Self:
        lengths = [tensor.shape[key_dim] for tensor in tensors]
        return cls(keys, lengths, torch.cat(list(tensors), dim=cat_dim), key_dim)

    def keys(self) -> list[str]:
        return self._keys

    def key_dim(self) -> int:
        return self._key_dim

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        if self._offset_per_key is None:
            self._offset_per_key = list(accumulate(self._length_per_key, initial=0))
        return self._offset_per_key

    def __getitem__(self, key: str) -> torch.Tensor:
        index = position_of(key, self._keys)
        start = self.offset_per_key()[index]
        return self._values.narrow(self._key_dim, start, self._length_per_key[index])

    def to_dict(self) -> dict[str, torch.Tensor]:
        blocks = self._values.split(self._length_per_key, dim=self._key_dim)
        return dict(zip(self._keys, blocks, strict=True))

    @staticmethod
    def regroup(
        keyed_tensors: Sequence["KeyedTensor"], groups: Sequence[Sequence[str]]
    ) -> list[torch.Tensor]:
        """For each group, its keys' blocks side by side, from whichever tensor has each."""
        blocks = {key: block for keyed in keyed_tensors for key, block in keyed.to_dict().items()}
        key_dim = keyed_tensors[0].key_dim()
        return [torch.cat([blocks[key] for key in group], dim=key_dim) for group in groups]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: Sequence["KeyedTensor"], groups: Sequence[Sequence[str]], keys: Sequence[str]
    ) -> dict[str, torch.Tensor]:
        """`regroup`, with a name from `keys` for each group."""
        return dict(zip(keys, KeyedTensor.regroup(keyed_tensors, groups), strict=True))
