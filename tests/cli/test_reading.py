"""Files as people save them give the cells of the clean file."""

import bz2
import csv
import gzip
import io
import lzma
import os
import random
import re
import tarfile
import zipfile

import polars as pl
import pytest

from shardwright._cli.data import delimited
from shardwright._cli.data.dialect import TextFlags
from shardwright._cli.data.reading import read_sheet
from shardwright._cli.data.sources import zstd
from shardwright._errors import ConfigError

HEADER = "movie,tags,city,liked\n"
BODY = "0444778,a|b,Köln,1\n444778,,Oslo,0\n38,a,Oslo,0\n"
TEXT = HEADER + BODY
CSV = TEXT.encode()
NAMES = HEADER.strip().split(",")
ROWS = [[cell or None for cell in line.split(",")] for line in BODY.splitlines()]


@pytest.fixture
def read(tmp_path):
    def read(content, expected=(), **flags):
        path = tmp_path / "no [pattern]*"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return contents(read_sheet([path], TextFlags(**flags), expected))

    return read


def contents(sheet):
    columns = [[cell for piece in sheet.column(name) for cell in piece] for name in sheet.names]
    return sheet.names, [list(row) for row in zip(*columns, strict=True)]


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in members:
            archive.writestr(name, CSV)
    return content.getvalue()


def tarred():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("a.csv")
        member.size = len(CSV) * 1000
        archive.addfile(member, io.BytesIO(CSV * 1000))
    return content.getvalue()


def parquet(rows=ROWS, names=NAMES):
    pl.DataFrame(rows, names, orient="row").write_parquet(content := io.BytesIO())
    return content.getvalue()


FORMS = {
    "plain": CSV,
    "gzip": gzip.compress(CSV),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zstd": zstd.compress(CSV),
    "zip": zipped(["a.csv", "__MACOSX/._a.csv", "README"]),
    "parquet": parquet(),
    "gzipped parquet": gzip.compress(parquet()),
    "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": TEXT.replace("\n", "\r"),
    "latin-1": TEXT.encode("latin-1"),
    "utf-16": TEXT.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "tabs and quotes": "\n".join('"' + row.replace(",", '"\t"') + '"' for row in TEXT.splitlines()),
    "double colons": TEXT.replace(",", "::"),
    "spaces": TEXT.replace(",", " , "),
    "blank rows": "\n" + TEXT.replace("\n", "\n \n,,,\n"),
    "quotes": "\n".join('"' + line.replace(",", '", "') + '"' for line in TEXT.splitlines()),
    "title": "Films that people liked, 2024\n\n" + TEXT,
    "padded title": "Films,,,\nExported,2024-01-01,,\n,,,\n" + TEXT,
    "line for excel": "sep=;\n" + TEXT.replace(",", ";"),
    "total": TEXT + "Total,,,1\n",
    "fence": f"```csv\n{TEXT}```\n",
    "joined files": (HEADER + BODY.replace("\n", "\n\ufeff" + HEADER, 1)),
    "separators after the rows": HEADER + BODY.replace("\n", ",\n"),
}


@pytest.mark.parametrize("expected", [[], ["liked"]], ids=["unaided", "by a name"])
@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_forms_give_the_same_cells(read, content, expected):
    assert read(content, expected) == (NAMES, ROWS)


@pytest.mark.parametrize("separator", [",", ";", "\t", "::"])
@pytest.mark.parametrize("title", ["", "Ratings\n"])
def test_no_header(read, separator, title):
    names = [f"column {number}" for number in (1, 2, 3, 4)]
    # Neither a rule that spells an id, nor a name that a later row has, makes a header of a row.
    assert read(title + BODY.replace(",", separator), ["3>=8", "3", "oslo"]) == (names, ROWS)


