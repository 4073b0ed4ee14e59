"""Seeded histories of healthy nights, and ways to ruin them.

    python -m tests.support.night_histories FIRST_SEED COUNT

prints how the assessment does on them. The nights are real tables with real profiles, but are not stored.
"""

import datetime as dt
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import data
from shardmill.arrow.digests import Digest
from shardmill.insight.measures import Night
from shardmill.insight.unusual import causes_of, find_oddities
from shardmill.metadata.head import EMPTY, SplitSummary, Summary
from shardmill.metadata.manifest import Origin, SplitRule
from shardmill.metadata.profile import FieldProfile, profile_column
from shardmill.spec.keys import Checks

SPLITS = SplitRule(fractions={"train": 0.9, "test": 0.1}, by="id")


@cache
def flights_by_day():
    year = pa.table(data.flights()).select(["month", "day", "dep_delay", "arr_delay", "distance", "carrier", "tailnum"])
    year = year.cast(
        pa.schema([one.with_type(pa.string()) if "string" in str(one.type) else one for one in year.schema])
    )
    days = pc.add(pc.multiply(year["month"], 100), year["day"])
    return [year.filter(pc.equal(days, day)).combine_chunks() for day in sorted(pc.unique(days).to_pylist())]


def healthy(seed):
    """Return tables by night. Every fourth history has the flights of those days, with their storms and holidays."""
    random = np.random.default_rng(seed)
    start = dt.date(2013, 1, 1) + dt.timedelta(int(random.integers(250)))
    days = [start + dt.timedelta(number) for number in range(random.integers(60, 100))]
    if random.random() < 0.4:  # a pause
        at = random.integers(5, 40)
        del days[at : at + random.integers(2, 20)]

    def maybe(chance, low, high, otherwise):
        return random.uniform(low, high) if random.random() < chance else otherwise

    weekend, growth, noise = maybe(0.6, 0.15, 0.8, 1), maybe(0.5, 0.99, 1.03, 1), random.uniform(0.02, 0.2)
    monthly, monthly_day = maybe(0.3, 1.5, 5, 1), random.choice([0, 1, 15])  # 0 is the last
    creep, walk, spread = maybe(0.6, -0.005, 0.02, 0), maybe(0.6, 0.002, 0.03, 0), 10 ** random.uniform(-3, -0.7)
    size, tail, missing = random.uniform(600, 1500), random.uniform(0.3, 1.5), maybe(0.5, 0.001, 0.1, 0)
    tables, price, first_id = {}, 100, 0
    for day in days:
        age = (day - start).days
        is_monthly = (day + dt.timedelta(1)).day == 1 if monthly_day == 0 else day.day == monthly_day
        rhythm = (weekend if day.weekday() >= 5 else 1) * (monthly if is_monthly else 1)
        rows = int(size * rhythm * growth**age * random.lognormal(0, noise))
        flights = flights_by_day()[day.timetuple().tm_yday - 1] if seed % 4 == 0 else None
        rows = len(flights) if flights else rows
        price *= np.exp(walk * random.standard_t(5))
        columns = {
            "id": np.arange(first_id, first_id := first_id + rows),
            "time": np.datetime64(day, "ms") + np.sort(random.integers(86_400_000, size=rows)),
            "price": price * (1 + creep) ** age * random.normal(1, spread, rows),
            "amount": pa.array(
                random.lognormal(3, tail, rows), mask=random.random(rows) < missing * random.lognormal(0, 0.4)
            ),
            "is_fraud": random.random(rows) < 0.002,
            "country": pa.array(["DE", "FR", "JP", "US"]).take(random.integers(4, size=rows)),
            "mel": pa.FixedSizeListArray.from_arrays(random.normal(-6, 2, rows * 4).astype("f4"), 4),
        }
        tables[str(day)] = pa.table(
            columns | (dict(zip(flights.column_names, flights.columns, strict=True)) if flights else {})
        )
    return tables


def of_column(name, change):
    def ruin(table, before):
        own = table[name].combine_chunks()
        return table.set_column(table.schema.get_field_index(name), name, pc.cast(change(own), own.type))

    return name, ruin


def of_tensors(change):
    return of_column(
        "mel", lambda own: pa.FixedSizeListArray.from_arrays(change(own.flatten().to_numpy().reshape(-1, 4)).ravel(), 4)
    )


