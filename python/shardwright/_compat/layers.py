"""`nn.Embedding` and `nn.EmbeddingBag`, each as a collection of one table."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from shardwright._checkpoint.dense import stored_key
from shardwright._compat.stand_in import StandIn
from shardwright._errors import BatchError, PlanError, attempt
from shardwright._modules.batches import check_offsets
from shardwright._modules.configs import DataType, EmbeddingBagConfig, EmbeddingConfig, PoolingType
from shardwright._sharded.collections import ShardedCollection, _Table, sharded_copy
from shardwright._tensors.keyed_jagged import KeyedJaggedTensor

Layer = nn.Embedding | nn.EmbeddingBag

_FEATURE = "input"
_DATA_TYPES = {torch.float32: DataType.FP32, torch.float16: DataType.FP16}
# Our generator is uniform. This gives it the variance of PyTorch's normal distribution.
_INITIAL_BOUND = math.sqrt(3)


def stand_in(layer: Layer, path: str) -> StandIn:
    # torch.compile puts its wrapper's name into the path.
    name = stored_key(path) or "weight"
    if (option := _unsupported_option(layer)) is not None:
        raise PlanError(
            f'{type(layer).__name__} "{name}" has {option}, which a sharded table cannot honour. '
            "Change that, or list the layer in its sharder's exclude."
        )
    rows, columns = layer.weight.shape
    common = rows, columns, name, _DATA_TYPES[layer.weight.dtype], [_FEATURE]
    bounds = _INITIAL_BOUND, -_INITIAL_BOUND
    if isinstance(layer, nn.Embedding):
        return StandIn(layer, [EmbeddingConfig(*common, *bounds)], {name: "weight"}, weighted=False)
    config = EmbeddingBagConfig(*common, *bounds, pooling=PoolingType[layer.mode.upper()])
    # Any call of a sum may bring weights.
    return StandIn(layer, [config], {name: "weight"}, weighted=layer.mode == "sum")


def _unsupported_option(layer: Layer) -> str | None:
    if type(layer._parameters.get("weight")) is not nn.Parameter:
        return "a weight that is computed, pruned or already distributed"
    if _would_skip_its_own_reset(layer):
        return "its own reset_parameters() and a weight on the meta device"
    if layer.max_norm is not None:
        return f"max_norm={layer.max_norm}"
    if layer.scale_grad_by_freq:
        return "scale_grad_by_freq=True"
    if isinstance(layer, nn.EmbeddingBag) and layer.mode not in ("sum", "mean"):
        return f'mode="{layer.mode}"'
    return None if layer.weight.dtype in _DATA_TYPES else f"dtype={layer.weight.dtype}"


def _would_skip_its_own_reset(layer: Layer) -> bool:
    """With other tensors on `meta` it is called for those, and raises if it sets the weight too."""
    usual = nn.Embedding.reset_parameters, nn.EmbeddingBag.reset_parameters
    on_meta = [tensor for tensor in (*layer.parameters(), *layer.buffers()) if tensor.is_meta]
    return type(layer).reset_parameters not in usual and layer.weight.is_meta and len(on_meta) == 1


def sharded(layer: Layer) -> nn.Module:
    pooled = isinstance(layer, nn.EmbeddingBag)
    return sharded_copy(layer, ShardedEmbeddingBag if pooled else ShardedEmbedding)


class _ShardedLayer(ShardedCollection):
    """Its table is not a child, so that the weight keeps its key."""

    padding_idx: int | None
    _held: _Table

    @property
    def weight(self) -> torch.Tensor:
        return self._held.weight

    def _table(self, config: object) -> nn.Module:
        return self._held

    def _weight_key(self, config: object) -> str:
        return "weight"

    def _drop_tables(self) -> None:
        self._dtype = self._parameters.pop("weight").dtype  # type: ignore[union-attr]

    def _hold_tables(self, tables: dict[str, _Table]) -> None:
        (vars(self)["_held"],) = tables.values()
        engine, padding = self._engine, self.padding_idx
        if engine is None or padding is None:
            return
        if not engine.given_weights[engine.declarations.tables_of[self._index][0]]:
            for first_row, _, tile in self._held.weight._shards:
                if 0 <= padding - first_row < len(tile):
                    tile[padding - first_row] = 0

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._held._save_to_state_dict(*arguments)
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        *leading, unexpected_keys, errors = arguments
        unused: list[list[str]] = [[], []]
        loaders: Any = super()._load_from_state_dict, self._held._load_from_state_dict
        for load, keys in zip(loaders, unused, strict=True):
            load(*leading, keys, errors)
        unexpected_keys += [key for key in unused[0] if key in unused[1]]

    def _is_bad(self, ids: torch.Tensor) -> torch.Tensor:
        rows: int = self._configs[0].num_embeddings
        return (ids < 0) | (ids.long() >= rows)

    def _is_padding(self, ids: torch.Tensor) -> torch.Tensor:
        """With on_bad_id="zero", a bad id reads row 0, and so is padding if that row is."""
        is_padding = ids.long() == cast(int, self.padding_idx)
        return is_padding | self._is_bad(ids) if self.padding_idx == 0 else is_padding

    def _rows(self, build_batch: Callable[[], KeyedJaggedTensor]) -> torch.Tensor:
        """What is wrong with the arguments goes through the engine, which tells every rank."""
        batch = attempt(build_batch)
        _, (rows,) = self._look_up(BatchError(batch) if isinstance(batch, str) else batch)
        return rows.to(self._dtype)  # type: ignore[no-any-return]


class ShardedEmbedding(_ShardedLayer, nn.Embedding):  # type: ignore[override]  # Its `weight` is a property.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        def batch() -> KeyedJaggedTensor:
            ids = _checked_integers("input", input).reshape(-1)
            return KeyedJaggedTensor(
                [_FEATURE], ids, lengths=torch.tensor([len(ids)], device="cpu")
            )

        rows = self._rows(batch)
        if len(rows) < input.numel():  # on_bad_id="skip" has dropped some, whose places stay.
            places = (~self._is_bad(input.reshape(-1))).nonzero()[:, 0].to(rows.device)
            rows = rows.new_zeros(input.numel(), rows.shape[1]).index_copy(0, places, rows)
        rows = rows.view(*input.shape, rows.shape[1])
        if self.padding_idx is None or not rows.requires_grad:
            return rows
        # The padding row is read like any other, but gets no gradient.
        is_padding = self._is_padding(input).to(rows.device).unsqueeze(-1)
        return torch.where(is_padding, rows.detach(), rows)


class ShardedEmbeddingBag(_ShardedLayer, nn.EmbeddingBag):  # type: ignore[override]
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows = self._rows(lambda: self._batch(input, offsets, per_sample_weights))
        has_spare_bag = self.padding_idx == 0 and self._is_bad(input).any()
        return rows[:-1] if has_spare_bag else rows

    def _batch(self, input: Any, offsets: Any, weights: Any) -> KeyedJaggedTensor:
        ids = _checked_integers("input", input).reshape(-1)
        edges = self._edges(input, offsets)
        if weights is None:
            weights = torch.ones(len(ids), device=ids.device) if self.mode == "sum" else None
        elif self.mode != "sum":
            raise BatchError(f'per_sample_weights need mode="sum", not "{self.mode}".')
        elif getattr(weights, "shape", None) != input.shape:
            raise BatchError(f"per_sample_weights must have the input's shape, {[*input.shape]}.")
        else:
            weights = weights.reshape(-1)
        if self.padding_idx is not None:
            kept, edges = self._without_padding(ids, edges)
            ids, weights = ids[kept], None if weights is None else weights[kept]
        return KeyedJaggedTensor([_FEATURE], ids, weights, offsets=edges)

    def _without_padding(
        self, ids: torch.Tensor, edges: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The places of the ids to look up, and the edges of their bags."""
        check_offsets(edges, len(ids))
        is_kept = ~self._is_padding(ids)
        kept, edges = is_kept.nonzero()[:, 0], nn.functional.pad(is_kept.cumsum(0), (1, 0))[edges]
        # Bad ids that count as padding go in a spare bag, for the engine to refuse or to count.
        if self.padding_idx == 0 and len(bad := self._is_bad(ids).nonzero()[:, 0]):
            kept = torch.cat([kept, bad])
            edges = nn.functional.pad(edges, (0, 1), value=len(kept))
        return kept, edges

    def _edges(self, input: torch.Tensor, offsets: object) -> torch.Tensor:
        """Where each bag starts, and where the last ends."""
        if input.ndim == 2 and offsets is None:
            return torch.arange(len(input) + 1, device=input.device) * input.shape[1]
        if input.ndim != 1 or offsets is None:
            given = "no offsets" if offsets is None else "offsets"
            raise BatchError(
                f"the input has the shape {[*input.shape]} and {given}. Pass a matrix alone, or a "
                "vector and offsets."
            )
        starts = _checked_integers("offsets", offsets)
        if starts.ndim != 1:
            raise BatchError(f"the offsets have the shape {[*starts.shape]}. Flatten them.")
        if self.include_last_offset:
            return starts
        return nn.functional.pad(starts, (0, 1), value=len(input))


def _checked_integers(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested:
        found = "nested tensor" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise BatchError(f"{name} is a {found}. Pass a plain tensor.")
    if tensor.dtype not in (torch.int32, torch.int64):
        raise BatchError(f"{name} is {tensor.dtype}. Pass int32 or int64.")
    return tensor
