"""Reads the files of `train` and `predict` as the flags that the two share say."""

from argparse import Namespace
from collections.abc import Collection

from shardwright._cli.data.dialect import TextFlags
from shardwright._cli.data.notation import Notation
from shardwright._cli.data.reading import read_sheet
from shardwright._cli.data.sheet import Sheet


def read_files(arguments: Namespace, expected_names: Collection[str]) -> Sheet:
    flags = TextFlags(
        arguments.encoding, arguments.separator, arguments.skip_lines, arguments.header
    )
    return read_sheet(arguments.files, flags, expected_names)


def notation_flags(arguments: Namespace) -> Notation:
    return Notation({"point": ".", "comma": ","}.get(arguments.decimal), arguments.date_order)
