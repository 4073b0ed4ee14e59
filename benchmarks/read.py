"""Training batches: speed beside other readers, time spent waiting for a slow link, and the cache's cap."""

import io
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks import data, readers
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


def push(location: str) -> int:
    import shardmill

    return shardmill.push((data.noise(1000, seed) for seed in range(ROWS // 1000)), location, "p").stored_bytes


def png_images() -> data.Columns:
    from PIL import Image

    def encoded(pixels: Any) -> bytes:
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    return {"x": pa.array(list(map(encoded, data.load("images, uint8")["x"])))}


def photo_sized_bytes() -> data.Columns:
    """These stand for JPEG files, which no tool here looks into, and which compress as little."""
    random = np.random.default_rng(0)
    return {"x": pa.array([random.bytes(size) for size in random.integers(50_000, 150_000, 10_000)])}


DATA: dict[str, Callable[[], data.Columns]] = {
    "125x64 float32": partial(data.noise, ROWS),
    "Token ids": lambda: {"x": data.load("token ids")["ids"]},
    "Fashion-MNIST as PNG": png_images,
    "Random bytes, 100 kB a row": photo_sized_bytes,
}


def store(name: str, folder: Path) -> tuple[int, int]:
    """Return the rows and their size in memory."""
    table = data.as_table(DATA[name]())
    readers.store(table, folder)
    return len(table), table.nbytes


def epoch(folder: Path, tool: str, rows: int) -> list[float]:
    batches = readers.READERS[tool](folder)
    for _ in range(2):  # the second epoch counts: the first also pays for lazy imports and for fresh memory
        touch_memory()
        with measuring() as measured:
            assert sum(map(len, batches())) == rows
    return [measured.seconds]


def local_speeds(name: str) -> list[str]:
    with workspace() as folder:
        rows, size = fresh(store, name, folder)
        seconds = in_turn({tool: partial(fresh, epoch, folder, tool, rows) for tool in readers.READERS})
    own, *peers, ceiling = (size / 1e6 / seconds[tool][0] for tool in readers.READERS)
    return [
        f"{name}, {size / 1e6:,.0f} MB",
        *(f"{speed:,.0f}" for speed in (own, *peers, ceiling)),
        f"{own / max(peers):.2f}",
    ]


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
    fresh(data.saved, "token ids")  # before the Hub's client is pointed at a test server
    header = ["Data", *readers.READERS, "/ fastest peer"]
    print_table("Shuffled local batches, MB/s", header, list(map(local_speeds, DATA)))
    gcs, _ = start_servers()
    with workspace() as folder:
        stored = fresh(push, "gs://bucket/read")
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
