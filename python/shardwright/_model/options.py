"""The arguments of `DistributedModelParallel` that bear on tables."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from shardwright._errors import ConfigError
from shardwright._sharded.sharders import Sharder
from shardwright._sharded.torch_store import pinned_down


@dataclass
class Options:
    """As the user gave them. They are checked later, where an error can reach every rank."""

    plan: Any
    sharders: list[Sharder]
    device: Any
    on_bad_id: Any
    wire_dtype: Any
    ssd_dir: Any

    def check(self) -> None:
        if self.on_bad_id not in ("raise", "skip", "zero"):
            raise ConfigError(f'on_bad_id={self.on_bad_id!r} must be "raise", "skip" or "zero".')
        if self.wire_dtype not in (torch.float32, torch.bfloat16):
            raise ConfigError(f"wire_dtype={self.wire_dtype!r} must be float32 or bfloat16.")
        if not isinstance(self.ssd_dir, str | os.PathLike | None) or self.ssd_dir == "":
            raise ConfigError(f"ssd_dir={self.ssd_dir!r} must be the path of a folder.")
        device = torch.device("cpu" if self.device is None else self.device)
        has_gpu = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
        if device.type != "cpu" and not has_gpu:
            raise ConfigError(f'the device is "{self.device}", which this rank does not have.')
        for sharder in self.sharders:
            if not isinstance(sharder, Sharder) or not hasattr(sharder, "module_type"):
                raise ConfigError(
                    f"{sharder!r} is not a ModuleSharder that has a module_type. "
                    "Import sharders from shardwright."
                )

    @cached_property
    def ssd_path(self) -> str | None:
        """Absolute, since files are made there later too, by a quantized copy as well."""
        return None if self.ssd_dir is None else os.path.abspath(os.fsdecode(self.ssd_dir))

    def torch_device(self) -> torch.device:
        return pinned_down(torch.device("cpu" if self.device is None else self.device))

    def tile_device(self) -> str:
        """For tiles that name none."""
        return self.torch_device().type
