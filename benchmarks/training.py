"""Random rows by number beside `datasets`, and a mix beside its sources."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import data
from benchmarks.harness import fresh, in_turn, measuring, print_table, touch_memory, workspace

BATCH, LENGTH = 32, 1024


def store(folder: Path) -> None:
    import datasets

    import shardmill

    paragraphs = [paragraph for text in data.load("documents")["text"].to_pylist() for paragraph in text.split("\n\n")]
    table = pa.table({"id": range(len(paragraphs)), "text": paragraphs})
    shardmill.push(table, folder / "shardmill")
    datasets.Dataset(table).save_to_disk(folder / "datasets")
    documents = data.load("token ids")["ids"]
    packed = data.as_table(next(shardmill.pack({"ids": documents}, "ids", LENGTH)))
    cut = len(packed) * 7 // 10
    for name, rows in {"web": packed[:cut], "code": packed[cut:]}.items():
        shardmill.push(rows, folder / "tokens" / name)
    for name, thousands in {"web": 28, "code": 12}.items():
        shardmill.push((data.noise(1000, seed) for seed in range(thousands)), folder / "tensors" / name, "p")


def by_number(folder: Path, tool: str) -> list[float]:
    """Return the milliseconds for a batch in the second epoch, fetched as a `DataLoader` does."""
    import datasets

    import shardmill

    dataset = shardmill.load(folder / tool) if tool == "shardmill" else datasets.load_from_disk(folder / tool)
    for epoch in range(2):
        order = np.random.default_rng(epoch).permutation(len(dataset)).tolist()
        batches = [order[start : start + BATCH] for start in range(0, len(order), BATCH)]
        with measuring() as measured:
            assert all(dataset.__getitems__(batch)[-1]["id"] == batch[-1] for batch in batches)
    return [1000 * measured.seconds / len(batches)]


def mixed_or_alone(folder: Path, is_mixed: bool, count: int) -> list[float]:
    """Return the rows a second over so many passes, after one to warm up. The weights are the sources' sizes."""
    import shardmill

    sources = {name: shardmill.load(folder / name) for name in ("web", "code")}
    mix = shardmill.mix(sources, {"web": 0.7, "code": 0.3})
    for passes in (1, count):
        steps = passes * sum(map(len, sources.values())) // BATCH
        alone = (
            source.batches(BATCH, True, epoch=epoch, shuffle_bytes="500MB")
            for epoch in range(passes)
            for source in sources.values()
        )
        touch_memory()
        with measuring() as measured:
            rows = sum(
                len(next(iter(batch.values())))
                for batches in ([mix.batches(BATCH, steps)] if is_mixed else alone)
                for batch in batches
            )
    return [rows / measured.seconds]


def main() -> None:
    with workspace() as folder:
        fresh(store, folder)
        own, peer = in_turn(
            {tool: partial(fresh, by_number, folder, tool) for tool in ("shardmill", "datasets")}
        ).values()
        rows = [[f"{BATCH} rows by number, ms", f"{own[0]:.2f}", f"{peer[0]:.2f}, datasets", f"{peer[0] / own[0]:.2f}"]]
        for kind, passes in {"tokens": 5, "tensors": 1}.items():
            runs = {str(one): partial(fresh, mixed_or_alone, folder / kind, one, passes) for one in (True, False)}
            (mixed,), (alone,) = in_turn(runs).values()
            rows.append([f"A mix of {kind}, rows/s", f"{mixed:,.0f}", f"{alone:,.0f}, alone", f"{mixed / alone:.2f}"])
    print_table("Rows by number, and mixing", ["Work", "shardmill", "Peer", "Speed / peer"], rows)


if __name__ == "__main__":
    main()
