"""From the paths that a user gives to streams of bytes: folders, pipes and compression."""

import bz2
import gzip
import lzma
import re
import shutil
import stat
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

from shardwright._errors import ConfigError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, zstd.ZstdError)
# What Spark, archivers and people leave beside their data, and a checkpoint's files.
_NOT_DATA = re.compile(
    r"^([._]|~\$|(readme|licen[cs]e)([.-]|$))|\.(md|json|crc|safetensors)$", re.I
)
# Each of these would pass for separated text.
_NOT_TABLES = {
    rb".{257}ustar[\0 ]": "it is a tar archive. Unpack it, and give the files to read",
    rb'[\s\[]*\{\s*"[^"]*"\s*:': "it is JSON. Save it as CSV or Parquet",
}


def list_files(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for its files at any depth, with part-9 before part-10."""
    files = []
    for path in paths:
        try:
            found = list(_walk(path))
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename}: {error.strerror}.") from error
        if not found:
            raise ConfigError(f"the folder {path} has no data files.")
        files += sorted(found, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))
    return files


def _walk(path: Path) -> Iterator[Path]:
    """Not `rglob`, which passes over linked folders and those that it may not read."""
    if not stat.S_ISDIR(path.stat().st_mode):
        yield path
        return
    for entry in path.iterdir():
        if not _NOT_DATA.search(entry.name):
            yield from _walk(entry)


@contextmanager
def open_content(path: Path, on_bytes: Callable[[bytes], None]) -> Iterator[IO[bytes]]:
    """The file, decompressed and seekable. `on_bytes` is first shown all of it as it is stored."""
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        if not stream.seekable():
            stream = stack.enter_context(copy_on_disk(stream))
        while block := stream.read(1 << 20):
            on_bytes(block)
        stream.seek(0)
        start = peek(stream, 16)
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, start):
                stream = stack.enter_context(decompress(stream))
        start = peek(stream, 512)
        for magic, cause in _NOT_TABLES.items():
            if re.match(magic, start, re.DOTALL):
                raise OSError(cause)
        yield stream


@contextmanager
def copy_on_disk(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def peek(stream: IO[bytes], size: int) -> bytes:
    start = stream.read(size)
    stream.seek(0)
    return start


def _is_data(path: PurePath) -> bool:
    return not any(_NOT_DATA.search(part) for part in path.parts)


def _open_zip(stream: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(stream)
    names = [name for name in archive.namelist() if name[-1:] != "/" and _is_data(PurePath(name))]
    if {"[Content_Types].xml", "content.xml"} & set(names):
        raise OSError("it is a workbook. Save its sheet as CSV")
    if len(names) != 1:
        raise OSError(f"the archive holds {len(names)} files. Unpack it, and give those to read")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # It has a password, or an unknown compression.
        raise OSError(f"{error}. Unpack it first") from error


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY|\x17)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
    rb"PK\x03\x04": _open_zip,
}
