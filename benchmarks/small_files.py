"""Many small files, and a single row, as whole commands beside their peers."""

import compileall
import os
import subprocess
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks import data, input_files
from benchmarks.harness import ROOT, STATE, fresh, in_turn, print_table, start_servers, workspace

_JSON_FILES, _ROWS_A_FILE, _PICTURES, _REMOTE_FILES = 5000, 20, 20_000, 1000
_LATENCY = 0.05

_DUCKDB = """
import sys, duckdb
duckdb.execute(f"copy (from '{sys.argv[1]}/*.jsonl') to '{sys.argv[2]}' (format parquet, compression zstd)")
"""
_PYARROW = """
import pathlib, sys, pyarrow as pa, pyarrow.parquet as pq
files = sorted(pathlib.Path(sys.argv[1]).rglob("*.png"))
images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
pq.write_table(pa.table({"image": images, "label": [file.parent.name for file in files]}), sys.argv[2])
"""
_ONE_AT_A_TIME = """
import sys
from google.cloud import storage
for blob in storage.Client("project").list_blobs("bucket", prefix="small/"):
    blob.download_as_bytes()
"""


def saved() -> Path:
    """Paragraphs of the kernel's source, and Fashion-MNIST in ten folders."""
    from PIL import Image

    folder, unfinished = STATE / "small", STATE / "small.unfinished"
    if folder.exists():
        return folder
    (unfinished / "json").mkdir(parents=True, exist_ok=True)
    with input_files.saved("JSON Lines").open("rb") as lines:
        for number in range(_JSON_FILES):
            (unfinished / "json" / f"{number:04d}.jsonl").write_bytes(b"".join(islice(lines, _ROWS_A_FILE)))
    for number, pixels in enumerate(data.load("images, uint8")["x"][:_PICTURES]):
        (label := unfinished / "png" / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(label / f"{number:05d}.png")
    (unfinished / "one.jsonl").write_text('{"id": 1, "text": "one row"}\n')
    return unfinished.rename(folder)


def seconds(program: list[str], source: str, is_push: bool = False) -> list[float]:
    """Each push has an empty cache, so that it must digest its files."""
    with workspace() as folder:
        arguments = [source, *(["--to"] if is_push else []), str(folder / "out")]
        environment = {**os.environ, "SHARDMILL_CACHE": str(folder / "cache")}
        start = time.perf_counter()
        subprocess.run([sys.executable, *program, *arguments], env=environment, check=True, capture_output=True)
        return [time.perf_counter() - start]


def compare(work: str, source: Path | str, peer: str, program: str, rounds: int = 5) -> list[str]:
    push = ["-m", "shardmill", "push"]
    runs = {"own": partial(seconds, push, str(source), True), "peer": partial(seconds, ["-c", program], str(source))}
    (own,), (theirs,) = in_turn(runs, rounds).values()
    return [work, f"{own:.2f}", f"{theirs:.2f}, {peer}", f"{theirs / own:.2f}"]


def main() -> None:
    compileall.compile_dir(ROOT / "include", quiet=1)  # as installing has done for the peers
    folder = fresh(saved)
    rows = [
        compare(f"{_JSON_FILES:,} JSON Lines files of {_ROWS_A_FILE} rows", folder / "json", "DuckDB", _DUCKDB),
        compare(f"{_PICTURES:,} PNGs", folder / "png", "pyarrow", _PYARROW),
        compare("One row", folder / "one.jsonl", "`import pyarrow.parquet`", "import pyarrow.parquet"),
    ]
    gcs, _ = start_servers()
    for file in sorted((folder / "json").iterdir())[:_REMOTE_FILES]:
        gcs.put("bucket", f"small/{file.name}", file.read_bytes())
    gcs.latency = _LATENCY
    work = f"{_REMOTE_FILES:,} of the JSON Lines files on GCS"
    rows.append(compare(work, "gs://bucket/small", "only downloading each in turn", _ONE_AT_A_TIME, rounds=1))
    print_table("Small files, seconds", ["Input", "shardmill", "Peer", "Speed / peer"], rows)


if __name__ == "__main__":
    main()
