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
MEMORY_SIZE, TENSOR_ROWS = "32MB", 10_000
SHARDS, SHARD_ROWS, LATENCY = 200, 30, 0.05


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
    """Return the rows a second of an epoch's waiting for batches, and of all of it. The model costs next to nothing."""
    sys.path.insert(0, str(ROOT / ".venv" / "trainers"))
    import torch
    import transformers

    import shardmill

    class Model(torch.nn.Linear):  # type: ignore[misc]
        def forward(self, x: Any) -> dict[str, Any]:
            return {"loss": super().forward(x[:, 0]).square().mean()}

    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(
        folder / "checkpoints", num_train_epochs=1, per_device_train_batch_size=BATCH, **quiet
    )
    dataset = shardmill.load(folder / "tensors", memory_size=MEMORY_SIZE)

    class Timed(shardmill.Trainer if is_own else transformers.Trainer):  # type: ignore[misc]
        waited = 0.0

        def get_batch_samples(self, *arguments: Any) -> Any:
            start = time.perf_counter()
            batches = super().get_batch_samples(*arguments)
            self.waited += time.perf_counter() - start
            return batches

    trainer = Timed(Model(64, 1), arguments, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    touch_memory()
    with measuring() as measured:
        trainer.train()
    return [TENSOR_ROWS / trainer.waited, TENSOR_ROWS / measured.seconds]


def in_trainer(folder: Path) -> None:
    fresh(store_tensors, folder / "tensors", 2, TENSOR_ROWS // 2)
    own, peer = in_turn({str(one): partial(fresh, trainer_steps, folder, one) for one in (True, False)}).values()
    figures = zip(["Getting the rows", "The whole epoch"], own, peer, strict=True)
    rows = [[name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}"] for name, ours, theirs in figures]
    print_table("Trainer, rows/s", ["Time of", "shardmill.Trainer", "Trainer, by number", "Ratio"], rows)


def store_nights(location: str) -> None:
    import shardmill

    for night in range(SHARDS):
        shardmill.push(data.noise(SHARD_ROWS, night), location, f"night-{night}")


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


def from_a_bucket() -> None:
    gcs, _ = start_servers()
    layouts = {"A shard a night": "gs://bucket/nights", "One partition, four row groups a shard": "gs://bucket/cut"}
    fresh(store_nights, "gs://bucket/nights")
    fresh(store_tensors, "gs://bucket/cut", SHARDS, SHARD_ROWS)
    gcs.latency = LATENCY
    seconds = in_turn({name: partial(fresh, first_batch, location) for name, location in layouts.items()})
    rows = [[name, f"{found[0]:.2f}"] for name, found in seconds.items()]
    print_table(f"The first shuffled batch from about {SHARDS} shards on GCS", ["Layout", "Seconds"], rows)


def main() -> None:
    with workspace() as folder:
        by_length(folder / "paragraphs")
        in_trainer(folder)
        from_a_bucket()


if __name__ == "__main__":
    main()
