"""`open_tables`: look-ups on a saved model, with no process group."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwright import _core
from shardwright._errors import BatchError
from shardwright._modules.configs import DataType, PoolingType

Numbers = torch.Tensor | NDArray[Any] | Sequence[float]


@dataclass(frozen=True, eq=False)
class Table:
    """One mapped table. A look-up runs on the calling thread, and releases the GIL."""

    name: str
    num_embeddings: int
    embedding_dim: int
    data_type: DataType
    feature_names: list[str]
    pooling: PoolingType | None
    """How the model pooled it, or None for a sequence table."""
    _tables: _core.Tables = field(repr=False)
    _index: int = field(repr=False)

    def sequence(self, ids: Numbers) -> torch.Tensor:
        """A row for each id, in their order."""
        values = self._vector("ids", ids, np.int64)
        output = np.empty((len(values), self.embedding_dim), np.float32)
        self._tables.sequence(self._index, values, output)
        return torch.from_numpy(output)

    def pooled(
        self,
        ids: Numbers,
        lengths: Numbers,
        weights: Numbers | None = None,
        *,
        pooling: PoolingType | None = None,
    ) -> torch.Tensor:
        """A row for each bag, which takes as many of the next ids as its length says.

        `pooling` is by default the model's, or a sum. `weights` has a factor for each id.
        """
        if not isinstance(pooling, PoolingType | None):
            raise BatchError(f"pooling={pooling!r} must be PoolingType.SUM or PoolingType.MEAN.")
        values = self._vector("ids", ids, np.int64)
        sizes = self._vector("lengths", lengths, np.int64)
        # A negative length is huge without its sign.
        if len(sizes) and sizes.view(np.uint64).max() > len(values):
            odd = sizes[(sizes < 0) | (sizes > len(values))][0]
            raise self._refusal(f"the length {odd}, but {len(values)} ids")
        factors = None if weights is None else self._vector("weights", weights, np.float32)
        output = np.empty((len(sizes), self.embedding_dim), np.float32)
        mean = (pooling or self.pooling) is PoolingType.MEAN
        self._tables.pooled(self._index, (values, sizes.astype(np.uint32), factors), mean, output)
        return torch.from_numpy(output)

    def _vector(self, name: str, given: Numbers, dtype: type[np.generic]) -> NDArray[Any]:
        if isinstance(given, torch.Tensor):
            given = (given.float() if given.is_floating_point() else given).numpy(force=True)
        try:
            array = np.asarray(given)
        except ValueError as error:
            raise self._refusal(f"{name} that are no array: {str(error).rstrip('.')}") from None
        kinds, wanted = ("iu", "integers") if dtype is np.int64 else ("iuf", "numbers")
        if array.ndim != 1 or (len(array) and array.dtype.kind not in kinds):
            raise self._refusal(f"{name} of {array.dtype} {array.shape}, not a vector of {wanted}")
        return np.require(array, dtype, ["C", "A"])

    def _refusal(self, found: str) -> BatchError:
        return BatchError(f'a look-up in table "{self.name}" has {found}.')


class Tables(Mapping[str, Table]):
    """The tables of a checkpoint or an export, by their names in its plan."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._core = _core.Tables(path)
        self._tables: dict[str, Table] = {}
        for index, (name, *shape, element, features, mean) in enumerate(self._core.describe()):
            data_type = DataType(element.replace("float", "fp").upper())
            pooling = None if mean is None else PoolingType.MEAN if mean else PoolingType.SUM
            self._tables[name] = Table(
                name, shape[0], shape[1], data_type, features, pooling, self._core, index
            )

    def verify(self) -> None:
        """Reads every byte, and compares it with its checksum. Look-ups do not."""
        self._core.verify()

    def __getitem__(self, name: str) -> Table:
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        return f"Tables({list(self._tables)})"


def open_tables(path: str | os.PathLike[str]) -> Tables:
    """Maps the tables of a checkpoint or an export, whatever layout wrote it.

    It reads only headers, and needs no process group. Threads and forked children may share it.
    """
    return Tables(path)
