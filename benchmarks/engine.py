"""How busy a run keeps its generator, and the whole job beside the usual recipe."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import yaml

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

BATCH_ROWS, BATCH_SECONDS = 1000, 0.1  # 32 MB
BATCHES = 200  # of a run that only keeps its generator busy
JOB_CHUNKS, JOB_BATCHES = 16, 5
LATENCY, BANDWIDTH = 0.05, 50e6
_numbers = itertools.count()


@cache
def _noise() -> Any:
    return data.noise(BATCH_ROWS)["x"]


def generate(chunk: Any) -> Iterator[data.Columns]:
    """Waits as for a GPU, and refills one array. Only a value of each row changes, so that this takes no core."""
    for batch in range(chunk.params["batches"]):
        time.sleep(BATCH_SECONDS)
        _noise()[:, 0, 0] = chunk.index * chunk.params["batches"] + batch
        yield {"x": _noise()}


def run(chunks: int, batches: int, locations: list[str]) -> list[float]:
    """Return the seconds, the peak memory, and the largest share of the processor time that one thread had to take."""
    import shardmill
    from shardmill.storage import gcs, hub  # noqa: F401 (imported before the clock starts)

    data.as_table({"x": _noise()})  # pyarrow imports pandas on first use
    with workspace() as folder:
        source = {"python": "__mp_main__:generate", "version": 1, "chunks": chunks, "params": {"batches": batches}}
        destinations = {f"to{number}": location for number, location in enumerate(locations or ["out"])}
        (folder / "spec.yaml").write_text(yaml.safe_dump({"name": "n", "source": source, "destinations": destinations}))
        watch, start = _ThreadWatch(), time.process_time()
        with measuring() as measured:
            shardmill.run(folder / "spec.yaml", "p", progress=watch.look)
        watch.look()
        return [measured.seconds, peak_memory(), max(watch.seconds.values()) / (time.process_time() - start)]


class _ThreadWatch:
    """The processor time of the generator's thread, and of each that takes a stage's steps in their order."""

    def __init__(self) -> None:
        self._before = self._times()
        self.seconds: Counter[str] = Counter()

    def look(self, _: object = None) -> None:
        times = self._times()
        for thread in threading.enumerate():
            if (thread is threading.main_thread() or "in-order" in thread.name) and thread.native_id in times:
                self.seconds[thread.name] = times[thread.native_id] - self._before.get(thread.native_id, 0)

    @staticmethod
    def _times() -> dict[int | None, Any]:
        return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}


def usual_recipe(name: str) -> list[float]:
    import datasets
    from google.cloud import storage
    from huggingface_hub import HfApi

    with workspace() as folder, measuring() as measured:
        bucket, hub = storage.Client().bucket("bucket"), HfApi()
        hub.create_repo(f"acme/{name}", repo_type="dataset", private=True)
        for index in range(JOB_CHUNKS):
            batches = generate(SimpleNamespace(index=index, params={"batches": JOB_BATCHES}))
            rows = np.concatenate([batch["x"].copy() for batch in batches])
            file = Path(folder, f"{index}.parquet")
            datasets.Dataset.from_dict({"x": rows}).to_parquet(file)
            bucket.blob(f"{name}/{file.name}").upload_from_filename(file)
            hub.upload_file(path_or_fileobj=file, path_in_repo=file.name, repo_id=f"acme/{name}", repo_type="dataset")
            file.unlink()
    return [measured.seconds]


def busy_share() -> None:
    sizes = (1, 5, 20)
    found = in_turn({str(size): partial(fresh, run, BATCHES // size, size, []) for size in sizes}, rounds=3)
    rows = [
        [size, f"{BATCHES * BATCH_SECONDS / seconds:.1%}", f"{serial:.1%}", f"{peak / 1e6:.0f}"]
        for size, (seconds, peak, serial) in found.items()
    ]
    header = ["Batches in a chunk", "Generator at work", "Busiest serial stage", "Peak memory, MB"]
    print_table(f"{BATCHES} batches of 32 MB, each after {BATCH_SECONDS} s", header, rows)


def whole_job() -> None:
    servers = start_servers()

    def on_fresh_servers(is_ours: bool) -> list[float]:
        name = f"d{next(_numbers)}"
        for server in servers:
            server.reset()
            server.latency, server.bandwidth = LATENCY, BANDWIDTH
        servers[0].gives_md5 = False
        touch_memory()
        if is_ours:
            return fresh(run, JOB_CHUNKS, JOB_BATCHES, [f"gs://bucket/{name}", f"hf://datasets/acme/{name}"])[:1]
        return fresh(usual_recipe, name)

    found = in_turn({"shardmill": partial(on_fresh_servers, True), "usual": partial(on_fresh_servers, False)}, rounds=3)
    (ours,), (usual,) = found.values()
    row = [f"{ours:.1f}", f"{usual:.1f}", f"{usual / ours:.1f}x as fast"]
    title = f"The whole job: {JOB_CHUNKS} chunks of {JOB_BATCHES} such batches, to GCS and the Hub"
    print_table(title, ["shardmill, s", "The usual recipe, s", "Ratio"], [row])


if __name__ == "__main__":
    busy_share()
    whole_job()
