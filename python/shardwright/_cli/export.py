"""`shardwright export`: whole tables and the dense weights, as one plain safetensors file."""

from argparse import Namespace

from shardwright._core import Checkpoint


def run(arguments: Namespace) -> None:
    file = Checkpoint(arguments.model).export(arguments.out)
    print(f"Wrote {file}: {file.stat().st_size:,} bytes.")
