"""Image and audio columns: paths become the files' bytes, in the form that `datasets` loads."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.errors import RowError
from shardmill.metadata.features import MEDIA
from shardmill.tables.schemas import describe, quoted
from shardmill.tables.values import Sizes


def file_sizes(name: str, column: pa.ChunkedArray, folder: Path) -> Sizes:
    """The bytes that embedding will add to each row."""
    sizes = np.zeros(len(column), np.int64)
    for row, (data, path) in enumerate(_items(name, column)):
        if data is None and path is not None:
            if not (folder / path).is_file():
                raise RowError(row, f"column {quoted(name)} names {folder / path}, which is not a file.")
            sizes[row] = (folder / path).stat().st_size
    return sizes


def embedded(name: str, column: pa.Array, folder: Path) -> pa.Array:
    """Only a file's own name is kept, for its extension: where it lay is nobody else's business."""
    rows: list[dict[str, bytes | str | None] | None] = []
    for row, (data, path) in enumerate(_items(name, column)):
        try:
            data = (folder / path).read_bytes() if data is None and path else data
        except OSError as error:
            raise RowError(
                row, f"column {quoted(name)} names {path}, which cannot be read: {error.strerror}."
            ) from None
        rows.append(
            None if data is None else {"bytes": data, "path": path and path.replace("\\", "/").rpartition("/")[2]}
        )
    return pa.array(rows, MEDIA)


def _items(name: str, column: pa.Array | pa.ChunkedArray) -> list[tuple[bytes | None, str | None]]:
    items = []
    for row, value in enumerate(column.to_pylist()):
        if isinstance(value, dict) and value.keys() <= {"bytes", "path"}:
            items.append((value.get("bytes"), value.get("path")))
        elif isinstance(value, bytes | str | None):
            items.append((value, None) if isinstance(value, bytes) else (None, value))
        else:
            raise RowError(row, f"column {quoted(name)} takes paths or encoded bytes, found {describe(column.type)}.")
    return items
