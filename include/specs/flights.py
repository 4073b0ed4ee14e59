"""Real flights from the `nycflights13` package (CC0; from the US Bureau of Transportation Statistics)."""

import zipfile
from collections.abc import Iterator
from datetime import date
from functools import cache
from importlib.metadata import distribution

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from shardmill import Chunk

AIRPORTS = ("EWR", "JFK", "LGA")


@cache
def year() -> pa.Table:
    # Read from the package's own file: importing it needs a part of setuptools that is gone.
    file = str(distribution("nycflights13").locate_file("nycflights13/data/flights.csv.zip"))
    options = csv.ConvertOptions(
        null_values=["NA"], strings_can_be_null=True, column_types={"time_hour": pa.timestamp("ms", "UTC")}
    )
    with zipfile.ZipFile(file) as archive:
        return csv.read_csv(pa.BufferReader(archive.read("flights.csv")), convert_options=options)


def generate(chunk: Chunk) -> Iterator[pa.Table]:
    day = date.fromisoformat(chunk.partition)
    month, number = (2, 28) if (day.month, day.day) == (2, 29) else (day.month, day.day)  # 2013 was no leap year
    yield year().filter(
        (pc.field("month") == month) & (pc.field("day") == number) & (pc.field("origin") == AIRPORTS[chunk.index])
    )
