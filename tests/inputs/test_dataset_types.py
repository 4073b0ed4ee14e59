"""CSV and JSON have no types of their own, so they take the dataset's wherever that changes no value."""

import datetime as dt
import json
from contextlib import nullcontext
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.inputs.open_files import InputOpener
from shardmill.pipeline.local import complete
from tests.support.pictures import png
from tests.support.projects import ids, write

NOON = dt.datetime(2026, 1, 5, 12, tzinfo=dt.UTC)


def table_text(ending, cells):
    """A file with the column `id`. For JSON, each cell is written as JSON."""
    if ending == "csv":
        return "n,id\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))
    return "".join(f'{{"n": {row}, "id": {cell}}}\n' for row, cell in enumerate(cells))


@pytest.fixture(params=["from the spool", "parsed anew"])
def second_night(request, tmp_path, folder, monkeypatch):
    if request.param == "parsed anew":
        monkeypatch.setattr("shardmill.inputs.spool.Spool.tables", lambda self, name: None)

    def push(kind, ending, cells):
        first = [0] * kind.list_size if pa.types.is_fixed_size_list(kind) else None  # pyarrow 25 has no null of those
        shardmill.push({"n": [0], "id": pa.array([first], kind)}, folder.location, "first")
        write(file := tmp_path / f"night.{ending}", table_text(ending, cells))
        shardmill.push(file, folder.location, "second")
        column = shardmill.load(folder.location, first="second").to_table()["id"]
        assert column.type == kind
        return column.to_pylist()

    return push


@pytest.mark.parametrize(
    ("kind", "ending", "cells", "expected"),
    [
        *(
            (kind, ending, cells, expected)
            for ending in ("csv", "jsonl")
            for kind, cells, expected in [
                (pa.float64(), ["2", "null"], [2.0, None]),
                (pa.float32(), ["2", "0.25"], [2.0, 0.25]),
                (pa.string(), ["94110", "1.50"], ["94110", "1.50"]),
                (pa.int64(), ["2.0", "-3.0"], [2, -3]),
                (pa.int8(), ["127"], [127]),
                (pa.uint64(), ["1", "18000000000000000001"], [1, 18000000000000000001]),
                (pa.uint64(), ["1"], [1]),
                (pa.decimal128(22, 2), ["12345678901234567890.12", "3"], [Decimal("12345678901234567890.12"), 3]),
                (pa.date32(), ['"2026-01-05"'], [NOON.date()]),
                (pa.timestamp("us", "Europe/Paris"), ['"2026-01-05T17:30+05:30"'], [NOON]),
            ]
        ),
        (pa.string(), "csv", ["1", "2", "#DIV/0!", "NA"], ["1", "2", "#DIV/0!", "NA"]),
        (pa.string(), "csv", ["true", '"1,234"'], ["true", "1,234"]),
        (pa.float64(), "csv", ["NA", "NA"], [None, None]),
        (pa.string(), "jsonl", ['"02116"', "94110"], ["02116", "94110"]),
        (pa.list_(pa.float64()), "jsonl", ["[1, 2]", "[]"], [[1.0, 2.0], []]),
        (pa.list_(pa.float32(), 2), "jsonl", ["[1, 0.5]"], [[1.0, 0.5]]),
        (
            pa.struct({"price": pa.float64(), "code": pa.string()}),
            "jsonl",
            ['{"price": 2, "code": 7}'],
            [{"price": 2.0, "code": "7"}],
        ),
    ],
    ids=str,
)
def test_a_file_takes_the_datasets_type_where_that_is_exact(second_night, kind, ending, cells, expected):
    assert second_night(kind, ending, cells) == expected


@pytest.mark.parametrize(
    ("kind", "ending", "cell"),
    [
        *(
            (kind, ending, cell)
            for ending in ("csv", "jsonl")
            for kind, cell in [
                (pa.int64(), "1.5"),
                (pa.int8(), "128"),
                (pa.uint64(), "-1"),
                (pa.float32(), "0.1"),
                (pa.float64(), "9007199254740993"),
                (pa.decimal128(5, 2), "1.005"),
                (pa.date32(), '"2026-01-05 12:00"'),
                (pa.timestamp("us"), '"2026-01-05T12:00Z"'),
            ]
        ),
        (pa.int64(), "csv", "02116"),
        (pa.int64(), "csv", "0x10"),
        (pa.int64(), "csv", "12.000"),
        (pa.float64(), "csv", "unknown"),
        (pa.list_(pa.float32(), 2), "jsonl", "[1, 2, 3]"),
    ],
    ids=str,
)
def test_a_value_that_the_datasets_type_would_change_is_refused_with_its_line(second_night, folder, kind, ending, cell):
    line = 3 if ending == "csv" else 2
    with pytest.raises(ShardmillError, match=f'night.{ending}, line {line}: .*column "id"'):
        second_night(kind, ending, ["" if ending == "csv" else "null", cell])
    assert list(folder.published()) == ["first"]


