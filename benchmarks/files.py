"""From an input file to Parquet, as whole commands, beside the tools that people use."""

import compileall
import os
import subprocess
import sys
import time
from functools import partial

from benchmarks import input_files
from benchmarks.harness import ROOT, fresh, in_turn, print_table, size_of, touch_memory, workspace

_DATASETS_BUILDERS = {"CSV": "csv", "JSON Lines": "json", "Parquet": "parquet"}
_POLARS_READERS = {"CSV": "scan_csv", "JSON Lines": "scan_ndjson", "Parquet": "scan_parquet"}
TOOLS = ("shardmill", "datasets", "Polars", "DuckDB")


def command(tool: str, kind: str, source: str, out: str) -> list[str]:
    if tool == "shardmill":
        return [sys.executable, "-m", "shardmill", "push", source, "--to", out, "--effort", "fast"]
    loading = f"{_DATASETS_BUILDERS[kind]!r}, data_files={source!r}, split='train', cache_dir={out + '-cache'!r}"
    query = f"copy (from '{source}') to '{out}' (format parquet, compression zstd)"
    programs = {
        "datasets": f"import datasets; datasets.load_dataset({loading}).to_parquet({out!r})",
        "Polars": f"import polars; polars.{_POLARS_READERS[kind]}({source!r}).sink_parquet({out!r})",
        "DuckDB": f"import duckdb; duckdb.execute({query!r})",
    }
    return [sys.executable, "-c", programs[tool]]


def convert(tool: str, kind: str) -> tuple[float, int, int]:
    """Return the seconds, the peak memory and the stored size."""
    with workspace() as folder:
        arguments = command(tool, kind, str(input_files.saved(kind)), str(folder / "out"))
        environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
        fresh(touch_memory)  # elsewhere, since a child's peak starts from its parent's
        start = time.perf_counter()
        process = subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), arguments)
        return seconds, usage.ru_maxrss * 1024, size_of(folder / "out")


def main() -> None:
    compileall.compile_dir(ROOT / "include", quiet=1)  # as installing has done for the peers
    rows = []
    for kind in input_files.FILES:
        size = fresh(input_files.saved, kind).stat().st_size
        found = in_turn({tool: partial(convert, tool, kind) for tool in TOOLS})
        seconds = {tool: figures[0] for tool, figures in found.items()}
        rows.append(
            [
                f"{kind}, {size / 1e6:.0f} MB",
                *(f"{seconds[tool]:.1f} s, {found[tool][2] / 1e6:.0f} MB" for tool in TOOLS),
                f"{seconds['datasets'] / seconds['shardmill']:.2f}",
                f"{min(seconds['Polars'], seconds['DuckDB']) / seconds['shardmill']:.2f}",
                f"{found['shardmill'][1] / 1e6:.0f}",
            ]
        )
    header = ["Input", *TOOLS, "Speed / datasets", "Speed / faster of Polars and DuckDB", "Peak memory, MB"]
    print_table("Files, with the stored size", header, rows)


if __name__ == "__main__":
    main()
