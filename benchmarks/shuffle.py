"""How well batches are mixed on data that is stored class by class, and what that does to a model."""

import gzip
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import shardmill
from benchmarks import data
from benchmarks.harness import fresh, peak_memory, print_table, touch_memory, workspace

BATCH = 256
PARTITIONS = 100
SEEDS = 5


def push_classes(folder: Path) -> None:
    for label in range(PARTITIONS):
        shardmill.push({**data.noise(1000, label), "label": np.full(1000, label)}, folder, f"{label:03d}")


def mixing(folder: Path, shuffle: Any, workers: int) -> tuple[float, float, int]:
    """Return the mean number of classes in a batch, the seconds to the first batch, and this process's peak memory."""
    batches: Iterable[Any]
    if workers:
        from torch.utils.data import DataLoader
    start = time.perf_counter()
    dataset = shardmill.load(folder)
    if workers:
        batches = DataLoader(dataset.to_torch(BATCH, shuffle), batch_size=None, num_workers=workers)
    else:
        batches = dataset.batches(BATCH, shuffle)
    classes, first_seconds = [], 0.0
    for batch in batches:
        first_seconds = first_seconds or time.perf_counter() - start
        classes.append(len(np.unique(batch["label"])))
    return statistics.mean(classes), first_seconds, peak_memory()


def fashion_mnist(part: str) -> tuple[Any, Any]:
    def content(kind: str, header_bytes: int) -> Any:
        (file,) = data.debian("dataset-fashion-mnist").rglob(f"{part}-{kind}*")
        return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header_bytes)

    return content("images", 16).reshape(-1, 784).astype(np.float32) / 255, content("labels", 8).astype(np.int64)


def accuracy(folder: Path, options: dict[str, Any] | None, seed: int) -> float:
    """Train one hidden layer for two epochs. Without `options`, the rows are shuffled in memory."""
    import torch

    def batches(epoch: int) -> Iterator[tuple[Any, Any]]:
        if options is None:
            order = np.random.default_rng([seed, epoch]).permutation(len(labels))
            return ((images[rows], labels[rows]) for rows in np.split(order, range(BATCH, len(order), BATCH)))
        found = shardmill.load(folder).batches(BATCH, seed=seed, epoch=epoch, **options)
        return ((batch["x"], batch["label"]) for batch in found)

    images, labels = fashion_mnist("train")
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=2 * (len(labels) // BATCH + 1))
    for epoch in range(2):
        for x, y in batches(epoch):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y)).backward()
            optimizer.step()
            schedule.step()
    test_images, test_labels = fashion_mnist("t10k")
    return float((model(torch.from_numpy(test_images)).argmax(1).numpy() == test_labels).mean())


def mean_accuracy(folder: Path, options: dict[str, Any] | None) -> float:
    return statistics.mean(accuracy(folder, options, seed) for seed in range(SEEDS))


def main() -> None:
    rows = []
    with workspace() as folder:
        fresh(push_classes, folder / "classes")
        for shuffle, workers in [(True, 0), (True, 4)]:
            fresh(touch_memory)
            classes, seconds, peak = fresh(mixing, folder / "classes", shuffle, workers)
            rows.append([shuffle, workers, f"{classes:.1f}", f"{seconds:.1f}", "" if workers else f"{peak / 1e6:.0f}"])
    print_table("Mixing", ["shuffle", "Workers", "Classes in a batch", "First batch, s", "Peak memory, MB"], rows)

    orders: dict[str, dict[str, Any] | None] = {
        "A true shuffle, in memory": None,
        "`shuffle=True`": {"shuffle": True},
        '`shuffle_bytes="100MB"`': {"shuffle": True, "shuffle_bytes": "100MB"},
    }
    with workspace() as folder:
        images, labels = fashion_mnist("train")
        by_class = np.argsort(labels, kind="stable")
        shardmill.push({"x": images[by_class], "label": labels[by_class]}, folder / "sorted")
        found = [[name, f"{fresh(mean_accuracy, folder / 'sorted', options):.1%}"] for name, options in orders.items()]
    print_table("Fashion-MNIST as float32, sorted by class", ["Order", "Test accuracy"], found)


if __name__ == "__main__":
    main()
