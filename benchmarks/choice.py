"""How near the encodings that are chosen from samples come to the best that pyarrow writes on the whole data."""

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from benchmarks import data
from benchmarks.harness import print_table, workspace
from shardmill.insight.inspection import inspect
from shardmill.parquet.choice import Choice, allowed_encodings
from shardmill.parquet.writing.arrow_columns import leaves, write_columns
from shardmill.pipeline.push import push_settings


def best_size(column: pa.Table, group_rows: int, level: int) -> int:
    """Return the size of a table of one leaf, in the encoding that is smallest for all its row groups together."""
    ((path, leaf),) = leaves(column[0].combine_chunks(), column.column_names[0])
    settings = push_settings("unused", "train", True, {})
    groups = [column.slice(start, group_rows) for start in range(0, len(column), group_rows)]

    def size(encoding: str) -> int:
        files = (write_columns(group, {path: Choice(encoding, level)}, settings) for group in groups)
        return sum(pq.read_metadata(file).row_group(0).column(0).total_compressed_size for file in files)

    return min(map(size, allowed_encodings(leaf.type, "standard")))


def chosen_over_best(name: str) -> float:
    """Where a column's row groups differ in their zstd level, the best is sought at the highest."""
    table = data.as_table(data.load(name)).combine_chunks()
    with workspace() as folder:
        shardmill.push(table, folder / "out")
        columns = inspect(str(folder / "out")).columns
        group_rows = pq.read_metadata(min(folder.rglob("*.parquet"))).row_group(0).num_rows
    chosen = best = 0
    for column in columns:
        level = max(int(encoding.partition("+zstd")[2] or 1) for encoding in column.encodings)
        chosen += column.stored_bytes or 0
        best += best_size(table.select([column.name]), group_rows, level)
    return chosen / best


def main() -> None:
    rows = [[name, f"{chosen_over_best(name):.3f}"] for name in data.DATA]
    print_table("Choice of encodings", ["Data", "Size / best at the same zstd level"], rows)


if __name__ == "__main__":
    main()
