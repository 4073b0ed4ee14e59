"""What the check from end to end, with the profile, costs: its share of the processor time of a push."""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from benchmarks import data, writers
from benchmarks.harness import ROUNDS, fresh, print_table, workspace
from shardmill.arrow.row_sums import RowHashes
from shardmill.metadata.profile import profile_column


def measure_shares(name: str) -> tuple[float, float]:
    """Return the shares of the row sums and of the profile."""
    columns = data.load(name)
    hashing: list[float] = []
    profiling: list[float] = []
    with workspace() as folder:
        writers.push({key: rows[:10] for key, rows in columns.items()}, folder / "warm-up")()
        with (
            patch.object(RowHashes, "add", _timed(RowHashes.add, hashing)),
            patch.object(RowHashes, "total", _timed(RowHashes.total, hashing)),
            patch("shardmill.parquet.writing.groups.profile_column", _timed(profile_column, profiling)),
        ):
            start = time.process_time()
            writers.push(columns, folder / "out")()
            seconds = time.process_time() - start
    return sum(hashing) / seconds, sum(profiling) / seconds


def _timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = time.thread_time()
        result = function(*arguments)
        times.append(time.thread_time() - start)
        return result

    return call


def main() -> None:
    rows = []
    for name in data.DATA:
        fresh(data.saved, name)
        rounds = [fresh(measure_shares, name) for _ in range(min(ROUNDS, 3))]
        hashing, profiling = map(statistics.median, zip(*rounds, strict=True))
        rows.append([name, f"{hashing:.0%}", f"{profiling:.0%}", f"{hashing + profiling:.0%}"])
    print_table("Share of a push's processor time", ["Data", "Row sums", "Profile", "Both"], rows)


if __name__ == "__main__":
    main()
