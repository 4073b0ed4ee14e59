"""A derived dataset: each of its partitions is made from the partition of `flights` that has the same name."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

import shardmill

FLIGHTS = Path(__file__).with_name("flights.yaml")


def generate(chunk: shardmill.Chunk) -> Iterator[pa.Table]:
    day = shardmill.load(FLIGHTS, first=chunk.partition, last=chunk.partition)
    flights = day.to_table(["month", "day", "carrier", "arr_delay"])
    # One thread and a sort, so that a rerun gives the same rows in the same order, and changes nothing.
    by_carrier = flights.group_by(["month", "day", "carrier"], use_threads=False)
    yield by_carrier.aggregate([([], "count_all"), ("arr_delay", "mean")]).sort_by("carrier")
