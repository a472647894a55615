"""`shardwright export`: whole tables and the dense weights, as one plain safetensors file."""

from argparse import Namespace

from shardwright._cli.signals import ended_by_signals
from shardwright._core import Checkpoint


def run(arguments: Namespace) -> None:
    element_type = "float16" if arguments.quantize == "fp16" else arguments.quantize
    with ended_by_signals():
        file = Checkpoint(arguments.model).export(arguments.out, element_type)
    print(f"Wrote {file}: {file.stat().st_size:,} bytes.")
