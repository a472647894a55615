"""Finds each of a module's tensors among the stored ones, and checks that it fits."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright._checkpoint.dense import stored_key
from shardwright._errors import CheckpointError
from shardwright._interop.weight_files import StoredTensor, WeightFiles
from shardwright._sharded.arrays import TableArray

# BERT's published weights still have these.
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}

Target = tuple[torch.Tensor, list[str]]
"""A tensor of a state dict, with all of its keys."""


@dataclass(frozen=True)
class Matches:
    pairs: list[tuple[torch.Tensor, StoredTensor]]
    missing_keys: list[str]
    unexpected_keys: list[str]


def match(module: nn.Module, targets: list[Target], files: WeightFiles) -> Matches:
    # A sharded model answers with its user's state dict, but has none of its attributes.
    model = module if hasattr(module, "base_model_prefix") else getattr(module, "module", module)
    declared_ties = getattr(model, "all_tied_weights_keys", None) or {}
    spell = _spelling(model, [key for _, keys in targets for key in keys], files)

    pairs, missing, used = [], [], set()
    for tensor, keys in targets:
        names = [spell(key) for key in keys]
        names += [name.replace(*change) for name in names for change in _OLD_NAMES.items()]
        # Sharding a tied weight often leaves two tensors, while the file has one.
        names += [files.aliases[name] for name in names if name in files.aliases]
        names += [spell(declared_ties[key]) for key in keys if key in declared_ties]
        if found := [name for name in names if name in files.tensors]:
            _check_fit(keys[0], tensor, files.tensors[found[0]])
            pairs.append((tensor, files.tensors[found[0]]))
            used.update(found)
        else:
            missing += keys
    return Matches(pairs, missing, sorted(files.tensors.keys() - used))


def targets_of(module: nn.Module) -> list[Target]:
    # First, since it makes FSDP put its shards back in place of gathered parameters.
    state = module.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
    targets: dict[int, Target] = {}
    for key, value in state.items():
        if key.rpartition(".")[2] == "_extra_state" or not isinstance(value, torch.Tensor):
            continue
        table = TableArray.behind(value)
        if table is None and id(value) not in own:
            raise CheckpointError(
                f'"{key}" in the state dict is not a parameter, a buffer or a table, so it cannot '
                "be filled in place. Use load_state_dict for this module."
            )
        targets.setdefault(id(table or value), (value, []))[1].append(stored_key(key))
    return list(targets.values())


def _spelling(model: object, keys: list[str], files: WeightFiles) -> Callable[[str], str]:
    """A Hugging Face model with a head loads a file of its base model, and the reverse."""
    spellings: list[Callable[[str], str]] = [str]
    if base := getattr(model, "base_model_prefix", None):
        spellings += [lambda key: key.removeprefix(f"{base}."), lambda key: f"{base}.{key}"]
    return max(spellings, key=lambda spell: sum(spell(key) in files.tensors for key in keys))


def _check_fit(key: str, tensor: torch.Tensor, stored: StoredTensor) -> None:
    if tuple(tensor.shape) != stored.shape:
        raise CheckpointError(
            f'{stored} has the shape {stored.shape}, but "{key}" has {tuple(tensor.shape)}.'
        )
    if not _converts(stored.dtype, tensor.dtype):
        raise CheckpointError(
            f'{stored} is {stored.dtype}, but "{key}" is {tensor.dtype}. A cast would give wrong '
            "values, as for quantized weights. Build the module with the file's type."
        )
    if isinstance(tensor, DTensor) and any(p.is_partial() for p in tensor.placements):
        raise CheckpointError(f'"{key}" has a Partial placement. Make it Replicate or Shard.')


def _converts(source: torch.dtype, target: torch.dtype) -> bool:
    """A float may lose digits, but an integer must not wrap around."""
    if _kind(source) != _kind(target):
        return False
    if source.is_floating_point or source.is_complex or torch.bool in (source, target):
        return True
    given, held = torch.iinfo(source), torch.iinfo(target)
    return held.min <= given.min and given.max <= held.max


def _kind(dtype: torch.dtype) -> object:
    """An 8-bit float means little without its scale, so each is a kind of its own."""
    if dtype.is_floating_point and dtype.itemsize == 1:
        return dtype
    return dtype.is_floating_point, dtype.is_complex
