"""Whether the time to read a table grows only in proportion to its columns."""

import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shardmill
from benchmarks.harness import print_table, workspace


def seconds_to_read(folder: Path, columns: int) -> tuple[float, float]:
    """Return shardmill's time and pyarrow's."""
    file, matching = folder / f"{columns}.parquet", pc.field("c7") == 1
    pq.write_table(pa.table({f"c{number}": [1] for number in range(columns)}), file)
    start = time.process_time()
    shardmill.load(file).to_table(filter=matching)
    middle = time.process_time()
    pq.read_table(file, filters=matching)
    return middle - start, time.process_time() - middle


def main() -> None:
    rows = []
    with workspace() as folder:
        seconds_to_read(folder, 10)  # for the imports
        for columns in (1000, 5000, 25_000):
            own, peer = seconds_to_read(folder, columns)
            rows.append([f"{columns:,}", f"{1e6 * own / columns:.0f}", f"{own / peer:.1f}"])
    print_table("Reading one row with a filter", ["Columns", "Microseconds a column", "Time / pyarrow's"], rows)


if __name__ == "__main__":
    main()
