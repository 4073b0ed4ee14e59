"""One night of sixty is ruined, in real data that has storms, holidays and weekends of its own."""

import datetime as dt
import random
import shutil
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shardmill
from benchmarks import data
from tests.support.night_histories import RUINS as WAYS
from tests.support.night_histories import said, trial
from tests.support.places import Folder

NIGHTS = [str(dt.date(2013, 1, 1) + dt.timedelta(days)) for days in range(60)]  # with the blizzard of February 8
pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("ruined nights")]


@cache
def flights():
    year = pa.table(data.flights())
    days = pc.add(pc.multiply(year["month"], 100), year["day"])
    return [year.filter(pc.equal(days, int(night[5:].replace("-", "")))) for night in NIGHTS]


@cache
def speech():
    return [data.as_table({"x": tensors}) for tensors in np.array_split(data.log_mel()["x"], len(NIGHTS))]


def column(name, change):
    def ruin(table):
        return table.set_column(
            table.schema.get_field_index(name), name, pc.cast(change(table[name]), table[name].type)
        )

    return ruin, name


def tensors(change):
    def ruin(table):
        values = table["x"].combine_chunks().flatten().flatten().to_numpy().reshape(-1, 125, 64).copy()
        return data.as_table({"x": change(values).astype(np.float32)})

    return ruin, "x"


def with_one(value):
    def change(values):
        values[:, 3, 5] = value
        return values

    return change


RUINS = {
    "all null": (flights, *column("dep_delay", lambda own: pa.nulls(len(own)))),
    "half null": (flights, *column("distance", lambda own: pc.if_else(np.arange(len(own)) % 2 == 0, own, None))),
    "a constant": (flights, *column("air_time", lambda own: pa.repeat(0, len(own)))),
    "another unit": (flights, *column("distance", lambda own: pc.multiply(own, 1609))),
    "a sentinel": (
        flights,
        *column("arr_delay", lambda own: pc.fill_null(pa.array([None, *own.to_pylist()[1:]]), -99999)),
    ),
    "empty text": (flights, *column("carrier", lambda own: pa.repeat("", len(own)))),
    "constant text": (flights, *column("tailnum", lambda own: pa.repeat("N14228", len(own)))),
    "the epoch": (flights, *column("time_hour", lambda own: pa.repeat(0, len(own)))),
    "a hundredth of the rows": (flights, lambda table: table[: len(table) // 100], None),
    "a NaN in every tensor": (speech, *tensors(with_one(np.nan))),
    "the log of zero": (speech, *tensors(with_one(-np.inf))),
    "silence": (speech, *tensors(np.zeros_like)),
    "no log": (speech, *tensors(np.exp)),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    @cache
    def publish(source):
        folder = Folder(tmp_path_factory.mktemp("clean") / "dataset")
        for name, table in zip(NIGHTS, source(), strict=True):
            shardmill.push(table, folder.location, name)
        return folder, shardmill.Repository(folder.location).status().attention

    return publish


@pytest.mark.parametrize("source", [flights, speech])
def test_sixty_clean_nights_draw_at_most_one_finding(clean, source):
    assert len(clean(source)[1]) <= 1, clean(source)[1]


@pytest.mark.parametrize("way", RUINS)
def test_a_ruined_night_is_found_with_its_column_and_date(clean, folder, way):
    source, ruin, name = RUINS[way]
    original, found_before = clean(source)
    shutil.copytree(original.root, folder.root)
    number = random.Random(way).randrange(7, len(NIGHTS))
    shardmill.push(ruin(source()[number]), folder.location, NIGHTS[number], replace=True)
    attention = shardmill.Repository(folder.location).status().attention
    (finding,) = [one for one in attention if one.partitions not in [known.partitions for known in found_before]]
    assert finding.partitions == (NIGHTS[number],) and (not name or finding.columns == (name,))
    assert NIGHTS[number] in finding.text and (f'column "{name}"' if name else "rows") in finding.text


def test_of_two_hundred_histories_the_healthy_are_quiet_and_each_ruin_is_one_finding():
    trials = [trial(seed) for seed in range(10_000, 10_200)]  # the measures were tuned on the seeds below 600
    counts = [len(one.healthy) for one in trials]
    assert counts.count(0) >= 190 and max(counts) <= 2
    assert [(one.way, one.ruined[0], said(one.new)) for one in trials if not one.is_found] == []
    assert {one.way for one in trials} == set(WAYS)
