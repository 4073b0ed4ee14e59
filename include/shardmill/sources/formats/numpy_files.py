"""NumPy's .npy and .npz files. Both are streamed, and nothing is unpickled."""

import math
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardmill.parquet.decoding import BATCH_BYTES


class _Array:
    """An .npy stream whose header has been read."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._fortran, self.dtype = read_header(stream)
        if self.dtype.hasobject:
            raise ValueError(
                f"{name} holds pickled Python objects, which are never loaded. Save numbers or text instead."
            )
        if not self.shape:
            raise ValueError(f"{name} is a single value, not an array with a row for each item.")
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stream, self._name = stream, name

    def blocks(self, rows: int) -> Iterator[NDArray[Any]]:
        starts = range(0, self.shape[0], rows)
        if self._fortran:  # a row is spread over the whole file
            with TemporaryFile() as spool:
                shutil.copyfileobj(self._stream, spool)
                self._expect(self.shape[0] * self.row_bytes, spool.tell())
                for start in starts:  # mapped anew each time, so that pages already read leave memory
                    yield np.memmap(spool, self.dtype, "r", shape=self.shape, order="F")[start : start + rows].copy()
            return
        for start in starts:
            count = min(rows, self.shape[0] - start)
            data = self._stream.read(count * self.row_bytes)
            self._expect(count * self.row_bytes, len(data))
            yield np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:])
        if self._stream.read(1):
            raise ValueError(f"{self._name} is followed by more bytes, as when several arrays are saved to one file.")

    def _expect(self, expected: int, found: int) -> None:
        if found != expected:
            raise ValueError(
                f"{self._name} does not have the length that its header states; the file may be cut short."
            )


def read_npy(stream: IO[bytes]) -> Iterator[NDArray[Any]]:
    array = _Array(stream, "the array")
    return array.blocks(max(1, BATCH_BYTES // max(1, array.row_bytes)))


def read_npz(stream: IO[bytes]) -> Iterator[dict[str, NDArray[Any]]]:
    with zipfile.ZipFile(stream) as archive, ExitStack() as stack:
        arrays = {
            (name := member.removesuffix(".npy")): _Array(stack.enter_context(archive.open(member)), f"array {name}")
            for member in archive.namelist()
        }
        if len({array.shape[0] for array in arrays.values()}) > 1:
            found = ", ".join(f"{name} has {array.shape[0]:,}" for name, array in arrays.items())
            raise ValueError(f"its arrays become columns, so they must have the same number of rows, but {found}.")
        rows = max(1, BATCH_BYTES // max(1, sum(array.row_bytes for array in arrays.values())))
        for blocks in zip(*(array.blocks(rows) for array in arrays.values()), strict=True):
            yield dict(zip(arrays, blocks, strict=True))
