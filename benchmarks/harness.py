"""Measuring in fresh processes, in turn, and printing Markdown."""

import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
ROOT = Path(__file__).resolve().parents[1]
STATE = ROOT / ".state" / "bench"
ROUNDS = int(os.environ.get("ROUNDS", "5"))
os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


def fresh(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a new process, so that no cache, pool or peak carries over."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_memory() -> int:
    match = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


@dataclass
class Measured:
    seconds: float = 0
    added_memory: int = 0  # the peak, above what the process held at the start


def touch_memory() -> None:
    """Give each of the compared tools the same start.

    A virtual machine's host takes back free memory and is slow to return it, so the tool that follows a hungry one
    would run up to twice as fast.
    """
    np.ones(3 * 10**9, np.uint8)


@contextmanager
def measuring() -> Iterator[Measured]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    result, memory, start = Measured(), peak_memory(), time.perf_counter()
    yield result
    result.seconds, result.added_memory = time.perf_counter() - start, peak_memory() - memory


def in_turn(runs: Mapping[str, Callable[[], Sequence[float]]], rounds: int = ROUNDS) -> dict[str, list[float]]:
    """The median of each figure of each run. Taking turns spreads the machine's moods evenly."""
    results: dict[str, list[Sequence[float]]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            results[name].append(run())
    return {
        name: [statistics.median(figures) for figures in zip(*found, strict=True)] for name, found in results.items()
    }


@contextmanager
def workspace() -> Iterator[Path]:
    STATE.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=STATE) as folder:
        os.environ["SHARDMILL_WORK"] = f"{folder}/work"
        yield Path(folder)
    del os.environ["SHARDMILL_WORK"]


def start_servers() -> tuple[Any, Any]:
    """In this process. Those started by `fresh` from now on are their clients."""
    from tests.support.servers import GcsServer, HubServer, client_environment

    gcs, hub = GcsServer(), HubServer()
    os.environ |= {**client_environment(gcs, hub), "HF_HOME": str(STATE / "hf")}
    return gcs, hub


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in ([path] if path.is_file() else path.rglob("*.parquet")))


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
