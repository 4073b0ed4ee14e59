"""Uploads and pulls side by side, against test servers that are slow in the way that distant ones are."""

import itertools
import os
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.harness import fresh, in_turn, measuring, print_table, start_servers, workspace

LATENCY, BANDWIDTH = 0.05, 4e6
ROWS, SHARD_SIZE = 8900, "4.3MB"  # about 56 shards
_numbers = itertools.count()


def push(locations: list[str], transfers: int) -> list[float]:
    import shardmill
    from shardmill.storage import gcs, hub, s3  # noqa: F401 (imported before the clock starts)

    rows = data.noise(ROWS)
    data.as_table(rows)  # pyarrow imports pandas on first use
    with measuring() as measured:
        shardmill.push(rows, locations, shard_size=SHARD_SIZE, transfers=transfers)
    return [measured.seconds]


def pull(location: str, transfers: int) -> list[float]:
    from shardmill.storage import gcs, hub, s3  # noqa: F401
    from shardmill.upkeep.pull import Subset, pull

    with workspace() as folder, measuring() as measured:
        pull(location, Path(folder, "copy"), Subset(), transfers)
    return [measured.seconds]


def main() -> None:
    from tests.support.servers.s3 import CLIENT_ENVIRONMENT, running_s3

    os.environ |= CLIENT_ENVIRONMENT
    with running_s3("minio") as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        compare([*start_servers(), proxy])


def compare(servers: list[Any]) -> None:
    roots = {"GCS": "gs://bucket/d", "Hub": "hf://datasets/acme/d", "S3": "s3://bucket/d"}
    latest: dict[str, str] = {}

    def fresh_push(kinds: list[str], transfers: int) -> list[float]:
        for kind, server in zip(roots, servers, strict=True):
            if kind in kinds:
                server.reset()
                server.latency, server.bandwidth = LATENCY, BANDWIDTH
                latest[kind] = f"{roots[kind]}{next(_numbers)}"
        return fresh(push, [latest[kind] for kind in kinds], transfers)

    pushes = {f"{kind} {count}": partial(fresh_push, [kind], count) for kind in roots for count in (1, 8)}
    pushed = in_turn({**pushes, "both": partial(fresh_push, ["GCS", "Hub"], 8)}, rounds=1)
    pulled = in_turn(
        {f"{kind} {count}": partial(fresh, pull, latest[kind], count) for kind in roots for count in (1, 8)}, 1
    )
    rows = [
        [
            f"{verb} {kind}",
            f"{(one := found[f'{kind} 1'][0]):.1f}",
            f"{(eight := found[f'{kind} 8'][0]):.1f}",
            f"{one / eight:.1f}x as fast",
        ]
        for verb, found in (("Push to", pushed), ("Pull from", pulled))
        for kind in roots
    ]
    slower = max(pushed[f"{kind} 8"][0] for kind in ("GCS", "Hub"))
    both = pushed["both"][0]
    rows.append(["Push to GCS and the Hub", "", f"{both:.1f}", f"{both / slower:.2f}x the slower's time"])
    print_table("Transfers", ["", "One at a time, s", "Eight, s", "Ratio"], rows)


if __name__ == "__main__":
    main()