# Each has the column that must be named, and makes a night's table from its own and from the last good one.
RUINS = {
    "all null": of_column("amount", lambda own: pa.nulls(len(own))),
    "half null": of_column("price", lambda own: pc.if_else(np.arange(len(own)) % 2 == 0, own, None)),
    "all NaN": of_column("price", lambda own: pc.multiply(own, np.nan)),
    "a constant": of_column("amount", lambda own: pa.repeat(0, len(own))),
    "another unit": of_column("price", lambda own: pc.multiply(own, 100)),
    "a sentinel": of_column("price", lambda own: pa.array(np.r_[-99999, own.to_numpy()[1:]])),
    "empty text": of_column("country", lambda own: pa.repeat("", len(own))),
    "constant text": of_column("country", lambda own: pa.repeat("US", len(own))),
    "the epoch": of_column("time", lambda own: pa.repeat(0, len(own))),
    "a NaN in every tensor": of_tensors(lambda values: values * np.array([1, np.nan, 1, 1], "f4")),
    "the log of zero": of_tensors(lambda values: values + np.array([0, -np.inf, 0, 0], "f4")),
    "silence": of_tensors(np.zeros_like),
    "no log": of_tensors(np.exp),
    "a hundredth of the rows": (None, lambda table, before: table[: len(table) // 100]),
    "the same rows again": (None, lambda table, before: before),
    "an empty split": (None, lambda table, before: table.replace_schema_metadata({"test": "empty"})),
}


def as_night(table):
    digest = Digest()
    digest.update(table)
    test_rows = 0 if table.schema.metadata else len(table) // 10
    splits = {
        name: SplitSummary(
            rows=rows,
            shards=1,
            raw=rows,
            stored=rows,
            content=digest.name(),
            origin=Origin(spec="s", split_rule=SPLITS),
        )
        for name, rows in {"train": len(table) - test_rows, "test": test_rows}.items()
        if rows
    }
    profiles = {
        name: FieldProfile(name, getattr(own.type, "value_type", own.type), profile_column(own.combine_chunks()))
        for name, own in zip(table.column_names, table.columns, strict=True)
    }
    return Night(Summary(manifest="0" * 8, files="0" * 8, schemas=(), splits=splits), profiles)


def findings(nights):
    """Return the first night and the columns of each, with what it says."""
    return {
        (cause.partitions[0], tuple(sorted({one.column for one in cause.oddities if one.column}))): cause
        for cause in causes_of(find_oddities(nights, Checks(), EMPTY), sorted(nights))
    }


@dataclass
class Trial:
    way: str
    column: str | None
    ruined: list[str]
    healthy: dict
    new: dict  # the findings that the ruin has added

    @property
    def is_found(self):
        """As exactly one finding, with its first night and its column."""
        return [(first, self.column in (None, *columns)) for first, columns in self.new] == [(self.ruined[0], True)]


def trial(seed):
    """A third of the ruins start on the third night, and they last for one night, for some, or to the end."""
    tables, random = healthy(seed), np.random.default_rng([seed, 1])
    names, nights = list(tables), {name: as_night(table) for name, table in tables.items()}
    way = list(RUINS)[seed // 4 % len(RUINS)]
    column, ruin = RUINS[way]
    first = 2 if random.random() < 1 / 3 else random.integers(3, len(names) - 30)
    lasting = random.choice([30, 100] if way == "an empty split" else [1, 13, 30, 100])
    ruined = names[first : first + lasting]
    before = findings(nights)
    # A first weekend is a finding until the next shows the rhythm. It stays one if the ruin hides all later weekends.
    known = before | findings({name: nights[name] for name in names[:first]})
    after = findings(nights | {name: as_night(ruin(tables[name], tables[names[first - 1]])) for name in ruined})
    return Trial(way, column, ruined, before, {key: cause for key, cause in after.items() if key not in known})


def said(causes):
    return [
        (one.partitions[0], len(one.partitions), [spell[0].text for spell in one.spells]) for one in causes.values()
    ]


if __name__ == "__main__":
    first_seed, count = map(int, sys.argv[1:])
    trials = {seed: trial(seed) for seed in range(first_seed, first_seed + count)}
    for seed, one in trials.items():
        if one.healthy:
            print(f"{seed}: healthy, but {said(one.healthy)}")
        if not one.is_found:
            print(f"{seed}: {one.way} from {one.ruined[0]} for {len(one.ruined)} nights gave {said(one.new)}")
    print("Healthy histories by their findings:", dict(Counter(len(one.healthy) for one in trials.values())))
    print("Ruins found exactly:", sum(one.is_found for one in trials.values()))
