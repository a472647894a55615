"""Shardwright on one rank, with every table on one device other than `cpu`."""

import os
from typing import Any

import shardwright as sw
from benchmarks.systems import SSD_DIR
from benchmarks.systems.shardwright import Shardwright


class OnSsd(Shardwright):
    def options(self) -> dict[str, Any]:
        SSD_DIR.mkdir(exist_ok=True)
        return {
            "plan": dict.fromkeys(self.setup.names, sw.table_wise(0, "ssd")),
            "ssd_dir": SSD_DIR,
        }


class OnEmulatedCuda(Shardwright):
    def options(self) -> dict[str, Any]:
        os.environ["SHARDWRIGHT_EMULATE_CUDA"] = "1"
        return {"plan": dict.fromkeys(self.setup.names, sw.table_wise(0, "cuda"))}