@pytest.mark.parametrize(
    ("text", "flags", "first_row"),
    [
        ("u1,i1,yes\nu2,i2,no\n", {}, ["u1", "i1", "yes"]),
        ("user,2019,y\nu1,5,1\nu2,6,0\n", {}, ["u1", "5", "1"]),
        ("0,1,2\n7,8,1\n9,8,0\n", {}, ["7", "8", "1"]),
        ("1,5;2,5;1\n3,5;4,5;0\n", {}, ["1,5", "2,5", "1"]),
        ("u1 i1 1\nu2  i2 0\n", {}, ["u1", "i1", "1"]),
        ("u1,i1,,,\n" + "u2,i2,a,b,0\n" * 3, {}, ["u1", "i1", None, None, None]),
        ("Ratings,,\n" + "u2,i2,0\n" * 3, {}, ["u2", "i2", "0"]),
        ("user,event\n" + "u1,saw\nu2,bought\n" * 5, {}, ["u1", "saw"]),
        ('a::b\n"x::y"::1\n', {}, ["x::y", "1"]),
        ('a\tb\n"x\ty"\t1\n', {}, ["x\ty", "1"]),
        ('a\tb\n1\t"x\ny"\n', {}, ["1", "x\ny"]),
        ("a,b,c\n1\n2\n", {"expected": ["a"]}, ["1", None, None]),
        ("tags\na|b\nc|d\n", {"expected": ["tags"]}, ["a|b"]),
        ('a,b\n5" disk,1\n3" disk,0\n', {}, ['5" disk', "1"]),
        ("^a$,*\n1,2\n", {}, ["1", "2"]),
        ("7,8\n1,2\n", {"header": True}, ["1", "2"]),
        ("a,b\n1,2\n", {"header": False}, ["a", "b"]),
        ("x,y\na,b\n1,2\n", {"skip_lines": 1}, ["1", "2"]),
        ("a~~b\n1~~2\n", {"separator": "~~"}, ["1", "2"]),
        ("a,b\nМосква,1\n".encode("cp1251"), {"encoding": "cp1251"}, ["Москва", "1"]),  # noqa: RUF001
    ],
)
def test_the_first_row(read, text, flags, first_row):
    assert read(text, **flags)[1][0] == first_row


@pytest.mark.parametrize("separator", ["\t", "::", "\x01"])
def test_stray_quotes_swallow_no_cell_or_row(read, separator):
    rows = [['"Deep Dish', '"Deep Dish', "1"], ['"Al" Y', '"Hi', "0"], ["a", '12"', "1"]]
    rows += [["b", "c", "0"]]
    text = "\n".join(separator.join(row) for row in [["title", "original", "liked"], *rows])
    assert read(text, ["liked"])[1] == rows


def test_a_header_that_no_name_confirms_is_mentioned(tmp_path):
    for part in range(30):
        (tmp_path / f"{part}.csv").write_bytes(CSV)
    assert read_sheet([tmp_path], TextFlags(), ["liked"]).notes == []
    first, *_, last = read_sheet([tmp_path], TextFlags(), ["4"]).notes
    assert first.endswith("0.csv: the rows start at line 2, below its header.")
    assert last == "There are 20 more such notes."


@pytest.mark.parametrize("seed", range(4))
def test_chunks_may_end_anywhere(read, monkeypatch, seed):
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", 40 * (seed + 1))
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS_PER_COLUMN", 1)
    monkeypatch.setattr(delimited, "_LINES_TO_GUESS_FROM", 9)
    generator = random.Random(seed)

    def cell():
        return "x" + "".join(generator.choices('ab,"\né', [20, 20, 1, 1, 1, 1], k=4)) + "x"

    rows = [[cell() for _ in range(3)] for _ in range(150)]
    csv.writer(text := io.StringIO()).writerows([["p", "q", "r"], *rows])
    assert read(text.getvalue().encode("latin-1"), ["p"]) == (["p", "q", "r"], rows)
    line = text.getvalue().count("\n") + 1
    with pytest.raises(ConfigError, match=f"line {line} has more cells"):
        read(text.getvalue() + "1,2,3,4\n", ["p"])


