"""Stored size, speed and memory beside the tools that people use."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import data, writers
from benchmarks.harness import ROUNDS, STATE, fresh, in_turn, measuring, print_table, size_of, touch_memory, workspace
from benchmarks.writers import PEERS, WRITERS
from shardmill.arrow.sizes import raw_size
from shardmill.insight.inspection import inspect

Figures = dict[str, dict[str, list[float]]]  # by data set and tool: stored / raw, MB/s, added memory
ROUNDINGS: dict[str, dict[str, Any]] = {"`keep_bits: 10`": {"keep_bits": 10}, "`max_error: 0.01`": {"max_error": 0.01}}


def write(name: str, tool: str) -> tuple[float, float, float]:
    columns = data.load(name)
    table = data.as_table(columns)
    raw = sum(raw_size(column) for column in table.columns)
    with workspace() as folder:
        prepare: Callable[..., writers.Write] = (
            partial(writers.push, **ROUNDINGS[tool]) if tool in ROUNDINGS else WRITERS[tool]
        )
        prepare({key: rows[:10] for key, rows in columns.items()}, folder / "warm-up")()  # lazy imports, thread pools
        call = prepare(columns, folder / "out")
        touch_memory()
        with measuring() as measured:
            call()
        return size_of(folder / "out") / raw, raw / 1e6 / measured.seconds, measured.added_memory


def memory_estimates(name: str) -> list[float]:
    """`inspect`'s size in memory over the true one: from manifests, and from samples of pyarrow's file."""
    columns = data.load(name)
    with workspace() as folder:
        writers.push(columns, folder / "own")()
        writers.pyarrow(columns, folder / "plain.parquet")()
        return [
            (inspect(str(folder / out)).memory_bytes or 0) / data.as_table(columns).nbytes
            for out in ("own", "plain.parquet")
        ]


def draw(figures: Figures) -> None:
    import matplotlib.pyplot as plt

    tools = {
        "shardmill push": "#d1495b",
        "datasets": "#edae49",
        "Polars": "#00798c",
        "DuckDB": "#30638e",
        "pyarrow": "#9aa4b2",
    }
    chart, axes = plt.subplots(1, 2, figsize=(10, 6.5), sharey=True, layout="constrained")
    for figure, (axis, title) in enumerate(
        zip(axes, ["Stored / raw (less is better)", "MB/s (more is better)"], strict=True)
    ):
        for place, (tool, colour) in enumerate(tools.items()):
            rows = [row + (place - 2) * 0.16 for row in range(len(figures))]
            axis.barh(
                rows,
                [found[tool][figure] if tool in found else 0 for found in figures.values()],
                0.15,
                label=tool,
                color=colour,
            )
        axis.set_title(title, loc="left")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(range(len(figures)), list(figures))
    axes[0].invert_yaxis()
    chart.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    chart.savefig(STATE / "encode.png", dpi=100, metadata={"Software": None})


def tools_for(name: str) -> list[str]:
    if name == "noise":
        return list(WRITERS)
    peers = [tool for tool in PEERS if tool != "DuckDB" or "float16" not in name]  # it has no such type
    return ["shardmill push", "shardmill push, fast", *peers]


def print_sizes_and_speeds(figures: Figures) -> None:
    tools = ("shardmill push", "shardmill push, fast", *PEERS)
    rows = []
    for name, found in figures.items():
        cells = [f"{found[tool][0]:.3f} at {found[tool][1]:.0f}" if tool in found else "" for tool in tools]
        smallest_peer = min(found[tool][0] for tool in PEERS if tool in found)
        size = found["shardmill push"][0] / smallest_peer
        speeds = [f"{found[tool][1] / found['Polars'][1]:.2f}" for tool in tools[:2]]
        rows.append([name, *cells, f"{size:.3f}", *speeds, f"{found['shardmill push'][2] / 1e6:.0f}"])
    header = ["Data", *tools, "Size / smallest peer", "Speed / Polars", "Fast / Polars", "Added memory, MB"]
    print_table("Stored / raw, at MB/s", header, rows)


def main() -> None:
    figures: Figures = {}
    for name in data.DATA:
        fresh(data.saved, name)
        runs = {tool: partial(fresh, write, name, tool) for tool in tools_for(name)}
        figures[name] = in_turn(runs, ROUNDS if name == "noise" else min(ROUNDS, 3))

    print_sizes_and_speeds(figures)
    noise = figures["noise"]
    rows = [
        [
            tool,
            f"{speed:.0f}",
            f"{speed / noise['datasets'][1]:.2f}",
            f"{speed / noise['Polars'][1]:.2f}",
            f"{memory / 1e6:.0f}",
        ]
        for tool, (_, speed, memory) in noise.items()
    ]
    print_table("410 MB of 125x64 float32", ["Tool", "MB/s", "/ datasets", "/ Polars", "Added memory, MB"], rows)
    estimates = [ratio for name in data.DATA for ratio in fresh(memory_estimates, name)]
    documents = figures["documents"]["shardmill push"][0] / figures["documents"]["datasets"][0]
    more = {
        "Documents, size / datasets' file": f"{documents:.3f}",
        **{f"Log-mel with {way}, stored / raw": f"{fresh(write, 'speech log-mel', way)[0]:.3f}" for way in ROUNDINGS},
        "`inspect`'s size in memory / true size": f"{min(estimates):.2f} to {max(estimates):.2f}",
    }
    print_table("More", ["Figure", "Value"], list(more.items()))
    draw(figures)


if __name__ == "__main__":
    main()
