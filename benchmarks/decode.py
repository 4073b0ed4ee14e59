"""Reading a whole dataset into memory, beside Polars reading its own file of the same rows."""

from functools import partial
from pathlib import Path

from benchmarks import data, writers
from benchmarks.harness import fresh, in_turn, measuring, print_table, touch_memory, workspace

TOOLS = ("shardmill push", "Polars")


def store(name: str, folder: Path) -> int:
    columns = data.load(name)
    for tool in TOOLS:
        writers.WRITERS[tool](columns, folder / tool)()
    return int(data.as_table(columns).nbytes)


def read(folder: Path, tool: str) -> list[float]:
    import polars

    import shardmill

    for _ in range(2):  # the second counts: the first also pays for lazy imports
        touch_memory()
        with measuring() as measured:
            polars.read_parquet(folder / tool) if tool == "Polars" else shardmill.load(folder / tool).to_table()
    return [measured.seconds]


def main() -> None:
    rows = []
    for name in data.DATA:
        with workspace() as folder:
            size = fresh(store, name, folder)
            seconds = in_turn({tool: partial(fresh, read, folder, tool) for tool in TOOLS})
        own, peer = (size / 1e6 / seconds[tool][0] for tool in TOOLS)
        rows.append([name, f"{own:,.0f}", f"{peer:,.0f}", f"{own / peer:.2f}"])
    print_table("Reading all rows, MB/s", ["Data", "shardmill", "Polars", "Speed / Polars"], rows)


if __name__ == "__main__":
    main()
