"""pyarrow imports pandas at its first array, to see whether that is a Series. That adds 19% to a small push."""

import sys
from typing import Any

import pyarrow as pa


class _WithoutPandas:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def put_off_pandas() -> None:
    """Let pyarrow find no pandas. This is only for a process of our own, in which no user's code runs."""
    sys.meta_path.insert(0, finder := _WithoutPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)


def to_python(values: pa.Array | pa.Table) -> list[Any]:
    """Return rows of any type as Python's values. Only pandas has those for nanoseconds, so pyarrow must look again."""
    kinds = values.schema.types if isinstance(values, pa.Table) else [values.type]
    if any("[ns" in str(kind) for kind in kinds):
        pa.array([]).to_pandas()
    return list(values.to_pylist())
