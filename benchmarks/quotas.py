"""The shape of a 2.56 TB dataset under the Hub's limits, on a faster clock; and what Xet adds to a push's memory."""

import logging
import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.harness import fresh, peak_memory, print_table, start_servers, workspace

SCALE = 0.1  # seconds that stand for one
PARTITIONS, CHUNKS, TASKS = 16, 100, 8
GENERATOR = """
import numpy as np
def generate(chunk):
    yield {"id": np.random.default_rng(chunk.seed).integers(2**62, size=260)}
"""
REPO = "hf://datasets/acme/corpus"


def publish_all(folder: Path) -> tuple[int, Counter[str]]:
    """Return the number of shards, and how often a request was tried again for each reason."""
    import shardmill.repo.backends.hub
    from tests.support.hub_tasks import run_as_tasks
    from tests.support.projects import Project

    reasons: Counter[str] = Counter()

    class Counting(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reasons.update(re.findall(r"busy|repository commits|rate limit you", record.getMessage()))

    logging.getLogger("shardmill").addHandler(Counting())
    shardmill.repo.backends.hub._SMALL_SHARD = 0  # each is uploaded by itself, as one of 450 MB would be
    destinations = {"gcs": "gs://bucket/corpus", "hub": REPO}
    project = Project(folder / "project").spec(
        chunks=CHUNKS, code=GENERATOR, shard_size=1000, destinations=destinations
    )
    return sum(run_as_tasks(project, f"part-{number:02d}", TASKS).shards for number in range(PARTITIONS)), reasons


def reference_workload(hub: Any) -> list[list[object]]:
    from tests.support.servers.hub_limits import Limits

    hub.limits = limits = Limits.documented(SCALE)
    os.environ["HF_HUB_VERBOSITY"] = "error"  # or the client logs each wait
    os.environ["SHARDMILL_RETRY_WAIT"] = str(0.5 * SCALE)
    start = time.monotonic()
    with workspace() as folder:
        shards, reasons = fresh(publish_all, folder)
    counts = limits.counts
    return [
        ["Shards", f"{shards:,}"],
        ["Commits that landed", len(hub.repos["acme/corpus"].log) - 1],
        ["Commits refused since another was under way", counts["busy"]],
        ["Commits that timed out", counts["timed out"]],
        ["Waits for the quota of commits", counts["too many commits"]],
        ["API requests", f"{counts['api']:,}"],
        ["Waits for the quota of API requests", counts["too many api"]],
        ["`/resolve` requests", counts["resolvers"]],
        ["Retries that shardmill logged", dict(reasons)],
        ["Minutes on the faster clock", f"{(time.monotonic() - start) / SCALE / 60:.0f}"],
    ]


def push_noise(location: str) -> int:
    import shardmill

    shardmill.push((data.noise(1000, seed) for seed in range(75)), location, "p")
    return peak_memory()


def main() -> None:
    gcs, hub = start_servers()
    os.environ["HF_HUB_DISABLE_XET"] = "0"
    with workspace() as folder:
        os.environ["HF_XET_CACHE"] = str(folder)  # or the client would skip what an earlier server has received
        rows = reference_workload(hub)
        print_table("16 partitions of 300 shards, by 8 tasks each", ["Figure", "Value"], rows)
        gcs.reset()
        hub.reset()
        hub.bandwidth = 20e6
        os.environ["SHARDMILL_WORK"] = str(folder)
        peak = fresh(push_noise, "hf://datasets/acme/noise")
    print_table("2 GB of shards through Xet", ["Figure", "Value"], [["Peak memory, MB", f"{peak / 1e6:.0f}"]])


if __name__ == "__main__":
    main()
