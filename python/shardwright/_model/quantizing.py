"""`quantize`: a copy of a model, sharded or not, whose tables take fewer bits."""

import copy
import secrets
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from shardwright import _core
from shardwright._errors import ConfigError, PlanError, ShardwrightError, attempt
from shardwright._model import trees
from shardwright._model.parallel import DistributedModelParallel, uncompiled
from shardwright._model.starting import Blueprint, start_engine
from shardwright._modules.base import _Collection
from shardwright._modules.configs import DataType, TableConfig, element_type
from shardwright._modules.quantized import QuantizedTable
from shardwright._sharded.buffers import to_array
from shardwright._sharded.collections import ShardedCollection
from shardwright._sharded.declarations import Declarations

Model = TypeVar("Model", bound=nn.Module)
Name = Literal["int8", "int4", "fp16"]

_CHUNK_VALUES = 1 << 20


def quantize(model: Model, dtype: Name | Mapping[str, Name]) -> Model:
    """A copy of the model for inference, with its tables in `"int8"`, `"int4"` or `"fp16"`.

    `dtype` is one name for all tables, or a dict by table; a table left out keeps its type. The
    copy has a dense part of its own, is in eval mode, and cannot be trained. `model` is unchanged.

    For a `DistributedModelParallel` this is collective, and the copy has the same plan. The copy
    of an unsharded model can be sharded, and tables on `meta` stay there.
    """
    source = uncompiled(model)
    if not isinstance(source, nn.Module):
        raise ConfigError(f"the model is a {type(source).__name__}, not a torch.nn.Module.")
    # Or the copy's tensors could never be loaded into, nor used with gradients on.
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(source, DistributedModelParallel):
            return cast(Model, _quantize_sharded(source, dtype))
        return cast(Model, _quantize_unsharded(source, dtype))


def _quantize_unsharded(model: nn.Module, dtype: object) -> nn.Module:
    collections = {path: m for path, m in model.named_modules() if isinstance(m, _Collection)}
    if any(isinstance(module, ShardedCollection) for module in model.modules()):
        raise ConfigError("the module is sharded. Pass its DistributedModelParallel to quantize().")
    if not collections:
        raise ConfigError(
            "the model has no EmbeddingBagCollection or EmbeddingCollection of Shardwright's. "
            "Other kinds of table can be quantized once the model is sharded."
        )
    tables = [(module, config) for module in collections.values() for config in module._configs]
    data_types = _data_types(Declarations(collections, lambda path, weight: None), dtype)
    replaced: dict[int, Any] = {}
    for (module, config), data_type in zip(tables, data_types, strict=True):
        if data_type != config.data_type:
            new = replaced[id(config)] = copy.copy(config)
            new.data_type = data_type
            replaced[id(module._table(config))] = _converted(module, new)
    return _copy_for_inference(model, replaced)


def _quantize_sharded(model: DistributedModelParallel, dtype: object) -> DistributedModelParallel:
    source = model._engine

    def draw_up() -> Blueprint:
        declarations = source.declarations.quantized(_data_types(source.declarations, dtype))
        # The seed only tells this model from others, so PyTorch's generator is left alone.
        given = [True] * len(declarations.tables)
        return Blueprint(declarations, source.plan(), secrets.randbits(63), given)

    engine = start_engine(model._world, model._options, attempt(draw_up))
    engine.core.convert_from(source.core)

    tables = zip(source.declarations.tables, engine.declarations.tables, strict=True)
    replaced: dict[int, Any] = {id(old.config): new.config for old, new in tables}
    replaced[id(source)] = engine
    shared = (model._world, model._world.group, model._options, model._ddp_kwargs, *model._sharders)
    replaced |= {id(each): each for each in shared}
    replaced |= {id(each): None for each in (model._ddp, model._gradual_move, model._join)}
    copied = attempt(lambda: _copy_for_inference(model, replaced))
    problem = copied if isinstance(copied, str) else 0
    engine.core.agree("copying the dense part", problem, ShardwrightError)
    quantized = cast(DistributedModelParallel, copied)
    quantized._ddp_may_block = False
    return quantized


def _data_types(declarations: Declarations, dtype: object) -> list[DataType]:
    def named(name: object) -> DataType:
        if not isinstance(name, str) or name not in ("int8", "int4", "fp16"):
            raise PlanError(f'dtype={name!r} must be "int8", "int4" or "fp16", or a dict of them.')
        return DataType(name.upper())

    if not isinstance(dtype, Mapping):
        return [named(dtype)] * len(declarations.tables)
    chosen = {declarations.find(key): named(name) for key, name in dtype.items()}
    return [chosen.get(i, table.config.data_type) for i, table in enumerate(declarations.tables)]


def _copy_for_inference(model: Model, replaced: dict[int, Any]) -> Model:
    """`replaced` has what takes the place of some objects, by their ids."""
    root = model.module if isinstance(model, DistributedModelParallel) else model
    held = [v for m in root.modules() for v in vars(m).values() if id(v) not in replaced]
    # Two things that modules often hold, and that deepcopy refuses.
    groups = {id(group): group for _, group in trees.find(held, dist.ProcessGroup)}
    results = {id(t): t.detach().clone() for _, t in trees.find(held, torch.Tensor) if t.grad_fn}
    copied = attempt(lambda: copy.deepcopy(model, groups | results | replaced))
    if isinstance(copied, str):
        raise ShardwrightError(f"copy.deepcopy could not copy the model's dense part: {copied}")
    for module in copied.modules():
        if isinstance(module, _Collection):
            module._for_inference = True
    return copied.requires_grad_(False).eval()


def _converted(module: _Collection[Any], config: TableConfig) -> nn.Module:
    """A whole table in the config's type, made a few rows at a time."""
    old, device = module._table(config), module._table_weight(config).device
    rows, columns = config.num_embeddings, config.embedding_dim
    name = element_type(config.data_type)
    host = device if device.type == "meta" else torch.device("cpu")
    if config.data_type is DataType.FP16:
        new = module._table_module(
            config, torch.empty(rows, columns, dtype=torch.half, device=host)
        )
    else:
        new = QuantizedTable(name, (rows, columns), host)
    if device.type == "meta":
        return new
    arrays, step = list(new.state_dict().values()), max(1, _CHUNK_VALUES // columns)
    for start in range(0, rows, step):
        ids = torch.arange(start, min(start + step, rows), device=device)
        values = old(ids) if isinstance(old, QuantizedTable) else module._table_weight(config)[ids]
        into = [array[start : start + step].numpy() for array in arrays]
        _core.encode_rows(
            name, to_array(values, torch.float32), len(ids), (config.name, start), into
        )
    return new.to(device)
