"""What adding a small column to published tensors costs, beside publishing them."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.harness import fresh, in_turn, measuring, peak_memory, print_table, touch_memory, workspace

ROWS = 32_000  # 1.02 GB


def from_id(batch: Any) -> dict[str, Any]:
    return {"a": np.sin(batch["id"].to_numpy())}


def from_tensor(batch: Any) -> dict[str, Any]:
    return {"b": batch["x"].flatten().flatten().to_numpy().reshape(len(batch), -1)[:, 0]}


def step(name: str, location: str) -> list[float]:
    """Return the processor time, the seconds and the peak memory."""
    import shardmill

    repository = shardmill.Repository(location)
    data.as_table({"id": np.arange(1)})  # pyarrow imports pandas on first use
    rows = {"id": np.arange(ROWS), **data.noise(ROWS)} if name == "push" else {}
    steps: dict[str, Callable[[], object]] = {
        "push": lambda: shardmill.push(iter([rows]), location, "p"),
        "id": lambda: repository.alter(from_id, "id"),
        "x": lambda: repository.alter(from_tensor, "x"),
        "delete": lambda: repository.delete("id", 5),
    }
    start = time.process_time()
    with measuring() as measured:
        steps[name]()
    return [time.process_time() - start, measured.seconds, peak_memory()]


LABELS = {
    "push": "Publishing them",
    "id": "Adding a column, made from the ids",
    "x": "Adding one made from the tensors",
    "delete": "Deleting one row",
}


def one_round() -> list[float]:
    figures = []
    with workspace() as folder:
        for name in LABELS:
            touch_memory()
            figures += fresh(step, name, str(folder / "out"))
    return figures


if __name__ == "__main__":
    found = np.reshape(in_turn({"all": one_round})["all"], (len(LABELS), -1))
    rows = [
        [
            label,
            f"{cpu:.2f}",
            f"{cpu / found[0, 0]:.2f}",
            f"{seconds:.2f}",
            "" if name == "push" else f"{peak / 1e6:.0f}",
        ]
        for (name, label), (cpu, seconds, peak) in zip(LABELS.items(), found, strict=True)
    ]
    print_table("1 GB of tensors in a folder", ["", "Processor, s", "/ publishing", "Seconds", "Peak memory, MB"], rows)
