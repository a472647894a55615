"""Deciding about columns, in this process."""

import math
from collections import Counter
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from shardwright._cli.data import guessing, summaries
from shardwright._cli.data.columns import IdColumn, NumberColumn, TimeColumn, UnusedColumn
from shardwright._cli.data.dataset import ColumnFlags, prepare_dataset
from shardwright._cli.data.dialect import TextFlags
from shardwright._cli.data.notation import Notation
from shardwright._cli.data.reading import read_sheet
from shardwright._cli.data.sheet import Sheet
from shardwright._errors import ConfigError

UNKNOWN = Notation()


def text(cells, name="x"):
    return pl.Series(name, [None if cell is None else str(cell) for cell in cells], pl.String)


def guess_column(cells):
    return guessing.guess_column([cells[:2], cells[2:]], UNKNOWN)


def bags_of(column, cells):
    ids, lengths, _ = column.encode(cells)
    return [[column.vocabulary[r] for r in bag] for bag in np.split(ids, lengths.cumsum()[:-1])]


def all_examples(dataset):
    return dataset.examples.read(np.arange(len(dataset.examples)))


def prepare(columns=None, label="liked", chunk_rows=7, **flags):
    columns = {"user_id": [1, 2] * 10, "liked": [0, 1] * 10} | (columns or {})
    sheet = Sheet(list(columns))
    frame = pl.DataFrame([text(cells, name) for name, cells in columns.items()])
    for at, chunk in enumerate(frame.iter_slices(chunk_rows)):
        sheet.append(chunk, "clicks.csv", at * chunk_rows)
    return prepare_dataset(sheet, ColumnFlags(label, **flags), 0.1)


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
        prepare_dataset(read_sheet([tmp_path / name], TextFlags()), ColumnFlags("liked"), 0.1)
        for name in ("parquet", "csv")
    )
    kinds = [column.describe()[0] for column in parquet.schema.columns]
    assert kinds == ["id", "id", "list of ids", "number", "time", "unused", "unused"]
    assert len(parquet.schema.columns[0].vocabulary) == 5
    np.testing.assert_equal(vars(all_examples(parquet)), vars(all_examples(csv)))


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("userId", [7, 9, 7], "id"),
        ("item", [7, 9, 7], "id"),
        ("price_per_item", [7, 9, 7], "number"),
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
        ("day", [45292, 45300], "time"),
        ("salary", [45292, 45300], "number"),
        ("x", ["3 kg", "12.5 kg"], "number"),
        ("x", ["4G", "5G", "4G"], "id"),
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


@pytest.mark.parametrize("cells", [["a|b", None], ["['a', 'b']", "[]"]])
def test_a_list_from_parquet_may_come_as_text_later(cells):
    column = guess_column(pl.Series("x", [["a", "b"], ["a"], ["b"]]))
    assert bags_of(column, text(cells)) == [["a", "b"], []]


def test_numbers_become_ranks_with_a_flag_for_missing_ones():
    column = guess_column(text([10, 20, 40, 1e300]))
    encoded = column.encode(text([10, 15, 40, "-inf", 1e301, None, "#DIV/0!"]), UNKNOWN)
    expected = [[-0.75, 0], [-0.5, 0], [0.25, 0], [-0.75, 0], [0.75, 0], [0, 1], [0, 1]]
    np.testing.assert_allclose(encoded, expected)


def test_a_time_is_the_same_however_it_is_written():
    six = datetime(2024, 1, 2, 6, tzinfo=UTC).timestamp()
    dates = guess_column(text(["2024-01-01", "2024-01-03"]))
    forms = ["2024-01-02 06:00", "2024-01-02T06:00:00Z", "2024-01-02 08:00:00.000+02:00"]
    numbers = [int(six * 1000), int(six), "2 Jan 2024 6:00 AM"]
    millis = guess_column(text([int(dates.first * 1000), int(dates.last * 1000)]))
    encoded = np.vstack([dates.encode(text(forms), UNKNOWN), millis.encode(text(numbers), UNKNOWN)])
    week = 2 * math.pi * 5.25 / 7  # Weeks count from Thursday, as 1970 began on one.
    expected = [0.25, 1, 0, math.sin(week), math.cos(week), 0]
    np.testing.assert_allclose(encoded, [expected] * 6, atol=1e-6)


