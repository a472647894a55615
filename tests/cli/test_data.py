"""Reading files and deciding about columns, in this process."""

import bz2
import gzip
import lzma
import math
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from shardwright._cli.data.columns import IdColumn, NumberColumn, TimeColumn, UnusedColumn
from shardwright._cli.data.examples import prepare_dataset
from shardwright._cli.data.guessing import guess_column
from shardwright._cli.data.reading import read_cells
from shardwright._errors import ConfigError

CSV = b"movie,tags,liked\n0444778,a|b,1\n444778,,0\n"
CELLS = {"movie": ["0444778", "444778"], "tags": ["a|b", None], "liked": ["1", "0"]}


def text(cells, name="x"):
    return pl.Series(name, [None if cell is None else str(cell) for cell in cells], pl.String)


def bags_of(column, cells):
    ids, offsets = column.encode(cells)
    return [[column.vocabulary[row] for row in bag] for bag in np.split(ids, offsets[1:-1])]


CSV_FORMS = {
    "plain": CSV,
    "gzip": gzip.compress(CSV),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "windows": b"\xef\xbb\xbf" + CSV.replace(b"\n", b"\r\n"),
    "old mac": CSV.replace(b"\n", b"\r"),
    "semicolons": CSV.replace(b",", b";"),
    "tabs": CSV.replace(b",", b"\t"),
    "spaces": CSV.replace(b",", b" , "),
    "blank rows": b"\n" + CSV.replace(b"\n", b"\n\n,,\n"),
    "quotes": b'"movie","tags","liked"\n"0444778","a|b","1"\n"444778","","0"',
}


@pytest.mark.parametrize("content", CSV_FORMS.values(), ids=CSV_FORMS)
def test_csv_forms_give_the_same_cells(tmp_path, content):
    path = tmp_path / "no [pattern]*"
    path.write_bytes(content)
    assert read_cells(path).to_dict(as_series=False) == CELLS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"a,b\n1,2,3\n", "more cells"),
        (b"a,a\n1,2\n", "2 columns are called 'a'"),
        (b"A title\na,b\n1,2\n", "first line"),
        (b"a,b\n\xe9,1\n", "UTF-8"),
        (gzip.compress(CSV)[:-9], "cannot read"),
        (b"PAR1 and then nothing", "cannot read"),
    ],
)
def test_unreadable_files_are_refused(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        read_cells(tmp_path / "file")


def test_parquet_types_give_the_examples_that_csv_gives(tmp_path):
    rows = range(40)
    frame = pl.DataFrame(
        {
            "user_id": [2**62 + row % 5 for row in rows],
            "city": pl.Series([["Oslo", "Lima", None][row % 3] for row in rows]).cast(
                pl.Categorical
            ),
            "tags": [["a", "b", "c"][: row % 4] for row in rows],
            "price": [None if row == 3 else row * 1.25 for row in rows],
            "seen": [datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=7 * row) for row in rows],
            "liked": [row % 2 == 0 for row in rows],
        }
    )
    frame.with_columns(vector=pl.concat_list("price"), point=pl.struct("price")).write_parquet(
        tmp_path / "parquet"
    )
    frame.with_columns(pl.col("tags").list.join("|")).write_csv(tmp_path / "csv")
    parquet, csv = (
        prepare_dataset(read_cells(tmp_path / name), "liked", [], 0.1)
        for name in ("parquet", "csv")
    )
    kinds = [column.describe()[0] for column in parquet.columns]
    assert kinds == ["id", "id", "list of ids", "number", "time", "unused", "unused"]
    assert len(parquet.columns[0].vocabulary) == 5
    np.testing.assert_equal(vars(parquet.examples), vars(csv.examples))


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("userId", [7, 9, 7], "id"),
        ("item", [7, 9, 7], "id"),
        ("paid", [7, 9, 7], "number"),
        ("x", ["007", "9", "007"], "id"),
        ("x", [10**19 + 1, 10**19, 10**19], "id"),
        ("x", [*range(300), *range(300)], "id"),
        ("year", [*range(1700, 2000), *range(1700, 2000)], "number"),
        ("x", ["red", "blue", "red"], "id"),
        ("x", ["Matrix, The", *["Alien"] * 9], "id"),
        ("x", ["a|b", "a", "b"], "list of ids"),
        ("x", ["a, b", "a", "b"], "list of ids"),
        ("x", ["[1, 2]", "[]", "[1]"], "list of ids"),
        ("x", [0.5, "NA", -1e9, None], "number"),
        ("x", [1362062307, 1362062624], "time"),
        ("x", [1362062307000, 1362062624000], "time"),
        ("x", ["2024-01-31", "2024/02/01 10:00"], "time"),
        ("x", ["a", "a", "a"], "unused"),
        ("x", [None, "NaN", None], "unused"),
        ("id", [1, 2, 3, 4], "unused"),
        ("x", ["a", "b", "c"], "unused"),
    ],
)
def test_kind_of_column(name, cells, kind):
    assert guess_column(text(cells, name)).describe()[0] == kind


