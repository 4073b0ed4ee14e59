"""Training batches: speed beside `datasets`, time spent waiting for a slow link, and the cache's cap."""

import os
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks import data
from benchmarks.harness import (
    fresh,
    in_turn,
    measuring,
    peak_memory,
    print_table,
    start_servers,
    touch_memory,
    workspace,
)

ROWS, ROW_BYTES, BATCH = 40_000, 125 * 64 * 4, 256
LINK = 60e6  # bytes a second


def push(locations: list[str]) -> int:
    import shardmill

    return shardmill.push((data.noise(1000, seed) for seed in range(ROWS // 1000)), locations, "p").stored_bytes


def epoch(folder: Path, tool: str) -> list[float]:
    if tool == "datasets":
        import datasets

        stream = datasets.load_dataset(str(folder), split="train", streaming=True, cache_dir=str(folder.parent / "hf"))
        batches = partial(stream.with_format("numpy").iter, BATCH)
    else:
        import shardmill

        batches = partial(shardmill.load(folder).batches, BATCH, shuffle=tool == "shuffled")
    for _ in range(2):  # the second epoch counts: the first also pays for lazy imports and for fresh memory
        touch_memory()
        with measuring() as measured:
            assert sum(batch["x"].nbytes for batch in batches()) == ROWS * ROW_BYTES
    return [ROWS * ROW_BYTES / 1e6 / measured.seconds]


def train(location: str, cache: Path, stored: int) -> tuple[float, float, int]:
    """A consumer that needs 70% of the link, with a cache a tenth the size of the dataset."""
    import shardmill

    most, finished = 0, threading.Event()

    def watch() -> None:
        nonlocal most
        while not finished.wait(0.01):
            with suppress(FileNotFoundError):
                most = max(most, sum(entry.stat().st_size for entry in os.scandir(cache)))

    threading.Thread(target=watch).start()
    batches = shardmill.load(location, cache_dir=cache, cache_size=stored // 10).batches(BATCH, shuffle=True)
    batch, waited, start = next(batches, None), 0.0, time.perf_counter()
    while batch:
        time.sleep(len(batch["x"]) / ROWS * stored / (0.7 * LINK))
        asked = time.perf_counter()
        batch = next(batches, None)
        waited += time.perf_counter() - asked
    finished.set()
    return waited / (time.perf_counter() - start), most / (stored // 10), peak_memory()


def main() -> None:
    gcs, _ = start_servers()
    with workspace() as folder:
        stored = fresh(push, [str(folder / "local"), "gs://bucket/read"])
        tools = {
            "datasets": "`load_dataset(streaming=True)`, numpy",
            "plain": "`batches()`",
            "shuffled": "`batches(shuffle=True)`",
        }
        speeds = in_turn({tool: partial(fresh, epoch, folder / "local", tool) for tool in tools})
        rows = [
            [
                name,
                f"{speeds[tool][0]:.0f}",
                *(f"{speeds[tool][0] / speeds[other][0]:.2f}" for other in ("datasets", "plain")),
            ]
            for tool, name in tools.items()
        ]
        print_table("Local batches", ["Reader", "MB/s", "/ datasets", "/ unshuffled"], rows)
        gcs.latency, gcs.link, gcs.bandwidth = 0.05, LINK, LINK / 3
        waiting, filled, peak = fresh(train, "gs://bucket/read", folder / "cache", stored)
    figures = {
        "Time spent waiting": f"{waiting:.1%}",
        "Fullest cache / its cap": f"{filled:.2f}",
        "Peak memory, MB": f"{peak / 1e6:.0f}",
    }
    print_table("Remote batches", ["Figure", "Value"], list(figures.items()))


if __name__ == "__main__":
    main()