def test_held_out_rows_do_not_affect_the_fit():
    cells = {
        "user_id": [1, 2] * 9 + [3, 3],
        "price": [1, 5] * 9 + [-100, 100],
        "day": ["2024-01-01", "2024-01-02"] * 9 + ["2030-01-01"] * 2,
        "site": ["a"] * 18 + ["b"] * 2,
    }
    dataset = prepare(cells)
    assert dataset.training_rows == 18
    assert dataset.schema.columns == [
        IdColumn("user_id", ["1", "2"], False, None),
        NumberColumn("price", [1, 5], [-0.5, 0.5]),
        TimeColumn("day", 1704067200, 1704153600, None),
        UnusedColumn("site", "constant"),
    ]


@pytest.mark.parametrize(
    ("label", "pair"),
    [
        ("liked", ("0.0", "1.0")),
        ("liked", ("0,0", "1,0")),
        ("Liked", ("False", "TRUE")),
        ("2", ("no", "Yes")),
        ("liked", ("N", "Y")),
        ("liked>=8", (7.9, 8)),
        ("2 > 3.5", ("3,5", "10")),
        ("liked<0", (0, -1)),
        ("liked<=2", (3, 2)),
        ("liked==1", (-1, "1.0")),
        ("liked=Bought", (None, "bought")),
        ("liked!='seen'", ("seen", "bought")),
    ],
)
def test_labels(label, pair):
    assert all_examples(prepare({"liked": pair * 10}, label)).labels.tolist() == [0, 1] * 10


@pytest.mark.parametrize(
    ("cells", "notation"),
    [
        (["1234.5", "-2", "1e3"], UNKNOWN),
        (["1,234.5", "-2", "1,000"], UNKNOWN),
        (["1234,5", "\N{MINUS SIGN}2", "1000"], UNKNOWN),
        (["1.234,5", "-2", "1.000"], UNKNOWN),
        (["1 234,5", "-2", "1 000"], UNKNOWN),
        (["1'234.5", "-2", "1'000"], UNKNOWN),
        (["$1,234.50", "-$2", "$1,000"], UNKNOWN),
        (["1234,5 €", "-2 €", "1000 €"], UNKNOWN),
        (["1234.5%", "-2%", "1000%"], Notation(decimal=",")),
    ],
)
def test_ways_to_write_numbers(cells, notation):
    column = prepare({"x": (cells * 7)[:20]}, notation=notation).schema.columns[1]
    assert column.quantiles == [-2, 1000, 1234.5]


@pytest.mark.parametrize(
    ("others", "notation", "value"),
    [
        ({}, Notation(decimal="."), 1234),
        ({}, Notation(decimal=","), 1.234),
        ({"y": ["0,5", 2] * 10}, UNKNOWN, 1.234),
        ({"y": ["0.5", 2] * 10}, UNKNOWN, 1234),
    ],
)
def test_a_flag_or_another_column_settles_a_number(others, notation, value):
    dataset = prepare({"x": ["1,234", 0] * 10} | others, notation=notation)
    assert dataset.schema.columns[1].quantiles == [0, value]


def test_points_among_whole_numbers_are_thousands():
    columns = {"user_id": [1, 2] * 20, "liked": [0, 1] * 20, "x": ["1.234", 980] * 20}
    assert prepare(columns).schema.columns[1].quantiles == [980, 1234]
    told = prepare(columns, notation=Notation(decimal="."))
    assert told.schema.columns[1].quantiles == [1.234, 980]


@pytest.mark.parametrize(
    ("cells", "order"),
    [
        (["31/01/2024", "01/02/2024"], None),
        (["1/31/2024", "2/1/2024"], None),
        (["1/31/24 12:00 AM", "2/1/24 12:00:00 AM"], None),
        (["31.01.2024", "01.02.2024 00:00"], None),
        (["2024.01.31", "2024.2.1"], None),
        (["31 Jan 2024", "1-FEB-24"], None),
        (["January 31, 2024", "Feb. 1, 2024"], None),
        (["31/01/24", "01/02/24"], "dmy"),
        (["24/01/31", "24/02/01"], "ymd"),
        (["2024-01-31", "02/01/2024"], "mdy"),
        (["45322", "45323"], None),
    ],
)
def test_ways_to_write_dates(cells, order):
    column = prepare({"day": cells * 10}, notation=Notation(date_order=order)).schema.columns[1]
    days = [datetime(2024, *day, tzinfo=UTC).timestamp() for day in ((1, 31), (2, 1))]
    assert [column.first, column.last] == pytest.approx(days, abs=1e-3)


