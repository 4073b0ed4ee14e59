"""NumPy's .npy and .npz files. Both are streamed, and nothing is unpickled."""

import math
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO, Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardmill.inputs.formats.base import InputFormat, check_columns, check_row_bytes
from shardmill.parquet.decoding import BATCH_BYTES


class NpyFormat(InputFormat):
    """One array, whose first axis is the rows."""

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[NDArray[Any]]:
        array = _StoredArray(stream, "the array")
        return array.blocks(_rows_per_batch(array.row_bytes))


class NpzFormat(InputFormat):
    """A zip archive of arrays, each of which becomes a column."""

    needs_seeking = True
    parse_errors = (zipfile.BadZipFile, zlib.error)

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[dict[str, NDArray[Any]]]:
        with zipfile.ZipFile(stream) as archive, ExitStack() as stack:
            check_columns(len(archive.namelist()))
            arrays = {}
            for member in archive.namelist():
                column = member.removesuffix(".npy")
                member_stream = stack.enter_context(archive.open(member))
                arrays[column] = _StoredArray(member_stream, f"array {column}")

            row_counts = {array.shape[0] for array in arrays.values()}
            if len(row_counts) > 1:
                found = ", ".join(f"{column} has {array.shape[0]:,}" for column, array in arrays.items())
                raise ValueError(f"its arrays become columns, so they must have the same number of rows, but {found}.")

            rows = _rows_per_batch(sum(array.row_bytes for array in arrays.values()))
            block_streams = [array.blocks(rows) for array in arrays.values()]
            for blocks in zip(*block_streams, strict=True):
                yield dict(zip(arrays, blocks, strict=True))


def _rows_per_batch(row_bytes: int) -> int:
    check_row_bytes(row_bytes)
    return max(1, BATCH_BYTES // max(1, row_bytes))


class _StoredArray:
    """An .npy stream whose header has been read."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        version = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        self.shape, self._fortran_order, self.dtype = read_header(stream)
        if self.dtype.hasobject:
            raise ValueError(
                f"{name} holds pickled Python objects, which are never loaded. Save numbers or text instead."
            )
        if not self.shape:
            raise ValueError(f"{name} is a single value, not an array with a row for each item.")
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stream, self._name = stream, name

    def blocks(self, rows: int) -> Iterator[NDArray[Any]]:
        """Yield the array, so many rows at a time."""
        return self._fortran_blocks(rows) if self._fortran_order else self._c_blocks(rows)

    def _fortran_blocks(self, rows: int) -> Iterator[NDArray[Any]]:
        """In Fortran order a row is spread over the whole file, which is therefore copied to disk and mapped."""
        with TemporaryFile() as spool:
            shutil.copyfileobj(self._stream, spool)
            self._check_length(self.shape[0] * self.row_bytes, spool.tell())
            for start in range(0, self.shape[0], rows):  # mapped anew each time, so that pages read leave memory
                yield np.memmap(spool, self.dtype, "r", shape=self.shape, order="F")[start : start + rows].copy()

    def _c_blocks(self, rows: int) -> Iterator[NDArray[Any]]:
        for start in range(0, self.shape[0], rows):
            count = min(rows, self.shape[0] - start)
            data = self._stream.read(count * self.row_bytes)
            self._check_length(count * self.row_bytes, len(data))
            yield np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:])
        if self._stream.read(1):
            raise ValueError(f"{self._name} is followed by more bytes, as when several arrays are saved to one file.")

    def _check_length(self, expected: int, found: int) -> None:
        if found != expected:
            raise ValueError(
                f"{self._name} does not have the length that its header states; the file may be cut short."
            )
