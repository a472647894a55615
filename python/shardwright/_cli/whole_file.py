"""Reads a file that must fit in memory."""

from pathlib import Path

from shardwright._errors import ConfigError


def read_whole(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        # A pipe has no size until it has been read.
        if path.stat().st_size <= limit and len(content := file.read(limit + 1)) <= limit:
            return content
    raise ConfigError(f"{path} is past the limit of {limit >> 20} MiB. Is it the right file?")
