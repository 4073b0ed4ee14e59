"""Peak memory stays flat however much is written."""

import io
import json
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import data
from benchmarks.harness import fresh, measuring, peak_memory, print_table, size_of, workspace

CHUNK_ROWS = 50_000


def push_noise(rows: int, out: Path) -> tuple[float, int]:
    import shardmill

    def batches() -> Iterator[data.Columns]:
        return (data.noise(1000, seed) for seed in range(rows // 1000))

    with measuring() as measured:
        shardmill.push(batches(), out, "p")
    return measured.seconds, peak_memory()


def push_tiny_rows(out: Path) -> tuple[float, int]:
    import numpy as np

    import shardmill

    values = np.random.default_rng(0).integers(0, 256, 80_000_000, np.uint8)
    with measuring() as measured:
        shardmill.push({"x": values}, out)
    return measured.seconds, peak_memory() - values.nbytes


def push_files(source: Path, out: Path) -> tuple[float, int]:
    from shardmill.cli import app

    with measuring() as measured, redirect_stdout(io.StringIO()):
        app(["push", str(source), "--to", str(out), "--effort", "fast"], standalone_mode=False)
    return measured.seconds, peak_memory()


def write_json_lines(folder: Path, files: int, total_bytes: int) -> None:
    """Rows of words drawn at random from the kernel's documentation. Only their bulk matters here."""
    import numpy as np

    random, words = np.random.default_rng(0), np.array(" ".join(data.kernel_documents()[:500]).split(), object)
    folder.mkdir()
    for number in range(files):
        with (folder / f"part-{number}.jsonl").open("w") as file:
            written = 0
            while written < total_bytes // files:
                text = " ".join(words[random.integers(len(words), size=200)])
                written += file.write(json.dumps({"id": written, "tags": text.split()[:3], "text": text}) + "\n")


def main() -> None:
    rows = []

    def record(what: str, out: Path, seconds: float, peak: int) -> None:
        rows.append([what, f"{size_of(out) / 1e9:.3f}", f"{seconds:.1f}", f"{peak / 1e6:.0f}"])

    for times in (1, 10):
        with workspace() as folder:
            record(
                f"{times * CHUNK_ROWS:,} rows of noise", folder, *fresh(push_noise, times * CHUNK_ROWS, folder / "out")
            )
    with workspace() as folder:
        record("80 million one-byte rows, besides those", folder, *fresh(push_tiny_rows, folder / "out"))
    for what, files, size in [
        ("One 2 GB JSON Lines file", 1, 2 * 10**9),
        ("10,000 small JSON Lines files", 10_000, 10**8),
    ]:
        with workspace() as folder:
            write_json_lines(folder / "in", files, size)
            record(what, folder, *fresh(push_files, folder / "in", folder / "out"))
    print_table("Memory", ["Pushed", "Stored, GB", "Seconds", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main()