def test_an_id_is_the_same_after_a_program_has_saved_it():
    column = guess_column(text(["12", "true", "Zoë"] * 2, "user_id"))
    later = text(["12.0", "TRUE", "Zoe\N{COMBINING DIAERESIS}", "12.00"])
    assert bags_of(column, later) == [["12"], ["true"], ["Zoë"], []]


@pytest.mark.parametrize(
    ("cells", "kind", "described"),
    [
        (range(100, 140, 2), "id", ("id", "18 distinct")),
        (["a|b", "a"] * 10, "id", ("id", "2 distinct")),
        (["a b", "c"] * 10, "list", ("list of ids", "3 distinct, split at ' '")),
        (["a/b", "c"] * 10, "list:/", ("list of ids", "3 distinct, split at '/'")),
        (["007", "09"] * 10, "number", ("number", "7 to 9")),
        ([0, 60] * 10, "time", ("time", "1970-01-01T00:00:00 to 1970-01-01T00:01:00 UTC")),
    ],
)
def test_a_flag_overrides_the_guess(cells, kind, described):
    assert prepare({"x": cells}).schema.columns[1].describe() != described
    assert prepare({"x": cells}, kinds={"3": kind}).schema.columns[1].describe() == described


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"liked": [0, 1] * 9 + [1, 5]}, "'liked' has '5' in data row 20 of clicks.csv"),
        ({"liked": [0, None] * 10}, "'liked' has an empty cell in data row 2 "),
        ({"liked": [0] * 18 + [1, 1]}, "is 0 in all 18 training rows"),
        ({"price": [1.5, 2] * 9 + [3, "free"]}, "'price' has 'free' in data row 20"),
        ({"price": ["$1", "$2"] * 9 + ["€3", "$4"]}, "'price' has '€3' in data row 19"),
        ({"price": ["999", "1,234"] * 10}, "'1,234' in data row 2 .* --decimal"),
        ({"day": ["01/02/2024", "02/02/2024"] * 10}, "'01/02/2024' in data row 1 .* --date-order"),
        ({"day": ["13/01/2024"] * 9 + ["01/13/2024"] + ["14/01/2024"] * 10}, "data row 10 "),
        ({"user_id": range(100, 140, 2)}, "no column holds ids"),
    ],
)
def test_bad_cells_are_named(columns, cause):
    with pytest.raises(ConfigError, match=cause):
        prepare(columns)


def test_a_number_too_large_for_a_time_is_named():
    with pytest.raises(ConfigError, match="'1e300' in data row 2 "):
        prepare({"x": [5, "1e300"] * 10}, kinds={"x": "time"})


def test_names_that_polars_takes_for_patterns(tmp_path):
    (tmp_path / "csv").write_text("^a$,*,liked\n" + "x,1,0\ny,2.5,1\n" * 10)
    dataset = prepare_dataset(
        read_sheet([tmp_path / "csv"], TextFlags()), ColumnFlags("liked"), 0.1
    )
    assert [column.describe()[0] for column in dataset.schema.columns] == ["id", "number"]


def test_a_column_longer_than_its_sample(monkeypatch):
    monkeypatch.setattr(summaries, "_SAMPLE_SIZE", 4096)
    generator, rows = np.random.default_rng(0), 60_000
    users = generator.integers(20_000, size=rows)
    columns = {
        "user_id": users,
        "liked": users % 2,
        "numbered": users,
        "request_id": generator.permutation(rows),
        "rare": [None] * 500 + [1.5, 2.5] + [None] * (rows - 502),
        "price": generator.random(rows),
    }
    one, many = (prepare(columns, chunk_rows=size) for size in (rows, 7001))
    assert one.schema == many.schema
    np.testing.assert_equal(vars(all_examples(one)), vars(all_examples(many)))
    user, numbered, request, rare, price = many.schema.columns
    counts = Counter(map(str, users[:54_000]))
    assert user.vocabulary == numbered.vocabulary == sorted(counts, key=lambda u: (-counts[u], u))
    assert request.reason == "its values hardly repeat"
    assert rare.quantiles == [1.5, 2.5]
    np.testing.assert_allclose(price.ranks, 2 * np.array(price.quantiles) - 1, atol=0.06)
