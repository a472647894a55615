"""Takes this process's files in a folder out of Linux's page cache."""

import ctypes
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)


def evict(folder: Path) -> None:
    """Only a page that is clean and not mapped can be dropped."""
    for start, length in _mappings(folder):
        _call("madvise", start, length, mmap.MADV_DONTNEED)
    for descriptor in _descriptors(folder):
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def resident_share(folder: Path) -> float:
    flags = []
    for start, length in _mappings(folder):
        flags.append(np.empty(length // mmap.PAGESIZE, np.uint8))
        _call("mincore", start, length, flags[-1].ctypes.data)
    return float((np.concatenate(flags) & 1).mean())


def _call(name: str, *arguments: int) -> None:
    if getattr(_libc, name)(*map(ctypes.c_size_t, arguments)):
        raise OSError(ctypes.get_errno(), f"{name} failed")


def _mappings(folder: Path) -> list[tuple[int, int]]:
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = (line.split()[0].split("-") for line in lines if f" {folder}/" in line)
    return [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in ranges]


def _descriptors(folder: Path) -> list[int]:
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().parent == folder:
                found.append(int(link.name))
    return found