def test_a_folder_is_its_files_in_order(tmp_path):
    first, second, third = BODY.splitlines()
    files = {
        "part-2.csv": (HEADER + first).encode(),
        "part-3.csv": b"",
        "part-9.parquet": parquet([ROWS[0][::-1]], [name.upper() for name in NAMES[::-1]]),
        "part-10.gz": gzip.compress(f"{second}\n{third}".replace(",", ";").encode()),
        "_SUCCESS": b"1",
        ".DS_Store": b"\0\0",
        "README.txt": b"Ratings",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert contents(read_sheet([tmp_path], TextFlags())) == (NAMES, [ROWS[0], *ROWS])
    (tmp_path / "part-11.csv").write_text(TEXT.replace("city", "town"))
    with pytest.raises(ConfigError, match=r"part-11\.csv: it lacks the first file's column 'city'"):
        read_sheet([tmp_path], TextFlags())


def test_no_file_of_a_folder_is_passed_over(tmp_path):
    for name in ("data/license_plates.csv", "data/LICENSE.txt", "elsewhere/a.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(CSV)
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    assert contents(read_sheet([tmp_path / "data"], TextFlags())) == (NAMES, ROWS * 2)
    (tmp_path / "data/gone.csv").symlink_to(tmp_path / "nowhere")
    with pytest.raises(ConfigError, match=r"gone\.csv: No such file"):
        read_sheet([tmp_path / "data"], TextFlags())
    with pytest.raises(ConfigError, match="too long"):
        read_sheet([tmp_path / ("x" * 300)], TextFlags())


@pytest.mark.parametrize("form", ["gzip", "parquet"])
def test_a_pipe(tmp_path, form):
    out, into = os.pipe()
    os.write(into, FORMS[form])
    os.close(into)
    (tmp_path / "pipe").symlink_to(f"/dev/fd/{out}")
    assert contents(read_sheet([tmp_path / "pipe"], TextFlags())) == (NAMES, ROWS)
    os.close(out)


REFUSED = {
    "it is empty": b"",
    "is empty": parquet([], []),
    "could be names or data. Pass --header or --no-header": b"u1,i1\nu2,i2\nu3,i3\n",
    "could be names or data": b"u1,i1\n",
    "tar archive": tarred(),
    "it is JSON": b'{"user": 1, "liked": 1}\n' * 3,
    "line 3 has more cells": b"a,b\n1,2\n1,2,3\n",
    "2 columns are called 'a'": b"a,a\n1,2\n",
    "quote that opens in line 2": b'a,b\n"1,2\n3,4\n',
    "quote that opens in line 3": b'a,b\n1,2\n"3,4\n"5,6\n',
    "Pass --separator": b"a;b,1\nc;d,0\n",
    "Pass --encoding": "a,b\nМосква,1\n".encode("cp1251"),  # noqa: RUF001
    "neither text nor Parquet": random.Random(0).randbytes(1000),
    "workbook": zipped(["[Content_Types].xml", "xl/workbook.xml"]),
    "holds 2 files": zipped(["train.csv", "test.csv"]),
    "10,001 columns, and the limit is 10,000": b"a" + b"," * 10_000 + b"\n1",
    "longer than the limit of 4,194,304": b"a" * 5_000_000,
    "a line is longer": b"a,b\n" + b"1,2\n" * 300 + b"a" * 5_000_000,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_unreadable_files_are_refused(read, cause):
    with pytest.raises(ConfigError, match=cause):
        read(REFUSED[cause])


def test_a_parquet_file_whose_counts_disagree_is_refused(read):
    """Polars panics at some of these."""
    content, refusals = parquet(ROWS * 20), []
    for count in re.finditer(rb"(?<=[\x15\x16])\x78", content):  # Each 60 in turn becomes 61.
        try:
            read(content[: count.start()] + b"\x7a" + content[count.end() :])
        except ConfigError as error:
            refusals.append(str(error))
    assert refusals
    assert all("damaged" in refusal for refusal in refusals)


@pytest.mark.parametrize("form", ["gzip", "bzip2", "xz", "zstd", "zip", "parquet"])
def test_a_file_that_was_cut_short_is_refused(read, form):
    with pytest.raises(ConfigError, match="cannot read"):
        read(FORMS[form][:-9])