def test_ids_keep_their_spelling_and_unseen_ones_are_left_out():
    column = guess_column(text(["0444778", "444778", "444778", "NA"], "movie_id"))
    later = text(["444778", "new", None, "0444778", "NA"])
    assert bags_of(column, later) == [["444778"], [], [], ["0444778"], ["NA"]]


@pytest.mark.parametrize(
    "cells", [["a|b", None, "b|new|a|"], ["['a', 'b']", "[]", '["b", "new", "a"]']]
)
def test_lists_are_split(cells):
    column = guess_column(text(cells[:2] * 2))
    assert bags_of(column, text(cells)) == [["a", "b"], [], ["b", "a"]]


def test_numbers_become_ranks_with_a_flag_for_missing_ones():
    column = guess_column(text([10, 20, 40, 1e300]))
    encoded = column.encode(text([10, 15, 40, "-inf", 1e301, None, "N/A"]))
    expected = [[-0.75, 0], [-0.5, 0], [0.25, 0], [-0.75, 0], [0.75, 0], [0, 1], [0, 1]]
    np.testing.assert_allclose(encoded, expected)


def test_a_time_is_the_same_however_it_is_written():
    six = datetime(2024, 1, 2, 6, tzinfo=UTC).timestamp()
    dates = guess_column(text(["2024-01-01", "2024-01-03"]))
    forms = ["2024-01-02 06:00", "2024-01-02T06:00:00Z", "2024-01-02 08:00:00.000+02:00"]
    millis = guess_column(text([int(dates.first * 1000), int(dates.last * 1000)]))
    encoded = np.vstack([dates.encode(text(forms)), millis.encode(text([int(six * 1000)]))])
    week = 2 * math.pi * 5.25 / 7  # Weeks count from Thursday, as 1970 began on one.
    expected = [0.25, 1, 0, math.sin(week), math.cos(week), 0]
    np.testing.assert_allclose(encoded, [expected] * 4, atol=1e-6)


def clicks(**columns):
    columns = {"user_id": [1, 2] * 10, "liked": [0, 1] * 10} | columns
    return pl.DataFrame([text(cells, name) for name, cells in columns.items()])


def test_held_out_rows_do_not_affect_the_fit():
    cells = clicks(
        user_id=[1, 2] * 9 + [3, 3],
        price=[1, 5] * 9 + [-100, 100],
        day=["2024-01-01", "2024-01-02"] * 9 + ["2030-01-01"] * 2,
        site=["a"] * 18 + ["b"] * 2,
    )
    dataset = prepare_dataset(cells, "liked", [], 0.1)
    assert dataset.training_rows == 18
    assert dataset.columns == [
        IdColumn("user_id", ["1", "2"], False, None),
        NumberColumn("price", [1, 5], [-0.5, 0.5]),
        TimeColumn("day", 1704067200, 1704153600, None),
        UnusedColumn("site", "constant"),
    ]


@pytest.mark.parametrize("pair", [("0.0", "1.0"), ("False", "TRUE"), ("no", "Yes")])
def test_label_spellings(pair):
    dataset = prepare_dataset(clicks(liked=pair * 10), "liked", [], 0.1)
    assert dataset.examples.labels.tolist() == [0, 1] * 10


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"liked": [0, 1] * 9 + [1, 5]}, "'liked' has '5' in data row 20"),
        ({"liked": [0, None] * 10}, "'liked' has an empty cell in data row 2"),
        ({"liked": [0] * 18 + [1, 1]}, "is 0 in all 18 training rows"),
        ({"price": [1.5, 2] * 9 + [3, "free"]}, "'price' has 'free' in data row 20"),
        ({"price": ["1,5", "2,25"] * 10}, "'price' has '1,5' in data row 1"),
        ({"price": ["999", "1,234"] * 10}, "'price' has '1,234' in data row 2"),
        ({"day": ["01/02/2024", "02/02/2024"] * 10}, "'day' has '01/02/2024' in data row 1"),
        ({"user_id": range(100, 140, 2)}, "no column holds ids"),
    ],
)
def test_bad_cells_are_named(columns, cause):
    with pytest.raises(ConfigError, match=cause):
        prepare_dataset(clicks(**columns), "liked", [], 0.1)
