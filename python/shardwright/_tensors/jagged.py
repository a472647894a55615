"""Bags of unequal lengths, stored end to end."""

from collections.abc import Sequence
from typing import Self

import torch

from shardwright._errors import BatchError
from shardwright._tensors.container import Device, TensorContainer


class Bags(TensorContainer):
    """Values, optional weights, and where each bag ends: as lengths, as offsets, or as both.

    The `*_or_none` accessors return what the constructor was given, never something derived.
    """

    _tensor_names = ("values", "weights", "lengths", "offsets")

    def __init__(
        self,
        values: torch.Tensor,
        weights: torch.Tensor | None = None,
        lengths: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
    ) -> None:
        # No checks: a rank that raised here would leave the others waiting in forward.
        self._values = values
        self._weights = weights
        self._lengths = lengths
        self._offsets = offsets

    def weights(self) -> torch.Tensor:
        if self._weights is None:
            raise BatchError(f"this {type(self).__name__} has no weights. Use weights_or_none().")
        return self._weights

    def weights_or_none(self) -> torch.Tensor | None:
        return self._weights

    def lengths(self) -> torch.Tensor:
        """The number of values in each bag."""
        if self._lengths is not None:
            return self._lengths
        if self._offsets is None:
            raise BatchError(
                f"this {type(self).__name__} has neither lengths nor offsets. Pass one of them."
            )
        return self._offsets.diff()

    def lengths_or_none(self) -> torch.Tensor | None:
        return self._lengths

    def offsets(self) -> torch.Tensor:
        """Where each bag starts, and then where the last one ends."""
        if self._offsets is not None:
            return self._offsets
        lengths = self.lengths()
        return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])

    def offsets_or_none(self) -> torch.Tensor | None:
        return self._offsets


class JaggedTensor(Bags):
    """Bags of unequal lengths: bag `i` is `values[offsets[i]:offsets[i + 1]]`."""

    @classmethod
    def empty(
        cls,
        is_weighted: bool = False,
        device: Device | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> Self:
        """No bags."""
        return cls(
            torch.empty(0, dtype=values_dtype, device=device),
            torch.empty(0, dtype=weights_dtype, device=device) if is_weighted else None,
            torch.empty(0, dtype=lengths_dtype, device=device),
        )

    @classmethod
    def from_dense(
        cls, values: Sequence[torch.Tensor], weights: Sequence[torch.Tensor] | None = None
    ) -> Self:
        """One bag for each tensor."""
        joined = torch.cat(list(values))
        lengths = torch.tensor(
            [len(bag) for bag in values], dtype=torch.int32, device=joined.device
        )
        return cls(joined, None if weights is None else torch.cat(list(weights)), lengths)

    @classmethod
    def from_dense_lengths(
        cls, values: torch.Tensor, lengths: torch.Tensor, weights: torch.Tensor | None = None
    ) -> Self:
        """Bag `i` is `values[i, :lengths[i]]`."""
        kept = torch.arange(values.shape[1], device=values.device) < lengths.unsqueeze(1)
        return cls(values[kept], None if weights is None else weights[kept], lengths)

    def to_dense(self) -> list[torch.Tensor]:
        """One tensor for each bag."""
        return list(self._values.split(self.lengths().tolist()))

    def to_dense_weights(self) -> list[torch.Tensor] | None:
        return None if self._weights is None else list(self._weights.split(self.lengths().tolist()))

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> torch.Tensor:
        """A row for each bag, cut or padded to `desired_length` (default: the longest bag's)."""
        return self._pad(self._values, desired_length, padding_value)

    def to_padded_dense_weights(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> torch.Tensor | None:
        if self._weights is None:
            return None
        return self._pad(self._weights, desired_length, padding_value)

    def _pad(self, flat: torch.Tensor, length: int | None, padding: float) -> torch.Tensor:
        lengths = self.lengths()
        if length is None:
            length = int(lengths.max()) if len(lengths) else 0
        places = torch.arange(length, device=flat.device)
        filled = places < lengths.unsqueeze(1)
        sources = self.offsets()[:-1].unsqueeze(1) + places
        padded = flat.new_full((len(lengths), length, *flat.shape[1:]), padding)
        padded[filled] = flat[sources[filled]]
        return padded
