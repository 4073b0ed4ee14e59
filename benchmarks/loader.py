"""The loader: batches by length, Trainer's steps, and the wait for the first batch from a bucket."""

import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks import data
from benchmarks.harness import ROOT, fresh, in_turn, measuring, print_table, start_servers, touch_memory, workspace

BATCH, LONGEST, SEEDS = 32, 1024, 3
MEMORY_SIZE, TENSOR_ROWS, TRAINER_STEPS = "32MB", 10_000, 100
SHARDS, LATENCY = 200, 0.05


def store_paragraphs(folder: Path) -> None:
    """A token is a byte. The paragraphs stay in their documents' order, and every tenth is kept for the test."""
    import shardmill

    paragraphs = [one.encode()[:LONGEST] for text in data.kernel_documents() for one in text.split("\n\n")]
    rows = [np.frombuffer(one, np.uint8) for one in paragraphs if len(one) > 1]
    for split, own in {"train": [row for number, row in enumerate(rows) if number % 10], "test": rows[::10]}.items():
        shardmill.push({"ids": pa.array(own, pa.list_(pa.uint8()))}, folder, "p", split=split)


def padding_and_loss(folder: Path, is_by_length: bool, seed: int) -> tuple[float, float, int]:
    """Train for an epoch to predict a byte from the three before it. Both ways take about as many steps."""
    import torch

    import shardmill

    def summed_loss(batch: dict[str, Any]) -> tuple[Any, int]:
        ids, is_own = batch["ids"].long(), batch["ids_mask"][:, 1:]
        contexts = torch.nn.functional.pad(ids[:, :-1], (2, 0)).unfold(1, 3, 1)[is_own]
        return torch.nn.functional.cross_entropy(model(contexts), ids[:, 1:][is_own], reduction="sum"), len(contexts)

    train = shardmill.load(folder)
    budget = round(BATCH * len(train.to_table()["ids"].combine_chunks().flatten()) / len(train))
    size: dict[str, Any] = {"max_tokens": budget, "length": "ids"} if is_by_length else {"batch_size": BATCH}
    loader = train.loader(shuffle=True, seed=seed, pad=0, **size)  # the dataset fits, so the shuffle is a true one
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 256))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=len(loader))
    own = padded = 0
    for batch in loader:
        own, padded = own + int(batch["ids_mask"].sum()), padded + batch["ids"].numel()
        optimizer.zero_grad()
        (summed_loss(batch)[0] / budget).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        losses, counts = zip(*map(summed_loss, shardmill.load(folder, "test").loader(256, pad=0)), strict=True)
    return 1 - own / padded, float(sum(losses)) / sum(counts), len(loader)


def by_length(folder: Path) -> None:
    fresh(store_paragraphs, folder)
    rows = []
    for name, is_by_length in {f"A true shuffle, {BATCH} rows a batch": False, "By length": True}.items():
        padding, losses, steps = zip(
            *(fresh(padding_and_loss, folder, is_by_length, seed) for seed in range(SEEDS)), strict=True
        )
        loss = f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}"
        rows.append([name, f"{steps[0]:,}", f"{statistics.mean(padding):.1%}", loss])
    print_table("Paragraphs", ["Batches", "Steps", "Padding", "Test loss"], rows)


def store_tensors(location: str | Path, shards: int, rows: int) -> None:
    import shardmill

    def batches() -> Iterator[data.Columns]:
        return (data.noise(rows, seed) for seed in range(shards))

    shardmill.push(batches(), location, "p", shard_size=rows * 125 * 64 * 4 * 6 // 7)


def trainer_steps(folder: Path, is_own: bool) -> list[float]:
    """Return the rows a second of a whole `train`, with a model that costs next to nothing."""
    sys.path.insert(0, str(ROOT / ".venv" / "trainers"))
    import torch
    import transformers

    import shardmill

    class Model(torch.nn.Linear):  # type: ignore[misc]
        def forward(self, x: Any) -> dict[str, Any]:
            return {"loss": super().forward(x[:, 0]).square().mean()}

    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(
        folder / "checkpoints", max_steps=TRAINER_STEPS, per_device_train_batch_size=BATCH, **quiet
    )
    dataset = shardmill.load(folder / "tensors", memory_size=MEMORY_SIZE)
    trainer = (shardmill.Trainer if is_own else transformers.Trainer)(Model(64, 1), arguments, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    touch_memory()
    with measuring() as measured:
        trainer.train()
    return [TRAINER_STEPS * BATCH / measured.seconds]


def first_batch(location: str) -> list[float]:
    """Return the seconds from `load` on, with an empty cache."""
    from tempfile import TemporaryDirectory

    from shardmill import load

    touch_memory()
    with TemporaryDirectory() as cache:
        start = time.perf_counter()
        with load(location, cache_dir=cache).batches(BATCH, shuffle=True) as batches:
            next(batches)
            return [time.perf_counter() - start]


def main() -> None:
    with workspace() as folder:
        by_length(folder / "paragraphs")
        fresh(store_tensors, folder / "tensors", 2, TENSOR_ROWS // 2)
        (own,), (peer,) = in_turn(
            {str(one): partial(fresh, trainer_steps, folder, one) for one in (True, False)}
        ).values()
        figures = [[f"{own:,.0f}", f"{peer:,.0f}", f"{own / peer:.1f}"]]
        print_table("Trainer, rows/s", ["shardmill.Trainer", "Trainer, by number", "Ratio"], figures)

        gcs, _ = start_servers()
        fresh(store_tensors, "gs://bucket/shards", SHARDS, 30)
        gcs.latency = LATENCY
        ((seconds,),) = in_turn({"first": partial(fresh, first_batch, "gs://bucket/shards")}).values()
        shards = sum(name.endswith(".parquet") for name in gcs.buckets["bucket"])
        print_table("The first shuffled batch from GCS", ["Shards", "Seconds"], [[shards, f"{seconds:.2f}"]])


if __name__ == "__main__":
    main()
