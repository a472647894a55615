"""From bytes to text."""

import codecs
import io
import re
from typing import IO

from shardwright._cli.data.sources import peek

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OR_WESTERN = "shardwright-western"


def as_text(stream: IO[bytes], encoding: str | None) -> IO[str]:
    """Every kind of line end reads as a line feed."""
    encoding = encoding or _guess(peek(stream, 1 << 16))
    if encoding is None:
        return io.TextIOWrapper(stream, "utf-8", _OR_WESTERN)
    return io.TextIOWrapper(stream, encoding)


def _guess(start: bytes) -> str | None:
    """None for UTF-8 or Windows-1252, since the first byte that tells them apart may come late."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 + 10 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    if len(re.findall(rb"[\x00\x02-\x08\x0e-\x19]", start)) > len(start) / 20:
        raise OSError("it is neither text nor Parquet")
    # Western words have an accent here and there. Those of other scripts have no plain letters.
    if re.search("[\udc80-\udcff]{4}", start.decode("utf-8", "surrogateescape")):
        raise OSError("it is not UTF-8 or Latin-1. Pass --encoding, such as cp1251, gbk or cp932")
    return None


def _read_as_western(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_OR_WESTERN, _read_as_western)
