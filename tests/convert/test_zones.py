"""A zoned time is an instant, however its zone is spelled, and a time without a zone is none."""

import datetime as dt
from zoneinfo import ZoneInfo

import datasets
import polars as pl
import pyarrow as pa
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.places import load_dataset
from tests.support.projects import ids, write

NOON = dt.datetime(2026, 3, 28, 12, tzinfo=dt.UTC)
NESTINGS = {
    "flat": lambda times: times,
    "list": lambda times: pa.ListArray.from_arrays([0, 1], times),
    "struct": lambda times: pa.StructArray.from_arrays([times], ["since"]),
}


def at(day, zone):
    return pa.array([NOON + dt.timedelta(days=day)], pa.timestamp("us", zone))


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize(
    ("zones", "stored"),
    [
        (["+01:00", "+02:00"], "UTC"),
        (["+05:30", "Asia/Kolkata"], "UTC"),
        (["Etc/UTC", "UTC"], "UTC"),
        (["Asia/Kolkata", "Asia/Calcutta"], "Asia/Kolkata"),
        (["Europe/Paris", "+02:00"], "Europe/Paris"),
    ],
    ids=str,
)
def test_nights_in_other_zones_keep_their_instants_and_polars_reads_them(folder, nesting, zones, stored):
    nest = NESTINGS[nesting]
    for day, zone in enumerate(zones):
        shardmill.push({"at": nest(at(day, zone))}, folder.location, f"p{day}")
    expected = pa.chunked_array([nest(at(day, stored)) for day in range(2)])
    assert shardmill.load(folder.location).to_table()["at"].equals(expected)
    assert pl.read_parquet(f"{folder.location}/data/train/*/*.parquet")["at"].to_list() == expected.to_pylist()


def test_the_batches_and_chunks_of_one_run_may_differ_in_their_offsets(project, folder):
    code = (
        "from datetime import datetime\n"
        "def generate(chunk):\n"
        "    for hours in (chunk.index, 2 + chunk.index):\n"
        "        yield {'id': [datetime.fromisoformat(f'2026-03-28T{12 + hours}:00+0{hours}:00')]}\n"
    )
    project.spec(folder, code=code, source={"python": "rows.py:generate", "chunks": 2, "keep_twins": True}).run("p")
    assert ids(folder) == [NOON] * 4


def test_the_same_instants_in_another_zone_are_not_added_again(folder):
    for zone in ("Europe/Paris", "+01:00"):
        shardmill.push({"id": at(0, zone)}, folder.location)
    assert ids(folder) == [NOON]


def test_datasets_loads_the_instants_of_a_saved_offset(folder):
    for day, zone in enumerate(["+01:00", "+02:00"]):
        shardmill.push(datasets.Dataset(pa.table({"at": at(day, zone)})), folder.location)
    assert sorted(load_dataset(folder, split="train")["at"]) == [NOON, NOON + dt.timedelta(days=1)]


@pytest.mark.parametrize(
    ("value", "dtype", "advised"),
    [
        (NOON.astimezone(ZoneInfo("Asia/Kolkata")), "timestamp[us]", "timestamp[us, tz=UTC]"),
        (NOON.astimezone(ZoneInfo("Asia/Kolkata")), "date32", "timestamp[us, tz=UTC]"),
        (NOON.replace(tzinfo=None), "timestamp[us, tz=UTC]", "timestamp[us]"),
        (NOON.date(), "timestamp[us, tz=UTC]", "timestamp[us]"),
        ("2026-03-28T17:30+05:30", "timestamp[us]", "timestamp[us, tz=UTC]"),
        ("2026-03-28T12:00", "timestamp[us, tz=UTC]", "timestamp[us]"),
    ],
    ids=str,
)
def test_a_declaration_neither_drops_a_zone_nor_invents_one(folder, value, dtype, advised):
    with pytest.raises(ShardmillError, match="row 1: .* zone") as refusal:
        shardmill.push({"id": [None, value]}, folder.location, columns={"id": dtype})
    assert f"`{advised}`" in str(refusal.value)
    shardmill.push({"id": [value]}, folder.location, columns={"id": advised})
    assert ids(folder)[0].date() == NOON.date() and ids(folder)[0].hour in (0, 12)


@pytest.mark.parametrize(("name", "text"), [("a.csv", "n,id\n1,\n2,{}\n"), ("a.jsonl", '{{}}\n{{}}\n{{"id": "{}"}}\n')])
@pytest.mark.parametrize(
    ("cell", "dtype", "advised", "expected"),
    [
        ("2026-03-28T17:30+05:30", "timestamp[us]", "timestamp[us, tz=UTC]", NOON),
        ("2026-03-28 12:00", "timestamp[us, tz=UTC]", "timestamp[us]", NOON.replace(tzinfo=None)),
    ],
)
def test_a_file_is_refused_with_its_line_for_a_zone(tmp_path, folder, name, text, cell, dtype, advised, expected):
    write(file := tmp_path / name, text.format(cell))
    with pytest.raises(ShardmillError, match=f"{name}, line 3: .* zone") as refusal:
        shardmill.push(file, folder.location, columns={"id": dtype})
    assert f"`{advised}`" in str(refusal.value)
    shardmill.push(file, folder.location, columns={"id": advised})
    assert ids(folder)[-1] == expected
