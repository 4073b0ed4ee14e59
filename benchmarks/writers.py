"""The tools that are compared. Each prepares its input, and returns the call that is timed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data import Columns, as_table
from shardmill.spec.keys import Effort

Write = Callable[[], object]


def push(data: Columns, out: Path, effort: Effort = "balanced", **rounding: float) -> Write:
    """Digest, choose, encode, decode and compare, hash, sync to disk, check, commit, and write the card."""
    from shardmill import push
    from shardmill.storage import folder  # noqa: F401 (imported here, as the peers' modules are, and not while timed)

    return lambda: push(data, out, columns={"x": rounding} if rounding else None, effort=effort)


def datasets(data: Columns, out: Path) -> Write:
    import datasets

    shape = data["x"].shape[1:] if "x" in data else ()
    features = datasets.Features(x=datasets.Array2D(shape, data["x"].dtype.name)) if len(shape) == 2 else None
    return lambda: datasets.Dataset.from_dict(data, features).to_parquet(out)


def polars(data: Columns, out: Path) -> Write:
    import polars

    frame = polars.DataFrame(data)
    return lambda: frame.write_parquet(out)


def duckdb(data: Columns, out: Path) -> Write:
    import duckdb

    database = duckdb.connect().register("source", as_table(data))
    return lambda: database.execute(f"copy source to '{out}' (format parquet, compression zstd, parquet_version v2)")


def pyarrow(data: Columns, out: Path) -> Write:
    table = as_table(data)
    return lambda: pq.write_table(table, out)


def ceiling(data: Columns, out: Path) -> Write:
    """A bare byte split and zstd 1 on all cores, with no Parquet and no checks."""
    from shardmill.runtime.cores import cores
    from shardmill.runtime.threads import ordered_map

    flat, step, codec = data["x"].reshape(-1), 1 << 18, pa.Codec("zstd", 1)

    def pack(start: int) -> pa.Buffer:
        return codec.compress(flat[start : start + step].view(np.uint8).reshape(-1, flat.itemsize).T.ravel())

    def write() -> None:
        with out.open("wb") as file:
            file.writelines(ordered_map(pack, range(0, len(flat), step), cores()))

    return write


WRITERS: dict[str, Callable[[Columns, Path], Write]] = {
    "shardmill push": push,
    "shardmill push, fast": partial(push, effort="fast"),
    "datasets": datasets,
    "Polars": polars,
    "DuckDB": duckdb,
    "pyarrow": pyarrow,
    "ceiling": ceiling,
}
PEERS = ("datasets", "Polars", "DuckDB", "pyarrow")
