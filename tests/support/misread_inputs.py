"""Inputs that the first release stored wrongly. `fixtures/format-1-misread` has what it made of each."""

from datetime import date, datetime
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq


def range_index():
    pd.DataFrame({"level": [3, 9]}, pd.RangeIndex(40, 42, name="sensor")).to_parquet("in.parquet")
    return "in.parquet", [{"sensor": 40, "level": 3}, {"sensor": 41, "level": 9}]


def far_int96():
    rows = [{"until": datetime(9999, 1, 1)}]
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    return "in.parquet", rows


def image_path():
    Path("dot.png").write_bytes(b"\x89PNG")
    schema = datasets.Features({"picture": datasets.Image()}).arrow_schema
    pq.write_table(pa.table({"picture": [{"bytes": None, "path": "dot.png"}]}, schema), "in.parquet")
    return "in.parquet", [{"picture": {"bytes": b"\x89PNG", "path": "dot.png"}}]


def date_then_datetime():
    values = [datetime(2026, 1, 5).date(), datetime(2026, 1, 5, 12, 30)]
    return {"at": values}, [{"at": datetime(2026, 1, 5)}, {"at": values[1]}]


def rows_of_lists():
    rows = [{"ids": [1, 2]}, {"ids": [3, 4, 5]}]
    return datasets.Dataset.from_list(rows), rows


# Each makes its input in the current folder, and returns it with the right rows.
MISREAD = {make.__name__: make for make in (range_index, far_int96, image_path, date_then_datetime, rows_of_lists)}

# The rows that the fixtures hold.
STORED = {
    "range_index": [{"level": 3}, {"level": 9}],
    "far_int96": [{"until": pd.Timestamp("1815-03-31 05:56:08.066277376")}],
    "image_path": [{"picture": {"bytes": None, "path": "dot.png"}}],
    "date_then_datetime": [{"at": date(2026, 1, 5)}] * 2,
    "rows_of_lists": [{"ids": number} for number in range(1, 6)],
}
