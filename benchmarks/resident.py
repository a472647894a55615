"""This process's resident memory in MiB, from Linux, without mapped files such as libraries."""

import gc
from pathlib import Path


def now() -> float:
    return _without_files("VmRSS")


def peak() -> float:
    return _without_files("VmHWM")


def restart_peak() -> float:
    """Forgets the peak so far, and returns the memory in use."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return now()


def _without_files(field: str) -> float:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    kib = {words[0].rstrip(":"): int(words[1]) for words in lines if words[-1] == "kB"}
    return (kib[field] - kib["RssFile"]) / 1024
