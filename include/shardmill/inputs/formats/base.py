"""What an input format has to provide, and the limits that it checks before a parser runs out of memory."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from decimal import Decimal
from functools import partial
from typing import Any, BinaryIO, ClassVar

import pyarrow as pa

from shardmill.arrow.sizes import row_sizes
from shardmill.names import MAX_COLUMNS, MAX_DEPTH, MAX_ROW_BYTES
from shardmill.parquet.decoding import count_leaves
from shardmill.runtime.threads import map_blocks
from shardmill.spec import Column, ReadOptions

ROW_LIMIT = f"{MAX_ROW_BYTES / 1e9:g} GB"
ROW_TOO_LARGE = f"a row is larger than the limit of {ROW_LIMIT}. Cut it into several rows."
LINE_TOO_LONG = f"a line is longer than the limit of {ROW_LIMIT}. Cut it into several lines, or check `format`."
TOO_DEEP = f"a value nests more than {MAX_DEPTH} deep, which is the limit. Flatten it, or store it as text."
EXACT_INTEGERS = 2**53  # a float holds all up to here
_MAX_CELLS = 8_000_000
KnownType = Callable[[str], pa.DataType | None]  # from a column's name to the type that other rows have there, if any


class InputFormat(ABC):
    """Turns the bytes of one kind of file into batches.

    `FileReader` does what all formats share: it opens and decompresses a file, renames its columns, and names the file
    in the message when a format raises a `ValueError`, an `OSError` or one of Arrow's errors.
    """

    needs_seeking: ClassVar[bool] = False  # if so, a compressed file is first unpacked to disk
    parse_errors: ClassVar[tuple[type[Exception], ...]] = ()  # what else its parser raises at a malformed file

    def __init__(self, options: ReadOptions, columns: Mapping[str, Column], known_type: KnownType) -> None:
        """`columns` holds the spec's declarations, under the names that the columns have in the files."""
        self.options = options
        self.columns = columns
        self._known_type = known_type
        # Opens each of the files that are read together, for a format in which one file can affect another's types.
        self.all_files: Sequence[Callable[[], AbstractContextManager[BinaryIO]]] = ()

    def declares(self, column: str) -> bool:
        """Whether a file's column has a declared dtype."""
        return column in self.columns and self.columns[column].dtype is not None

    def type_in_dataset(self, column: str) -> pa.DataType | None:
        """Return the type that a file's column has in the dataset, for values that several types hold exactly."""
        return self._known_type(self.options.rename.get(column, column))

    @abstractmethod
    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[Any]:
        """Yield a file's rows as batches of bounded size, of any kind that a generator may yield.

        `name` is for messages. `schema` is what an `UntypedFormat` inferred. For any other format it is None, or the
        columns that all the files were found to have once renamed and shaped.
        """


class Inference(ABC):
    """Works out the types that hold every value of all the files that it is shown."""

    @abstractmethod
    def add(self, stream: BinaryIO, name: str) -> Iterator[pa.Table | None]:
        """Look at every value of one more file, and yield its rows as parsed; None for rows that no table holds."""

    def add_together(self, files: Iterable[tuple[BinaryIO, str]]) -> list[pa.Table] | None:
        """Do what `add` does for several small files, which each make one table. Return None to be given each alone."""
        return None

    @abstractmethod
    def schema(self) -> pa.Schema:
        """Return the columns and types of the files so far."""


class UntypedFormat(InputFormat):
    """A format whose files do not state their types, so that all their rows must be seen before any is converted."""

    @abstractmethod
    def inference(self) -> Inference:
        """Start an inference that has seen no file yet."""

    def can_convert(self, schema: pa.Schema) -> bool:
        """Whether what an inference has parsed is enough for this schema. If not, the files are `read` again."""
        return True

    @abstractmethod
    def convert(self, parsed: pa.Table, schema: pa.Schema) -> pa.Table:
        """Return what `read` gives for rows that an inference has yielded, or raise one of `REFUSALS`."""

    def convert_file(self, parsed: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
        """Convert all the rows of one file, side by side."""
        return map_blocks(partial(self.convert, schema=schema), parsed)

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        """Return the types in which `read` gives the undeclared columns of an inferred schema."""
        return pa.schema(field for field in schema if not self.declares(field.name))


class LimitError(Exception):
    """A file is past a limit. `FileReader` turns this into a `DataError` that names the file."""


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise LimitError(
            f"it has {count:,} columns, and the limit is {MAX_COLUMNS:,}. Gather them into a list or tensor column."
        )


def check_row_bytes(size: float) -> None:
    if size > MAX_ROW_BYTES:
        raise LimitError(ROW_TOO_LARGE)


def rows_per_table(schema: pa.Schema) -> int:
    """Return how many rows to convert at a time. One that lacks most columns takes far more memory than its text."""
    return max(1, _MAX_CELLS // max(1, count_leaves(schema)))


def check_rows(table: pa.Table) -> None:
    """Refuse a table in which one row's values are too large."""
    if len(table) and table.get_total_buffer_size() > MAX_ROW_BYTES:
        sizes = [row_sizes(column) for column in table.columns]
        check_row_bytes(sum(sizes[1:], sizes[0]).max())


def overflows(number: str) -> bool:
    return math.isinf(float(number))


def float_would_change(number: str) -> bool:
    """Whether a float would make this number infinite, or round it although it is whole and written out."""
    whole = re.fullmatch(r"([-+]?\d+)(\.0*)?", number)
    return overflows(number) or bool(whole and Decimal(whole[1]) != float(number))
