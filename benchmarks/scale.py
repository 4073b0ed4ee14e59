"""Many chunks, many partitions and many shards: local disk, requests, and the size of writes."""

import logging
import os
import threading
import time
from bisect import bisect
from pathlib import Path
from typing import Any

from benchmarks.harness import fresh, print_table, start_servers, workspace

GENERATOR = """
import numpy as np
def generate(chunk):
    yield {"id": np.arange(10) + 10 * chunk.index, "x": np.random.default_rng(chunk.seed).random((10, 125, 4), "f4")}
"""
BUCKET, REPO = "gs://bucket/scale", "hf://datasets/acme/scale"


def run(spec: Path) -> bool:
    import shardmill

    logging.disable(logging.WARNING)  # of the retries during the outage, and of the number of shards
    shardmill.run(spec, "p")
    return all(shardmill.load(to).to_table(["id"])["id"].to_pylist() == list(range(16_000)) for to in (BUCKET, REPO))


def many_chunks(gcs: Any, hub: Any) -> list[list[object]]:
    with workspace() as folder:
        (folder / "rows.py").write_text(GENERATOR)
        source = "source: {python: 'rows.py:generate', chunks: 1600}"
        (folder / "spec.yaml").write_text(f"name: scale\n{source}\ndestinations: {{gcs: '{BUCKET}', hub: '{REPO}'}}")
        most, finished = 0, threading.Event()

        def watch() -> None:
            nonlocal most
            while not finished.wait(0.002):
                most = max(
                    most, sum(name.endswith(".shard") for _, _, names in os.walk(folder / "work") for name in names)
                )

        def outage() -> None:
            gcs.fail_always(status=503)
            threading.Timer(20, gcs.faults.clear).start()

        gcs.before_next("upload", outage, matching="/008000000-")
        (watcher := threading.Thread(target=watch)).start()
        whole = fresh(run, folder / "spec.yaml")
        finished.set()
        watcher.join()
    calls = [request.time for request in hub.requests if request.route not in ("upload", "download", "resolve")]
    return [
        ["1,600 chunks: every id once at both destinations", whole],
        ["Most shards on local disk, with GCS down for 20 s midway", most],
        ["Hub commits", sum(request.route == "commit" for request in hub.requests)],
        [
            "Most Hub API calls in five minutes",
            max(bisect(calls, start + 300) - index for index, start in enumerate(calls)),
        ],
    ]


def append(location: str, numbers: range, rows: int = 1) -> None:
    import numpy as np

    import shardmill

    logging.disable(logging.WARNING)
    for number in numbers:
        ids = np.random.default_rng(number).integers(2**62, size=rows)
        shardmill.push({"id": ids}, location, f"p{number:04d}", shard_size=1000)


def cost_of_append(server: Any, location: str, number: int) -> tuple[int, int]:
    server.requests.clear()
    fresh(append, location, range(number, number + 1))
    return len(server.requests), max(request.received for request in server.requests)


def many_partitions(name: str, server: Any, location: str) -> list[list[object]]:
    fresh(append, location, range(1, 10))
    tenth = cost_of_append(server, location, 10)
    fresh(append, location, range(11, 1000))
    thousandth = cost_of_append(server, location, 1000)
    return [
        [f"{name}: requests to append the 10th and the 1,000th partition", f"{tenth[0]} and {thousandth[0]}"],
        [f"{name}: their largest writes, kB", f"{tenth[1] / 1e3:.1f} and {thousandth[1] / 1e3:.1f}"],
        [f"{name}: all history after 1,000 appends, kB", f"{fresh(history_size, location) / 1e3:.0f}"],
    ]


def history_size(location: str) -> int:
    """Return the bytes that a dataset keeps about its past."""
    from shardmill.locations import Location
    from shardmill.metadata import paths
    from shardmill.storage import open_storage

    storage = open_storage(Location.parse(location))
    return sum(entry.size for folder in (paths.LOG, paths.PENDING, paths.HISTORY) for entry in storage.entries(folder))


def history_in_a_folder() -> list[list[object]]:
    with workspace() as folder:
        fresh(append, str(folder / "days"), range(1, 1001))
        return [["Folder: all history after 1,000 appends, kB", f"{history_size(str(folder / 'days')) / 1e3:.0f}"]]


def inspect(location: str) -> tuple[int, float]:
    from shardmill.insight.inspection import inspect

    start = time.perf_counter()
    return inspect(location).files, time.perf_counter() - start


def many_shards(gcs: Any) -> list[list[object]]:
    fresh(append, location := "gs://bucket/shards", range(1, 10), 110_000)
    _, largest = cost_of_append(gcs, location, 10)
    gcs.requests.clear()
    shards, seconds = fresh(inspect, location)
    opened = sum(".parquet" in request.target for request in gcs.requests)
    return [
        [f"GCS: largest write to append the 10th partition to {shards - 1:,} shards, kB", f"{largest / 1e3:.1f}"],
        ["`inspect` on those: shards opened, and seconds", f"{opened} and {seconds:.1f}"],
    ]


def main() -> None:
    gcs, hub = start_servers()
    rows = many_chunks(gcs, hub)
    gcs.reset()
    rows += many_partitions("GCS", gcs, f"{BUCKET}-days") + many_partitions("Hub", hub, f"{REPO}-days")
    gcs.reset()
    print_table("Scale", ["Figure", "Value"], rows + history_in_a_folder() + many_shards(gcs))


if __name__ == "__main__":
    main()