def test_json_takes_unsigned_integers_as_a_list_does(tmp_path, folder):
    rows = [{"id": 1, "all": [2]}, {"id": 2**64 - 1, "all": [2**63, 0]}]
    write(file := tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    shardmill.push(file, folder.location)
    shardmill.push({"id": [1, 2**64 - 1], "all": [[2], [2**63, 0]]}, folder.location)
    assert shardmill.load(folder.location).to_table().to_pylist() == rows


@pytest.mark.parametrize("cells", [["-1", str(2**63)], [str(2**63), "-1"], ["0.5", str(2**63 + 1)]], ids=str)
def test_json_refuses_integers_that_no_one_type_holds(tmp_path, folder, cells):
    write(file := tmp_path / "a.jsonl", table_text("jsonl", cells))
    with pytest.raises(ShardmillError, match='a.jsonl, line 2: field "id"'):
        shardmill.push(file, folder.location)


def test_a_drop_folder_goes_on_after_whole_prices_and_plain_postcodes(project, folder):
    project.spec(folder, source={"files": "in", "rename": {"cost": "price"}})
    for day, (shop, row) in enumerate([("007", "1.5,02116"), ("12", "2,94110")], 1):
        write(project.folder / "in" / f"shop={shop}" / "a.csv", f"cost,postcode\n{row}\n")
        project.run(f"2026-01-0{day}")
        (project.folder / "in" / f"shop={shop}" / "a.csv").unlink()
    assert shardmill.load(folder.location).to_table().to_pylist() == [
        {"price": 1.5, "postcode": "02116", "shop": "007"},
        {"price": 2.0, "postcode": "94110", "shop": "12"},
    ]


def test_the_metadata_of_media_takes_the_datasets_types(tmp_path, folder):
    for night, cells in enumerate([["0.5,a", "1.5,b"], ["1,7", "2,c"]]):
        rows = "".join(f"{number}.png,{row}\n" for number, row in enumerate(cells))
        write(tmp_path / f"n{night}" / "metadata.csv", f"file_name,id,code\n{rows}")
        for number in range(2):
            (tmp_path / f"n{night}" / f"{number}.png").write_bytes(png(2 * night + number))
        shardmill.push(tmp_path / f"n{night}", folder.location, f"n{night}")
    assert (ids(folder), ids(folder, column="code")) == ([0.5, 1.5, 1.0, 2.0], ["a", "b", "7", "c"])


ROWS = 2000  # enough for a file to be a chunk of its own
NARROW_AND_WIDE = [
    ("csv", "2", "1.5", 2.0, 1.5),
    ("csv", "94110", "02116", "94110", "02116"),
    ("jsonl", "2", "1.5", 2.0, 1.5),
    ("jsonl", '{"a": [2]}', '{"a": [1.5]}', {"a": [2.0]}, {"a": [1.5]}),
]


@pytest.mark.parametrize("order", [1, -1], ids=["narrow first", "wide first"])
@pytest.mark.parametrize("incremental", [False, True], ids=["in one run", "one file at a time"])
@pytest.mark.parametrize(("ending", "narrow", "wide", "from_narrow", "from_wide"), NARROW_AND_WIDE, ids=str)
@pytest.mark.slow
def test_the_chunks_of_a_run_agree_on_their_types(
    project, folder, order, incremental, ending, narrow, wide, from_narrow, from_wide
):
    project.spec(folder, source={"files": "in"}, shard_size="1kB", incremental=incremental)
    for number, cell in enumerate([narrow, wide][::order]):
        write(project.folder / "in" / f"{number}.{ending}", table_text(ending, [cell] * ROWS))
        if incremental or number:
            project.run("all")
    expected = [value for value in [from_narrow, from_wide][::order] for _ in range(ROWS)]
    assert ids(folder) == expected
    assert pl.read_parquet(f"{folder.location}/data/train/*/*.parquet")["id"].to_list() == expected


def test_an_incremental_run_reads_no_kept_file_to_learn_its_types(project, folder):
    project.spec(folder, source={"files": "in"}, shard_size="1kB", incremental=True)
    write(project.folder / "in" / "old.csv", table_text("csv", ["1.5"] * ROWS))
    project.run("all")
    before = folder.stamps()
    write(project.folder / "in" / "new.csv", table_text("csv", ["2"] * ROWS))
    parsed = []
    with pytest.MonkeyPatch.context() as patch:
        real = InputOpener.file
        patch.setattr(InputOpener, "file", lambda self, file: parsed.append(file.path) or real(self, file))
        project.run("all")
    assert set(parsed) == {"new.csv"} and before.items() <= folder.stamps().items()


def test_a_first_night_that_lost_a_race_is_made_again_in_the_winners_types(project, folder):
    project.spec(folder, source={"files": "{partition}.csv"})
    write(project.folder / "a.csv", table_text("csv", ["2"]))
    write(project.folder / "b.csv", table_text("csv", ["1.5"]))
    loser = project.planned("a")
    project.run("b")
    with pytest.raises(ShardmillError, match="int64"):
        complete(loser)
    project.run("a")
    assert ids(folder) == [2.0, 1.5]


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("names", "cell", "expected"),
    [(["a", "b"], '"b"', 1), (["a", "b"], "1", 1), (["a", "b"], "7", "not one of"), (["1", "2"], "1", "a name or a")],
)
def test_a_label_of_the_dataset_is_read_as_if_it_were_declared(tmp_path, folder, ending, names, cell, expected):
    shardmill.push(
        {"n": [0], "id": names[:1]}, folder.location, "a", columns={"id": {"dtype": "label", "names": names}}
    )
    write(file := tmp_path / f"b.{ending}", table_text(ending, [cell]))
    with pytest.raises(ShardmillError, match=expected) if isinstance(expected, str) else nullcontext():
        shardmill.push(file, folder.location, "b")
    assert ids(folder) == ([0] if isinstance(expected, str) else [0, expected])


@pytest.mark.parametrize(("count", "wrong", "right"), [(1767614400, "ms", "s"), (1767614400000, "us", "ms")])
def test_a_count_since_1970_is_refused_in_a_unit_that_it_cannot_have(tmp_path, folder, count, wrong, right):
    write(file := tmp_path / "a.jsonl", table_text("jsonl", [count]))
    with pytest.raises(ShardmillError, match="probably counts a longer unit"):
        shardmill.push(file, folder.location, columns={"id": f"timestamp[{wrong}, tz=UTC]"})
    shardmill.push(file, folder.location, columns={"id": f"timestamp[{right}, tz=UTC]"})
    assert ids(folder) == [NOON]
